// Where the types that index a codebook keep their bits: in a file, and in the back ends.
#include "quant/grids.h"

#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/half.h"
#include "quant/pack.h"

namespace millrace::quant {
namespace {

constexpr uint32_t each_byte = 0x01010101;

/// The eighth sign is not stored: it makes the count of minus signs even.
uint32_t eight_signs(uint32_t seven) { return (seven & 127) | (std::popcount(seven & 127) & 1) << 7; }

/// For points of `width` weights.
template <int width>
class GridReader {
public:
    GridReader(const Grid& grid, const uint8_t* block, Codes& out)
        : points_(grid.points.data()), block_(block), out_(out) {}

    void iq1_s() const {
        factor(half(0), 0.125F);
        for (int group = 0; group < 8; ++group) {
            const uint32_t rest = half(34 + 2 * group);
            scales(group, rest >> 12 & 7, rest >> 12 & 7);
            for (int i = 0; i < 4; ++i)
                shifted_point(4 * group + i, block_[2 + 4 * group + i], (rest >> 3 * i & 7) | (rest >> 15 << 3));
        }
    }

    /// Its factor is in the top four bits of the four words of scales.
    void iq1_m() const {
        factor(half(48) >> 12 | half(50) >> 12 << 4 | half(52) >> 12 << 8 | half(54) >> 12 << 12, 0.125F);
        for (int group = 0; group < 8; ++group) {
            const uint32_t both = half(48 + group / 2 * 2) >> group % 2 * 6;
            scales(group, both & 7, both >> 3 & 7);
        }
        for (int i = 0; i < 32; ++i) shifted_point(i, block_[i], nibble(32, i));
    }

    void iq2_xxs() const {
        factor(half(0), 0.125F);
        for (int group = 0; group < 8; ++group) {
            const uint32_t rest = word(6 + 8 * group);
            scales(group, rest >> 28, rest >> 28);
            for (int i = 0; i < 4; ++i) point(4 * group + i, block_[2 + 8 * group + i], eight_signs(rest >> 7 * i));
        }
    }

    void iq2_xs() const {
        factor(half(0), 0.125F);
        for (int group = 0; group < 8; ++group) scales(group, nibble(66, 2 * group), nibble(66, 2 * group + 1));
        for (int i = 0; i < 32; ++i) point(i, half(2 + 2 * i) & 511, eight_signs(half(2 + 2 * i) >> 9));
    }

    void iq2_s() const {
        factor(half(0), 0.125F);
        for (int group = 0; group < 8; ++group) scales(group, nibble(74, 2 * group), nibble(74, 2 * group + 1));
        for (int i = 0; i < 32; ++i)
            point(i, block_[2 + i] | (block_[66 + i / 4] >> i % 4 * 2 & 3) << 8, block_[34 + i]);
    }

    void iq3_xxs() const {
        factor(half(0), 0.25F);
        for (int group = 0; group < 8; ++group) {
            const uint32_t rest = word(66 + 4 * group);
            scales(group, rest >> 28, rest >> 28);
            for (int i = 0; i < 8; ++i)
                point(8 * group + i, block_[2 + 8 * group + i], eight_signs(rest >> i / 2 * 7) >> i % 2 * 4);
        }
    }

    void iq3_s() const {
        factor(half(0), 1);
        for (int group = 0; group < 8; ++group) scales(group, nibble(106, group), nibble(106, group));
        for (int i = 0; i < 64; ++i) point(i, block_[2 + i] | (block_[66 + i / 8] >> i % 8 & 1) << 8, nibble(74, i));
    }

private:
    uint32_t nibble(int offset, int index) const { return block_[offset + index / 2] >> index % 2 * 4 & 15; }
    uint32_t half(int offset) const { return block_[offset] | block_[offset + 1] << 8; }
    uint32_t word(int offset) const { return half(offset) | half(offset + 2) << 16; }

    void factor(uint32_t bits, float unit) const {
        out_.factor[0] = from_f16(bits);
        out_.unit = unit;
    }

    void scales(int group, uint32_t first, uint32_t second) const {
        out_.scales[2 * group] = static_cast<int8_t>(2 * first + 1);
        out_.scales[2 * group + 1] = static_cast<int8_t>(2 * second + 1);
    }

    /// Bit i of `marks` is bit 3 of weight i's code.
    void point(int place, uint32_t index, uint32_t marks) const {
        out_.points[place] = index;
        for (int quad = 0; quad < width / 4; ++quad) {
            const uint32_t digits = points_[index] >> 4 * quad & 15 * each_byte;
            const uint32_t codes = digits | ((marks >> 4 * quad & 15) * 0x00204081 & each_byte) << 3;
            std::memcpy(&out_.codes[place * width + 4 * quad], &codes, sizeof codes);
        }
    }

    void shifted_point(int place, uint32_t low, uint32_t high) const {
        point(place, low | (high & 7) << 8, high >= 8 ? 255 : 0);
        out_.points[place] = low | high << 8;
    }

    const uint32_t* points_;
    const uint8_t* block_;
    Codes& out_;
};

/// The mirror of GridReader. The block starts as zeros.
class GridWriter {
public:
    GridWriter(Type type, std::byte* block) : type_(type), grid_(*scheme(type).grid), block_(block) {}

    void factor(uint32_t bits) const {
        if (type_ != Type::IQ1_M) return put(0, 0, bits);
        for (int i = 0; i < 4; ++i) put(48 + 2 * i, 12, bits >> 4 * i & 15);
    }

    void group(int g, const GridGroup& fields) const {
        const bool has_points_apart = type_ == Type::IQ2_XS;
        const int words = 8 / grid_.width;
        const int first = type_ == Type::IQ1_M ? 4 * g : 2 + (type_ == Type::IQ2_XXS ? 8 : 4 * words) * g;
        for (int word = 0; word < words && !has_points_apart; ++word) put(first + 4 * word, 0, fields.words[word]);
        for (int i = 0; i < 4; ++i) eight_weights(g, i, fields);
        switch (type_) {
            case Type::IQ1_S: return put(34 + 2 * g, 12, fields.scales | (fields.high & 8));
            case Type::IQ1_M:
                put(32 + 2 * g, 0, fields.high);
                return put(48 + g / 2 * 2, g % 2 * 6, (fields.scales & 7) | fields.scales >> 4 << 3);
            case Type::IQ2_XXS: return put(6 + 8 * g, 28, fields.scales);
            case Type::IQ2_XS: return put(66 + g, 0, fields.scales);
            case Type::IQ2_S: put(66 + g, 0, fields.high); return put(74 + g, 0, fields.scales);
            case Type::IQ3_XXS: return put(66 + 4 * g, 28, fields.scales);
            default: put(66 + g, 0, fields.high); return put(106, 4 * g, fields.scales);
        }
    }

private:
    void eight_weights(int g, int i, const GridGroup& fields) const {
        uint32_t signs = 0;
        for (int j = 0; j < 8; ++j)
            signs |= (fields.words[8 / grid_.width] >> (j % 4 * 8 + GridGroup::sign_bit(2 * i + j / 4)) & 1) << j;
        switch (type_) {
            case Type::IQ1_S: return put(34 + 2 * g, 3 * i, fields.high >> 4 * i & 7);
            case Type::IQ2_XXS: return put(6 + 8 * g, 7 * i, signs & 127);
            case Type::IQ2_XS:
                return put(2 + 8 * g, 16 * i,
                           (fields.words[0] >> 8 * i & 255) | (fields.high >> i & 1) << 8 | (signs & 127) << 9);
            case Type::IQ2_S: return put(34 + 4 * g, 8 * i, signs);
            case Type::IQ3_XXS: return put(66 + 4 * g, 7 * i, signs & 127);
            case Type::IQ3_S: return put(74 + 4 * g, 8 * i, signs);
            default: return;
        }
    }

    void put(int byte, int bit, uint64_t value) const {
        for (value <<= bit % 8, byte += bit / 8; value != 0; value >>= 8)
            block_[byte++] |= static_cast<std::byte>(value);
    }

    Type type_;
    const Grid& grid_;
    std::byte* block_;
};

}  // namespace

void pack_grid(Type type, std::span<const GridGroup, 8> groups, uint16_t factor, std::byte* block) {
    std::memset(block, 0, info(type).bytes);
    const GridWriter writer(type, block);
    writer.factor(factor);
    for (int group = 0; group < 8; ++group) writer.group(group, groups[group]);
}

[[gnu::flatten]] void unpack_grid(Type type, const uint8_t* block, Codes& out) {
    const Grid& grid = *scheme(type).grid;
    const GridReader<8> eights(grid, block, out);
    const GridReader<4> fours(grid, block, out);
    switch (type) {
        case Type::IQ1_S: return eights.iq1_s();
        case Type::IQ1_M: return eights.iq1_m();
        case Type::IQ2_XXS: return eights.iq2_xxs();
        case Type::IQ2_XS: return eights.iq2_xs();
        case Type::IQ2_S: return eights.iq2_s();
        case Type::IQ3_XXS: return fours.iq3_xxs();
        case Type::IQ3_S: return fours.iq3_s();
        default: fail(info(type).name, " has no grid");
    }
}

GridFields::GridFields(const Scheme& scheme) {
    const Grid& grid = *scheme.grid;
    words = 8 / grid.width + (grid.signs ? 1 : 0);
    high_bits = 32 / grid.width * grid.high_bits;
    scale_bits = 32 / scheme.scale_span * 4;
}

GridGroup grid_group(const Scheme& scheme, const Codes& codes, int group) {
    const Grid& grid = *scheme.grid;
    const int count = 32 / grid.width;
    GridGroup fields;
    for (int i = 0; i < count; ++i) {
        const uint32_t index = codes.points[group * count + i];
        fields.words[i / 4] |= (index & 255) << i % 4 * 8;
        fields.high |= index >> 8 << i * grid.high_bits;
    }
    for (int quad = 0; grid.signs && quad < 8; ++quad) {
        uint32_t word = 0;
        std::memcpy(&word, &codes.codes[32 * group + 4 * quad], sizeof word);
        fields.words[count / 4] |= (word >> 3 & each_byte) << GridGroup::sign_bit(quad);
    }
    fields.scales = codes.scales[2 * group] / 2 | (scheme.scale_span == 16 ? codes.scales[2 * group + 1] / 2 << 4 : 0);
    return fields;
}

void expand_grid_group(const Scheme& scheme, const GridGroup& fields, float factor, float* out) {
    const Grid& grid = *scheme.grid;
    for (int i = 0; i < 32; ++i) {
        const int point = i / grid.width;
        const uint32_t high = fields.high >> point * grid.high_bits & ((1U << grid.high_bits) - 1);
        const uint32_t index =
            ((fields.words[point / 4] >> point % 4 * 8 & 255) | high << 8) & (grid.points.size() - 1);
        const uint32_t digit = grid.digit(index, i % grid.width);
        const uint32_t mark =
            grid.signs ? fields.words[8 / grid.width] >> (i % 4 * 8 + GridGroup::sign_bit(i / 4)) & 1 : high >> 3;
        const uint32_t scale = 2 * (fields.scales >> i / scheme.scale_span * 4 & 15) + 1;
        out[i] = factor * static_cast<float>(scale) * static_cast<float>(scheme.table[digit | mark << 3]);
    }
}

}  // namespace millrace::quant
