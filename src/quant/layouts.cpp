// Where each quantised type keeps its bits. A layout is written once, over a Reader or a Writer, and serves both ways.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/half.h"
#include "quant/grids.h"
#include "quant/pack.h"

static_assert(std::endian::native == std::endian::little, "files are read in place");

namespace millrace::quant {
namespace {

/// Fields of `bits` bits, from byte `offset` of a block. Each `run` bytes hold `run` consecutive values in their lowest
/// bits, the next `run` values in the bits above, and so on.
struct Plane {
    int offset = 0;
    int bits = 0;
    int run = 1;

    [[nodiscard]] constexpr int per_byte() const { return 8 / bits; }
    [[nodiscard]] constexpr int mask() const { return (1 << bits) - 1; }
};

/// Bit i of `bits` as byte i.
uint64_t spread(uint64_t bits) {
    return ((((bits * 0x0101010101010101) & 0x8040201008040201) + 0x7F7F7F7F7F7F7F7F) >> 7) & 0x0101010101010101;
}

template <Plane plane, int count>
std::array<uint8_t, count> read_plane(const uint8_t* block) {
    std::array<uint8_t, count> values;
    for (int byte = 0; byte < count / plane.per_byte(); byte += plane.run) {
        const uint8_t* from = block + plane.offset + byte;
        uint8_t* to = values.data() + byte * plane.per_byte();
        if constexpr (plane.bits == 1 && plane.run == 1) {
            const uint64_t bytes = spread(*from);
            std::memcpy(to, &bytes, sizeof(bytes));
        } else {
#pragma GCC unroll 8
            for (int field = 0; field < plane.per_byte(); ++field) {
#pragma omp simd
                for (int i = 0; i < plane.run; ++i) {
                    to[field * plane.run + i] = (from[i] >> (field * plane.bits)) & plane.mask();
                }
            }
        }
    }
    return values;
}

/// Of each value, from bit `first_bit`.
template <Plane plane, int count>
void write_plane(const std::array<uint8_t, count>& values, int first_bit, uint8_t* block) {
    for (int byte = 0; byte < count / plane.per_byte(); byte += plane.run) {
        const uint8_t* from = values.data() + byte * plane.per_byte();
        uint8_t* to = block + plane.offset + byte;
#pragma GCC unroll 8
        for (int field = 0; field < plane.per_byte(); ++field) {
#pragma omp simd
            for (int i = 0; i < plane.run; ++i) {
                to[i] |= (from[field * plane.run + i] >> first_bit & plane.mask()) << (field * plane.bits);
            }
        }
    }
}

/// One block of a file, and its place `index` in `Codes`.
struct Reader {
    const uint8_t* block;
    Codes& out;
    int index;

    [[nodiscard]] float half(int offset) const { return from_f16(block[offset] | (block[offset + 1] << 8)); }
    void factor(int offset) const { out.factor[index] = half(offset); }
    void min_factor(int offset, float sign) const { out.min_factor[index] = sign * half(offset); }
    void power_of_two_factor(int offset) const {
        const uint32_t exponent = block[offset];
        out.factor[index] = std::bit_cast<float>(exponent < 2 ? 0x00200000U << exponent : (exponent - 1) << 23);
    }

    template <int count, Plane low, Plane high = {}>
    void codes(uint8_t flip = 0) const {
        const std::array<uint8_t, count> values = fields<count, low, high>();
        uint8_t* to = out.codes.data() + index * count;
#pragma omp simd
        for (int i = 0; i < count; ++i) to[i] = values[i] ^ flip;
    }

    template <int count, Plane low, Plane high = {}>
    void scales(int zero) const {
        const std::array<uint8_t, count> values = fields<count, low, high>();
        for (int i = 0; i < 16; ++i) out.scales[i] = static_cast<int8_t>(values[i * count / 16] - zero);
    }

    void four_bit_scales_and_mins(int offset) const {
        for (int i = 0; i < 16; ++i) set_span(i, 1, block[offset + i] & 15, block[offset + i] >> 4);
    }

    void six_bit_scales_and_mins(int offset) const {
        for (int i = 0; i < 4; ++i) {
            const int scale = block[offset + i];
            const int min = block[offset + 4 + i];
            const int rest = block[offset + 8 + i];
            set_span(i, 2, scale & 63, min & 63);
            set_span(4 + i, 2, (rest & 15) | (scale >> 6 << 4), (rest >> 4) | (min >> 6 << 4));
        }
    }

    void set_span(int span, int width, int scale, int min) const {
        std::fill_n(&out.scales[span * width], width, static_cast<int8_t>(scale));
        std::fill_n(&out.mins[span * width], width, static_cast<uint8_t>(min));
    }

    template <int count, Plane low, Plane high>
    [[nodiscard]] std::array<uint8_t, count> fields() const {
        std::array<uint8_t, count> values = read_plane<low, count>(block);
        if constexpr (high.bits != 0) {
            const std::array<uint8_t, count> upper = read_plane<high, count>(block);
#pragma omp simd
            for (int i = 0; i < count; ++i) values[i] |= upper[i] << low.bits;
        }
        return values;
    }
};

/// The mirror of Reader. The block starts as zeros.
struct Writer {
    uint8_t* block;
    const Codes& in;
    int index;

    void half(int offset, float value) const {
        const uint16_t bits = to_f16(value);
        std::memcpy(block + offset, &bits, sizeof(bits));
    }
    void factor(int offset) const { half(offset, in.factor[index]); }
    void min_factor(int offset, float sign) const { half(offset, sign * in.min_factor[index]); }
    void power_of_two_factor(int offset) const { block[offset] = std::ilogb(in.factor[index]) + 128; }

    template <int count, Plane low, Plane high = {}>
    void codes(uint8_t flip = 0) const {
        std::array<uint8_t, count> values;
        for (int i = 0; i < count; ++i) values[i] = in.codes[index * count + i] ^ flip;
        fields<count, low, high>(values);
    }

    template <int count, Plane low, Plane high = {}>
    void scales(int zero) const {
        std::array<uint8_t, count> values;
        for (int i = 0; i < count; ++i) values[i] = in.scales[i * 16 / count] + zero;
        fields<count, low, high>(values);
    }

    void four_bit_scales_and_mins(int offset) const {
        for (int i = 0; i < 16; ++i) block[offset + i] = in.scales[i] | (in.mins[i] << 4);
    }

    void six_bit_scales_and_mins(int offset) const {
        for (int i = 0; i < 4; ++i) {
            const int late = 8 + 2 * i;
            block[offset + i] = in.scales[2 * i] | (in.scales[late] >> 4 << 6);
            block[offset + 4 + i] = in.mins[2 * i] | (in.mins[late] >> 4 << 6);
            block[offset + 8 + i] = (in.scales[late] & 15) | (in.mins[late] << 4);
        }
    }

    template <int count, Plane low, Plane high>
    void fields(const std::array<uint8_t, count>& values) const {
        write_plane<low, count>(values, 0, block);
        if constexpr (high.bits != 0) write_plane<high, count>(values, low.bits, block);
    }
};

void read_nvfp4(const Reader& in) {
    constexpr int not_a_number = 0x7F;
    in.out.unit = 0.5F;
    in.out.factor[in.index] = 1;
    for (int i = 0; i < 4; ++i)
        in.set_span(4 * in.index + i, 1, in.block[i] == not_a_number ? 0 : in.block[i] & 0x7F, 1);
    in.codes<64, Plane{4, 4, 8}>();
}

void write_nvfp4(const Writer& out) {
    std::copy_n(&out.in.scales[4 * out.index], 4, out.block);
    out.codes<64, Plane{4, 4, 8}>();
}

template <class Block>
[[gnu::always_inline]] inline void lay_out(Type type, const Block& b) {
    switch (type) {
        case Type::Q4_0:
        case Type::IQ4_NL: b.factor(0); return b.template codes<32, Plane{2, 4, 16}>();
        case Type::Q4_1:
            b.factor(0);
            b.min_factor(2, -1);
            return b.template codes<32, Plane{4, 4, 16}>();
        case Type::Q5_0: b.factor(0); return b.template codes<32, Plane{6, 4, 16}, Plane{2, 1}>();
        case Type::Q5_1:
            b.factor(0);
            b.min_factor(2, -1);
            return b.template codes<32, Plane{8, 4, 16}, Plane{4, 1}>();
        case Type::Q8_0: b.factor(0); return b.template codes<32, Plane{2, 8, 32}>(0x80);
        case Type::MXFP4: b.power_of_two_factor(0); return b.template codes<32, Plane{1, 4, 16}>();
        case Type::Q2_K:
            b.factor(80);
            b.min_factor(82, 1);
            b.four_bit_scales_and_mins(0);
            return b.template codes<256, Plane{16, 2, 32}>();
        case Type::Q3_K:
            b.factor(108);
            b.template scales<16, Plane{96, 4, 8}, Plane{104, 2, 4}>(32);
            return b.template codes<256, Plane{32, 2, 32}, Plane{0, 1, 32}>();
        case Type::Q4_K:
            b.factor(0);
            b.min_factor(2, 1);
            b.six_bit_scales_and_mins(4);
            return b.template codes<256, Plane{16, 4, 32}>();
        case Type::Q5_K:
            b.factor(0);
            b.min_factor(2, 1);
            b.six_bit_scales_and_mins(4);
            return b.template codes<256, Plane{48, 4, 32}, Plane{16, 1, 32}>();
        case Type::Q6_K:
            b.factor(208);
            b.template scales<16, Plane{192, 8, 16}>(0);
            return b.template codes<256, Plane{0, 4, 64}, Plane{128, 2, 32}>();
        case Type::IQ4_XS:
            b.factor(0);
            b.template scales<8, Plane{4, 4}, Plane{2, 2}>(32);
            return b.template codes<256, Plane{8, 4, 16}>();
        default: fail(info(type).name, " has no layout of bit planes");
    }
}

}  // namespace

void unpack(Type type, const std::byte* blocks, int count, Codes& out) {
    out.scales.fill(1);
    out.mins.fill(1);
    out.min_factor.fill(0);
    out.unit = 1;
    const auto* bytes = reinterpret_cast<const uint8_t*>(blocks);
    if (scheme(type).grid != nullptr) return unpack_grid(type, bytes, out);
    const TypeInfo format = info(type);
    for (int b = 0; b * format.block < count; ++b) {
        const Reader block{bytes + b * format.bytes, out, b};
        type == Type::NVFP4 ? read_nvfp4(block) : lay_out(type, block);
    }
}

void pack(Type type, const Codes& codes, int count, std::byte* blocks) {
    std::memset(blocks, 0, bytes_of(type, count));
    auto* bytes = reinterpret_cast<uint8_t*>(blocks);
    const TypeInfo format = info(type);
    for (int b = 0; b * format.block < count; ++b) {
        const Writer block{bytes + b * format.bytes, codes, b};
        type == Type::NVFP4 ? write_nvfp4(block) : lay_out(type, block);
    }
}

}  // namespace millrace::quant
