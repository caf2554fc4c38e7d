#include "text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

#include "base/error.h"

namespace millrace {
namespace {

constexpr char32_t replacement_character = 0xFFFD;

const utf8proc_uint8_t* unsigned_bytes(std::string_view text) {
    return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

void append_composed(std::string& result, std::string_view text) {
    utf8proc_uint8_t* bytes = nullptr;
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    const utf8proc_ssize_t length = utf8proc_map(unsigned_bytes(text), text.size(), &bytes, options);
    const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(bytes, std::free);
    if (length < 0) fail("cannot normalise the text: ", utf8proc_errmsg(length));
    result.append(reinterpret_cast<const char*>(bytes), length);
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

std::string composed(std::string_view text) {
    constexpr unsigned char first_byte_of_marks = 0xCC;
    if (std::ranges::all_of(text, [](unsigned char byte) { return byte < first_byte_of_marks; }))
        return std::string(text);
    // Sorting a run of marks takes quadratic time, so a run longer than any script needs is cut.
    constexpr int longest_run = 32;
    std::string result;
    size_t done = 0;
    int run = 0;
    for (size_t position = 0; position < text.size();) {
        const auto character = static_cast<utf8proc_int32_t>(read_character(text, position));
        const utf8proc_category_t category = utf8proc_category(character);
        run = category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ? run + 1 : 0;
        if (run < longest_run && position < text.size()) continue;
        append_composed(result, text.substr(done, position - done));
        done = position;
        run = 0;
    }
    return result;
}

}  // namespace millrace
