#include "text/jinja/filters.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <unordered_map>

#include "base/json.h"
#include "base/parse.h"
#include "formats/metadata.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace millrace::jinja {
namespace {

using Kind = Value::Kind;
using Flavour = Value::Flavour;
using Self = const Value&;
using Rest = const Arguments&;

Value by_method(std::string_view name, Self self, Rest rest = {}) {
    return find_string_method(name)(stringified(self), rest);
}

/// The arguments after the first `count`.
Arguments after(size_t count, Rest rest) {
    return {Items(rest.positional.begin() + std::min(count, rest.positional.size()), rest.positional.end()),
            rest.named};
}

template <class Number>
std::optional<Number> parsed(const Value& string) {
    const Value stripped = by_method("strip", string);
    std::string_view text = stripped.text();
    if (text.starts_with('+')) text.remove_prefix(1);
    Number number = 0;
    return parse_number(text, number).is_all_of(text) ? std::optional(number) : std::nullopt;
}

/// Takes a part of an item by a path such as "function.name", as the `attribute` argument of many filters does.
class Getter {
public:
    explicit Getter(const Value& path, bool folds_case = false, Value fallback = {})
        : folds_case_(folds_case), fallback_(std::move(fallback)) {
        if (path.is_whole()) keys_.push_back(path);
        if (!path.is(Kind::string)) return;
        const Value parts = by_method("split", path, {{"."}});
        for (const Value& part : parts.items()) {
            const std::optional<int64_t> index = parsed<int64_t>(part);
            keys_.push_back(index ? Value(*index) : part);
        }
    }

    Value operator()(Value item) const {
        spend(1 + keys_.size());
        for (const Value& key : keys_) {
            item = item_of(item, key);
            if (!item.is_defined() && fallback_.is_given()) item = fallback_;
        }
        return folds_case_ && item.is(Kind::string) ? by_method("lower", item) : item;
    }

private:
    Items keys_;
    bool folds_case_;
    Value fallback_;
};

/// Each item with its key, in the order of the keys.
Members sorted_by(Self self, const Getter& key_of, bool is_reversed) {
    const Value list = self.listed();
    Members keyed;
    for (const Value& item : list.items()) keyed.emplace_back(key_of(item), item);
    std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
        return a.first != b.first && (is_reversed ? b.first < a.first : a.first < b.first);
    });
    return keyed;
}

Value sorted(Self self, const Getter& key_of, bool is_reversed) {
    Items items;
    for (const auto& keyed : sorted_by(self, key_of, is_reversed)) items.push_back(keyed.second);
    return items;
}

Value sort(Self self, Rest rest) {
    const Getter key_of(rest.get(2, "attribute"), !rest.get(1, "case_sensitive").truth());
    return sorted(self, key_of, rest.get(0, "reverse").truth());
}

Value dictsort(Self self, Rest rest) {
    const Getter key_of(rest.get(1, "by") == "value" ? 1 : 0, !rest.get(0, "case_sensitive").truth());
    return sorted(pairs_of(self), key_of, rest.get(2, "reverse").truth());
}

Value groupby(Self self, Rest rest) {
    const Value path = rest.get(0, "attribute");
    const Members keyed =
        sorted_by(self, Getter(path, !rest.get(2, "case_sensitive").truth(), rest.get(1, "default")), false);
    const Getter label_of(path, false, rest.get(1, "default"));
    Items groups;
    for (size_t first = 0, next = 0; first < keyed.size(); first = next) {
        Items members;
        do members.push_back(keyed[next++].second);
        while (next < keyed.size() && keyed[next].first == keyed[first].first);
        groups.emplace_back(Items{label_of(keyed[first].second), std::move(members)}, Flavour::tuple);
    }
    return groups;
}

template <bool Largest>
Value extreme(Self self, Rest rest) {
    const Members keyed =
        sorted_by(self, Getter(rest.get(1, "attribute"), !rest.get(0, "case_sensitive").truth()), Largest);
    return keyed.empty() ? Value() : keyed.front().second;
}

Value unique(Self self, Rest rest) {
    const Getter key_of(rest.get(1, "attribute"), !rest.get(0, "case_sensitive").truth());
    const Value list = self.listed();
    Items seen;
    Items kept;
    for (const Value& item : list.items()) {
        Value key = key_of(item);
        if (std::ranges::contains(seen, key)) continue;
        seen.push_back(std::move(key));
        kept.push_back(item);
    }
    return {std::move(kept), Flavour::generator};
}

Value map(Self self, Rest rest) {
    const Nesting nesting;
    const Value list = self.truth() ? self.listed() : Items();
    const Getter getter(rest.get(SIZE_MAX, "attribute"), false, rest.get(SIZE_MAX, "default"));
    const Arguments passed = after(1, rest);
    Items items;
    for (const Value& item : list.items()) {
        items.push_back(rest.positional.empty() ? getter(item) : apply_filter(rest.positional[0].text(), item, passed));
    }
    return {std::move(items), Flavour::generator};
}

template <bool Keeps, size_t Paths>
Value select(Self self, Rest rest) {
    const Value list = self.truth() ? self.listed() : Items();
    const Getter getter(Paths == 1 ? rest.get(0, "") : Value());
    const Value test = rest.get(Paths, "");
    const Arguments passed = after(Paths + 1, rest);
    Items items;
    for (const Value& item : list.items()) {
        const Value part = getter(item);
        if ((test.is_defined() ? apply_test(test.text(), part, passed) : part.truth()) == Keeps) items.push_back(item);
    }
    return {std::move(items), Flavour::generator};
}

Value join(Self self, Rest rest) {
    const Value list = self.listed();
    const Getter getter(rest.get(1, "attribute"));
    Output output;
    for (const Value& item : list.items()) {
        if (&item != list.items().data()) output.print(rest.get(0, "d"));
        output.print(getter(item));
    }
    return output.take();
}

Value sum(Self self, Rest rest) {
    const Value list = self.listed();
    const Getter getter(rest.get(0, "attribute"));
    Value total = rest.get(1, "start", 0);
    for (const Value& item : list.items()) total = operate("+", total, getter(item));
    return total;
}

Value batch(Self self, Rest rest) {
    const Value list = self.listed();
    const int64_t size = std::clamp<int64_t>(rest.get(0, "linecount").integer(), 1, INT32_MAX);
    const Value fill = rest.get(1, "fill_with");
    Items rows;
    for (int64_t first = 0; first < std::ssize(list.items()); first += size) {
        const Value row = sliced(list, first, first + size, {});
        const int64_t gap = fill.is_given() ? size - std::ssize(row.items()) : 0;
        rows.push_back(operate("+", row.items(), operate("*", Items{fill}, gap)));
    }
    return {std::move(rows), Flavour::generator};
}

Value indent(Self self, Rest rest) {
    const Value width = rest.get(0, "width", 4);
    const Value margin = width.is(Kind::string) ? width : operate("*", " ", width.integer());
    const Value lines = by_method("splitlines", operate("+", self.string(), "\n"));
    Output output;
    for (const Value& line : lines.items()) {
        const bool is_first = &line == lines.items().data();
        if (!is_first) output.add("\n");
        if (is_first ? rest.get(1, "first").truth() : line.truth() || rest.get(2, "blank").truth())
            output.print(margin);
        output.print(line);
    }
    return output.take();
}

Value truncate(Self self, Rest rest) {
    const Value length = rest.get(0, "length", 255);
    const Value end = rest.get(2, "end", "...");
    if (!(operate("+", length, rest.get(3, "leeway", 5)) < self.length())) return self;
    const Value head = sliced(self, {}, operate("-", length, end.length()), {});
    return operate("+", rest.get(1, "killwords").truth() ? head : by_method("rsplit", head, {{" ", 1}}).items()[0],
                   end);
}

std::optional<double> real_of(Self self) {
    if (self.is(Kind::string)) return parsed<double>(self);
    return self.is_number() || !self.is_defined() ? std::optional(self.real()) : std::nullopt;
}

Value to_integer(Self self, Rest rest) {
    if (self.is_whole()) return self.integer();
    if (const auto whole = self.is(Kind::string) ? parsed<int64_t>(self) : std::nullopt) return *whole;
    const std::optional<double> real = real_of(self);
    return real && std::abs(*real) < 9e18 ? Value(static_cast<int64_t>(*real)) : rest.get(0, "default", 0);
}

Value round(Self self, Rest rest) {
    const int64_t precision = std::clamp<int64_t>(rest.get(0, "precision", 0).integer(), -18, 18);
    const Value method = rest.get(1, "method", "common");
    const double scale = std::pow(10.0, precision);
    if (method != "common")
        return (method == "ceil" ? std::ceil(self.real() * scale) : std::floor(self.real() * scale)) / scale;
    if (self.is_whole() && precision >= 0) return self;
    if (precision < 0) {
        const double rounded = std::nearbyint(self.real() * scale) * std::pow(10.0, -precision);
        return self.is_whole() ? to_integer(rounded, {}) : rounded;
    }
    // Through decimal digits, as Python does: scaling first would round twice.
    std::array<char, 400> digits{};
    double rounded = 0;
    const auto written =
        std::to_chars(digits.data(), digits.data() + digits.size(), self.real(), std::chars_format::fixed, precision);
    parse_number({digits.data(), written.ptr}, rounded);
    return rounded;
}

Value format(Self self, Rest rest) {
    Members named;
    for (const auto& [name, value] : rest.named) named.emplace_back(MarkedText(name, Origin::input), value);
    return percent_formatted(stringified(self), named.empty() ? Value(rest.positional, Flavour::tuple) : Value(named));
}

Value fall_back(Self self, Rest rest) {
    const bool is_missing = !self.is_defined() || (rest.get(1, "boolean").truth() && !self.truth());
    return is_missing ? rest.get(0, "default_value", "") : self;
}

Value replace(Self self, Rest rest) {
    return by_method("replace", self,
                     {{stringified(rest.get(0, "old")), stringified(rest.get(1, "new")), rest.get(2, "count")}});
}

Value reverse(Self self, Rest /*rest*/) {
    if (self.is(Kind::string)) return sliced(self, {}, {}, -1);
    return {sliced(self.listed(), {}, {}, -1).items(), Flavour::generator};
}

template <int Index>
Value end_item(Self self, Rest /*rest*/) {
    return item_of(self.is(Kind::string) ? self : self.listed(), Index);
}

/// Not jinja2's, but several published templates expect it.
Value from_json(Self self, Rest /*rest*/) {
    need_room(self.text().size(), 8);
    spend(4 * self.text().size());
    const std::optional<Json> json = Json::try_parse(self.text());
    if (!json) raise("from_json was given invalid JSON");
    return Value::from_json(*json, self.string().has_input() ? Origin::input : Origin::chat_template);
}

const std::unordered_map<std::string_view, Method>& filters() {
    static const std::unordered_map<std::string_view, Method> table{
        {"abs", [](Self self, Rest) { return self < 0 ? operate("-", 0, self) : self; }},
        {"attr",
         [](Self self, Rest rest) { return self.is(Kind::object) ? item_of(self, rest.get(0, "name")) : Value(); }},
        {"batch", batch},
        {"capitalize", [](Self self, Rest) { return by_method("capitalize", self); }},
        {"center", [](Self self, Rest rest) { return by_method("center", self, {{rest.get(0, "width", 80)}}); }},
        {"count", [](Self self, Rest) { return Value(self.length()); }},
        {"d", fall_back},
        {"default", fall_back},
        {"dictsort", dictsort},
        {"e", [](Self self, Rest) { return escaped(self); }},
        {"escape", [](Self self, Rest) { return escaped(self); }},
        {"first", end_item<0>},
        {"float",
         [](Self self, Rest rest) { return real_of(self) ? Value(*real_of(self)) : rest.get(0, "default", 0.0); }},
        {"forceescape", [](Self self, Rest) { return escaped(stringified(self).string()); }},
        {"format", format},
        {"from_json", from_json},
        {"groupby", groupby},
        {"indent", indent},
        {"int", to_integer},
        {"items",
         [](Self self, Rest) { return Value(self.is_defined() ? pairs_of(self) : Items(), Flavour::generator); }},
        {"join", join},
        {"last", end_item<-1>},
        {"length", [](Self self, Rest) { return Value(self.length()); }},
        {"list", [](Self self, Rest) { return Value(self.listed().items()); }},
        {"lower", [](Self self, Rest) { return by_method("lower", self); }},
        {"map", map},
        {"max", extreme<true>},
        {"min", extreme<false>},
        {"reject", select<false, 0>},
        {"rejectattr", select<false, 1>},
        {"replace", replace},
        {"reverse", reverse},
        {"round", round},
        {"safe", [](Self self, Rest) { return Value(stringified(self).string(), Flavour::markup); }},
        {"select", select<true, 0>},
        {"selectattr", select<true, 1>},
        {"sort", sort},
        {"string", [](Self self, Rest) { return stringified(self); }},
        {"sum", sum},
        {"title", [](Self self, Rest) { return title_filter(stringified(self)); }},
        {"tojson", to_json},
        {"trim", [](Self self, Rest rest) { return by_method("strip", self, rest); }},
        {"truncate", truncate},
        {"unique", unique},
        {"upper", [](Self self, Rest) { return by_method("upper", self); }},
    };
    return table;
}

}  // namespace

bool is_filter(std::string_view name) { return filters().contains(name); }

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
    spend(2 + arguments.positional.size() + arguments.named.size());
    const auto filter = filters().find(name);
    if (filter == filters().end()) raise("there is no filter named '", printable(name), "'");
    return filter->second(subject, arguments);
}

}  // namespace millrace::jinja
