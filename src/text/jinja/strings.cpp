#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <unordered_map>

#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/utf8.h"

namespace millrace::jinja {
namespace {

constexpr size_t npos = std::string::npos;

utf8proc_category_t category_of(char32_t character) { return utf8proc_category(static_cast<int32_t>(character)); }

bool is_space(char32_t character) {
    if (character < 128) return (character >= 9 && character <= 13) || (character >= 28 && character <= 32);
    return character == 0x85 ||
           (category_of(character) >= UTF8PROC_CATEGORY_ZS && category_of(character) <= UTF8PROC_CATEGORY_ZP);
}

bool is_upper(char32_t character) { return category_of(character) == UTF8PROC_CATEGORY_LU; }
bool is_lower(char32_t character) { return category_of(character) == UTF8PROC_CATEGORY_LL; }
bool is_digit(char32_t character) { return category_of(character) == UTF8PROC_CATEGORY_ND; }
bool is_letter(char32_t character) {
    return category_of(character) >= UTF8PROC_CATEGORY_LU && category_of(character) <= UTF8PROC_CATEGORY_LO;
}

/// The bytes at the start, or at the end, whose characters all pass `holds`.
template <class Predicate>
size_t leading(std::string_view text, const Predicate& holds) {
    size_t count = 0;
    for (size_t next = 0; count < text.size() && holds(read_character(text, next));) count = next;
    spend(count / 4);
    return count;
}

template <class Predicate>
size_t trailing(std::string_view text, const Predicate& holds) {
    size_t end = text.size();
    while (end > 0) {
        size_t start = end - 1;
        while (start > 0 && is_continuation_byte(text[start])) --start;
        if (size_t position = start; !holds(read_character(text, position))) break;
        end = start;
    }
    spend((text.size() - end) / 4);
    return text.size() - end;
}

template <class Predicate>
bool all_are(const Value& self, const Predicate& holds) {
    return leading(self.text(), holds) == self.text().size();
}

template <bool (*Holds)(char32_t)>
Value consists_of(const Value& self, const Arguments& /*arguments*/) {
    return !self.text().empty() && all_are(self, Holds);
}

template <bool (*Wanted)(char32_t), bool (*Other)(char32_t)>
Value has_only_case(const Value& self, const Arguments& /*arguments*/) {
    return all_are(self, [](char32_t c) { return !Other(c); }) && !all_are(self, [](char32_t c) { return !Wanted(c); });
}

template <bool Left, bool Right>
Value strip(const Value& self, const Arguments& arguments) {
    const Value characters = arguments.get(0, "chars");
    const auto goes = [&](char32_t character) {
        if (!characters.is_given()) return is_space(character);
        std::string bytes;
        append_character(bytes, character);
        spend_on_search(characters.text(), bytes);
        return characters.text().contains(bytes);
    };
    const size_t start = Left ? leading(self.text(), goes) : 0;
    const std::string_view rest = std::string_view(self.text()).substr(start);
    return {self.string().slice(start, rest.size() - (Right ? trailing(rest, goes) : 0)), self.flavour()};
}

/// `capital(previous)` says the case of a character from the one before it, which is 0 at the start.
template <class Capital>
Value recased(const Value& self, const Capital& capital) {
    spend(self.text().size());
    MarkedText result;
    char32_t previous = 0;
    for (size_t position = 0; position < self.text().size();) {
        const Origin origin = self.string().origin(position);
        const char32_t character = read_character(self.text(), position);
        const auto code = static_cast<int32_t>(character);
        std::string bytes;
        append_character(bytes, capital(previous) ? utf8proc_toupper(code) : utf8proc_tolower(code));
        result.append(character == U'ß' && capital(previous) ? "SS" : bytes, origin);
        previous = character;
    }
    return result;
}

size_t count_argument(const Value& count) {
    return count.is_given() && count.integer() >= 0 ? static_cast<size_t>(count.integer()) : npos;
}

template <bool FromRight>
Items split_at_spaces(const Value& self, size_t most) {
    const auto run = [](std::string_view text, auto holds) {
        return FromRight ? trailing(text, holds) : leading(text, holds);
    };
    Items parts;
    for (std::string_view rest = self.text();;) {
        const auto take = [&](size_t count) {
            const size_t start = (rest.data() - self.text().data()) + (FromRight ? rest.size() - count : 0);
            rest = FromRight ? rest.substr(0, rest.size() - count) : rest.substr(count);
            return start;
        };
        take(run(rest, is_space));
        if (rest.empty()) return parts;
        const size_t length = parts.size() == most ? rest.size() : run(rest, [](char32_t c) { return !is_space(c); });
        parts.emplace_back(self.string().slice(take(length), length));
    }
}

template <bool FromRight>
Items split_at(const Value& self, std::string_view separator, size_t most) {
    if (separator.empty()) raise("the separator is empty");
    spend_on_search(self.text(), separator);
    Items parts;
    size_t start = 0;
    size_t end = self.text().size();
    while (parts.size() < most) {
        const std::string_view rest = std::string_view(self.text()).substr(0, end);
        const size_t at = FromRight ? rest.rfind(separator) : rest.find(separator, start);
        if (at == npos) break;
        const size_t after = at + separator.size();
        parts.emplace_back(FromRight ? self.string().slice(after, end - after)
                                     : self.string().slice(start, at - start));
        (FromRight ? end : start) = FromRight ? at : after;
    }
    parts.emplace_back(self.string().slice(start, end - start));
    return parts;
}

template <bool FromRight>
Value split(const Value& self, const Arguments& arguments) {
    const Value separator = arguments.get(0, "sep");
    const size_t most = count_argument(arguments.get(1, "maxsplit"));
    Items parts = separator.is_given() ? split_at<FromRight>(self, separator.text(), most)
                                       : split_at_spaces<FromRight>(self, most);
    if (FromRight) std::ranges::reverse(parts);
    return parts;
}

template <bool FromRight>
Value partition(const Value& self, const Arguments& arguments) {
    const Value separator = arguments.get(0, "sep");
    const Items parts = split_at<FromRight>(self, separator.text(), 1);
    Items three{parts[0], parts.size() == 2 ? separator : "", parts.size() == 2 ? parts[1] : ""};
    if (FromRight) std::ranges::reverse(three);
    return {std::move(three), Value::Flavour::tuple};
}

Value split_lines(const Value& self, const Arguments& arguments) {
    const bool keeps_ends = arguments.get(0, "keepends").truth();
    const std::string_view text = self.text();
    Items lines;
    for (size_t start = 0; start < text.size();) {
        const size_t end = start + leading(text.substr(start), [](char32_t character) {
                               return !std::u32string_view(U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029").contains(character);
                           });
        const size_t next = text.substr(end).starts_with("\r\n") ? end + 2 : next_character(text, end);
        lines.emplace_back(self.string().slice(start, (keeps_ends ? next : end) - start));
        start = next;
    }
    return lines;
}

Value join(const Value& self, const Arguments& arguments) {
    const Value parts = arguments.get(0, "").listed();
    Output output;
    for (const Value& part : parts.items()) {
        if (&part != parts.items().data()) output.add(self.string());
        output.add(part.string());
    }
    return output.take();
}

Value replace(const Value& self, const Arguments& arguments) {
    const Value old = arguments.get(0, "old");
    const Value fresh = arguments.get(1, "new");
    const std::string& text = self.text();
    spend_on_search(text, old.text());
    Output output;
    size_t done = 0;
    size_t from = 0;
    for (size_t left = count_argument(arguments.get(2, "count")); left > 0; --left) {
        const size_t at = text.find(old.text(), from);
        if (at == npos) break;
        output.add(self.string(), done, at - done);
        output.add(fresh.string());
        done = at + old.text().size();
        from = old.text().empty() ? next_character(text, at) : done;
    }
    output.add(self.string(), done);
    return output.take();
}

/// The part that the optional second and third arguments select.
Value window(const Value& self, const Arguments& arguments) {
    return arguments.positional.size() < 2 ? self : sliced(self, arguments.get(1, ""), arguments.get(2, ""), {});
}

template <bool AtEnd>
Value has_affix(const Value& self, const Arguments& arguments) {
    const Value text = window(self, arguments);
    const auto matches = [&](const Value& affix) {
        spend(1 + affix.text().size() / 512);
        return AtEnd ? text.text().ends_with(affix.text()) : text.text().starts_with(affix.text());
    };
    const Value affixes = arguments.get(0, "");
    return affixes.is(Value::Kind::list) ? std::ranges::any_of(affixes.items(), matches) : matches(affixes);
}

template <bool AtEnd>
Value remove_affix(const Value& self, const Arguments& arguments) {
    const size_t size = arguments.get(0, "").text().size();
    if (!has_affix<AtEnd>(self, {{arguments.get(0, "")}}).truth()) return self;
    return self.string().slice(AtEnd ? 0 : size, self.text().size() - size);
}

template <bool FromRight, bool MustFind>
Value find(const Value& self, const Arguments& arguments) {
    const Value text = window(self, arguments);
    const Value part = arguments.get(0, "");
    spend_on_search(text.text(), part.text());
    const size_t at = FromRight ? text.text().rfind(part.text()) : text.text().find(part.text());
    if (at == npos && MustFind) raise("the substring is not there");
    if (at == npos) return -1;
    const Value start = arguments.get(1, "");
    const size_t skipped = start.is_given() ? sliced(self, {}, start, {}).length() : 0;
    return skipped + Value(text.string().slice(0, at)).length();
}

Value count(const Value& self, const Arguments& arguments) {
    const Value text = window(self, arguments);
    const Value part = arguments.get(0, "");
    return part.text().empty() ? text.length() + 1 : split_at<false>(text, part.text(), npos).size() - 1;
}

enum class Side : char { left, right, centre };

template <Side Alignment>
Value padded(const Value& self, const Arguments& arguments) {
    const int64_t width = std::max<int64_t>(arguments.get(0, "width").integer(), 0);
    const int64_t gap = std::max<int64_t>(width - static_cast<int64_t>(self.length()), 0);
    const int64_t before = Alignment == Side::left ? 0 : Alignment == Side::right ? gap : gap / 2 + (gap & width & 1);
    const Value fill = arguments.get(1, "fillchar", " ");
    Output output;
    output.add(operate("*", fill, before).string());
    output.add(self.string());
    output.add(operate("*", fill, gap - before).string());
    return output.take();
}

}  // namespace

size_t leading_spaces(std::string_view text) { return leading(text, is_space); }
size_t trailing_spaces(std::string_view text) { return trailing(text, is_space); }

void spend_on_search(std::string_view text, std::string_view part) { spend(text.size() / 8 * (1 + part.size() / 256)); }

Value title_filter(const Value& text) {
    return recased(text, [](char32_t c) { return c == 0 || is_space(c) || std::u32string_view(U"-({[<").contains(c); });
}

Method find_string_method(std::string_view name) {
    using Self = const Value&;
    using Rest = const Arguments&;
    static const std::unordered_map<std::string_view, Method> methods{
        {"strip", strip<true, true>},
        {"lstrip", strip<true, false>},
        {"rstrip", strip<false, true>},
        {"split", split<false>},
        {"rsplit", split<true>},
        {"partition", partition<false>},
        {"rpartition", partition<true>},
        {"splitlines", split_lines},
        {"join", join},
        {"replace", replace},
        {"startswith", has_affix<false>},
        {"endswith", has_affix<true>},
        {"removeprefix", remove_affix<false>},
        {"removesuffix", remove_affix<true>},
        {"find", find<false, false>},
        {"rfind", find<true, false>},
        {"index", find<false, true>},
        {"rindex", find<true, true>},
        {"count", count},
        {"format", brace_formatted},
        {"ljust", padded<Side::left>},
        {"rjust", padded<Side::right>},
        {"center", padded<Side::centre>},
        {"zfill", [](Self self, Rest rest) { return padded<Side::right>(self, {{rest.get(0, ""), "0"}}); }},
        {"upper", [](Self self, Rest) { return recased(self, [](char32_t) { return true; }); }},
        {"lower", [](Self self, Rest) { return recased(self, [](char32_t) { return false; }); }},
        {"capitalize", [](Self self, Rest) { return recased(self, [](char32_t c) { return c == 0; }); }},
        {"title",
         [](Self self, Rest) { return recased(self, [](char32_t c) { return !is_upper(c) && !is_lower(c); }); }},
        {"isspace", consists_of<is_space>},
        {"isdigit", consists_of<is_digit>},
        {"isdecimal", consists_of<is_digit>},
        {"isnumeric", consists_of<is_digit>},
        {"isalpha", consists_of<is_letter>},
        {"isalnum", consists_of<+[](char32_t c) { return is_letter(c) || is_digit(c); }>},
        {"isupper", has_only_case<is_upper, is_lower>},
        {"islower", has_only_case<is_lower, is_upper>},
    };
    const auto found = methods.find(name);
    return found == methods.end() ? nullptr : found->second;
}

}  // namespace millrace::jinja
