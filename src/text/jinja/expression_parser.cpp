#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <array>

#include "base/parse.h"
#include "formats/metadata.h"

namespace millrace::jinja {

using Kind = Node::Kind;

bool ExpressionParser::sees(std::string_view text, size_t ahead) const {
    const Lexeme& lexeme = peek(ahead);
    return (lexeme.kind == Lexeme::Kind::name || lexeme.kind == Lexeme::Kind::symbol) && lexeme.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
    if (!sees(text)) return false;
    take();
    return true;
}

void ExpressionParser::expect(std::string_view text) {
    if (!accept(text)) refuse(cat('\'', text, '\''));
}

const std::string& ExpressionParser::expect(Lexeme::Kind kind, std::string_view what) {
    if (peek().kind != kind) refuse(what);
    return take().text;
}

void ExpressionParser::refuse(std::string_view wanted) const {
    raise("line ", peek().line, ": expected ", wanted, ", not ", printable(peek().text, 40));
}

void ExpressionParser::adopt(Node& parent, Node&& child) const {
    if (child.height >= Nesting::deepest)
        raise("line ", peek().line, ": it nests more than ", Nesting::deepest, " deep");
    parent.height = std::max(parent.height, child.height + 1);
    parent.children.push_back(std::move(child));
}

Node ExpressionParser::constant(Value value) const {
    Node node = make(Kind::constant, "");
    node.constant = std::move(value);
    return node;
}

Node ExpressionParser::expression(bool with_conditional) {
    const Nesting nesting;
    Node value = either();
    while (with_conditional && accept("if")) {
        Node condition = either();
        value =
            make(Kind::conditional, "", std::move(value), std::move(condition), accept("else") ? expression() : Node());
    }
    return value;
}

Node ExpressionParser::bare_tuple(bool with_conditional) {
    Node first = expression(with_conditional);
    if (!sees(",")) return first;
    Node tuple = make(Kind::tuple, "", std::move(first));
    while (accept(",") && peek().kind != Lexeme::Kind::close && !sees(")")) adopt(tuple, expression(with_conditional));
    return tuple;
}

Node ExpressionParser::either() {
    const Nesting nesting;
    Node left = both();
    while (accept("or")) left = make(Kind::either, "", std::move(left), both());
    return left;
}

Node ExpressionParser::both() {
    const Nesting nesting;
    Node left = negation();
    while (accept("and")) left = make(Kind::both, "", std::move(left), negation());
    return left;
}

Node ExpressionParser::negation() {
    const Nesting nesting;
    return accept("not") ? make(Kind::unary, "not", negation()) : comparison();
}

Node ExpressionParser::comparison() {
    constexpr std::array<std::string_view, 7> operators{"==", "!=", "<", "<=", ">", ">=", "in"};
    Node chain = make(Kind::comparison, "", binary(0));
    while (true) {
        const bool negated = sees("not") && sees("in", 1) && accept("not");
        if (std::ranges::none_of(operators, [&](std::string_view name) { return sees(name); })) break;
        const std::string& name = take().text;
        adopt(chain, make(Kind::named, negated ? "not in" : name, binary(0)));
    }
    return chain.children.size() == 1 ? std::move(chain.children[0]) : std::move(chain);
}

Node ExpressionParser::binary(size_t level) {
    using Level = std::array<std::string_view, 4>;
    constexpr std::array levels{Level{"+", "-"}, Level{"~"}, Level{"*", "/", "//", "%"}, Level{"**"}};
    if (level == levels.size()) return unary(true);
    Node left = binary(level + 1);
    while (std::ranges::any_of(levels[level], [&](std::string_view name) { return sees(name); })) {
        const std::string& name = take().text;
        left = make(Kind::binary, name, std::move(left), binary(level + 1));
    }
    return left;
}

Node ExpressionParser::unary(bool with_filters) {
    const Nesting nesting;
    Node node;
    if (sees("-") || sees("+")) {
        const std::string& sign = take().text;
        node = make(Kind::unary, sign, unary(false));
    } else {
        node = primary();
    }
    node = postfix(std::move(node));
    while (with_filters && (sees("|") || sees("is"))) {
        node = accept("is") ? test(std::move(node)) : filters(std::move(node));
    }
    return node;
}

Node ExpressionParser::primary() {
    if (accept("true") || accept("True")) return constant(true);
    if (accept("false") || accept("False")) return constant(false);
    if (accept("none") || accept("None")) return constant(Value::none());
    if (accept("[")) return collection(Kind::list, "]");
    if (accept("{")) return collection(Kind::mapping, "}");
    if (accept("(")) {
        Node inner = sees(")") ? make(Kind::tuple, "") : bare_tuple();
        expect(")");
        return inner;
    }
    if (peek().kind == Lexeme::Kind::integer || peek().kind == Lexeme::Kind::real) return number();
    if (peek().kind != Lexeme::Kind::string) return make(Kind::name, expect(Lexeme::Kind::name, "an expression"));
    MarkedText text;
    while (peek().kind == Lexeme::Kind::string) text.append(take().text, Origin::chat_template);
    return constant(std::move(text));
}

Node ExpressionParser::number() {
    const auto read = [&](auto value) {
        const std::string_view digits = peek().text;
        if (!parse_number(digits, value).is_valid) refuse("a number within 64 bits");
        take();
        return constant(value);
    };
    return peek().kind == Lexeme::Kind::integer ? read(int64_t{0}) : read(0.0);
}

Node ExpressionParser::collection(Kind kind, std::string_view closing) {
    Node node = make(kind, "");
    while (!accept(closing)) {
        adopt(node, expression());
        if (kind == Kind::mapping) {
            expect(":");
            adopt(node, expression());
        }
        if (!sees(closing)) expect(",");
    }
    return node;
}

Node ExpressionParser::postfix(Node subject) {
    while (true) {
        if (accept(".")) {
            subject = peek().kind == Lexeme::Kind::integer
                          ? make(Kind::item, "", std::move(subject), number())
                          : make(Kind::attribute, expect(Lexeme::Kind::name, "a name"), std::move(subject));
        } else if (accept("[")) {
            subject = subscript(std::move(subject));
            expect("]");
        } else if (sees("(")) {
            subject = with_arguments(make(Kind::call, "", std::move(subject)));
        } else {
            return subject;
        }
    }
}

Node ExpressionParser::subscript(Node subject) {
    const auto bound = [&] { return sees(":") || sees("]") ? Node() : expression(); };
    Node start = sees(":") ? Node() : expression();
    if (!accept(":")) return make(Kind::item, "", std::move(subject), std::move(start));
    Node stop = bound();
    return make(Kind::slice, "", std::move(subject), std::move(start), std::move(stop), accept(":") ? bound() : Node());
}

Node ExpressionParser::filter(Node subject) {
    return with_arguments(make(Kind::filter, expect(Lexeme::Kind::name, "a filter's name"), std::move(subject)));
}

Node ExpressionParser::filters(Node subject) {
    while (accept("|")) subject = filter(std::move(subject));
    return subject;
}

Node ExpressionParser::test(Node subject) {
    const bool negated = accept("not");
    Node node = make(Kind::test, expect(Lexeme::Kind::name, "a test's name"), std::move(subject));
    const bool is_word = peek().kind >= Lexeme::Kind::name && peek().kind <= Lexeme::Kind::real;
    if ((is_word && !sees("else") && !sees("or") && !sees("and")) || sees("[") || sees("{")) {
        adopt(node, postfix(primary()));
    } else {
        node = with_arguments(std::move(node));
    }
    return negated ? make(Kind::unary, "not", std::move(node)) : std::move(node);
}

Node ExpressionParser::with_arguments(Node call) {
    if (!accept("(")) return call;
    while (!accept(")")) {
        const bool is_named = peek().kind == Lexeme::Kind::name && sees("=", 1);
        if (is_named || sees("*") || sees("**")) {
            const std::string& name = take().text;
            if (is_named) expect("=");
            adopt(call, make(is_named ? Kind::named : Kind::spread, name, expression()));
        } else {
            adopt(call, expression());
        }
        if (!sees(")")) expect(",");
    }
    return call;
}

}  // namespace millrace::jinja
