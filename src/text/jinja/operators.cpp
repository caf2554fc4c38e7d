#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/printing.h"
#include "text/utf8.h"

namespace millrace::jinja {
namespace {

using Kind = Value::Kind;
using Flavour = Value::Flavour;

void refuse_overflow(bool overflowed) {
    if (overflowed) raise("an integer passes 64 bits");
}

int64_t power(int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent > 0; exponent /= 2) {
        if (exponent % 2 == 1) refuse_overflow(__builtin_mul_overflow(result, base, &result));
        if (exponent > 1) refuse_overflow(__builtin_mul_overflow(base, base, &base));
    }
    return result;
}

int64_t operate_on_integers(std::string_view symbol, int64_t left, int64_t right) {
    int64_t result = 0;
    if (symbol == "+") {
        refuse_overflow(__builtin_add_overflow(left, right, &result));
    } else if (symbol == "-") {
        refuse_overflow(__builtin_sub_overflow(left, right, &result));
    } else if (symbol == "*") {
        refuse_overflow(__builtin_mul_overflow(left, right, &result));
    } else if (symbol == "**") {
        result = power(left, right);
    } else {
        refuse_overflow(left == INT64_MIN && right == -1);
        const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        result = symbol == "//" ? left / right - (rounded_up ? 1 : 0) : left % right + (rounded_up ? right : 0);
    }
    return result;
}

double operate_on_reals(std::string_view symbol, double left, double right) {
    if (symbol == "+") return left + right;
    if (symbol == "-") return left - right;
    if (symbol == "*") return left * right;
    if (symbol == "/") return left / right;
    if (symbol == "**") return std::pow(left, right);
    double remainder = std::fmod(left, right);
    if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
    return symbol == "%" ? remainder : std::round((left - remainder) / right);
}

Value joined(const Value& left, const Value& right, Flavour flavour = Flavour::plain) {
    need_room(left.text().size() + right.text().size(), 2);
    MarkedText text = left.string();
    text.append(right.string());
    return {std::move(text), flavour};
}

Value repeated(const Value& part, int64_t count) {
    const size_t times = part.length() == 0 ? 0 : std::max<int64_t>(count, 0);
    if (part.is(Kind::string)) {
        need_room(times, 2 * part.text().size());
        spend(times);
        MarkedText text;
        for (size_t index = 0; index < times; ++index) text.append(part.string());
        return text;
    }
    need_room(times, part.items().size() * sizeof(Value));
    Items items;
    for (size_t index = 0; index < times; ++index) items.append_range(part.items());
    return {std::move(items), part.flavour()};
}

bool contains(const Value& whole, const Value& part) {
    if (whole.is(Kind::mapping)) return whole.find(part) != nullptr;
    if (!whole.is(Kind::string)) return std::ranges::contains(whole.listed().items(), part);
    spend_on_search(whole.text(), part.text());
    return whole.text().contains(part.text());
}

/// The indices that a slice selects.
struct Stride {
    int64_t first;
    int64_t step;
    int64_t count;
};

Stride stride_of(int64_t length, const Value& start, const Value& stop, const Value& step_value) {
    const int64_t step = step_value.is_given() ? std::clamp(step_value.integer(), -length - 1, length + 1) : 1;
    if (step == 0) raise("a slice's step is zero");
    const int64_t low = step > 0 ? 0 : -1;
    const int64_t high = low + length;
    const auto bound = [&](const Value& value, int64_t fallback) {
        if (!value.is_given()) return fallback;
        return std::clamp(value.integer() + (value.integer() < 0 ? length : 0), low, high);
    };
    const int64_t first = bound(start, step > 0 ? low : high);
    const int64_t distance = bound(stop, step > 0 ? high : low) - first;
    return {first, step, std::max<int64_t>((distance + step + (step > 0 ? -1 : 1)) / step, 0)};
}

Value sliced_string(const MarkedText& text, Stride stride) {
    const bool is_backward = stride.step < 0;
    if (is_backward) stride = {stride.first + (stride.count - 1) * stride.step, -stride.step, stride.count};
    const auto skip = [&](size_t position, int64_t count) {
        for (; count > 0; --count) position = next_character(text.text(), position);
        return position;
    };
    if (stride.count == 0) return "";
    size_t position = skip(0, stride.first);
    if (stride.step == 1 && !is_backward) return text.slice(position, skip(position, stride.count) - position);
    spend(stride.count);
    need_room(stride.count, sizeof(size_t));
    std::vector<size_t> starts(stride.count);
    for (size_t& start : starts) position = skip(start = position, stride.step);
    if (is_backward) std::ranges::reverse(starts);
    MarkedText result;
    for (const size_t start : starts) result.append(text, start, skip(start, 1) - start);
    return result;
}

Method find_mapping_method(std::string_view name) {
    using Self = const Value&;
    using Rest = const Arguments&;
    if (name == "items") return [](Self self, Rest) { return Value(pairs_of(self), Flavour::view); };
    if (name == "keys") return [](Self self, Rest) { return Value(self.listed().items(), Flavour::view); };
    if (name == "copy") return [](Self self, Rest) { return self; };
    if (name == "values") {
        return [](Self self, Rest) {
            Items values;
            for (const auto& member : self.members()) values.push_back(member.second);
            return Value(std::move(values), Flavour::view);
        };
    }
    if (name != "get") return nullptr;
    return [](Self self, Rest rest) {
        const Value* found = self.find(rest.get(0, ""));
        return found ? *found : rest.get(1, "", Value::none());
    };
}

Method find_list_method(std::string_view name) {
    using Self = const Value&;
    using Rest = const Arguments&;
    if (name == "copy") return [](Self self, Rest) { return self; };
    if (name == "count")
        return [](Self self, Rest rest) { return Value(std::ranges::count(self.items(), rest.get(0, ""))); };
    if (name != "index") return nullptr;
    return [](Self self, Rest rest) {
        const auto found = std::ranges::find(self.items(), rest.get(0, ""));
        if (found == self.items().end()) raise("the item is not in the list");
        return Value(found - self.items().begin());
    };
}

}  // namespace

Value operate(std::string_view symbol, const Value& left, const Value& right) {
    if (symbol == "~") return joined(stringified(left), stringified(right));
    if (symbol == "+" && left.is(Kind::string)) {
        if (left.flavour() != Flavour::markup && right.flavour() != Flavour::markup) return joined(left, right);
        return joined(escaped(left), escaped(Value(right.string(), right.flavour())), Flavour::markup);
    }
    if (symbol == "+" && left.is(Kind::list)) {
        Items items = left.items();
        items.append_range(right.items());
        return {std::move(items), left.flavour()};
    }
    if (symbol == "%" && left.is(Kind::string)) return percent_formatted(left, right);
    if (symbol == "*" && (left.is(Kind::string) || left.is(Kind::list))) return repeated(left, right.integer());
    if (symbol == "*" && (right.is(Kind::string) || right.is(Kind::list))) return repeated(right, left.integer());
    if ((symbol[0] == '/' || symbol == "%") && right.real() == 0) raise("division by zero");
    if (left.is_whole() && right.is_whole() && symbol != "/" && (symbol != "**" || right.integer() >= 0)) {
        return operate_on_integers(symbol, left.integer(), right.integer());
    }
    return operate_on_reals(symbol, left.real(), right.real());
}

bool compare(std::string_view symbol, const Value& left, const Value& right) {
    if (symbol == "==") return left == right;
    if (symbol == "!=") return left != right;
    if (symbol.ends_with("in")) return contains(right, left) == (symbol == "in");
    return (symbol[0] == '<' ? left < right : right < left) || (symbol.size() == 2 && left == right);
}

Value item_of(const Value& subject, const Value& key) {
    if (!subject.is_defined()) subject.refuse("something with items");
    if (subject.is(Kind::mapping)) {
        const Value* found = subject.find(key);
        return found ? *found : Value();
    }
    if (subject.is(Kind::object) && key.is(Kind::string)) return subject.object().attribute(key.text());
    if (!key.is_whole() || !subject.is_iterable()) return {};
    const auto length = static_cast<int64_t>(subject.length());
    const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
    if (index < 0 || index >= length) return {};
    return subject.is(Kind::list) ? subject.items()[index] : sliced(subject, index, index + 1, {});
}

Value sliced(const Value& subject, const Value& start, const Value& stop, const Value& step) {
    if (!subject.is(Kind::string) && !subject.is(Kind::list)) subject.refuse("a string or a list");
    const Stride stride = stride_of(static_cast<int64_t>(subject.length()), start, stop, step);
    if (subject.is(Kind::string)) {
        spend(subject.text().size() / 16);
        return sliced_string(subject.string(), stride);
    }
    Items items;
    items.reserve(stride.count);
    for (int64_t index = 0; index < stride.count; ++index)
        items.push_back(subject.items()[stride.first + index * stride.step]);
    return {std::move(items), subject.flavour()};
}

Items pairs_of(const Value& mapping) {
    Items pairs;
    for (const auto& [key, value] : mapping.members()) pairs.emplace_back(Items{key, value}, Flavour::tuple);
    return pairs;
}

Method find_method(const Value& subject, std::string_view name) {
    if (subject.is(Kind::string)) return find_string_method(name);
    if (subject.is(Kind::mapping)) return find_mapping_method(name);
    return subject.is(Kind::list) ? find_list_method(name) : nullptr;
}

}  // namespace millrace::jinja
