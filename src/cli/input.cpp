#include "cli/input.h"

#include <algorithm>

#include "base/error.h"
#include "base/os.h"
#include "text/utf8.h"

namespace millrace::cli {

std::string read_input(const std::string& path) {
    const bool is_piped = path.empty() || path == "-";
    const std::string source = is_piped ? "the input" : path;
    std::string text = os::plain_text(is_piped ? os::read_standard_input() : os::read_file(path), source);
    std::ranges::replace(text, '\r', '\n');
    const std::string valid = valid_utf8(text);
    const size_t invalid = std::ranges::mismatch(text, valid).in1 - text.begin();
    const size_t fault = std::min(text.find('\0'), invalid);
    require(fault >= text.size(), source, " is not UTF-8 text at line ",
            1 + std::ranges::count(std::string_view(text).substr(0, fault), '\n'), "; save it as UTF-8");
    const size_t blank_end = text.find('\n', text.find_last_not_of(" \t\n") + 1);
    text.resize(std::min(blank_end, text.size()));
    return text;
}

}  // namespace millrace::cli
