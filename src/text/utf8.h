#pragma once

#include <string>
#include <string_view>

namespace millrace {

inline bool is_continuation_byte(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

/// Where the character after the one at `position` starts.
inline size_t next_character(std::string_view text, size_t position) {
    do ++position;
    while (position < text.size() && is_continuation_byte(text[position]));
    return position;
}

/// The character at `position`, which then moves past it. An invalid byte reads as U+FFFD.
char32_t read_character(std::string_view text, size_t& position);

void append_character(std::string& text, char32_t character);

/// `bytes` with U+FFFD for each byte that is not part of a character.
std::string valid_utf8(std::string_view bytes);

/// How many bytes at the end begin a character and do not finish it.
size_t unfinished_bytes(std::string_view bytes);

/// Unicode's form NFC of valid text.
std::string composed(std::string_view text);

}  // namespace millrace
