#pragma once

#include <string_view>

#include "text/jinja/value.h"

/// jinja2's filters and tests. An unknown name is a TemplateError.
namespace millrace::jinja {

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

bool is_filter(std::string_view name);

}  // namespace millrace::jinja
