#include "grammar/gbnf.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "base/parse.h"
#include "base/printable.h"
#include "grammar/characters.h"
#include "grammar/token_trie.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace millrace::grammar {
namespace {

using Rule = Grammar::Rule;

constexpr std::string_view name_letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";

class GbnfParser {
public:
    GbnfParser(Grammar& grammar, std::string_view source)
        : grammar_(grammar), characters_(grammar), source_(source), rest_(source) {}

    Rule run() {
        constexpr size_t longest = 1 << 20;
        require<UsageError>(source_.size() <= longest, "the grammar has more than ", longest, " bytes");
        accept("\xEF\xBB\xBF");
        for (skip_space(); !rest_.empty();) {
            if (!begins_rule()) refuse("expected a rule, as in: root ::= \"yes\" | \"no\"");
            const std::string_view defined = name();
            Named& named = lookup(defined);
            if (std::exchange(named.is_defined, true)) refuse("the rule '", printable(defined), "' is defined twice");
            skip_space();
            accept("::=");
            grammar_.define(named.rule, alternatives(0));
        }
        require<UsageError>(rules_.contains("root"), "the grammar has no rule named root");
        for (const auto& [used, named] : rules_)
            require<UsageError>(named.is_defined, "the grammar's rule '", printable(used), "' is not defined");
        return rules_["root"].rule;
    }

private:
    struct Named {
        Rule rule = Grammar::nothing;
        bool is_defined = false;
    };

    template <class... Words>
    [[noreturn]] void refuse(const Words&... problem) const {
        const auto line = std::ranges::count(source_.substr(0, source_.size() - rest_.size()), '\n') + 1;
        fail<UsageError>("line ", line, " of the grammar: ", problem...);
    }

    bool accept(std::string_view text) {
        if (!rest_.starts_with(text)) return false;
        rest_.remove_prefix(text.size());
        return true;
    }

    std::string_view take(size_t length) {
        const std::string_view taken = rest_.substr(0, length);
        rest_.remove_prefix(taken.size());
        return taken;
    }

    void skip_space() {
        for (take(rest_.find_first_not_of(" \t\r\n")); rest_.starts_with('#'); take(rest_.find_first_not_of(" \t\r\n")))
            take(rest_.find('\n'));
    }

    std::string_view name() { return take(rest_.find_first_not_of(name_letters)); }

    Named& lookup(std::string_view wanted) {
        Named& named = rules_[wanted];
        if (named.rule == Grammar::nothing) named.rule = grammar_.forward();
        return named;
    }

    bool begins_rule() {
        const std::string_view before = rest_;
        const bool has_name = !name().empty();
        skip_space();
        return std::exchange(rest_, before).starts_with("::=") && has_name;
    }

    Rule alternatives(int depth) {
        if (depth > 100) refuse("the groups nest too deeply");
        Grammar::Rules branches;
        do {
            Grammar::Rules parts;
            for (skip_space(); !rest_.empty() && rest_[0] != '|' && rest_[0] != ')' && !begins_rule();)
                parts.push_back(repeated(atom(depth)));
            branches.push_back(grammar_.sequence(std::move(parts)));
        } while (accept("|"));
        return grammar_.choice(std::move(branches));
    }

    Rule atom(int depth) {
        constexpr Quoting as_they_are{.is_json = false};
        if (accept("(")) {
            const Rule inner = alternatives(depth + 1);
            if (!accept(")")) refuse("expected )");
            return inner;
        }
        if (accept("\"")) {
            std::string text;
            while (!accept("\"")) append_character(text, character());
            return grammar_.literal(text);
        }
        if (accept("[")) return characters_.of(bracket(), as_they_are);
        if (accept(".")) return characters_.any(as_they_are);
        if (rest_.starts_with('<')) return token();
        if (rest_.starts_with("!<")) refuse("a negated token is not supported");
        const std::string_view used = name();
        if (used.empty()) refuse("unexpected '", printable(rest_.substr(0, next_character(rest_, 0))), "'");
        return lookup(used).rule;
    }

    /// <spelling> or <[id]>
    Rule token() {
        const Tokenizer& tokenizer = grammar_.trie().tokenizer();
        const bool is_numbered = accept("<[");
        const Token found = is_numbered ? count(no_token) : tokenizer.find_added(take(rest_.find('>') + 1));
        if ((is_numbered && !accept("]>")) || tokenizer.bytes(found).empty()) refuse("the model has no such token");
        // A whole reply may be followed by an end token anyway.
        return tokenizer.ends_generation(found) ? Grammar::empty : grammar_.marker(tokenizer.bytes(found));
    }

    CharacterSet bracket() {
        const bool is_negated = accept("^");
        CharacterSet set;
        while (!accept("]")) {
            const char32_t first = character();
            const char32_t last = !rest_.starts_with("-]") && accept("-") ? character() : first;
            if (last < first) refuse("a range runs backwards");
            set.emplace_back(first, last);
        }
        return is_negated ? complement(set) : set;
    }

    char32_t character() {
        const bool is_escaped = accept("\\");
        if (rest_.empty()) refuse("a string or a class is not closed");
        size_t length = 0;
        const char32_t read = read_character(rest_, length);
        rest_.remove_prefix(length);
        if (!is_escaped || std::u32string_view(U"\\\"[]-^'/").contains(read)) return read;
        if (const size_t known = std::u32string_view(U"nrt").find(read); known != std::string_view::npos)
            return U"\n\r\t"[known];
        const size_t width = read == 'x' ? 2 : read == 'u' ? 4 : read == 'U' ? 8 : 0;
        const std::string_view digits = take(width);
        uint32_t code = 0;
        if (width == 0 || digits.size() < width || parse_number(digits.substr(0, width), code, 16).length != width ||
            code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
            refuse("an escape is unknown or wrong");
        }
        return code;
    }

    int count(int fallback) {
        skip_space();
        const std::string_view digits = take(rest_.find_first_not_of("0123456789"));
        if (digits.size() > 9) refuse("a count is too large");
        std::from_chars(digits.data(), digits.data() + digits.size(), fallback);
        skip_space();
        return fallback;
    }

    Rule repeated(Rule rule) {
        for (skip_space(); !rest_.empty() && std::string_view("*+?{").contains(rest_[0]); skip_space()) {
            const char sign = take(1)[0];
            int least = sign == '+' ? 1 : 0;
            int most = sign == '?' ? 1 : Grammar::unbounded;
            if (sign == '{') {
                least = count(0);
                most = accept(",") ? count(Grammar::unbounded) : least;
                if (!accept("}") || least > most) refuse("a count must be written as {2}, {2,} or {2,5}");
            }
            rule = grammar_.repeat(rule, least, most);
        }
        return rule;
    }

    Grammar& grammar_;
    Characters characters_;
    std::string_view source_;
    std::string_view rest_;
    std::map<std::string_view, Named> rules_;
};

}  // namespace

Grammar::Rule gbnf_rule(Grammar& grammar, std::string_view source) { return GbnfParser(grammar, source).run(); }

}  // namespace millrace::grammar
