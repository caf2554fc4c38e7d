#include "text/utf8.h"

#include <utf8proc.h>

#include <array>

namespace millrace {
namespace {

constexpr char32_t replacement_character = 0xFFFD;

const utf8proc_uint8_t* unsigned_bytes(std::string_view text) {
    return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

}  // namespace

char32_t read_character(std::string_view text, size_t& position) {
    if (static_cast<unsigned char>(text[position]) < 0x80) return text[position++];
    utf8proc_int32_t character = 0;
    const utf8proc_ssize_t length =
        utf8proc_iterate(unsigned_bytes(text) + position, text.size() - position, &character);
    position += length > 0 ? length : 1;
    return length > 0 ? character : replacement_character;
}

void append_character(std::string& text, char32_t character) {
    std::array<utf8proc_uint8_t, 4> bytes{};
    const utf8proc_ssize_t length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), bytes.data());
    text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

std::string valid_utf8(std::string_view bytes) {
    std::string text;
    size_t copied = 0;
    for (size_t position = 0; position < bytes.size();) {
        const size_t start = position;
        if (read_character(bytes, position) != replacement_character) continue;
        text += bytes.substr(copied, start - copied);
        append_character(text, replacement_character);
        copied = position;
    }
    text += bytes.substr(copied);
    return text;
}

size_t unfinished_bytes(std::string_view bytes) {
    for (size_t count = 1; count <= 3 && count <= bytes.size(); ++count) {
        const char byte = bytes[bytes.size() - count];
        if (is_continuation_byte(byte)) continue;
        return static_cast<size_t>(utf8proc_utf8class[static_cast<unsigned char>(byte)]) > count ? count : 0;
    }
    return 0;
}

}  // namespace millrace
