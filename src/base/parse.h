#pragma once

#include <charconv>
#include <concepts>
#include <string_view>

namespace millrace {

struct Parsed {
    size_t length = 0;      ///< of the number's text
    bool is_valid = false;  ///< there is a number, and it is in range; if not, the value is as it was

    bool is_all_of(std::string_view text) const { return is_valid && length == text.size(); }
};

/// Reads the number at the start of `text`, as std::from_chars does.
template <std::integral Integer>
Parsed parse_number(std::string_view text, Integer& value, int base = 10) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    return {static_cast<size_t>(end - text.data()), error == std::errc()};
}

Parsed parse_number(std::string_view text, double& value);

}  // namespace millrace
