#pragma once

#include <string_view>

#include "text/jinja/strings.h"
#include "text/jinja/value.h"

/// Python's operators, and the methods of its types. An integer that would pass 64 bits is an error.
namespace millrace::jinja {

/// `+ - * / // % ** ~`
Value operate(std::string_view symbol, const Value& left, const Value& right);

/// `== != < <= > >= in`, and `not in`.
bool compare(std::string_view symbol, const Value& left, const Value& right);

/// `subject[key]`, or undefined.
Value item_of(const Value& subject, const Value& key);

Value sliced(const Value& subject, const Value& start, const Value& stop, const Value& step);

/// A mapping's (key, value) tuples.
Items pairs_of(const Value& mapping);

/// A method of a string, a list or a mapping, or null. There are none that change their subject.
Method find_method(const Value& subject, std::string_view name);

}  // namespace millrace::jinja
