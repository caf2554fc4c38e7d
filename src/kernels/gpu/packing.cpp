#include "kernels/gpu/packing.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/half.h"
#include "base/numbers.h"
#include "kernels/gpu/layout.h"

namespace millrace::gpu {
namespace {

/// One row of a tile that starts out as zeros.
class RowWriter {
public:
    RowWriter(const WeightLayout& layout, std::byte* tile, int row)
        : tile_(tile), row_(row), origin_(layout.low.start) {}

    void put_vec4(const Plane& plane, int vec4, const void* bytes) const {
        std::memcpy(tile_ + 4 * (plane.start - origin_ + (vec4 * tile_rows + row_) * 4), bytes, 16);
    }

    void put_word(const Plane& plane, int word, uint32_t value) const { std::memcpy(at(plane, word), &value, 4); }

    void put_field(const Plane& plane, int entry, uint32_t value) const {
        const int bit = entry * plane.bits;
        uint32_t word = 0;
        std::memcpy(&word, at(plane, bit / 32), 4);
        put_word(plane, bit / 32, word | value << bit % 32);
    }

private:
    std::byte* at(const Plane& plane, int word) const {
        return tile_ + 4 * (plane.start - origin_ + word * tile_rows + row_);
    }

    std::byte* tile_;
    int row_;
    int origin_;
};

using GroupCodes = std::array<uint32_t, 8>;

template <int Bits>
void put_bits(const RowWriter& row, const Plane& plane, int group, const GroupCodes& codes, int skipped) {
    constexpr int per_word = 8 / Bits;
    constexpr uint32_t mask = ((1U << Bits) - 1) * 0x01010101U;
    std::array<uint32_t, Bits> words{};
    for (int w = 0; w < 8; ++w) words[w / per_word] |= (codes[w] >> skipped & mask) << (w % per_word * Bits);
    if constexpr (Bits >= 4) {
        for (int q = 0; q < Bits / 4; ++q) row.put_vec4(plane, group * (Bits / 4) + q, &words[4 * q]);
    } else {
        for (int w = 0; w < Bits; ++w) row.put_word(plane, group * Bits + w, words[w]);
    }
}

void put_codes(const WeightLayout& layout, const RowWriter& row, int group, const uint8_t* bytes) {
    GroupCodes codes;
    std::memcpy(codes.data(), bytes, group_size);
    for (uint32_t& word : codes) word ^= layout.scheme->zero * 0x01010101U;
    switch (layout.low_bits) {
        case 8: put_bits<8>(row, layout.low, group, codes, 0); break;
        case 4: put_bits<4>(row, layout.low, group, codes, 0); break;
        default: put_bits<2>(row, layout.low, group, codes, 0);
    }
    if (layout.high_bits == 1) put_bits<1>(row, layout.high, group, codes, layout.low_bits);
    if (layout.high_bits == 2) put_bits<2>(row, layout.high, group, codes, layout.low_bits);
}

void put_scales(const WeightLayout& layout, const RowWriter& row, int group, const quant::Codes& codes, int first) {
    const auto byte = [&](int i) -> uint32_t {
        const auto scale = static_cast<uint8_t>(codes.scales[i]);
        if (!layout.scheme->has_mins) return scale;
        return layout.mins.bits > 0 ? scale | codes.mins[i] >> 4 << 6 : scale | codes.mins[i] << 4;
    };
    row.put_field(layout.scales, group, layout.scales.bits == 16 ? byte(first) | byte(first + 1) << 8 : byte(first));
    if (layout.mins.bits > 0) row.put_field(layout.mins, group, codes.mins[first] & 15U);
}

void put_grid_group(const WeightLayout& layout, const RowWriter& row, int group, const quant::GridGroup& fields) {
    for (int word = 0; word < layout.low_bits; ++word)
        row.put_word(layout.low, group * layout.low_bits + word, fields.words[word]);
    if (layout.high.bits > 0) row.put_field(layout.high, group, fields.high);
    row.put_field(layout.scales, group, fields.scales);
}

uint32_t factor_field(const WeightLayout& layout, const quant::Codes& codes, int block) {
    if (layout.factors.bits == 8) return std::bit_cast<uint32_t>(codes.factor[block]) >> 23;
    const uint32_t factor = to_f16(codes.factor[block]);
    return layout.scheme->has_mins ? factor | static_cast<uint32_t>(to_f16(codes.min_factor[block])) << 16 : factor;
}

void pack_quantized(const WeightLayout& layout, const RowWriter& row, const std::byte* blocks) {
    quant::Codes codes;
    const size_t chunk_bytes = bytes_of(layout.type, 256);
    for (int first = 0; first < layout.groups; first += 8, blocks += chunk_bytes) {
        const int count = std::min(8, layout.groups - first);
        quant::unpack(layout.type, blocks, count * group_size, codes);
        for (int g = 0; g < count; ++g) {
            if (layout.scheme->grid != nullptr) {
                put_grid_group(layout, row, first + g, quant::grid_group(*layout.scheme, codes, g));
                continue;
            }
            put_codes(layout, row, first + g, &codes.codes[g * group_size]);
            if (layout.scales.bits > 0) put_scales(layout, row, first + g, codes, 2 * g);
        }
        const int sharing = layout.factors.groups;
        for (int block = 0; layout.factors.bits > 0 && block < count / sharing; ++block) {
            row.put_field(layout.factors, first / sharing + block, factor_field(layout, codes, block));
        }
    }
}

void pack_floats(const WeightLayout& layout, const RowWriter& row, const std::byte* values, int bytes) {
    for (int vec4 = 0; vec4 < bytes / 16; ++vec4) row.put_vec4(layout.low, vec4, values + 16 * vec4);
    if (bytes % 16 == 0) return;
    std::array<std::byte, 16> last{};
    std::memcpy(last.data(), values + bytes / 16 * 16, bytes % 16);
    row.put_vec4(layout.low, bytes / 16, last.data());
}

}  // namespace

WeightLayout::WeightLayout(Type type, int columns) : type(type), groups(divide_up(columns, group_size)) {
    if (is_quantized(type)) {
        scheme = &quant::scheme(type);
        low_bits = static_cast<int>(std::bit_floor(static_cast<unsigned>(scheme->code_bits)));
        high_bits = scheme->code_bits - low_bits;
        factors = {.bits = type == Type::MXFP4 ? 8
                           : scheme->has_mins  ? 32
                                               : 16,
                   .groups = info(type).block / group_size};
        if (factors.groups > 1) scales.bits = 8 * group_size / scheme->scale_span;
        if (scales.bits == 8 && scheme->has_mins) mins.bits = 4;
        if (scheme->float_scales) factors.bits = 0;
    } else {
        low_bits = 8 * info(type).bytes;
    }
    low.bits = low_bits * group_size;
    high.bits = high_bits * group_size;
    if (scheme != nullptr && scheme->grid != nullptr) {
        const quant::GridFields fields(*scheme);
        low_bits = fields.words;
        low.bits = 32 * fields.words;
        high.bits = fields.high_bits;
        scales.bits = fields.scale_bits;
    }
    const auto origin = static_cast<int>(codebook_bytes(type) / 4);
    for (Plane* plane : {&low, &high, &scales, &mins, &factors}) {
        plane->start = origin + tile_words;
        tile_words += divide_up(groups / plane->groups * plane->bits, 32) * tile_rows;
    }
}

size_t codebook_bytes(Type type) {
    const quant::Grid* grid = is_quantized(type) ? quant::scheme(type).grid : nullptr;
    return grid != nullptr ? grid->points.size_bytes() : 0;
}

std::vector<uint32_t> codebook(Type type) {
    if (codebook_bytes(type) == 0) return {};
    const quant::Scheme& scheme = quant::scheme(type);
    const quant::Grid& grid = *scheme.grid;
    const auto stored = [&](uint32_t digit) -> uint32_t {
        if (grid.width == 4) return static_cast<uint8_t>(scheme.table[digit]);
        return grid.signs ? iq2_digits[digit] : digit;
    };
    std::vector<uint32_t> words;
    for (const uint32_t point : grid.points) {
        uint32_t word = 0;
        for (int bit = 0; bit < 32; bit += 32 / grid.width) word |= stored(point >> bit & 15) << bit;
        words.push_back(word);
    }
    return words;
}

size_t tile_bytes(Type type, int columns) { return 4 * static_cast<size_t>(WeightLayout(type, columns).tile_words); }

std::vector<TilePlace> tiles_of(const graph::Resident& weight, const graph::Resident::Piece& piece) {
    const int matrix_rows = weight.rows / weight.matrices;
    const size_t bytes = tile_bytes(weight.type, weight.columns);
    std::vector<TilePlace> tiles;
    size_t offset = codebook_bytes(weight.type);
    for (int row = piece.first_row; row < piece.first_row + piece.rows; row += tiles.back().rows, offset += bytes)
        tiles.push_back({row, std::min(tile_rows, matrix_rows - row % matrix_rows), offset});
    return tiles;
}

void pack_tile(Type type, int columns, const std::byte* rows, int row_count, std::byte* tile) {
    const WeightLayout layout(type, columns);
    const size_t row_bytes = bytes_of(type, columns);
    std::memset(tile, 0, 4 * static_cast<size_t>(layout.tile_words));
    for (int r = 0; r < row_count; ++r) {
        const RowWriter row(layout, tile, r);
        if (layout.scheme != nullptr) {
            pack_quantized(layout, row, rows + r * row_bytes);
        } else {
            pack_floats(layout, row, rows + r * row_bytes, static_cast<int>(row_bytes));
        }
    }
}

}  // namespace millrace::gpu
