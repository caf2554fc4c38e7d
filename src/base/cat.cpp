#include "base/cat.h"

#include <array>
#include <charconv>

namespace millrace {

void append(std::string& text, std::string_view part) { text += part; }
void append(std::string& text, char part) { text += part; }
void append(std::string& text, long long part) { text += std::to_string(part); }
void append(std::string& text, unsigned long long part) { text += std::to_string(part); }

void append(std::string& text, double part) {
    std::array<char, 32> digits{};
    text.append(digits.data(),
                std::to_chars(digits.data(), digits.data() + digits.size(), part, std::chars_format::general, 6).ptr);
}

}  // namespace millrace
