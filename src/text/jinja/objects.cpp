#include "text/jinja/objects.h"

#include "base/calendar.h"
#include "formats/metadata.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace millrace::jinja {
namespace {

class Cycler final : public Object {
public:
    explicit Cycler(const Items& items) : items_(items) {
        if (items.empty()) raise("a cycler needs items");
    }

    Value attribute(std::string_view name) override { return name == "current" ? items_.items()[index_] : Value(); }

    Value call_method(std::string_view name, const Arguments& arguments) override {
        if (name == "next") return items_.items()[std::exchange(index_, (index_ + 1) % items_.length())];
        if (name != "reset") return Object::call_method(name, arguments);
        index_ = 0;
        return Value::none();
    }

private:
    Value items_;
    size_t index_ = 0;
};

Value range(Objects& /*objects*/, const Arguments& arguments) {
    constexpr size_t longest = 100'000;  // as jinja2's sandbox
    const bool has_start = arguments.positional.size() > 1;
    const int64_t stop = arguments.get(has_start ? 1 : 0, "").integer();
    const int64_t step = arguments.get(2, "", 1).integer();
    if (step == 0) raise("a range's step is zero");
    Items items;
    for (int64_t value = has_start ? arguments.positional[0].integer() : 0; step > 0 ? value < stop : value > stop;) {
        if (items.size() == longest) raise("a range has more than ", longest, " items");
        items.emplace_back(value);
        if (__builtin_add_overflow(value, step, &value)) break;
    }
    return items;
}

Value dict(Objects& /*objects*/, const Arguments& arguments) {
    Members members;
    const Value first = arguments.get(0, "");
    const Value pairs = first.is(Value::Kind::mapping) ? Value(pairs_of(first)) : first.listed();
    for (const Value& pair : pairs.items()) assign(members, item_of(pair, 0), item_of(pair, 1));
    // A name may have come from the input, through `**`.
    for (const auto& [name, value] : arguments.named) assign(members, MarkedText(name, Origin::input), value);
    return members;
}

Value make_namespace(Objects& objects, const Arguments& arguments) {
    auto* space = objects.make<Namespace>();
    const Value initial = dict(objects, arguments);
    for (const auto& [name, value] : initial.members()) space->variables.set(name.text(), value);
    return space;
}

Value joiner(Objects& objects, const Arguments& arguments) {
    return objects.make<Function>([separator = arguments.get(0, "sep", ", "), used = false](const Arguments&) mutable {
        return std::exchange(used, true) ? separator : "";
    });
}

Value cycler(Objects& objects, const Arguments& arguments) { return objects.make<Cycler>(arguments.positional); }

Value raise_exception(Objects& /*objects*/, const Arguments& arguments) {
    raise(valid_utf8(printable(stringified(arguments.get(0, "message")).text(), 500)));
}

Value strftime_now(Objects& /*objects*/, const Arguments& arguments) {
    const Value pattern = arguments.get(0, "format");
    spend(256 + pattern.text().size());
    return MarkedText(valid_utf8(local_time_text(pattern.text())),
                      pattern.string().has_input() ? Origin::input : Origin::chat_template);
}

}  // namespace

Value Objects::global(std::string_view name) {
    using Body = Value (*)(Objects&, const Arguments&);
    static constexpr std::pair<std::string_view, Body> functions[]{{"range", range},
                                                                   {"dict", dict},
                                                                   {"namespace", make_namespace},
                                                                   {"joiner", joiner},
                                                                   {"cycler", cycler},
                                                                   {"strftime_now", strftime_now},
                                                                   {"raise_exception", raise_exception}};
    if (globals_.empty()) {
        for (const auto& [key, body] : functions) {
            globals_.emplace_back(
                key, make<Function>([this, body](const Arguments& arguments) { return body(*this, arguments); }));
        }
    }
    for (const auto& [key, function] : globals_) {
        if (key == name) return function;
    }
    return {};
}

const Value* Variables::find(std::string_view name) const {
    spend(values_.size() / 16 * (1 + name.size() / 64));
    for (const auto& [key, value] : values_) {
        if (key == name) return &value;
    }
    return nullptr;
}

void Variables::set(std::string_view name, Value value) {
    if (const Value* old = find(name)) {
        *const_cast<Value*>(old) = std::move(value);
        return;
    }
    charge_.add(2 * sizeof(values_[0]) + name.size());
    values_.emplace_back(name, std::move(value));
}

Value Namespace::attribute(std::string_view name) {
    const Value* value = variables.find(name);
    return value ? *value : Value();
}

Value Loop::attribute(std::string_view name) {
    const size_t length = items.length();
    if (length == 0) return {};
    if (name == "index0") return index;
    if (name == "index") return index + 1;
    if (name == "first") return index == 0;
    if (name == "last") return index + 1 == length;
    if (name == "length") return length;
    if (name == "revindex") return length - index;
    if (name == "revindex0") return length - index - 1;
    if (name == "depth") return depth;
    if (name == "depth0") return depth - 1;
    if (name == "previtem" && index > 0) return items.items()[index - 1];
    if (name == "nextitem" && index + 1 < length) return items.items()[index + 1];
    return {};
}

Value Loop::call_method(std::string_view name, const Arguments& arguments) {
    if (name == "cycle" && !arguments.positional.empty())
        return arguments.positional[index % arguments.positional.size()];
    if (name != "changed") return Object::call_method(name, arguments);
    const Value now(arguments.positional);
    return std::exchange(last_changed_, now) != now;
}

void Loop::end() {
    items = last_changed_ = {};
    recurse = nullptr;
}

Value Loop::call(const Arguments& arguments) {
    if (!recurse) raise("the loop is not marked recursive");
    return recurse(arguments);
}

}  // namespace millrace::jinja
