#include "lang/spirv/arithmetic.h"

#include <spirv/unified1/GLSL.std.450.h>

#include <optional>

#include "base/error.h"

namespace millrace::lang::spirv {
namespace {

template <class Choice>
Choice by_kind(Kind kind, Choice for_unsigned, Choice for_signed, Choice for_floats) {
    return kind == Kind::U32 || kind == Kind::UVec4 ? for_unsigned : kind == Kind::I32 ? for_signed : for_floats;
}

/// The one instruction that does `op` to operands of this kind, if there is one.
std::optional<spv::Op> instruction_for(Op op, Kind kind) {
    using enum spv::Op;
    using enum Op;
    switch (op) {
        case Add: return by_kind(kind, OpIAdd, OpIAdd, OpFAdd);
        case Subtract: return by_kind(kind, OpISub, OpISub, OpFSub);
        case Multiply: return by_kind(kind, OpIMul, OpIMul, OpFMul);
        case Divide: return by_kind(kind, OpUDiv, OpSDiv, OpFDiv);
        case Remainder: return OpUMod;
        case Negate: return by_kind(kind, OpSNegate, OpSNegate, OpFNegate);
        case And: return OpBitwiseAnd;
        case Or: return OpBitwiseOr;
        case Xor: return OpBitwiseXor;
        case Not: return OpNot;
        case ShiftLeft: return OpShiftLeftLogical;
        case ShiftRight: return kind == Kind::I32 ? OpShiftRightArithmetic : OpShiftRightLogical;
        case Less: return by_kind(kind, OpULessThan, OpSLessThan, OpFOrdLessThan);
        case LessEqual: return by_kind(kind, OpULessThanEqual, OpSLessThanEqual, OpFOrdLessThanEqual);
        case Equal: return kind == Kind::Bool ? OpLogicalEqual : by_kind(kind, OpIEqual, OpIEqual, OpFOrdEqual);
        case NotEqual:
            return kind == Kind::Bool ? OpLogicalNotEqual : by_kind(kind, OpINotEqual, OpINotEqual, OpFUnordNotEqual);
        case Both: return OpLogicalAnd;
        case Either: return OpLogicalOr;
        case Opposite: return OpLogicalNot;
        case Select: return OpSelect;
        case Convert: return kind == Kind::I32 ? OpConvertSToF : OpConvertUToF;
        case FloatBits:
        case BitsFloat:
        case Reinterpret:
        case Half2Bits:
        case BitsHalf2: return OpBitcast;
        case MakeVec4: return OpCompositeConstruct;
        case MatrixMultiplyAdd: return OpCooperativeMatrixMulAddKHR;
        default: return std::nullopt;
    }
}

GLSLstd450 function_for(Op op, Kind kind) {
    switch (op) {
        case Op::Min: return by_kind(kind, GLSLstd450UMin, GLSLstd450SMin, GLSLstd450FMin);
        case Op::Max: return by_kind(kind, GLSLstd450UMax, GLSLstd450SMax, GLSLstd450FMax);
        case Op::Abs: return GLSLstd450FAbs;
        case Op::Fma: return GLSLstd450Fma;
        case Op::Exp: return GLSLstd450Exp;
        case Op::Exp2: return GLSLstd450Exp2;
        case Op::Log: return GLSLstd450Log;
        case Op::Sqrt: return GLSLstd450Sqrt;
        case Op::Rsqrt: return GLSLstd450InverseSqrt;
        case Op::Sin: return GLSLstd450Sin;
        case Op::Cos: return GLSLstd450Cos;
        default: fail("SPIR-V lacks operation ", static_cast<int>(op), " of the kernel language");
    }
}

bool is_contractible(const Instruction& instruction) {
    const Op op = instruction.op;
    return (instruction.kind == Kind::F32 || instruction.kind == Kind::Half2) &&
           (op == Op::Add || op == Op::Subtract || op == Op::Multiply || op == Op::Divide || op == Op::Fma);
}

}  // namespace

Id Arithmetic::half() {
    builder_.need(spv::CapabilityFloat16);
    return builder_.type(spv::OpTypeFloat, {16});
}

Id Arithmetic::matrix(Id element, int rows, int columns, spv::CooperativeMatrixUse use) {
    return builder_.type(spv::OpTypeCooperativeMatrixKHR,
                         {element, word(spv::ScopeSubgroup), word(rows), word(columns), word(use)});
}

Id Arithmetic::type(Kind kind) {
    switch (kind) {
        case Kind::Bool: return builder_.type(spv::OpTypeBool);
        case Kind::U32: return builder_.type(spv::OpTypeInt, {32, 0});
        case Kind::I32: return builder_.type(spv::OpTypeInt, {32, 1});
        case Kind::F32: return builder_.type(spv::OpTypeFloat, {32});
        case Kind::Half2: return builder_.type(spv::OpTypeVector, {half(), 2});
        case Kind::UVec4: return builder_.type(spv::OpTypeVector, {type(Kind::U32), 4});
        default: break;
    }
    const auto [m, n, k] = outline_.uses_fragments() ? fragment_shape : outline_.capabilities.matrix.value();
    if (kind == Kind::MatrixA) return matrix(half(), m, k, spv::CooperativeMatrixUseMatrixAKHR);
    if (kind == Kind::MatrixB) return matrix(half(), k, n, spv::CooperativeMatrixUseMatrixBKHR);
    return matrix(type(Kind::F32), m, n, spv::CooperativeMatrixUseMatrixAccumulatorKHR);
}

Id Arithmetic::literal(Kind kind, uint32_t bits) {
    if (kind != Kind::MatrixSum) return builder_.constant(spv::OpConstant, type(kind), {bits});
    return builder_.constant(spv::OpConstantComposite, type(kind), {literal(Kind::F32, bits)});
}

Id Arithmetic::dot(Id a, Id b) {
    const Id integer = type(Kind::I32);
    if (outline_.capabilities.dot) {
        builder_.need(spv::CapabilityDotProduct, "SPV_KHR_integer_dot_product");
        builder_.need(spv::CapabilityDotProductInput4x8BitPacked);
        return builder_.value(spv::OpSDot, integer, {a, b, spv::PackedVectorFormatPackedVectorFormat4x8Bit});
    }
    const auto byte = [&](Id packed, uint32_t index) {
        const Id whole = builder_.value(spv::OpBitcast, integer, {packed});
        return builder_.value(spv::OpBitFieldSExtract, integer, {whole, word(8 * index), word(8)});
    };
    Id sum = literal(Kind::I32, 0);
    for (uint32_t i = 0; i < 4; ++i) {
        const Id product = builder_.value(spv::OpIMul, integer, {byte(a, i), byte(b, i)});
        sum = builder_.value(spv::OpIAdd, integer, {sum, product});
    }
    return sum;
}

/// Each lane's elements of the three matrices come from its words, and the sum's go back to them.
Id Arithmetic::multiply_fragments(const Operands& operands, bool in_halves) {
    const auto words_of = [&](Id vector, uint32_t count) {
        Operands words(count);
        for (uint32_t i = 0; i < count; ++i) words[i] = on_words(spv::OpCompositeExtract, {vector, i});
        return words;
    };
    const auto filled = [&](Id matrix_type, const Operands& words, bool of_halves) {
        Id matrix = builder_.constant(spv::OpConstantNull, matrix_type, {});
        uint32_t index = 0;
        const auto insert = [&](Id element) {
            matrix = builder_.value(spv::OpCompositeInsert, matrix_type, {element, matrix, index++});
        };
        for (const Id bits : words) {
            if (!of_halves) {
                insert(builder_.value(spv::OpBitcast, type(Kind::F32), {bits}));
                continue;
            }
            const Id pair = builder_.value(spv::OpBitcast, type(Kind::Half2), {bits});
            for (const uint32_t i : {0, 1}) insert(builder_.value(spv::OpCompositeExtract, half(), {pair, i}));
        }
        return matrix;
    };
    const Id element = in_halves ? half() : type(Kind::F32);
    const Id sum_type =
        matrix(element, fragment_shape.m, fragment_shape.n, spv::CooperativeMatrixUseMatrixAccumulatorKHR);
    const uint32_t count = in_halves ? 2 : 4;
    const Id sum = builder_.value(spv::OpCooperativeMatrixMulAddKHR, sum_type,
                                  {filled(type(Kind::MatrixA), words_of(operands[0], 4), true),
                                   filled(type(Kind::MatrixB), {operands[1], operands[2]}, true),
                                   filled(sum_type, words_of(operands[3], count), in_halves)});
    const auto at = [&](uint32_t i) { return builder_.value(spv::OpCompositeExtract, element, {sum, i}); };
    Operands words(4, word(0));
    for (uint32_t i = 0; i < count; ++i) {
        const Id bits = in_halves
                            ? builder_.value(spv::OpCompositeConstruct, type(Kind::Half2), {at(2 * i), at(2 * i + 1)})
                            : at(i);
        words[i] = on_words(spv::OpBitcast, {bits});
    }
    return builder_.value(spv::OpCompositeConstruct, type(Kind::UVec4), words);
}

Id Arithmetic::apply(const Instruction& instruction, Kind first, const Operands& operands) {
    const Op op = instruction.op;
    const Id result = type(instruction.kind);
    const auto two_floats = [&] { return builder_.type(spv::OpTypeVector, {type(Kind::F32), 2}); };
    switch (op) {
        case Op::LowHalf:
        case Op::HighHalf: {
            const Id pair = builder_.call(GLSLstd450UnpackHalf2x16, two_floats(), operands);
            return builder_.value(spv::OpCompositeExtract, result, {pair, op == Op::HighHalf ? 1U : 0U});
        }
        case Op::PackHalves:
            return builder_.call(GLSLstd450PackHalf2x16, result,
                                 {builder_.value(spv::OpCompositeConstruct, two_floats(), operands)});
        case Op::Dot4: return builder_.value(spv::OpIAdd, result, {dot(operands[0], operands[1]), operands[2]});
        case Op::Component: return on_words(spv::OpCompositeExtract, {operands[0], instruction.detail});
        case Op::MatrixLength: return on_words(spv::OpCooperativeMatrixLengthKHR, {type(first)});
        case Op::FragmentMultiplyAdd: return multiply_fragments(operands, false);
        case Op::FragmentMultiplyAddHalves: return multiply_fragments(operands, true);
        default: break;
    }
    const auto single = instruction_for(op, first);
    const Id value =
        single ? builder_.value(*single, result, operands) : builder_.call(function_for(op, first), result, operands);
    if (outline_.signature.precise && is_contractible(instruction))
        builder_.decorate(value, spv::DecorationNoContraction);
    return value;
}

}  // namespace millrace::lang::spirv
