#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace millrace::jinja {

/// A Jinja template that renders as jinja2 does when transformers sets it up. It can reach nothing but its variables
/// and the clock. Any number of threads may share one.
class Template {
public:
    static constexpr size_t largest = size_t{1} << 20;

    /// A syntax error is a TemplateError, as is any failure of `render`.
    explicit Template(std::string_view source);

    MarkedText render(const Members& variables) const;

private:
    Node root_;
};

}  // namespace millrace::jinja
