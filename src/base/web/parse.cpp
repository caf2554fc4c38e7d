// Emscripten's libc++ has no from_chars for floats, and its C library has only the "C" locale.
#include "base/parse.h"

#include <cerrno>
#include <cstdlib>
#include <string>

namespace millrace {

Parsed parse_number(std::string_view text, double& value) {
    // Unlike from_chars, strtod would take white space, a plus sign and hexadecimal digits.
    const std::string digits(text.substr(0, text.starts_with('+') ? 0 : text.find_first_of("xX \t\n\v\f\r")));
    char* end = nullptr;
    errno = 0;
    const double found = std::strtod(digits.c_str(), &end);
    const Parsed parsed{static_cast<size_t>(end - digits.c_str()), end != digits.c_str() && errno == 0};
    if (parsed.is_valid) value = found;
    return parsed;
}

}  // namespace millrace
