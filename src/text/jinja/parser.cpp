#include <utility>

#include "text/jinja/expression_parser.h"

namespace millrace::jinja {
namespace {

using Kind = Node::Kind;

class Parser : ExpressionParser {
public:
    explicit Parser(std::string_view source) : ExpressionParser(source) {}

    Node run() {
        Node root = statements();
        if (peek().kind != Lexeme::Kind::end) {
            take();
            refuse("a statement");
        }
        return root;
    }

private:
    /// Up to a tag that ends or continues a block.
    Node statements() {
        const Nesting nesting;
        Node sequence = make(Kind::sequence, "");
        while (peek().kind != Lexeme::Kind::end) {
            if (peek().kind == Lexeme::Kind::open_block &&
                (peek(1).text.starts_with("end") || sees("else", 1) || sees("elif", 1))) {
                break;
            }
            const Lexeme& lexeme = take();
            if (lexeme.kind == Lexeme::Kind::data) {
                adopt(sequence, make(Kind::print, "", constant(MarkedText(lexeme.text, Origin::chat_template))));
                continue;
            }
            adopt(sequence,
                  lexeme.kind == Lexeme::Kind::open_print ? make(Kind::print, "", bare_tuple()) : statement());
            sequence.children.back().line = lexeme.line;
            close();
        }
        return sequence;
    }

    void close() { expect(Lexeme::Kind::close, "the end of the tag"); }

    /// From the end of a tag to the first word of the tag that ends the block.
    Node body() {
        accept(":");
        close();
        Node block = statements();
        expect(Lexeme::Kind::open_block, "a tag that ends the block");
        return block;
    }

    /// A body whose output is a value, from which no loop can be left.
    Node closed_body(std::string_view end) {
        const int loops = std::exchange(loops_, 0);
        Node block = body();
        loops_ = loops;
        expect(end);
        return block;
    }

    Node statement() {
        if (accept("if")) return branch();
        if (accept("for")) return loop();
        if (accept("set")) return assignment();
        if (accept("with")) return scope();
        if (accept("call")) return call_block();
        if (accept("macro")) {
            Node name = make(Kind::name, expect(Lexeme::Kind::name, "a macro's name"));
            Node macro = make(Kind::macro, name.text, Node());
            parameters(macro);
            return make(Kind::assignment, "", std::move(name), with_body(std::move(macro), "endmacro"));
        }
        if (accept("filter")) return make(Kind::print, "", capture(filters(filter(Node())), "endfilter"));
        if (accept("generation")) return make(Kind::scope, "", closed_body("endgeneration"));
        if (accept("print")) return make(Kind::print, "", expression());
        if (loops_ > 0 && accept("break")) return make(Kind::break_loop, "");
        if (loops_ > 0 && accept("continue")) return make(Kind::continue_loop, "");
        refuse("a statement that a chat template may use");
    }

    Node branch() {
        Node node = make(Kind::branch, "");
        do {
            adopt(node, bare_tuple(false));
            adopt(node, body());
        } while (accept("elif"));
        adopt(node, accept("else") ? body() : make(Kind::sequence, ""));
        expect("endif");
        return node;
    }

    Node loop() {
        Node node = make(Kind::loop, "", targets());
        expect("in");
        adopt(node, bare_tuple(false));
        adopt(node, accept("if") ? expression() : Node());
        if (accept("recursive")) node.text = "recursive";
        ++loops_;
        adopt(node, body());
        --loops_;
        adopt(node, accept("else") ? body() : make(Kind::sequence, ""));
        expect("endfor");
        return node;
    }

    Node target() {
        const Nesting nesting;
        if (accept("(")) {
            Node inner = targets();
            expect(")");
            return inner;
        }
        Node name = make(Kind::name, expect(Lexeme::Kind::name, "a name"));
        return accept(".") ? make(Kind::attribute, expect(Lexeme::Kind::name, "a name"), std::move(name))
                           : std::move(name);
    }

    Node targets() {
        Node first = target();
        if (!sees(",")) return first;
        Node tuple = make(Kind::tuple, "", std::move(first));
        while (accept(",") && !sees(")") && !sees("in")) adopt(tuple, target());
        return tuple;
    }

    Node assignment() {
        Node left = targets();
        return make(Kind::assignment, "", std::move(left),
                    accept("=") ? bare_tuple() : capture(filters(Node()), "endset"));
    }

    Node capture(Node chain, std::string_view end) {
        return make(Kind::capture, "", std::move(chain), closed_body(end));
    }

    Node scope() {
        Node node = make(Kind::scope, "", Node());
        while (peek().kind != Lexeme::Kind::close) {
            if (node.children.size() > 1) expect(",");
            Node left = targets();
            expect("=");
            adopt(node, make(Kind::assignment, "", std::move(left), expression()));
        }
        put_first(node, body());
        expect("endwith");
        return node;
    }

    Node call_block() {
        Node caller = make(Kind::macro, "caller", Node());
        if (sees("(")) parameters(caller);
        Node call = expression();
        if (call.kind != Kind::call) refuse("a call");
        adopt(call, make(Kind::named, "caller", with_body(std::move(caller), "endcall")));
        return make(Kind::print, "", std::move(call));
    }

    void parameters(Node& macro) {
        expect("(");
        while (!accept(")")) {
            const std::string& name = expect(Lexeme::Kind::name, "a parameter's name");
            adopt(macro, make(Kind::named, name, accept("=") ? expression() : Node()));
            if (!sees(")")) expect(",");
        }
    }

    Node with_body(Node macro, std::string_view end) {
        put_first(macro, closed_body(end));
        return macro;
    }

    /// Replaces the first child, which was left absent.
    void put_first(Node& parent, Node child) const {
        adopt(parent, std::move(child));
        std::swap(parent.children.front(), parent.children.back());
        parent.children.pop_back();
    }

    int loops_ = 0;
};

}  // namespace

Node parse(std::string_view source) { return Parser(source).run(); }

}  // namespace millrace::jinja
