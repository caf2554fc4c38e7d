#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace millrace::jinja {

/// Reads expressions, with jinja2's precedence.
class ExpressionParser {
protected:
    explicit ExpressionParser(std::string_view source) : lexemes_(lex(source)) {}

    const Lexeme& peek(size_t ahead = 0) const { return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)]; }
    const Lexeme& take() { return lexemes_[std::min(at_++, lexemes_.size() - 1)]; }

    /// These three match a name or a symbol.
    bool sees(std::string_view text, size_t ahead = 0) const;
    bool accept(std::string_view text);
    void expect(std::string_view text);

    const std::string& expect(Lexeme::Kind kind, std::string_view what);
    [[noreturn]] void refuse(std::string_view wanted) const;

    template <class... Children>
    Node make(Node::Kind kind, std::string_view text, Children&&... children) const {
        Node node{.kind = kind, .line = peek().line, .text = std::string(text)};
        (adopt(node, std::forward<Children>(children)), ...);
        return node;
    }
    void adopt(Node& parent, Node&& child) const;
    Node constant(Value value) const;

    Node expression(bool with_conditional = true);
    /// Expressions with commas between them make a tuple.
    Node bare_tuple(bool with_conditional = true);
    Node filter(Node subject);
    Node filters(Node subject);

private:
    Node either();
    Node both();
    Node negation();
    Node comparison();
    Node binary(size_t level);
    Node unary(bool with_filters);
    Node primary();
    Node number();
    Node collection(Node::Kind kind, std::string_view closing);
    Node postfix(Node subject);
    Node subscript(Node subject);
    Node test(Node subject);
    Node with_arguments(Node call);

    std::vector<Lexeme> lexemes_;
    size_t at_ = 0;
};

}  // namespace millrace::jinja
