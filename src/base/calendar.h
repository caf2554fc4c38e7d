#pragma once

#include <string>

namespace millrace {

/// The local date and time, as strftime writes `pattern`; empty if that takes more than 4 KiB.
std::string local_time_text(const std::string& pattern);

}  // namespace millrace
