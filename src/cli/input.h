#pragma once

#include <string>

namespace millrace::cli {

/// A text file, or stdin if `path` is empty or "-", however it was saved: without a BOM, with LF for CRLF or CR, and
/// without the newline and blank lines at its end. What is not UTF-8 is refused, with its line.
std::string read_input(const std::string& path);

}  // namespace millrace::cli
