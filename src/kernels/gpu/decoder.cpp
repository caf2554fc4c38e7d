#include "kernels/gpu/decoder.h"

#include "base/half.h"
#include "quant/grids.h"

namespace millrace::gpu {
namespace {

constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101U; }

/// Moves `bits` bits of each byte from bit `from` to bit `to`, and clears the rest.
U32 move_bits(U32 word, int bits, int from, int to) {
    if (bits == 8) return word;
    return (from > to ? word >> (from - to) : word << (to - from)) & in_each_byte(((1U << bits) - 1) << to);
}

F32 signed_byte(U32 word, int byte) { return to_float(as_signed(word << (24 - 8 * byte)) >> 24); }

float constant_multiplier(Type type) {
    const std::array<std::byte, 256> zeros{};
    quant::Codes codes;
    quant::unpack(type, zeros.data(), info(type).block, codes);
    return codes.unit;
}

lang::Half2 twice(F32 value) { return as_half2(pack_halves(value, value)); }

/// Bytes 0 and 2, or 1 and 3, of a word of signed bytes, as exact halves; see Decoder::code_pair.
lang::Half2 byte_pair(const Kernel& k, U32 word, int pair) {
    return as_half2((word >> 8 * pair & 0x00ff00ffU) ^ k.opaque(0x64806480U)) + twice(-1152.0F);
}

bool is_e2m1(const quant::Scheme& scheme) { return scheme.table == quant::mxfp4_values.data(); }

/// Twice the values of the four E2M1 codes that start at bit `from` of each byte, as signed bytes. This is cheaper than
/// looking them up. From 4 on a size takes its low two bits again, and 7 takes another 2.
U32 e2m1_bytes(U32 codes, int from) {
    const U32 again = codes & (codes >> 2 & 0x11111111U) * 3;
    const U32 sizes = (codes & 0x77777777U) + again + (again & again * 2 & 0x22222222U);
    // (size + 127) ^ 127 is -size, and carries into no other byte.
    const U32 minus = (codes >> (from + 3) & in_each_byte(1)) * 127;
    return ((sizes >> from & in_each_byte(15)) + minus) ^ minus;
}

/// Of the low seven bits. It takes no detour through a subnormal number, which some devices flush.
F32 from_e4m3(U32 bits) {
    return select((bits & 0x78) == 0, to_float(bits & 7) * 0x1p-9F, as_float(((bits & 0x7f) << 20) + (120U << 23)));
}

}  // namespace

Weight::Weight(LaunchBuilder& builder, const Tensor& tensor, int piece)
    : layout(tensor.type, tensor.columns), operand(builder.bind("weights", {.tensor = tensor, .piece = piece})) {
    const graph::Resident& resident = *tensor.resident();
    rows = resident.matrices > 1 ? resident.rows / resident.matrices : resident.pieces[piece].rows;
    tiles = divide_up(rows, tile_rows);
    builder.fix(info(tensor.type).name, tensor.columns, rows);
}

Decoder::Decoder(Kernel& k, const WeightLayout& layout, int count) : k_(k), layout_(layout), count_(count) {
    if (layout.scheme == nullptr || layout.scheme->table == nullptr || layout.scheme->grid != nullptr) return;
    if (is_e2m1(*layout.scheme)) return;
    // Sixteen words lie in different banks, whereas constant memory would serve a subgroup's look-ups in turn.
    table_ = k.shared("table", 16);
    k.when(k.thread() == 0, [&] {
        for (int i = 0; i < 16; ++i) table_->store(i, U32(static_cast<uint8_t>(layout.scheme->table[i])));
    });
}

int Decoder::codebook_words(const WeightLayout& layout) {
    const quant::Grid* grid = layout.scheme != nullptr ? layout.scheme->grid : nullptr;
    return grid != nullptr ? static_cast<int>(grid->points.size()) : 0;
}

void Decoder::stage_codebook(Kernel& k, Words weights, Words memory) {
    staged_codebook_ = memory;
    k.spread(codebook_words(layout_) / 4, [&](U32 vec4) { memory.store_vec4(vec4, weights.load_vec4(vec4)); });
}

std::array<const Plane*, 5> Decoder::planes() const {
    return {&layout_.low, &layout_.high, &layout_.scales, &layout_.mins, &layout_.factors};
}

int Decoder::words_of(const Plane& plane) const { return divide_up(divide_up(count_, plane.groups) * plane.bits, 32); }

std::span<const U32> Decoder::words_in(const Plane& plane, std::span<const U32> fetched) const {
    size_t first = 0;
    for (const Plane* earlier : planes()) {
        if (earlier == &plane) break;
        first += words_of(*earlier);
    }
    return fetched.subspan(first, words_of(plane));
}

std::vector<U32> Decoder::fetch(Words weights, U32 tile, U32 row, U32 batch, U32 skipped) const {
    codebook_ = weights;
    std::vector<U32> fetched;
    for (const Plane* plane : planes()) {
        const int words = words_of(*plane);
        if (words == 0) continue;
        if (plane->by_vec4()) {
            const U32 first =
                tile * (layout_.tile_words / 4) + row + batch * (words / 4 * tile_rows) + skipped * tile_rows;
            for (int q = 0; q < words / 4; ++q) {
                const UVec4 vec4 = weights.load_vec4(first + (plane->start / 4 + q * tile_rows));
                for (int i = 0; i < 4; ++i) fetched.push_back(vec4[i]);
            }
            continue;
        }
        const int batches_in_word = std::max(1, 32 * plane->groups / (plane->bits * count_));
        const U32 first = tile * layout_.tile_words + row + batch / batches_in_word * (words * tile_rows);
        for (int w = 0; w < words; ++w) fetched.push_back(weights.load(first + (plane->start + w * tile_rows)));
    }
    return fetched;
}

/// The entry of group `index`, in the low bits; other entries may lie above it.
U32 Decoder::field(const Plane& plane, std::span<const U32> fetched, U32 batch, int index) const {
    const int bit = index / plane.groups * plane.bits;
    const U32 word = words_in(plane, fetched)[bit / 32];
    const int batch_bits = divide_up(count_, plane.groups) * plane.bits;
    if (batch_bits >= 32) return word >> bit % 32;
    return word >> batch / divide_up(plane.groups, count_) % (32 / batch_bits) * batch_bits >> bit;
}

U32 Decoder::source_word(const Plane& plane, std::span<const U32> fetched, int index, int word) const {
    const int bits = plane.bits / group_size;
    return words_in(plane, fetched)[index * bits + word / (8 / bits)];
}

/// Bytes 0 and 2, or 1 and 3, of a word of codes, as exact halves. A code in the lowest bits of the half 1024 adds to
/// it, and so does one in higher bits of a smaller power of two, so most need no shift. Turning its top bit makes a
/// code unsigned.
lang::Half2 Decoder::code_pair(std::span<const U32> fetched, int index, int pair) const {
    constexpr uint32_t both = 0x00010001U;
    const int word = pair / 2;
    const bool is_tabled = layout_.scheme->table != nullptr;
    const int low_bits = is_tabled ? 8 : layout_.low_bits;
    const int high_bits = layout_.high_bits;
    const int zero = is_tabled ? 128 : layout_.scheme->zero;
    const int place = word % (8 / low_bits) * low_bits;
    const U32 low = (is_tabled ? code_word(fetched, index, word) : source_word(layout_.low, fetched, index, word)) >>
                    8 * (pair % 2);
    const auto power = static_cast<float>(1024 >> place);
    const U32 marked =
        (low & (((1U << low_bits) - 1) << place) * both) ^ k_.opaque((to_f16(power) | zero << place) * both);
    const auto high = [&] {
        const int from = word % (8 / high_bits) * high_bits + 8 * (pair % 2);
        const int to = place + low_bits;
        const U32 source = source_word(layout_.high, fetched, index, word);
        return (from > to ? source >> (from - to) : source << (to - from)) & (((1U << high_bits) - 1) << to) * both;
    };
    const U32 bits = high_bits > 0 ? marked ^ high() : marked;
    return as_half2(bits) + twice(-power - static_cast<float>(zero));
}

U32 Decoder::code_word(std::span<const U32> fetched, int index, int word) const {
    const int bottom = layout_.scheme->zero != 0 ? 8 - layout_.scheme->code_bits : 0;
    const auto source = [&](const Plane& plane) { return source_word(plane, fetched, index, word); };
    const int low_bits = layout_.low_bits;
    const int high_bits = layout_.high_bits;
    const int low_from = word % (8 / low_bits) * low_bits;
    if (is_e2m1(*layout_.scheme)) return e2m1_bytes(source(layout_.low), low_from);
    if (table_) {
        const auto byte = [&](int i) { return table_->load(source(layout_.low) >> (8 * i + low_from) & 15) << 8 * i; };
        return byte(0) | byte(1) | byte(2) | byte(3);
    }
    const U32 low = move_bits(source(layout_.low), low_bits, low_from, bottom);
    if (high_bits == 0) return low;
    return low | move_bits(source(layout_.high), high_bits, word % (8 / high_bits) * high_bits, bottom + low_bits);
}

/// The eight words of signed bytes that a group's indices and signs stand for.
std::vector<U32> Decoder::grid_words(std::span<const U32> fetched, U32 batch, int index) const {
    const quant::Grid& grid = *layout_.scheme->grid;
    const std::span<const U32> own = words_in(layout_.low, fetched).subspan(index * layout_.low_bits, layout_.low_bits);
    const U32 high = layout_.high.bits > 0 ? field(layout_.high, fetched, batch, index) : U32(0);
    const uint32_t high_mask = (grid.points.size() - 1) & ~255U;
    const Words codebook = staged_codebook_ ? *staged_codebook_ : *codebook_;
    std::vector<U32> words;
    for (int point = 0; point < group_size / grid.width; ++point) {
        const int from = point * grid.high_bits;
        const U32 low = own[point / 4] >> point % 4 * 8 & 255;
        const U32 entry = codebook.load(
            high_mask == 0 ? low : low | ((from > 8 ? high >> (from - 8) : high << (8 - from)) & high_mask));
        for (int quad = 0; quad < grid.width / 4; ++quad) {
            const U32 digits = entry >> 4 * quad & in_each_byte(15);
            if (!grid.signs) {
                // Eight times the digit, less 7 or 9. The sum is kept positive, so that no byte borrows from the next.
                const U32 offset =
                    select((high & 8U << from) != 0, U32(in_each_byte(128 - 9)), U32(in_each_byte(128 - 7)));
                words.push_back((digits * 8 + offset) ^ in_each_byte(128));
                continue;
            }
            const U32 sizes = grid.width == 4 ? entry : (digits * 3 & in_each_byte(iq2_mask)) | in_each_byte(8);
            const U32 minus =
                own.back() >> quant::GridGroup::sign_bit(static_cast<int>(words.size())) & in_each_byte(1);
            // No size is 0, so no byte carries into the next.
            words.push_back((sizes ^ minus * 255) + minus);
        }
    }
    return words;
}

/// Of the types whose scales are not plain integers: a grid's are halved, and NVFP4's are floats.
std::vector<F32> Decoder::coded_scales(std::span<const U32> fetched, U32 batch, int index) const {
    const U32 bits = field(layout_.scales, fetched, batch, index);
    if (layout_.scheme->float_scales) return {from_e4m3(bits), from_e4m3(bits >> 8)};
    const F32 factor = factor_in(field(layout_.factors, fetched, batch, index), 0);
    std::vector<F32> scales;
    for (int at = 0; at < layout_.scales.bits; at += 4)
        scales.push_back(fma(to_float(bits >> at & 15), factor * 2.0F, factor));
    return scales;
}

F32 Decoder::factor_in(U32 word, int half) const {
    const F32 converted = half == 0 ? low_half(word) : high_half(word);
    if (!k_.capabilities().flushes_halves) return converted;
    const U32 bits = word >> 16 * half;
    const F32 subnormal = to_float(bits & 0x3ff) * as_float(bits_of(F32(0x1p-24F)) | (bits & 0x8000) << 16);
    return select((bits & 0x7c00) == 0, subnormal, converted);
}

Group Decoder::group(std::span<const U32> fetched, U32 batch, int index) const {
    const quant::Scheme& scheme = *layout_.scheme;
    Group group{.unit =
                    constant_multiplier(layout_.type) / static_cast<float>(scheme.zero != 0 ? 128 / scheme.zero : 1)};
    if (scheme.grid != nullptr) group.codes = grid_words(fetched, batch, index);
    for (int word = 0; scheme.grid == nullptr && word < 8; ++word)
        group.codes.push_back(code_word(fetched, index, word));
    if (scheme.grid != nullptr || scheme.float_scales) {
        group.scales = coded_scales(fetched, batch, index);
        return group;
    }

    const U32 factors = field(layout_.factors, fetched, batch, index);
    const F32 factor = layout_.factors.bits == 8 ? as_float((factors & 255) << 23) : factor_in(factors, 0);
    if (layout_.scales.bits == 0) {
        group.scales.push_back(factor);
        if (scheme.has_mins) group.mins.push_back(factor_in(factors, 1));
        return group;
    }
    const U32 scales = field(layout_.scales, fetched, batch, index);
    if (layout_.mins.bits > 0) {
        const U32 min = (field(layout_.mins, fetched, batch, index) & 15) | (scales >> 2 & 48);
        group.scales.push_back(factor * to_float(scales & 63));
        group.mins.push_back(factor_in(factors, 1) * to_float(min));
        return group;
    }
    for (int byte = 0; byte < layout_.scales.bits / 8; ++byte) {
        group.scales.push_back(factor *
                               (scheme.has_mins ? to_float(scales >> 8 * byte & 15) : signed_byte(scales, byte)));
        if (scheme.has_mins) group.mins.push_back(factor_in(factors, 1) * to_float(scales >> (8 * byte + 4) & 15));
    }
    return group;
}

std::vector<F32> Decoder::floats(std::span<const U32> fetched, U32 batch, int index) const {
    std::vector<F32> values;
    if (layout_.scheme != nullptr) {
        const Group decoded = group(fetched, batch, index);
        for (size_t i = 0; i < group_size; ++i) {
            const size_t span = i * decoded.scales.size() / group_size;
            const F32 value =
                signed_byte(decoded.codes[i / 4], static_cast<int>(i % 4)) * decoded.scales[span] * decoded.unit;
            values.push_back(decoded.mins.empty() ? value : value - decoded.mins[span]);
        }
        return values;
    }
    for (const U32& word : fetched.subspan(static_cast<size_t>(index) * layout_.low_bits, layout_.low_bits)) {
        if (layout_.type == Type::F32) {
            values.push_back(as_float(word));
        } else {
            values.push_back(layout_.type == Type::F16 ? low_half(word) : as_float(word << 16));
            values.push_back(layout_.type == Type::F16 ? high_half(word) : as_float(word & 0xffff0000U));
        }
    }
    return values;
}

/// Of the types with a plane of mins: the scale and the negated min, which are found at once as a pair of halves.
std::array<lang::Half2, 2> Decoder::scale_and_min(std::span<const U32> fetched, U32 batch, int index) const {
    constexpr uint32_t plus_and_minus_1024 = 0xe4006400U;
    const U32 scales = field(layout_.scales, fetched, batch, index) & 255;
    const U32 mins = field(layout_.mins, fetched, batch, index) << 16;
    const U32 raised = ((scales * 0x4001 & 0x30003fU) | k_.opaque(plus_and_minus_1024)) | (mins & 0xf0000U);
    const lang::Half2 codes = as_half2(raised) + lang::as_half2(std::rotl(plus_and_minus_1024, 16));
    const U32 both = bits_of(codes * as_half2(field(layout_.factors, fetched, batch, index)));
    return {twice(low_half(both)), twice(high_half(both))};
}

std::vector<U32> Decoder::halves(std::span<const U32> fetched, U32 batch, int index) const {
    std::vector<U32> words;
    if (layout_.type == Type::F16) {
        for (int i = 0; i < 16; ++i) words.push_back(fetched[16 * index + i]);
        return words;
    }
    if (layout_.scheme == nullptr) {
        const std::vector<F32> values = floats(fetched, batch, index);
        for (size_t i = 0; i < group_size; i += 2) words.push_back(pack_halves(values[i], values[i + 1]));
        return words;
    }
    const Group decoded = group(fetched, batch, index);
    const size_t spans = decoded.scales.size();
    for (size_t span = 0; span < spans; ++span) {
        const auto [scale, min] = layout_.mins.bits > 0 && !k_.capabilities().flushes_halves
                                      ? scale_and_min(fetched, batch, index)
                                      : std::array{twice(decoded.scales[span] * constant_multiplier(layout_.type)),
                                                   twice(decoded.mins.empty() ? F32(0.0F) : -decoded.mins[span])};
        for (size_t pair = 16 * span / spans; pair < 16 * (span + 1) / spans; ++pair) {
            const lang::Half2 code = layout_.scheme->grid != nullptr
                                         ? byte_pair(k_, decoded.codes[pair / 2], static_cast<int>(pair % 2))
                                         : code_pair(fetched, index, static_cast<int>(pair));
            words.push_back(bits_of(decoded.mins.empty() ? code * scale : fma(code, scale, min)));
        }
    }
    return words;
}

size_t Decoder::words() const {
    size_t words = 0;
    for (const Plane* plane : planes()) words += words_of(*plane);
    return words;
}

}  // namespace millrace::gpu
