#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/budget.h"
#include "text/marked_text.h"

namespace millrace {
class Json;
}

namespace millrace::jinja {

class Value;
using Items = std::vector<Value>;
using Members = std::vector<std::pair<Value, Value>>;

struct Arguments {
    Items positional;
    std::vector<std::pair<std::string_view, Value>> named;
    Items owners;  ///< The mappings that hold names given with `**`.

    /// By position or by name; undefined if it was not given.
    Value get(size_t position, std::string_view name) const;
    Value get(size_t position, std::string_view name, const Value& fallback) const;
};

/// What has an identity: a namespace, a loop, a macro, a function. The rendering owns these, and values only point at
/// them, so that no cycle can leak.
class Object {
public:
    virtual ~Object() = default;
    virtual Value attribute(std::string_view name);
    virtual Value call(const Arguments& arguments);
    virtual Value call_method(std::string_view name, const Arguments& arguments);
    virtual bool is_callable() const { return false; }

private:
    Charge charge_{192};
};

/// A Python value. Strings, lists and mappings are immutable, as transformers' sandbox makes them.
class Value {
public:
    enum class Kind : char { undefined, none, boolean, integer, real, string, list, mapping, object };
    /// Python types that act as a string or a list but for a few details.
    enum class Flavour : char { plain, markup, tuple, view, generator };

    Value() = default;
    Value(bool flag) : kind_(Kind::boolean), integer_(flag) {}
    template <std::integral T>
    Value(T number) : kind_(Kind::integer), integer_(static_cast<int64_t>(number)) {}
    Value(double number) : kind_(Kind::real), real_(number) {}
    Value(const char* text) : Value(MarkedText(text, Origin::chat_template)) {}
    Value(MarkedText text, Flavour flavour = Flavour::plain);
    Value(Items items, Flavour flavour = Flavour::plain);
    Value(Members members);
    Value(Object* object) : kind_(Kind::object), object_(object) {}

    static Value none();
    /// `name` must outlive the value.
    static Value undefined(const std::string& name);
    static Value from_json(const Json& json, Origin origin);

    Kind kind() const { return kind_; }
    Flavour flavour() const { return flavour_; }
    bool is(Kind kind) const { return kind_ == kind; }
    bool is_defined() const { return kind_ != Kind::undefined; }
    /// Neither undefined nor none.
    bool is_given() const { return kind_ > Kind::none; }
    bool is_whole() const { return is(Kind::boolean) || is(Kind::integer); }
    bool is_number() const { return is_whole() || is(Kind::real); }
    bool is_iterable() const { return !is_defined() || is(Kind::string) || is(Kind::list) || is(Kind::mapping); }
    bool truth() const;

    /// Each fails if the value is of another kind.
    int64_t integer() const;
    double real() const;
    const MarkedText& string() const;
    const std::string& text() const { return string().text(); }
    const Items& items() const;
    const Members& members() const;
    Object& object() const;

    /// A mapping's value for `key`, or null.
    const Value* find(const Value& key) const;
    const Value* find_name(std::string_view key) const;

    /// A list of what a loop over it would visit.
    Value listed() const;
    size_t length() const;

    /// The memory that it takes.
    int64_t weight() const;
    std::string_view type_name() const;
    [[noreturn]] void refuse(std::string_view wanted) const;

    bool operator==(const Value& other) const;
    bool operator<(const Value& other) const;

private:
    template <class T>
    struct Held;
    template <class T>
    const T& held(Kind kind, std::string_view wanted) const;
    void nest(const Value& part);

    Kind kind_ = Kind::undefined;
    Flavour flavour_ = Flavour::plain;
    int16_t depth_ = 0;  ///< Bounded, as destruction recurses.
    union {
        const std::string* name_ = nullptr;
        int64_t integer_;
        double real_;
        Object* object_;
    };
    std::shared_ptr<const void> held_;
};

/// Sets a key, which keeps its place if it is there.
void assign(Members& members, const Value& key, const Value& value);

/// Text being put together, which counts against the budget.
class Output {
public:
    void add(std::string_view text, Origin origin = Origin::chat_template) {
        charge_.add(2 * text.size());
        text_.append(text, origin);
    }

    void add(const MarkedText& text, size_t start = 0, size_t count = std::string::npos) {
        charge_.add(2 * std::min(count, text.size() - start));
        text_.append(text, start, count);
    }

    /// As Python's str() writes it.
    void print(const Value& value);

    MarkedText take() { return std::move(text_); }

private:
    MarkedText text_;
    Charge charge_;
};

/// Python's str(), as a string value.
Value stringified(const Value& value);

}  // namespace millrace::jinja
