#pragma once

#include <optional>
#include <string>

namespace millrace::cli {

/// Reads a message from the terminal, with editing and history. A line that ends in a backslash goes on in the next.
/// Nothing at Ctrl-D.
std::optional<std::string> read_message();

}  // namespace millrace::cli
