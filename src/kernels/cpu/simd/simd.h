#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>

#include "graph/node.h"
#include "kernels/cpu/packing.h"

/// The inner loops, each for one thread, compiled once for each instruction set.
namespace millrace::cpu {

/// A slice of activations, rounded to int8 for the matmuls with one kind of weight.
struct Slice {
    int8_t values[slice_columns];
    float scale;
    float bias;  ///< times `scale`, what an integer sum holds before anything is added to it, negated
    /// For each span of the weights' scales, from the sum of the rounded values.
    union Correction {
        int32_t start;  ///< where the integer sum starts, which takes off the codes' zero
        float minus;    ///< for weights with mins: what multiplies the min
    } corrections[2];
};

/// One row of a matmul.
struct Line {
    const void* x;  ///< slices if the weights are quantised, else floats
    float* y;
};

/// How many places a core reads in turn to draw the most from memory.
int weight_streams();
constexpr int most_weight_streams = 8;

/// With no more lines than this, a matmul waits for memory and not for arithmetic.
constexpr int few_lines = 7;

/// Part of a matmul: y[row] for `rows` of a matrix from `first_row`, which starts a tile, and for some lines.
struct MatmulJob {
    const PanelLayout* layout;
    const std::byte* matrix;
    int first_row;
    int rows;
    std::span<const Line> lines;
};

/// One run's part of the attention cache.
struct History {
    const graph::Attention* op;
    const uint16_t* keys;
    const uint16_t* values;
    int64_t key_stride;
    int64_t value_stride;
    std::span<const int32_t> pages;

    int64_t kv_slot(int position) const {
        const int page = pages[position / graph::page_size & (pages.size() - 1)];
        return int64_t{page} * graph::page_size + position % graph::page_size;
    }
};

/// One head of one row.
struct Query {
    const float* q;
    float* out;
    int first;
    int last;
    float sink;  ///< the lowest float if there is none
};

constexpr int max_queries = 64;

/// The first position past the segment of this one. Threads can share a row's segments, and since these show in the
/// rounding, they depend on nothing but the position. There are 32 up to 2,048, and 16 more for each doubling.
constexpr int segment_end(int position) {
    const int length =
        std::max(graph::page_size, static_cast<int>(std::bit_floor(static_cast<unsigned>(position)) / 16));
    return (position / length + 1) * length;
}

/// A row's attention over one segment, before the division.
struct Partial {
    float* sums;     ///< [heads][padded_head(value_head)]
    float* largest;  ///< [heads], the score that the weights are relative to
    float* total;    ///< [heads], of the weights
};

/// One row of one head of a recurrent operator, whose state is `lines` of `size`.
struct Recurrence {
    float* state;
    int lines;
    int size;
    const float* x;
    const float* write;  ///< B or k
    const float* read;   ///< C or q
    float* y;
    float decay;
    float rate;  ///< t, or sigmoid(beta)
};

/// Unless noted, `y` may be the same array as an input, but may not overlap it otherwise.
struct Simd {
    void (*quantize)(const PanelLayout& weights, const float* x, Slice* y);
    /// Up to `weight_streams` products that differ only in their matrices and lines, and whose weights it reads in
    /// turn.
    void (*multiply_codes)(std::span<const MatmulJob> products);
    void (*multiply_floats)(const MatmulJob& product);

    /// Up to `max_queries` that share a cache head, whose positions rise, and together leave no gap.
    void (*attend_many)(const History& history, int kv_head, std::span<const Query> queries);
    /// All heads of one row, over positions `first` to `last` of one segment.
    void (*attend_one)(const History& history, const float* q, int first, int last, const Partial& partial);
    /// One head's result.
    void (*merge_segments)(const graph::Attention& op, std::span<const Partial> segments, int head, float sink,
                           float* y);

    void (*unary)(const graph::Unary& op, const float* x, float* y, int count);
    /// `other` is one number if `repeated`.
    void (*binary)(const graph::Binary& op, const float* x, const float* other, bool repeated, float* y, int count);
    /// `weight` and `bias` may be null.
    void (*norm)(const graph::Norm& op, const float* x, const float* weight, const float* bias, float* y);
    /// In place.
    void (*rotate)(const graph::Rope& op, int position, std::span<const int32_t> steps, float* y, int count);
    void (*hadamard)(int width, const float* x, float* y, int count);
    /// y += factor x
    void (*add_scaled)(float factor, const float* x, float* y, int count);
    /// y += a b
    void (*add_product)(const float* a, const float* b, float* y, int count);
    /// To f16, clamped to its range.
    void (*narrow)(const float* x, uint16_t* y, int count);
    /// NaN if any is.
    float (*largest)(const float* x, int count);
    float (*dot)(const float* a, const float* b, int count);
    /// Without the term D x.
    void (*scan)(const Recurrence& step);
    /// With q and k already scaled.
    void (*delta_rule)(const Recurrence& step);
};

/// An empty name stands for the one in MILLRACE_CPU, or else the fastest.
const Simd& simd_for(std::string_view instruction_set);

}  // namespace millrace::cpu
