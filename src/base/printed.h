#pragma once

#include <cstdio>
#include <string>

namespace millrace {

/// What printf would write, for columns of numbers.
template <class... Values>
std::string printed(const char* format, Values... values) {
    std::string text(std::snprintf(nullptr, 0, format, values...), '\0');
    std::snprintf(text.data(), text.size() + 1, format, values...);
    return text;
}

}  // namespace millrace
