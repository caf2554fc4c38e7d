#include "arithmetic.h"

#include <cmath>
#include <functional>
#include <numbers>

#include "base/half.h"
#include "memory.h"

namespace millrace::simulator {
namespace {

using lang::Kind;
using lang::Op;

uint32_t flushed(uint32_t bits) { return (bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits; }

template <class T>
T from_bits(uint32_t bits) {
    return std::bit_cast<T>(std::floating_point<T> ? flushed(bits) : bits);
}

uint32_t to_bits(float value) { return flushed(std::bit_cast<uint32_t>(value)); }
uint32_t to_bits(std::integral auto value) { return static_cast<uint32_t>(value); }

int32_t dot4(uint32_t a, uint32_t b, uint32_t sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
    return static_cast<int32_t>(sum);
}

float within_pi(float angle) { return std::abs(angle) <= std::numbers::pi_v<float> ? angle : NAN; }

struct Lanes {
    const std::array<const uint32_t*, 4>& operands;
    std::span<uint32_t> result;

    /// Calls `function` on each lane, with as many operands as it takes.
    template <class T, class Function>
    void each(Function function) const {
        const auto [a, b, c, unused] = operands;
        for (size_t i = 0; i < result.size(); ++i) {
            if constexpr (std::invocable<Function, T, T>) {
                result[i] = to_bits(function(from_bits<T>(a[i]), from_bits<T>(b[i])));
            } else if constexpr (std::invocable<Function, T>) {
                result[i] = to_bits(function(from_bits<T>(a[i])));
            } else {
                result[i] = to_bits(function(from_bits<T>(a[i]), from_bits<T>(b[i]), from_bits<T>(c[i])));
            }
        }
    }
};

/// What floats and both kinds of integer share.
template <class T>
void compare(Op op, const Lanes& lanes) {
    switch (op) {
        case Op::Less: return lanes.each<T>(std::less());
        case Op::LessEqual: return lanes.each<T>(std::less_equal());
        case Op::Equal: return lanes.each<T>(std::equal_to());
        case Op::NotEqual: return lanes.each<T>(std::not_equal_to());
        // Either operand may come out if one is NaN.
        case Op::Min: return lanes.each<T>([](T a, T b) { return a < b || std::isnan(a) ? a : b; });
        case Op::Max: return lanes.each<T>([](T a, T b) { return a > b || std::isnan(a) ? a : b; });
        default: fail("has operation ", static_cast<int>(op), ", which the simulator lacks");
    }
}

void compute_floats(Op op, const Lanes& lanes) {
    switch (op) {
        case Op::Add: return lanes.each<float>(std::plus());
        case Op::Subtract: return lanes.each<float>(std::minus());
        case Op::Multiply: return lanes.each<float>(std::multiplies());
        case Op::Divide:
            return lanes.each<float>([](float a, float b) { return a * from_bits<float>(to_bits(1 / b)); });
        case Op::Negate: return lanes.each<float>(std::negate());
        case Op::Abs: return lanes.each<float>([](float a) { return std::abs(a); });
        case Op::Fma: return lanes.each<float>([](float a, float b, float c) { return a * b + c; });
        case Op::Exp: return lanes.each<float>([](float a) { return std::exp(a); });
        case Op::Exp2: return lanes.each<float>([](float a) { return std::exp2(a); });
        case Op::Log: return lanes.each<float>([](float a) { return a > 0 ? std::log(a) : NAN; });
        case Op::Sqrt: return lanes.each<float>([](float a) { return std::sqrt(a); });
        case Op::Rsqrt: return lanes.each<float>([](float a) { return a > 0 ? 1 / std::sqrt(a) : NAN; });
        case Op::Sin: return lanes.each<float>([](float a) { return std::sin(within_pi(a)); });
        case Op::Cos: return lanes.each<float>([](float a) { return std::cos(within_pi(a)); });
        default: return compare<float>(op, lanes);
    }
}

template <class T>
void compute_integers(Op op, const Lanes& lanes) {
    switch (op) {
        case Op::Add: return lanes.each<uint32_t>(std::plus());
        case Op::Subtract: return lanes.each<uint32_t>(std::minus());
        case Op::Multiply: return lanes.each<uint32_t>(std::multiplies());
        case Op::Negate: return lanes.each<uint32_t>(std::negate());
        case Op::Divide: return lanes.each<T>([](T a, T b) { return b > 0 ? to_bits(a / b) : undefined; });
        case Op::Remainder: return lanes.each<T>([](T a, T b) { return b > 0 ? to_bits(a % b) : undefined; });
        case Op::And:
        case Op::Both: return lanes.each<T>(std::bit_and());
        case Op::Or:
        case Op::Either: return lanes.each<T>(std::bit_or());
        case Op::Xor: return lanes.each<T>(std::bit_xor());
        case Op::Not: return lanes.each<T>(std::bit_not());
        case Op::Opposite: return lanes.each<T>(std::logical_not());
        case Op::ShiftLeft: return lanes.each<T>([](T a, uint32_t b) { return b < 32 ? to_bits(a << b) : undefined; });
        case Op::ShiftRight: return lanes.each<T>([](T a, uint32_t b) { return b < 32 ? to_bits(a >> b) : undefined; });
        case Op::Convert: return lanes.each<T>([](T a) { return static_cast<float>(a); });
        case Op::Dot4: return lanes.each<uint32_t>(dot4);
        default: return compare<T>(op, lanes);
    }
}

void compute_halves(Op op, const Liberties& liberties, const Lanes& lanes) {
    const Liberties rounding{.flushes_halves = liberties.flushes_halves};
    const auto multiply_add = [&](uint32_t a, uint32_t b, uint32_t c) {
        const auto half = [&](int shift) {
            const auto value = [&](uint32_t word) { return half_value(word >> shift, liberties); };
            return half_bits(value(a) * value(b) + value(c), rounding) << shift;
        };
        return half(0) | half(16);
    };
    constexpr uint32_t ones = 0x3c003c00;
    if (op == Op::Fma) return lanes.each<uint32_t>(multiply_add);
    if (op == Op::Add) return lanes.each<uint32_t>([&](uint32_t a, uint32_t b) { return multiply_add(a, ones, b); });
    require(op == Op::Multiply, "has an operation on halves that the simulator lacks");
    lanes.each<uint32_t>([&](uint32_t a, uint32_t b) { return multiply_add(a, b, 0); });
}

}  // namespace

uint32_t half_bits(float value, const Liberties& liberties) {
    const uint16_t nearest = to_f16(value);
    const uint32_t bits =
        nearest - (liberties.truncates_halves && std::abs(from_f16(nearest)) > std::abs(value) ? 1 : 0);
    return liberties.flushes_halves && (bits & 0x7C00) == 0 ? bits & 0x8000 : bits;
}

float half_value(uint32_t bits, const Liberties& liberties) {
    return liberties.flushes_halves && (bits & 0x7C00) == 0 ? 0 : from_f16(static_cast<uint16_t>(bits));
}

void compute(const lang::Instruction& instruction, Kind input, const Liberties& liberties,
             const std::array<const uint32_t*, 4>& operands, std::span<uint32_t> result) {
    const Lanes lanes{operands, result};
    switch (instruction.op) {
        case Op::FloatBits:
        case Op::BitsFloat:
        case Op::Reinterpret:
        case Op::Half2Bits:
        case Op::BitsHalf2: return lanes.each<uint32_t>(std::identity());
        case Op::Select: return lanes.each<uint32_t>([](uint32_t a, uint32_t b, uint32_t c) { return a != 0 ? b : c; });
        case Op::LowHalf: return lanes.each<uint32_t>([&](uint32_t a) { return half_value(a, liberties); });
        case Op::HighHalf: return lanes.each<uint32_t>([&](uint32_t a) { return half_value(a >> 16, liberties); });
        case Op::PackHalves:
            return lanes.each<float>(
                [&](float low, float high) { return half_bits(low, liberties) | half_bits(high, liberties) << 16; });
        default: break;
    }
    switch (input) {
        case Kind::Bool:
        case Kind::U32: return compute_integers<uint32_t>(instruction.op, lanes);
        case Kind::I32: return compute_integers<int32_t>(instruction.op, lanes);
        case Kind::Half2: return compute_halves(instruction.op, liberties, lanes);
        default: return compute_floats(instruction.op, lanes);
    }
}

}  // namespace millrace::simulator
