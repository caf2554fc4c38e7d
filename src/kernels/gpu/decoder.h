#pragma once

#include <optional>

#include "kernels/gpu/launch_builder.h"
#include "kernels/gpu/layout.h"

namespace millrace::gpu {

/// One piece of a packed weight, bound to a launch.
struct Weight {
    Weight(LaunchBuilder& builder, const Tensor& tensor, int piece);

    WeightLayout layout;
    int operand;
    int rows;   ///< of each matrix, as far as they are in this piece
    int tiles;  ///< likewise
};

/// 32 quantised weights: weight i is unit * scales[s] * byte i of the codes - mins[s], where s = i / (32 /
/// scales.size()).
struct Group {
    std::vector<U32> codes;  ///< eight words of four signed bytes
    float unit;              ///< a power of two
    std::vector<F32> scales;
    std::vector<F32> mins;  ///< empty for types with none
};

/// Reads packed weights of one type and width, for every schedule. It fetches `count` groups at a time, a power of two
/// that divides a row, and decodes them in a later step, so that a kernel can keep loads in flight.
class Decoder {
public:
    /// Every thread must reach this, and a barrier must come before the first decoding.
    Decoder(Kernel& k, const WeightLayout& layout, int count);

    /// The size of the codebook with which a weight starts; 0 if its type has no grid.
    static int codebook_words(const WeightLayout& layout);
    /// The whole workgroup copies it to `memory`, where scattered look-ups cost less than in a cache.
    void stage_codebook(Kernel& k, Words weights, Words memory);

    /// The words of groups from batch * count, of `row` in `tile`. Of floats, they start `skipped` vec4s further on.
    std::vector<U32> fetch(Words weights, U32 tile, U32 row, U32 batch, U32 skipped = 0) const;
    /// How many that gives.
    size_t words() const;
    /// Of a quantised type.
    Group group(std::span<const U32> fetched, U32 batch, int index) const;
    /// Of any type: 32 weights.
    std::vector<F32> floats(std::span<const U32> fetched, U32 batch, int index) const;
    /// Of any type: 16 words of two halves. Each four weights are in the order that `half_order` gives.
    std::vector<U32> halves(std::span<const U32> fetched, U32 batch, int index) const;

    /// Bytes 0 and 2 of a word turn into a pair of halves without moving.
    static constexpr std::array<int, 4> half_order(bool quantized) {
        return quantized ? std::array{0, 2, 1, 3} : std::array{0, 1, 2, 3};
    }
    static constexpr int shared_bytes = 64;

private:
    std::array<const Plane*, 5> planes() const;
    int words_of(const Plane& plane) const;
    std::span<const U32> words_in(const Plane& plane, std::span<const U32> fetched) const;
    U32 field(const Plane& plane, std::span<const U32> fetched, U32 batch, int index) const;
    F32 factor_in(U32 word, int half) const;
    U32 source_word(const Plane& plane, std::span<const U32> fetched, int index, int word) const;
    U32 code_word(std::span<const U32> fetched, int index, int word) const;
    std::vector<U32> grid_words(std::span<const U32> fetched, U32 batch, int index) const;
    std::vector<F32> coded_scales(std::span<const U32> fetched, U32 batch, int index) const;
    std::array<lang::Half2, 2> scale_and_min(std::span<const U32> fetched, U32 batch, int index) const;
    lang::Half2 code_pair(std::span<const U32> fetched, int index, int pair) const;

    Kernel& k_;
    WeightLayout layout_;
    int count_;
    std::optional<Words> table_;
    std::optional<Words> staged_codebook_;
    mutable std::optional<Words> codebook_;  ///< the weight that was fetched from last, which starts with it
};

}  // namespace millrace::gpu
