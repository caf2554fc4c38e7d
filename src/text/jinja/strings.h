#pragma once

#include <string_view>

#include "text/jinja/value.h"

/// Python's string methods.
namespace millrace::jinja {

/// In bytes.
size_t leading_spaces(std::string_view text);
size_t trailing_spaces(std::string_view text);

/// Counts the work of searching all of `text` for `part`.
void spend_on_search(std::string_view text, std::string_view part);

using Method = Value (*)(const Value& self, const Arguments& arguments);

/// Null if there is none.
Method find_string_method(std::string_view name);

/// Capitalises each word as jinja2's `title` filter does, which is not as Python's method does.
Value title_filter(const Value& text);

}  // namespace millrace::jinja
