#include "text/jinja/lexer.h"

#include <algorithm>
#include <utility>

#include "base/parse.h"
#include "text/jinja/budget.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace millrace::jinja {
namespace {

using Kind = Lexeme::Kind;

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }
bool is_name_byte(char byte) {
    return is_digit(byte) || byte == '_' || ((byte | 32) >= 'a' && (byte | 32) <= 'z') || (byte & 0x80) != 0;
}

/// With every line ending as LF, and without the last one.
std::string normalised(std::string_view source) {
    std::string text;
    for (size_t index = 0; index < source.size(); ++index) {
        if (!source.substr(index).starts_with("\r\n")) text += source[index] == '\r' ? '\n' : source[index];
    }
    if (text.ends_with('\n')) text.pop_back();
    return valid_utf8(text);
}

class Lexer {
public:
    explicit Lexer(std::string_view source) : source_(normalised(source)) {}

    std::vector<Lexeme> run() {
        while (at_ < source_.size()) {
            size_t tag = source_.find('{', at_);
            while (tag != npos && !std::string_view("{%#").contains(byte(tag + 1))) tag = source_.find('{', tag + 1);
            read_data(tag);
            if (tag != npos) read_tag();
        }
        emit(Kind::end, "the end");
        return std::move(lexemes_);
    }

private:
    static constexpr size_t npos = std::string::npos;

    char byte(size_t position) const { return position < source_.size() ? source_[position] : '\0'; }
    std::string_view rest() const { return std::string_view(source_).substr(at_); }

    int line() {
        line_ += static_cast<int>(std::count(source_.begin() + counted_, source_.begin() + at_, '\n'));
        counted_ = at_;
        return line_;
    }

    [[noreturn]] void refuse(std::string_view problem) { raise("line ", line(), ": ", problem); }
    void emit(Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line()}); }

    bool accept(std::string_view text) {
        if (!rest().starts_with(text)) return false;
        at_ += text.size();
        return true;
    }

    void skip_spaces() { at_ += leading_spaces(rest()); }

    /// The text up to the tag at `tag`, less the spaces that the tag takes.
    void read_data(size_t tag) {
        std::string_view data = rest().substr(0, tag - at_);
        if (tag != npos && byte(tag + 2) == '-') {
            data.remove_suffix(trailing_spaces(data));
        } else if (tag != npos && byte(tag + 2) != '+' && byte(tag + 1) != '{') {
            const size_t line_start = data.rfind('\n') + 1;
            const bool starts_line = line_start > 0 || at_ == 0 || byte(at_ - 1) == '\n';
            if (starts_line && trailing_spaces(data) >= data.size() - line_start) data = data.substr(0, line_start);
        }
        if (!data.empty()) emit(Kind::data, data);
        at_ = std::min(tag, source_.size());
    }

    void skip_opening() { at_ += byte(at_ + 2) == '-' || byte(at_ + 2) == '+' ? 3 : 2; }

    bool accept_closing(std::string_view closing, bool trims_line) {
        if (accept(cat('-', closing))) {
            skip_spaces();
        } else if (accept(closing)) {
            if (trims_line) accept("\n");
        } else {
            return trims_line && accept(cat('+', closing));
        }
        return true;
    }

    /// Takes a whole tag that holds only `word`.
    bool accept_bare_tag(std::string_view word, bool trims_line) {
        const size_t start = at_;
        skip_opening();
        skip_spaces();
        if (accept(word)) {
            skip_spaces();
            if (accept_closing("%}", trims_line)) return true;
        }
        at_ = start;
        return false;
    }

    void read_tag() {
        const char type = byte(at_ + 1);
        if (type == '%' && accept_bare_tag("raw", false)) return read_raw();
        skip_opening();
        if (type == '#') {
            const size_t end = source_.find("#}", at_);
            if (end == npos) refuse("a comment is not closed");
            at_ = end > at_ && (byte(end - 1) == '-' || byte(end - 1) == '+') ? end - 1 : end;
            accept_closing("#}", true);
            return;
        }
        emit(type == '{' ? Kind::open_print : Kind::open_block, "a tag");
        int open_brackets = 0;
        for (skip_spaces(); open_brackets > 0 || !accept_closing(type == '{' ? "}}" : "%}", type == '%');
             skip_spaces()) {
            if (at_ == source_.size()) refuse("a tag is not closed");
            if (std::string_view("([{").contains(byte(at_))) ++open_brackets;
            if (std::string_view(")]}").contains(byte(at_))) --open_brackets;
            read_lexeme();
        }
        emit(Kind::close, "the end of the tag");
    }

    void read_raw() {
        const size_t start = at_;
        for (size_t tag = source_.find("{%", start); tag != npos; tag = source_.find("{%", tag + 2)) {
            at_ = tag;
            if (!accept_bare_tag("endraw", true)) continue;
            const size_t end = std::exchange(at_, start);
            read_data(tag);
            at_ = end;
            return;
        }
        refuse("a raw block is not closed");
    }

    void read_lexeme() {
        const size_t start = at_;
        const char first = byte(at_);
        if (first == '"' || first == '\'') return read_string();
        if (is_digit(first)) return read_number();
        while (is_name_byte(byte(at_))) ++at_;
        if (at_ > start) return emit(Kind::name, source_.substr(start, at_ - start));
        for (const std::string_view symbol : {"//", "**", "==", "!=", ">=", "<="}) {
            if (accept(symbol)) return emit(Kind::symbol, symbol);
        }
        if (!std::string_view("+-/*%~[](){}><=.:|,").contains(first)) refuse("a character that has no place in a tag");
        emit(Kind::symbol, source_.substr(at_++, 1));
    }

    void read_number() {
        const size_t start = at_;
        const auto skip_digits = [&] {
            while (is_digit(byte(at_)) || (byte(at_) == '_' && is_digit(byte(at_ + 1)))) ++at_;
        };
        skip_digits();
        const size_t whole_end = at_;
        if (byte(start - 1) != '.') {  // `items.0.1` holds no float
            if (byte(at_) == '.' && is_digit(byte(at_ + 1)) && accept(".")) skip_digits();
            const size_t exponent = at_ + (byte(at_ + 1) == '-' || byte(at_ + 1) == '+' ? 2 : 1);
            if ((byte(at_) | 32) == 'e' && is_digit(byte(exponent))) {
                at_ = exponent;
                skip_digits();
            }
        }
        std::string digits = source_.substr(start, at_ - start);
        std::erase(digits, '_');
        emit(at_ == whole_end ? Kind::integer : Kind::real, digits);
    }

    void read_string() {
        const char quote = source_[at_++];
        std::string text;
        while (!accept({&quote, 1})) {
            if (at_ + 1 >= source_.size()) refuse("a string is not closed");
            if (accept("\\")) {
                read_escape(text);
            } else {
                text += source_[at_++];
            }
        }
        emit(Kind::string, text);
    }

    void read_escape(std::string& text) {
        const char letter = byte(at_);
        if (const size_t known = std::string_view("ntrabfv\\'\"").find(letter); known != npos) {
            text += "\n\t\r\a\b\f\v\\'\""[known];
            ++at_;
        } else if (letter == 'x' || letter == 'u' || letter == 'U') {
            const size_t width = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
            ++at_;
            if (read_code(text, width, 16) != width) refuse("an escape in a string is cut short");
        } else if (read_code(text, 3, 8) == 0 && !accept("\n")) {
            text += '\\';
        }
    }

    size_t read_code(std::string& text, size_t width, int base) {
        const std::string_view digits = rest().substr(0, width);
        uint32_t code = 0;
        const size_t count = parse_number(digits, code, base).length;
        if (code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) refuse("an escape in a string is no character");
        if (count > 0) append_character(text, code);
        at_ += count;
        return count;
    }

    std::string source_;
    size_t at_ = 0;
    size_t counted_ = 0;
    int line_ = 1;
    std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(source).run(); }

}  // namespace millrace::jinja
