#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "base/numbers.h"
#include "lang/kernel.h"

namespace millrace::gpu {

using lang::Bool;
using lang::F32;
using lang::I32;
using lang::Kernel;
using lang::make_vec4;
using lang::U32;
using lang::UVec4;
using lang::Var;
using lang::Words;

using Four = std::array<F32, 4>;

template <class Make>
Four make_four(const Make& make) {
    return {make(0), make(1), make(2), make(3)};
}

/// term(0) + ... + term(count - 1), in that order.
Four sum_of(int count, const std::function<Four(int)>& term);

/// The values of variables, and the reverse.
template <class T>
std::vector<T> values_of(const std::vector<Var<T>>& variables) {
    return {variables.begin(), variables.end()};
}

/// In place of append_range, which libc++ has only for what can be assigned to.
template <class T, class Range>
void append(std::vector<T>& values, const Range& more) {
    for (const T& value : more) values.push_back(value);
}

template <class T>
void assign(std::vector<Var<T>>& variables, const std::vector<T>& values) {
    for (size_t i = 0; i < values.size(); ++i) variables[i] = values[i];
}

Four floats_of(UVec4 vec4);
UVec4 vec4_of(const Four& values);

/// The smallest power of two that is at least `value`.
inline int power_above(int value) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(value))); }
inline int power_below(int value) { return static_cast<int>(std::bit_floor(static_cast<unsigned>(value))); }

/// Runs `body` for an index below `limit`. The test is left out if `reach`, which bounds the index, shows it idle.
void when_below(Kernel& k, U32 index, int limit, int reach, const Kernel::Body& body);

/// Adjacent floats of an operand. Four at a time take one access where alignment allows.
class Row {
public:
    Row(Words words, U32 start, U32 start_vec4, int width, bool aligned)
        : words_(words), start_(start), start_vec4_(start_vec4), width_(width), aligned_(aligned && width % 4 == 0) {}

    /// `count` floats from column `index * count`.
    Row part(U32 index, int count) const;

    F32 load(U32 column) const { return words_.load_float(start_ + column); }
    void store(U32 column, F32 value) const { words_.store(start_ + column, value); }

    /// Columns from 4 * vec4, where vec4 is below `reach`. Those past the end read as zero and are not written.
    Four load4(U32 vec4, int reach) const;
    void store4(Kernel& k, U32 vec4, int reach, const Four& values) const;

private:
    Words words_;
    U32 start_;
    U32 start_vec4_;
    int width_;
    bool aligned_;
};

/// A row-major operand, as far as a kernel's text depends on it. A single row repeats for every row asked for.
struct View {
    int operand = -1;
    int columns = 0;
    uint32_t stride = 0;  ///< in words
    bool aligned = false;

    explicit operator bool() const { return operand >= 0; }
    Words words() const { return Words(operand); }
    Row operator[](U32 row) const { return {words(), row * stride, row * (stride / 4), columns, aligned}; }
    U32 word(U32 row, U32 column) const { return words().load(row * stride + column); }
};

}  // namespace millrace::gpu
