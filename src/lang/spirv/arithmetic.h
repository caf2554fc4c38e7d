#pragma once

#include "lang/outline.h"
#include "lang/spirv/builder.h"

namespace millrace::lang::spirv {

/// The kernel language's types, literals and pure operations.
class Arithmetic {
public:
    Arithmetic(Builder& builder, const Outline& outline) : builder_(builder), outline_(outline) {}

    Id type(Kind kind);
    Id word(uint32_t value) { return literal(Kind::U32, value); }
    Id literal(Kind kind, uint32_t bits);
    /// `first` is the kind of the first operand.
    Id apply(const Instruction& instruction, Kind first, const Operands& operands);
    /// Of an operation whose result is a word.
    Id on_words(spv::Op op, const Operands& operands) { return builder_.value(op, type(Kind::U32), operands); }

private:
    Id half();
    Id matrix(Id element, int rows, int columns, spv::CooperativeMatrixUse use);
    Id dot(Id a, Id b);
    Id multiply_fragments(const Operands& operands, bool in_halves);

    Builder& builder_;
    const Outline& outline_;
};

}  // namespace millrace::lang::spirv
