#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.h"

namespace millrace::jinja {

/// The template's own fault, or its refusal of its input.
struct TemplateError : UsageError {
    using UsageError::UsageError;
};

template <class... Parts>
[[noreturn]] void raise(const Parts&... parts) {
    fail<TemplateError>(parts...);
}

/// Bounds the work and the memory of the rendering on this thread for as long as it lives. Both grow with the input,
/// so that a long chat fits while a template alone can take little.
class Budget {
public:
    static constexpr int64_t base_steps = 20'000'000;
    static constexpr int64_t steps_per_input_byte = 16;
    static constexpr int64_t base_bytes = int64_t{32} << 20;
    static constexpr int64_t bytes_per_input_byte = 8;

    /// `input_bytes` is the memory that the input's values take.
    explicit Budget(int64_t input_bytes);
    ~Budget();
    Budget(const Budget&) = delete;
    Budget& operator=(const Budget&) = delete;
};

/// A step is about the time that one node of the template takes.
void spend(size_t steps);

/// Fails unless `count` more things of `size` bytes would fit.
void need_room(size_t count, size_t size = 1);

/// Counts memory as in use while it lives.
class Charge {
public:
    explicit Charge(size_t bytes = 0) { add(bytes); }
    ~Charge();
    Charge(const Charge&) = delete;
    Charge& operator=(const Charge&) = delete;

    void add(size_t bytes);

private:
    size_t bytes_ = 0;
};

/// Counts one level of recursion while it lives, and fails before the stack would.
class Nesting {
public:
    static constexpr int deepest = 512;

    Nesting();
    ~Nesting();
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
};

}  // namespace millrace::jinja
