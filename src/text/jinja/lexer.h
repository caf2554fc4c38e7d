#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace millrace::jinja {

struct Lexeme {
    enum class Kind : char { data, open_print, open_block, close, name, string, integer, real, symbol, end };

    Kind kind;
    std::string text;
    int line;
};

/// Cuts a template up as jinja2 does with trim_blocks and lstrip_blocks. The last lexeme is of the kind `end`.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace millrace::jinja
