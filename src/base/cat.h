#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace millrace {

void append(std::string& text, std::string_view part);
void append(std::string& text, char part);
void append(std::string& text, long long part);
void append(std::string& text, unsigned long long part);
void append(std::string& text, double part);

template <std::signed_integral T>
void append(std::string& text, T part) {
    append(text, static_cast<long long>(part));
}

template <std::unsigned_integral T>
void append(std::string& text, T part) {
    append(text, static_cast<unsigned long long>(part));
}

/// Joins strings and numbers. It stands in for std::format, which adds seconds to the build of each file.
template <class... Parts>
std::string cat(const Parts&... parts) {
    std::string text;
    (append(text, parts), ...);
    return text;
}

}  // namespace millrace
