#pragma once

#include <array>

#include "base/numbers.h"
#include "quant/type.h"

namespace millrace::quant {

/// A row of the KV cache, which holds the keys or the values of one token: every head's elements, and then, if they
/// are quantised, every head's scales. Q8_0 and Q4_0 are as large as GGUF's, but laid out for wide loads.
struct CacheLayout {
    static constexpr int block = 32;  ///< columns that share a scale, which is a half
    static constexpr std::array types = {Type::F16, Type::Q8_0, Type::Q4_0};

    Type type = Type::F16;
    int heads = 0;
    int head = 0;
    int skipped = 0;           ///< first columns of each head that a reader leaves out
    bool gguf_blocks = false;  ///< a quantised row is GGUF's blocks, as in ggml's cache. Such a row is only read.

    bool quantized() const { return type != Type::F16; }
    int bits() const { return type == Type::F16 ? 16 : type == Type::Q8_0 ? 8 : 4; }
    /// The columns that are stored of a head. The spare ones are zero.
    int padded() const { return round_up(head, quantized() ? block : 8); }
    int head_words() const { return padded() / (32 / bits()); }
    int scale_words() const { return quantized() ? divide_up(padded(), 2 * block) : 0; }
    int first_scale() const { return heads * head_words(); }
    int64_t row_words() const { return round_up(int64_t{heads} * (head_words() + scale_words()), gguf_blocks ? 1 : 4); }

    /// An element is (code - zero) * scale.
    int zero() const { return 1 << (bits() - 1); }
    /// Where a column lies in its word. Neighbours are 16 bits apart, so that a mask makes them a pair of halves.
    int shift(int column) const { return column % (32 / bits()) / 2 * bits() + column % 2 * 16; }

    /// A block's extreme element is tried at each of these distances from the lowest code. The trial whose codes fit
    /// best is kept, with the scale of least squares.
    static constexpr std::array<float, 5> trials = {0, -0.5F, 0.5F, -1, 1};
    /// Quantised elements are clamped to this, which leaves room in a half for their rounding.
    static constexpr float largest = 60000;

    /// `values` are a head's. Halves are clamped to their range.
    void write(const float* values, int head_index, std::byte* row) const;
    /// Of a head's columns from `skipped` on.
    void read(const std::byte* row, int head_index, float* values) const;
};

/// "f16", "q8_0" or "q4_0", as in llama.cpp. Any other is a UsageError.
Type cache_type_named(std::string_view name);

}  // namespace millrace::quant
