#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "quant/type.h"

namespace millrace::quant {

/// What a quantised type holds, apart from how a file packs it. For weight i, with b = i / info(type).block and
/// s = i / 16:
///
///     weight = factor[b] * scales[s] * value(codes[i]) - min_factor[b] * mins[s]
///
/// where value(c) is table[c] if there is a table, and c - zero if not. Back ends repack from this form, so the
/// file's bit layout is known in one place.
struct Scheme {
    int code_bits;        ///< 2, 3, 4, 5, 6 or 8
    int zero;             ///< 0 for types with mins or a table, else 1 << (code_bits - 1)
    const int8_t* table;  ///< 16 values for 4-bit codes (IQ4_NL, IQ4_XS, MXFP4, IQ3_S, IQ3_XXS), or null
    int scale_span;       ///< weights that share a scale and a min: 16 or 32
    bool has_mins;
};

const Scheme& scheme(Type type);

/// Up to 256 weights. Types with blocks of 32 have all scales and mins 1. Scales of Q4_K and Q5_K and their mins are
/// under 64, and those of Q2_K under 16. Factors are exact in f16, but for MXFP4's, which are powers of two.
/// Constant multipliers, such as IQ3_XXS's 1/4, are in `unit`, by which the first term is multiplied.
struct Codes {
    std::array<uint8_t, 256> codes;
    std::array<int8_t, 16> scales;
    std::array<uint8_t, 16> mins;
    std::array<float, 8> factor;
    std::array<float, 8> min_factor;
    float unit;
};

/// Reads `count` weights, a whole number of blocks and at most 256. Fast enough to pass a whole model through at load.
void unpack(Type type, const std::byte* blocks, int count, Codes& out);

/// Expands `count` elements, a whole number of blocks, of any weight type.
void dequantize(Type type, const std::byte* blocks, int64_t count, float* out);

}  // namespace millrace::quant
