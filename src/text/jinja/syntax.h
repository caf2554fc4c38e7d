#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace millrace::jinja {

/// A statement or an expression. The comment on each kind lists its children.
struct Node {
    enum class Kind : char {
        absent,
        constant,
        name,
        list,
        tuple,
        mapping,      ///< key, value, key, value...
        attribute,    ///< subject; `text` is the name
        item,         ///< subject, key
        slice,        ///< subject, start, stop, step
        call,         ///< function, arguments...
        filter,       ///< subject, arguments...; `text` is the name. In a block, the innermost subject is absent.
        test,         ///< as a filter
        named,        ///< value: an argument, or a parameter with its default
        spread,       ///< value: `*list` or `**mapping`, as `text` says
        unary,        ///< operand; `text` is the operator
        binary,       ///< left, right; `text` is the operator
        both,         ///< left, right
        either,       ///< left, right
        comparison,   ///< first, then a `named` for each further operand, whose `text` is the operator
        conditional,  ///< value, condition, alternative

        sequence,    ///< statements...
        print,       ///< value
        branch,      ///< condition, body, condition, body..., alternative
        loop,        ///< target, items, condition, body, alternative; `text` may be "recursive"
        assignment,  ///< target, value
        capture,     ///< filters, body: an expression whose value is the body's output
        scope,       ///< body, assignments...
        macro,       ///< body, parameters...: an expression
        break_loop,
        continue_loop,
    };

    Kind kind = Kind::absent;
    int line = 0;
    int height = 1;
    std::string text;
    Value constant;
    std::vector<Node> children;

    bool is_absent() const { return kind == Kind::absent; }
    const Node& operator[](size_t index) const { return children[index]; }
};

/// A syntax error is a TemplateError that names its line.
Node parse(std::string_view source);

}  // namespace millrace::jinja
