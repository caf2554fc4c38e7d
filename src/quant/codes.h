#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "quant/type.h"

namespace millrace::quant {

/// A codebook. Each `width` adjacent weights take the low three bits of their codes from one of its points.
struct Grid {
    /// Byte i has weight i's bits in its low half, and weight i + 4's in its high half.
    std::span<const uint32_t> points;
    int width;      ///< 4 or 8
    int high_bits;  ///< of an index, beyond its low 8
    /// Each weight has its own bit 3, which is its sign. Otherwise a point's weights share the top bit of its index.
    bool signs;

    /// The low three bits of the code of a point's weight.
    uint32_t digit(size_t point, int weight) const { return points[point] >> (weight % 4 * 8 + weight / 4 * 4) & 7; }
};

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
    const int8_t* table;  ///< 16 values for 4-bit codes, or null
    int scale_span;       ///< weights that share a scale and a min: 16 or 32
    bool has_mins;
    const Grid* grid = nullptr;  ///< of IQ1, IQ2 and IQ3, whose scales are odd and under 32
    bool float_scales = false;   ///< NVFP4's are the bits of E4M3 numbers with no sign, and its factors are 1

    float scale_value(int8_t scale) const;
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
    std::array<uint16_t, 64> points;  ///< with a grid: the index of each
};

/// 32 weights of a type that has a grid, as the back ends hold them: about as small as in the file.
struct GridGroup {
    /// The low byte of each point's index, and then, if the grid has them, a word of signs.
    std::array<uint32_t, 3> words{};
    uint32_t high = 0;    ///< the rest of each index
    uint32_t scales = 0;  ///< four bits for each span: its scale halved

    /// Byte i of the signs has that of weight 4 * quad + i in this bit.
    static constexpr int sign_bit(int quad) { return quad % 2 * 4 + quad / 2; }
};

/// How much of a GridGroup a type uses.
struct GridFields {
    GridFields() = default;
    explicit GridFields(const Scheme& scheme);

    int words = 0;
    int high_bits = 0;
    int scale_bits = 0;
};

GridGroup grid_group(const Scheme& scheme, const Codes& codes, int group);
/// `factor` includes the unit. Bits above those that the type uses are ignored.
void expand_grid_group(const Scheme& scheme, const GridGroup& fields, float factor, float* out);

/// Reads `count` weights, a whole number of blocks and at most 256. Fast enough to pass a whole model through at load.
void unpack(Type type, const std::byte* blocks, int count, Codes& out);

/// Expands `count` elements, a whole number of blocks, of any weight type.
void dequantize(Type type, const std::byte* blocks, int64_t count, float* out);

}  // namespace millrace::quant
