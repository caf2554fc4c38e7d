// The mirror of packing.cpp, for the rare reader who wants a weight back from the GPU. It need not be fast.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/half.h"
#include "kernels/gpu/layout.h"
#include "quant/pack.h"

namespace millrace::gpu {
namespace {

class RowReader {
public:
    RowReader(const WeightLayout& layout, const std::byte* tile, int row)
        : tile_(tile), row_(row), origin_(layout.low.start) {}

    /// Of the row's stream.
    uint32_t word(const Plane& plane, int index) const {
        const int place = plane.by_vec4() ? (index / 4 * tile_rows + row_) * 4 + index % 4 : index * tile_rows + row_;
        uint32_t value = 0;
        std::memcpy(&value, tile_ + 4 * (plane.start - origin_ + place), 4);
        return value;
    }

    uint32_t field(const Plane& plane, int group) const {
        if (plane.bits == 0) return 0;
        const int bit = group / plane.groups * plane.bits;
        return word(plane, bit / 32) >> bit % 32 & UINT32_MAX >> (32 - plane.bits);
    }

    /// The `bits` of a weight's code that lie in this plane.
    uint32_t code(const Plane& plane, int bits, int group, int weight) const {
        if (bits == 0) return 0;
        const int quad = weight / 4, per_word = 8 / bits;
        return word(plane, group * bits + quad / per_word) >> (weight % 4 * 8 + quad % per_word * bits) &
               ((1U << bits) - 1);
    }

private:
    const std::byte* tile_;
    int row_;
    int origin_;
};

void read_group(const WeightLayout& layout, const RowReader& row, int group, quant::Codes& codes) {
    const int g = group % 8;
    for (int i = 0; i < group_size; ++i) {
        const uint32_t high = row.code(layout.high, layout.high_bits, group, i) << layout.low_bits;
        codes.codes[g * group_size + i] =
            (row.code(layout.low, layout.low_bits, group, i) | high) ^ layout.scheme->zero;
    }
    for (int span = 0; span < 2; ++span) {
        const uint32_t byte = row.field(layout.scales, group) >> (layout.scales.bits == 16 ? 8 * span : 0) & 255;
        const bool has_six_bits = layout.mins.bits > 0;
        codes.scales[2 * g + span] = static_cast<int8_t>(byte & (has_six_bits              ? 63
                                                                 : layout.scheme->has_mins ? 15
                                                                                           : 255));
        codes.mins[2 * g + span] = has_six_bits ? byte >> 6 << 4 | row.field(layout.mins, group) : byte >> 4;
    }
    const uint32_t factors = row.field(layout.factors, group);
    const int block = g / layout.factors.groups;
    codes.factor[block] = layout.factors.bits != 8
                              ? from_f16(factors)
                              : std::ldexp(1.0F, factors == 0 ? -128 : static_cast<int>(factors) - 127);
    codes.min_factor[block] = from_f16(factors >> 16);
}

void unpack_quantized(const WeightLayout& layout, const RowReader& row, std::byte* blocks) {
    for (int first = 0; first < layout.groups; first += 8, blocks += bytes_of(layout.type, 256)) {
        const int count = std::min(8, layout.groups - first);
        if (layout.scheme->grid == nullptr) {
            quant::Codes codes{};
            for (int g = 0; g < count; ++g) read_group(layout, row, first + g, codes);
            quant::pack(layout.type, codes, count * group_size, blocks);
            continue;
        }
        std::array<quant::GridGroup, 8> groups;
        for (int g = 0; g < count; ++g) {
            groups[g] = {.high = row.field(layout.high, first + g), .scales = row.field(layout.scales, first + g)};
            for (int word = 0; word < layout.low_bits; ++word)
                groups[g].words[word] = row.word(layout.low, (first + g) * layout.low_bits + word);
        }
        quant::pack_grid(layout.type, groups, row.field(layout.factors, first), blocks);
    }
}

}  // namespace

void unpack_tile(Type type, int columns, const std::byte* tile, int row_count, std::byte* rows) {
    const WeightLayout layout(type, columns);
    const auto row_bytes = static_cast<int>(bytes_of(type, columns));
    for (int r = 0; r < row_count; ++r, rows += row_bytes) {
        const RowReader row(layout, tile, r);
        if (layout.scheme != nullptr) unpack_quantized(layout, row, rows);
        for (int byte = 0; layout.scheme == nullptr && byte < row_bytes; byte += 4) {
            const uint32_t word = row.word(layout.low, byte / 4);
            std::memcpy(rows + byte, &word, std::min(4, row_bytes - byte));
        }
    }
}

}  // namespace millrace::gpu
