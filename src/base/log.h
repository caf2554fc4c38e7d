#pragma once

#include <functional>
#include <string_view>

#include "base/cat.h"

namespace millrace {

/// Sends notices to `sink` in place of stderr; an empty one restores stderr.
void set_log_sink(std::function<void(std::string_view)> sink);

void log_line(std::string_view line);

/// Tells the user something that is not a result. Safe from any thread.
template <class... Parts>
void notice(const Parts&... parts) {
    log_line(cat(parts...));
}

}  // namespace millrace
