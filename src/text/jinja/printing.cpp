#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "base/parse.h"
#include "text/utf8.h"

namespace millrace::jinja {
namespace {

using Kind = Value::Kind;

std::string real_text(double number) {
    if (std::isnan(number)) return "nan";
    const double size = std::abs(number);
    const bool is_fixed = size == 0 || (size >= 1e-4 && size < 1e16);
    std::array<char, 40> digits{};
    const auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
    const std::string text(digits.data(),
                           std::to_chars(digits.data(), digits.data() + digits.size(), number, format).ptr);
    return is_fixed && !text.contains('.') ? text + ".0" : text;
}

std::string hex_escape(char letter, char32_t code, int width) {
    std::string text{'\\', letter};
    for (int shift = 4 * width - 4; shift >= 0; shift -= 4) text += "0123456789abcdef"[(code >> shift) & 15];
    return text;
}

/// Copies `text`, but for the characters to which `escape` gives a replacement.
template <class Escape>
void add_escaped(Output& output, const MarkedText& text, const Escape& escape) {
    spend(text.size() / 4);
    size_t copied = 0;
    for (size_t position = 0; position < text.size();) {
        const size_t start = position;
        const std::string replacement = escape(read_character(text.text(), position));
        if (replacement.empty()) continue;
        output.add(text, copied, start - copied);
        output.add(replacement, text.origin(start));
        copied = position;
    }
    output.add(text, copied);
}

std::string common_escape(char32_t character, char quote) {
    if (character == '\\' || character == static_cast<char32_t>(quote)) return {'\\', static_cast<char>(character)};
    return character == '\n' ? "\\n" : character == '\r' ? "\\r" : character == '\t' ? "\\t" : "";
}

void add_string_literal(Output& output, const MarkedText& text) {
    const char quote = text.text().contains('\'') && !text.text().contains('"') ? '"' : '\'';
    output.add({&quote, 1});
    add_escaped(output, text, [&](char32_t character) {
        std::string escape = common_escape(character, quote);
        const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(character));
        const bool shows = character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
        if (!escape.empty() || shows) return escape;
        if (character < 0x100) return hex_escape('x', character, 2);
        return character < 0x10000 ? hex_escape('u', character, 4) : hex_escape('U', character, 8);
    });
    output.add({&quote, 1});
}

void add_repr(Output& output, const Value& value) {
    if (value.is(Kind::string)) return add_string_literal(output, value.string());
    if (!value.is_defined()) return output.add("Undefined");
    output.print(value);
}

void add_list(Output& output, const Value& list) {
    const bool is_tuple = list.flavour() == Value::Flavour::tuple;
    output.add(is_tuple ? "(" : "[");
    for (const Value& item : list.items()) {
        if (&item != list.items().data()) output.add(", ");
        add_repr(output, item);
    }
    output.add(!is_tuple ? "]" : list.items().size() == 1 ? ",)" : ")");
}

void add_mapping(Output& output, const Members& members) {
    output.add("{");
    for (const auto& member : members) {
        if (&member != members.data()) output.add(", ");
        add_repr(output, member.first);
        output.add(": ");
        add_repr(output, member.second);
    }
    output.add("}");
}

class JsonWriter {
public:
    explicit JsonWriter(const Arguments& arguments)
        : ascii_only_(arguments.get(0, "ensure_ascii").truth()),
          sorts_keys_(arguments.get(3, "sort_keys").truth()),
          indent_(arguments.get(1, "indent")),
          comma_(indent_.is_given() ? "," : ", ") {
        if (indent_.is_whole()) {
            indent_ =
                MarkedText(std::string(std::clamp<int64_t>(indent_.integer(), 0, 1024), ' '), Origin::chat_template);
        }
        if (const Value separators = arguments.get(2, "separators"); separators.is_given()) {
            if (separators.items().size() != 2) raise("tojson needs two separators");
            comma_ = separators.items()[0];
            colon_ = separators.items()[1];
        }
    }

    void write(const Value& value) {
        switch (value.kind()) {
            case Kind::none: return output.add("null");
            case Kind::boolean: return output.add(value.truth() ? "true" : "false");
            case Kind::integer: return output.print(value);
            case Kind::real: return write_real(value.real());
            case Kind::string: return write_string(value.string());
            case Kind::list: return write_each("[", value.items(), "]", [&](const Value& item) { write(item); });
            case Kind::mapping: return write_mapping(value.members());
            default: value.refuse("something that JSON can hold");
        }
    }

    Output output;

private:
    void write_real(double number) {
        if (std::isfinite(number)) return output.add(real_text(number));
        output.add(std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
    }

    void write_string(const MarkedText& text) {
        output.add("\"");
        add_escaped(output, text, [&](char32_t character) -> std::string {
            if (character == '\b') return "\\b";
            if (character == '\f') return "\\f";
            std::string escape = common_escape(character, '"');
            if (!escape.empty() || (character >= ' ' && (character < 127 || !ascii_only_))) return escape;
            if (character < 0x10000) return hex_escape('u', character, 4);
            return hex_escape('u', 0xD7C0 + (character >> 10), 4) + hex_escape('u', 0xDC00 + (character & 0x3FF), 4);
        });
        output.add("\"");
    }

    void write_mapping(Members members) {
        if (sorts_keys_) {
            std::ranges::stable_sort(members, [](const auto& a, const auto& b) { return a.first < b.first; });
        }
        write_each("{", members, "}", [&](const auto& member) {
            const std::string_view quote = member.first.is(Kind::string) ? "" : "\"";
            output.add(quote);
            write(member.first);
            output.add(quote);
            output.add(colon_.string());
            write(member.second);
        });
    }

    template <class Parts, class Write>
    void write_each(std::string_view open, const Parts& parts, std::string_view close, const Write& write_part) {
        output.add(open);
        ++depth_;
        for (const auto& part : parts) {
            if (&part != parts.data()) output.add(comma_.string());
            break_line();
            write_part(part);
        }
        --depth_;
        if (!parts.empty()) break_line();
        output.add(close);
    }

    void break_line() {
        if (!indent_.is_given()) return;
        output.add("\n");
        for (int level = 0; level < depth_; ++level) output.add(indent_.string());
    }

    bool ascii_only_;
    bool sorts_keys_;
    Value indent_;
    Value comma_;
    Value colon_ = ": ";
    int depth_ = 0;
};

/// `flags` is what stood between the percent sign and `letter`.
void add_converted(Output& output, const std::string& flags, char letter, const Value& value) {
    if (letter == 's' && flags.empty()) return output.print(value);
    if (letter == 'r' && flags.empty()) return add_repr(output, value);
    std::array<char, 512> digits{};
    if (flags.size() <= 5 && std::string_view("dixXo").contains(letter)) {
        if (!(std::abs(value.real()) < 9e18)) raise("the number is too large to format");
        const auto number = value.is_whole() ? value.integer() : static_cast<int64_t>(value.real());
        std::snprintf(digits.data(), digits.size(), cat('%', flags, "ll", letter).c_str(),
                      static_cast<long long>(number));
    } else if (flags.size() <= 5 && std::string_view("feEgG").contains(letter)) {
        std::snprintf(digits.data(), digits.size(), cat('%', flags, letter).c_str(), value.real());
    } else {
        raise("this form of % formatting is not supported");
    }
    spend(size_t{1} << (2 * flags.size() + 2));
    output.add(digits.data());
}

}  // namespace

void Output::print(const Value& value) {
    switch (value.kind()) {
        case Kind::undefined: return;
        case Kind::none: return add("None");
        case Kind::boolean: return add(value.truth() ? "True" : "False");
        case Kind::integer: return add(cat(value.integer()));
        case Kind::real: return add(real_text(value.real()));
        case Kind::string: return add(value.string());
        case Kind::list: return add_list(*this, value);
        case Kind::mapping: return add_mapping(*this, value.members());
        case Kind::object: return add("<object>");
    }
}

Value to_json(const Value& value, const Arguments& arguments) {
    JsonWriter writer(arguments);
    writer.write(value);
    return writer.output.take();
}

Value escaped(const Value& value) {
    if (value.flavour() == Value::Flavour::markup) return value;
    Output output;
    add_escaped(output, stringified(value).string(), [](char32_t character) -> std::string {
        switch (character) {
            case '&': return "&amp;";
            case '<': return "&lt;";
            case '>': return "&gt;";
            case '"': return "&#34;";
            case '\'': return "&#39;";
            default: return "";
        }
    });
    return {output.take(), Value::Flavour::markup};
}

Value percent_formatted(const Value& pattern, const Value& values) {
    const std::string& text = pattern.text();
    const Items items = values.flavour() == Value::Flavour::tuple ? values.items() : Items{values};
    spend(items.size());
    Output output;
    size_t used = 0;
    size_t done = 0;
    for (size_t at = text.find('%'); at != text.npos; at = text.find('%', done)) {
        output.add(pattern.string(), done, at++ - done);
        const Value* value = used < items.size() ? &items[used] : nullptr;
        if (text[at] == '(') {
            const size_t close = text.find(')', at);
            if (close == text.npos) raise("a format key is not closed");
            value = values.find_name(std::string_view(text).substr(at + 1, close - at - 1));
            at = close + 1;
        }
        const size_t letter = text.find_first_not_of("+- #0123456789.", at);
        if (letter == text.npos) raise("a format is incomplete");
        done = letter + 1;
        if (text[letter] == '%') {
            output.add(pattern.string(), letter, 1);
            continue;
        }
        if (!value) raise("there are too few values for the format");
        add_converted(output, text.substr(at, letter - at), text[letter], *value);
        ++used;
    }
    if (used < items.size() && !values.is(Kind::mapping)) raise("there are too many values for the format");
    output.add(pattern.string(), done);
    return output.take();
}

Value brace_formatted(const Value& pattern, const Arguments& arguments) {
    const std::string& text = pattern.text();
    spend(text.size() / 8);
    Output output;
    size_t used = 0;
    size_t done = 0;
    for (size_t at = text.find_first_of("{}"); at != text.npos; at = text.find_first_of("{}", done)) {
        const bool is_doubled = text[at + 1] == text[at];
        output.add(pattern.string(), done, at - done + (is_doubled ? 1 : 0));
        const size_t close = is_doubled ? at + 1 : text.find('}', at);
        if (close == text.npos || close == at) raise("a brace in a format has no partner");
        done = close + 1;
        if (is_doubled) continue;
        const std::string_view field = std::string_view(text).substr(at + 1, close - at - 1);
        size_t position = field.empty() ? used++ : SIZE_MAX;
        parse_number(field, position);
        spend(arguments.named.size());
        const Value value = arguments.get(position, field, Value());
        const bool is_known = value.is_defined() || position < arguments.positional.size();
        if (!is_known || field.find_first_of(":!.[") != field.npos) raise("a format field is unknown or not supported");
        output.print(value);
    }
    output.add(pattern.string(), done);
    return output.take();
}

}  // namespace millrace::jinja
