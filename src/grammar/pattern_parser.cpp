#include "grammar/pattern_parser.h"

#include <utility>

#include "base/error.h"
#include "base/parse.h"
#include "text/unicode_property.h"
#include "text/utf8.h"

namespace millrace::grammar {
namespace {

constexpr int64_t endless = Term::endless;

using Terms = std::vector<Term>;

Term anything() { return {.set = complement({}), .least = 0, .most = endless}; }

class PatternParser {
public:
    PatternParser(std::string_view pattern, bool is_whole, size_t& work)
        : rest_(pattern), is_whole_(is_whole), work_(work) {}

    std::vector<Clause> run() {
        constexpr size_t longest = 4096;
        if (rest_.size() > longest) refuse("a length of more than 4096 bytes");
        spend(work_, 64 * rest_.size());
        Term whole = group(0);
        if (!rest_.empty()) refuse("an unmatched parenthesis");
        if (!clauses_.empty() && whole.branches.size() > 1) refuse("a lookahead in one of several alternatives");
        clauses_.insert(clauses_.begin(), {std::move(whole), true, has_tests_});
        return std::move(clauses_);
    }

private:
    [[noreturn]] static void refuse(std::string_view what) {
        fail<UsageError>("a pattern with ", what, " is not supported");
    }

    bool accept(std::string_view text) {
        if (!rest_.starts_with(text)) return false;
        rest_.remove_prefix(text.size());
        return true;
    }

    char32_t take() {
        if (rest_.empty()) refuse("an unfinished part");
        size_t length = 0;
        const char32_t character = read_character(rest_, length);
        rest_.remove_prefix(length);
        return character;
    }

    bool branch_ends() const { return rest_.empty() || rest_[0] == '|' || rest_[0] == ')'; }

    Term group(int depth) {
        if (depth > 64) refuse("more than 64 nested groups");
        Term term;
        do term.branches.push_back(branch(depth));
        while (accept("|"));
        return term;
    }

    Terms branch(int depth) {
        Terms terms;
        if (depth == 0 && (accept("^") || is_whole_)) {
            while (rest_.starts_with("(?=") || rest_.starts_with("(?!")) lookahead();
        } else if (depth == 0) {
            terms.push_back(anything());
        }
        while (!branch_ends()) {
            if (depth == 0 && (rest_ == "$" || rest_.starts_with("$|")) && accept("$")) return terms;
            terms.push_back(atom(depth));
            quantify(terms.back());
        }
        if (depth == 0 && !is_whole_) terms.push_back(anything());
        return terms;
    }

    void lookahead() {
        const bool holds = rest_[2] == '=';
        rest_.remove_prefix(3);
        Term inner = group(1);
        if (!accept(")")) refuse("an unmatched parenthesis");
        clauses_.push_back({{.branches = {{std::move(inner), anything()}}}, holds, has_tests_});
    }

    Term atom(int depth) {
        using enum Term::Test;
        for (const auto& [spelling, test] :
             {std::pair("^", start), {"$", end}, {"\\b", boundary}, {"\\B", no_boundary}}) {
            if (!accept(spelling)) continue;
            has_tests_ = true;
            return {.test = test};
        }
        if (accept("(")) {
            if (accept("?=") || accept("?!") || accept("?<=") || accept("?<!"))
                refuse("a lookaround, other than a lookahead right after the first ^,");
            if (accept("?<") || accept("?P<")) {
                while (take() != '>') {
                }
            } else if (!accept("?:") && accept("?")) {
                refuse("flags");
            }
            Term inner = group(depth + 1);
            if (!accept(")")) refuse("an unmatched parenthesis");
            return inner;
        }
        if (accept("[")) return {bracket()};
        if (accept(".")) return {complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
        if (std::string_view("*+?").contains(rest_[0])) refuse("a repeat of nothing");
        return {member()};
    }

    CharacterSet bracket() {
        const bool is_negated = accept("^");
        CharacterSet set;
        while (!accept("]")) {
            CharacterSet part = member();
            if (!rest_.starts_with("-]") && part.size() == 1 && part[0].first == part[0].second && accept("-")) {
                const CharacterSet last = member();
                if (last.size() != 1 || last[0].first != last[0].second || last[0].first < part[0].first)
                    refuse("a bad range");
                part[0].second = last[0].first;
            }
            set.append_range(part);
        }
        return is_negated ? complement(set) : set;
    }

    /// A character, or an escape.
    CharacterSet member() {
        char32_t character = take();
        if (character != '\\') return {{character, character}};
        character = take();
        const char letter = character < 128 ? static_cast<char>(character) : ' ';
        if (std::string_view("dDwWsS").contains(letter))
            return letter < 'a' ? complement(shorthand(letter | 32)) : shorthand(letter);
        if (letter == 'p' || letter == 'P') return letter == 'p' ? property() : complement(property());
        if (const size_t known = std::string_view("nrtfv").find(letter); known != std::string_view::npos) {
            character = U"\n\r\t\f\v"[known];
        } else if (letter == 'x' || letter == 'u') {
            character = code(letter == 'x' ? 2 : 4);
        } else if (((letter | 32) >= 'a' && (letter | 32) <= 'z') || (letter >= '0' && letter <= '9')) {
            refuse(cat("the escape \\", letter));
        }
        return {{character, character}};
    }

    static CharacterSet shorthand(int letter) {
        if (letter == 'd') return {{'0', '9'}};
        if (letter == 'w') return word_characters();
        return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    }

    CharacterSet property() {
        std::string name;
        if (accept("{")) {
            while (!accept("}")) append_character(name, take());
        } else {
            append_character(name, take());
        }
        const auto [known, is_new] = properties_.try_emplace(name);
        if (!is_new) return known->second;
        spend(work_, 2'000'000);
        return known->second = characters_with_property(name == "Letter" ? "L" : name == "Number" ? "N" : name);
    }

    char32_t code(size_t width) {
        uint32_t value = 0;
        const std::string_view digits = rest_.substr(0, width);
        if (digits.size() < width || parse_number(digits, value, 16).length != digits.size()) {
            refuse("a bad escape");
        }
        rest_.remove_prefix(width);
        return value;
    }

    int64_t count(int64_t fallback) {
        uint64_t value = fallback;
        rest_.remove_prefix(parse_number(rest_, value).length);
        return static_cast<int64_t>(std::min<uint64_t>(value, endless));
    }

    void quantify(Term& term) {
        if (rest_.size() > 1 && rest_[0] == '{' && std::string_view("0123456789,").contains(rest_[1]) && accept("{")) {
            term.least = count(0);
            term.most = accept(",") ? count(endless) : term.least;
            if (!accept("}") || term.least > term.most) refuse("a bad count");
        } else if (!rest_.empty() && std::string_view("*+?").contains(rest_[0])) {
            const char32_t sign = take();
            term.least = sign == '+' ? 1 : 0;
            term.most = sign == '?' ? 1 : endless;
        } else {
            return;
        }
        accept("?");
    }

    std::string_view rest_;
    bool is_whole_;
    size_t& work_;
    std::vector<Clause> clauses_;
    std::map<std::string, CharacterSet> properties_;
    bool has_tests_ = false;
};

}  // namespace

CharacterSet word_characters() { return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}; }

std::vector<Clause> parse_pattern(std::string_view pattern, bool is_whole, size_t& work) {
    return PatternParser(pattern, is_whole, work).run();
}

void spend(size_t& work, size_t steps) {
    constexpr size_t most_steps = 200'000'000;
    work += steps;
    require<UsageError>(work <= most_steps, "the schema takes too long to analyse");
}

}  // namespace millrace::grammar
