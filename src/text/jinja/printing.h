#pragma once

#include "text/jinja/value.h"

/// Values as text, byte for byte as Python writes them. Each byte keeps the origin of the one that it stands for.
namespace millrace::jinja {

/// json.dumps, with the arguments of transformers' `tojson`.
Value to_json(const Value& value, const Arguments& arguments);

/// Markup for HTML.
Value escaped(const Value& value);

/// `pattern % values`.
Value percent_formatted(const Value& pattern, const Value& values);

/// `pattern.format(...)`, without format specifications.
Value brace_formatted(const Value& pattern, const Arguments& arguments);

}  // namespace millrace::jinja
