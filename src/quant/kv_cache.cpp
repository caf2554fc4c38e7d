#include "quant/kv_cache.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/half.h"
#include "base/printable.h"
#include "quant/codes.h"

namespace millrace::quant {
namespace {

using Block = std::array<float, CacheLayout::block>;

uint16_t half_of(float value) { return to_f16(std::clamp(value, -65504.0F, 65504.0F)); }

template <class T>
T load(const std::byte* row, int index) {
    T value;
    std::memcpy(&value, row + index * sizeof value, sizeof value);
    return value;
}

template <class T>
void store(std::byte* row, int index, T value) {
    std::memcpy(row + index * sizeof value, &value, sizeof value);
}

/// Replaces the values by their signed codes, and returns the scale, which is NaN if any of them is.
float round_block(Block& values, float zero) {
    constexpr float rounder = 0x1.8p23F;
    const auto [low, high] = std::ranges::minmax(values);
    const float extreme = high > -low ? std::max(high, 1e-30F) : std::min(low, -1e-30F);
    Block best{};
    float scale = NAN;
    float best_fit = -1;
    for (const float trial : CacheLayout::trials) {
        const float inverse = (trial - zero) / extreme;
        Block codes;
        float products = 0;
        float squares = 0;
#pragma omp simd reduction(+ : products, squares)
        for (int i = 0; i < CacheLayout::block; ++i) {
            codes[i] = std::min(std::max(values[i] * inverse, -zero), zero - 1) + rounder - rounder;
            products += values[i] * codes[i];
            squares += codes[i] * codes[i];
        }
        const float fitted = products / std::max(squares, 1.0F);
        if (fitted * products > best_fit) {
            best_fit = fitted * products;
            scale = fitted;
            best = codes;
        }
    }
    values = best;
    return scale;
}

}  // namespace

void CacheLayout::write(const float* values, int head_index, std::byte* row) const {
    if (!quantized()) {
        for (int i = 0; i < padded(); ++i) store(row, head_index * padded() + i, half_of(i < head ? values[i] : 0));
        return;
    }
    const int per_word = 32 / bits();
    for (int index = 0; index < 2 * scale_words(); ++index) {
        const int first = index * block;
        Block codes{};
        for (int i = first; i < std::min(head, first + block); ++i)
            codes[i - first] = std::clamp(values[i], -largest, largest);
        const float scale = round_block(codes, static_cast<float>(zero()));
        store(row, 2 * (first_scale() + head_index * scale_words()) + index, half_of(scale));
        for (int column = 0; column < block && first < head; column += per_word) {
            uint32_t word = 0;
            for (int i = 0; i < per_word; ++i)
                word |= static_cast<uint32_t>(static_cast<int>(codes[column + i]) + zero()) << shift(i);
            store(row, head_index * head_words() + (first + column) / per_word, word);
        }
    }
}

void CacheLayout::read(const std::byte* row, int head_index, float* values) const {
    if (quantized() && gguf_blocks) return dequantize(type, row + head_index * bytes_of(type, head), head, values);
    for (int column = skipped; column < head; ++column, ++values) {
        const auto word = load<uint32_t>(row, head_index * head_words() + column / (32 / bits()));
        const uint32_t code = word >> shift(column) & ((1U << bits()) - 1);
        if (quantized()) {
            const auto scale = load<uint16_t>(row, 2 * (first_scale() + head_index * scale_words()) + column / block);
            *values = static_cast<float>(static_cast<int>(code) - zero()) * from_f16(scale);
        } else {
            *values = from_f16(static_cast<uint16_t>(code));
        }
    }
}

Type cache_type_named(std::string_view name) {
    if (name == "q8_0") return Type::Q8_0;
    if (name == "q4_0") return Type::Q4_0;
    require<UsageError>(name == "f16", "the cache type '", printable(name), "' is not f16, q8_0 or q4_0");
    return Type::F16;
}

}  // namespace millrace::quant
