#pragma once

#include <bit>
#include <concepts>

#include "lang/program.h"

namespace millrace::lang {

template <Kind K>
class Value;

using Bool = Value<Kind::Bool>;
using U32 = Value<Kind::U32>;
using I32 = Value<Kind::I32>;
using F32 = Value<Kind::F32>;
using Half2 = Value<Kind::Half2>;  ///< needs Capabilities::f16; it has only +, * and fma
using UVec4 = Value<Kind::UVec4>;  ///< four words
/// The operands and the sum of a cooperative-matrix matmul, in the shape that the capabilities name.
using MatrixA = Value<Kind::MatrixA>;
using MatrixB = Value<Kind::MatrixB>;
using MatrixSum = Value<Kind::MatrixSum>;

template <class Result, class... Operands>
Result apply(Op op, const Operands&... operands) {
    return Result::of(emit(op, Result::kind, {operands.number()...}));
}

/// Something that a kernel has computed. It cannot be assigned to, and does not convert to `bool`.
template <Kind K>
class Value {
    static constexpr bool whole = K == Kind::U32 || K == Kind::I32;

public:
    static constexpr Kind kind = K;

    template <std::integral T>
        requires whole
    Value(T literal) : number_(emit(Op::Literal, K, {}, static_cast<uint32_t>(literal))) {}

    template <std::same_as<float> T>
        requires(K == Kind::F32 || K == Kind::MatrixSum)
    Value(T literal) : number_(emit(Op::Literal, K, {}, std::bit_cast<uint32_t>(literal))) {}

    static Value of(int number) { return Value(number, nullptr); }
    int number() const { return number_; }

    Value<Kind::U32> operator[](int component) const
        requires(K == Kind::UVec4)
    {
        return Value<Kind::U32>::of(emit(Op::Component, Kind::U32, {number_}, component));
    }

    // clang-format off
    friend Value operator+(Value a, Value b) { return apply<Value>(Op::Add, a, b); }
    friend Value operator-(Value a, Value b) { return apply<Value>(Op::Subtract, a, b); }
    friend Value operator*(Value a, Value b) { return apply<Value>(Op::Multiply, a, b); }
    friend Value operator/(Value a, Value b) { return apply<Value>(Op::Divide, a, b); }
    friend Value operator%(Value a, Value b) requires(K == Kind::U32) { return apply<Value>(Op::Remainder, a, b); }
    friend Value operator-(Value a) requires(K != Kind::U32) { return apply<Value>(Op::Negate, a); }
    friend Value operator&(Value a, Value b) requires whole { return apply<Value>(Op::And, a, b); }
    friend Value operator|(Value a, Value b) requires whole { return apply<Value>(Op::Or, a, b); }
    friend Value operator^(Value a, Value b) requires whole { return apply<Value>(Op::Xor, a, b); }
    friend Value operator~(Value a) requires whole { return apply<Value>(Op::Not, a); }
    friend Value operator<<(Value a, const U32& b) requires whole { return apply<Value>(Op::ShiftLeft, a, b); }
    friend Value operator>>(Value a, const U32& b) requires whole { return apply<Value>(Op::ShiftRight, a, b); }
    friend auto operator<(Value a, Value b) { return a.compare(Op::Less, b); }
    friend auto operator>(Value a, Value b) { return b.compare(Op::Less, a); }
    friend auto operator<=(Value a, Value b) { return a.compare(Op::LessEqual, b); }
    friend auto operator>=(Value a, Value b) { return b.compare(Op::LessEqual, a); }
    friend auto operator==(Value a, Value b) { return a.compare(Op::Equal, b); }
    friend auto operator!=(Value a, Value b) { return a.compare(Op::NotEqual, b); }
    friend Value operator&&(Value a, Value b) requires(K == Kind::Bool) { return apply<Value>(Op::Both, a, b); }
    friend Value operator||(Value a, Value b) requires(K == Kind::Bool) { return apply<Value>(Op::Either, a, b); }
    friend Value operator!(Value a) requires(K == Kind::Bool) { return apply<Value>(Op::Opposite, a); }
    friend Value min(Value a, Value b) { return apply<Value>(Op::Min, a, b); }
    friend Value max(Value a, Value b) { return apply<Value>(Op::Max, a, b); }
    friend Value fma(Value a, Value b, Value c) { return apply<Value>(Op::Fma, a, b, c); }
    friend Value select(const Bool& holds, Value yes, Value no) { return apply<Value>(Op::Select, holds, yes, no); }
    // clang-format on

private:
    Value(int number, std::nullptr_t) : number_(number) {}
    Bool compare(Op op, Value other) const { return apply<Bool>(op, *this, other); }

    const int number_;
};

inline F32 abs(F32 x) { return apply<F32>(Op::Abs, x); }
inline F32 exp(F32 x) { return apply<F32>(Op::Exp, x); }
inline F32 exp2(F32 x) { return apply<F32>(Op::Exp2, x); }
inline F32 log(F32 x) { return apply<F32>(Op::Log, x); }
inline F32 sqrt(F32 x) { return apply<F32>(Op::Sqrt, x); }
inline F32 rsqrt(F32 x) { return apply<F32>(Op::Rsqrt, x); }
/// Vulkan promises accuracy only from -pi to pi.
inline F32 sin(F32 x) { return apply<F32>(Op::Sin, x); }
inline F32 cos(F32 x) { return apply<F32>(Op::Cos, x); }

inline F32 to_float(I32 x) { return apply<F32>(Op::Convert, x); }
inline F32 to_float(U32 x) { return apply<F32>(Op::Convert, x); }
inline U32 bits_of(F32 x) { return apply<U32>(Op::FloatBits, x); }
inline U32 bits_of(I32 x) { return apply<U32>(Op::Reinterpret, x); }
inline U32 bits_of(Half2 x) { return apply<U32>(Op::Half2Bits, x); }
inline F32 as_float(U32 bits) { return apply<F32>(Op::BitsFloat, bits); }
inline I32 as_signed(U32 bits) { return apply<I32>(Op::Reinterpret, bits); }
inline Half2 as_half2(U32 bits) { return apply<Half2>(Op::BitsHalf2, bits); }

/// Halves in words, on every device. Values to pack must be within f16's range.
inline F32 low_half(U32 word) { return apply<F32>(Op::LowHalf, word); }
inline F32 high_half(U32 word) { return apply<F32>(Op::HighHalf, word); }
inline U32 pack_halves(F32 low, F32 high) { return apply<U32>(Op::PackHalves, low, high); }

inline UVec4 make_vec4(U32 x, U32 y, U32 z, U32 w) { return apply<UVec4>(Op::MakeVec4, x, y, z, w); }

/// sum + the dot product of two words of four signed bytes, on every device.
inline I32 dot4(U32 a, U32 b, I32 sum) { return apply<I32>(Op::Dot4, a, b, sum); }

inline MatrixSum multiply_add(MatrixA a, MatrixB b, MatrixSum sum) {
    return apply<MatrixSum>(Op::MatrixMultiplyAdd, a, b, sum);
}

/// A variable. It cannot be copied; using it as a value takes what it holds at that point.
template <class T>
class Var {
public:
    Var(const char* name, T first) : declaration_(emit(Op::Declare, T::kind, {first.number()}, 0, name)) {}
    Var(Var&&) noexcept = default;
    Var(const Var&) = delete;
    Var& operator=(const Var&) = delete;
    ~Var() = default;

    T get() const { return T::of(emit(Op::Read, T::kind, {}, declaration_)); }
    operator T() const { return get(); }

    Var& operator=(T value) {
        emit(Op::Assign, Kind::None, {value.number()}, declaration_);
        return *this;
    }
    Var& operator+=(T value) { return *this = get() + value; }
    Var& operator*=(T value) { return *this = get() * value; }

private:
    int declaration_;
};

}  // namespace millrace::lang
