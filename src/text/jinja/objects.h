#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace millrace::jinja {

/// Owns the objects of one rendering.
class Objects {
public:
    template <class T, class... Parts>
    T* make(Parts&&... parts) {
        return static_cast<T*>(owned_.emplace_back(std::make_unique<T>(std::forward<Parts>(parts)...)).get());
    }

    /// One of jinja2's or transformers' global functions, or undefined.
    Value global(std::string_view name);

private:
    std::vector<std::unique_ptr<Object>> owned_;
    std::vector<std::pair<std::string_view, Value>> globals_;
};

class Function final : public Object {
public:
    using Body = std::function<Value(const Arguments&)>;

    explicit Function(Body body) : body_(std::move(body)) {}

    Value call(const Arguments& arguments) override { return body_(arguments); }
    bool is_callable() const override { return true; }

private:
    Body body_;
};

/// Named values: a namespace, and also a scope's variables.
class Variables {
public:
    const Value* find(std::string_view name) const;
    void set(std::string_view name, Value value);

private:
    std::vector<std::pair<std::string, Value>> values_;
    Charge charge_;
};

class Namespace final : public Object {
public:
    Value attribute(std::string_view name) override;

    Variables variables;
};

/// The variable `loop`.
class Loop final : public Object {
public:
    Value attribute(std::string_view name) override;
    Value call_method(std::string_view name, const Arguments& arguments) override;
    Value call(const Arguments& arguments) override;

    /// Drops all that it holds.
    void end();

    Value items;
    size_t index = 0;
    int depth = 1;
    Function::Body recurse;  ///< Empty unless the loop is recursive and running.

private:
    Value last_changed_;
};

}  // namespace millrace::jinja
