#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "engine/batch.h"
#include "engine/layout.h"

namespace millrace::engine {

enum class Stage {
    Model,
    MtpHead,  ///< one row for each run, whose hidden state is in Workspace's own rows
    Sampler,  ///< adjusts and samples the logits that the step before kept
};

/// All that a step's graph depends on. Batches of one shape differ only in their parameters.
struct Shape {
    int rows = 1;
    int runs = 1;
    int outputs = 1;  ///< as many as `rows`: output i is row i
    int pages = 1;    ///< the width of the page table
    bool decoding = true;
    bool keeps_values = false;  ///< for the host or the sampler; otherwise the step samples them itself
    bool has_images = false;
    Stage stage = Stage::Model;
    bool adapted = false;  ///< some row uses a LoRA adapter

    auto operator<=>(const Shape&) const = default;
};

/// A GPU's kernels are specialised by the number of rows, so that is rounded up to one of a few.
int row_bucket(int rows);
/// The largest bucket that is at most `rows`, which is 1 or more.
int row_bucket_within(int64_t rows);

Shape shape_of(const Batch& batch, const Capacity& capacity, Stage stage = Stage::Model);
inline Shape sampler_for(const Shape& shape) { return {.outputs = shape.outputs, .stage = Stage::Sampler}; }

/// Whether the shape is unlikely to come again: on the CPU, that of a step with a prompt, unless it is short and alone.
bool is_one_off(const Shape& shape, const Capacity& capacity);

/// The shapes that need the most memory.
std::vector<Shape> largest_shapes(const Capacity& capacity);

/// Shapes that between them have nearly all the kernels of a server, the likeliest first.
std::vector<Shape> usual_shapes(const Capacity& capacity);

/// Those of a lone reply at this depth, with and without a draft.
std::vector<Shape> reply_shapes(const Capacity& capacity, int depth, bool keeps_values);

/// Where each of a step's parameters is in the one array of words that holds them all.
struct ParameterLayout {
    struct Table {
        int offset = 0;
        int rows = 0;
        int columns = 0;
    };

    ParameterLayout(const Shape& shape, const Capacity& capacity);

    int words = 0;
    Table ids;
    Table row_info;
    Table runs;
    Table wanted;
    Table settings;
    Table pages;
    Table ring;
    Table positions;        ///< for RoPE, where images have a grid or there is an assistant
    Table segments;         ///< of an encoder
    Table window_row_info;  ///< `row_info` for the layers with a sliding window, where they see further ahead
};

/// Fills `words`, and returns the index of each run's first output.
std::vector<int> write_parameters(const Batch& batch, const Shape& shape, const Capacity& capacity,
                                  std::vector<int32_t>& words);

/// Likewise for the sampler, whose array goes on with the masks and changes that graph::Adjust's index points to.
struct SamplerLayout {
    explicit SamplerLayout(int outputs);

    /// Enough for this vocabulary.
    int64_t most_words(int vocabulary) const;

    ParameterLayout::Table settings;
    ParameterLayout::Table index;
    int words = 0;  ///< of those two
};

void write_sampler_parameters(const Batch& batch, const Shape& shape, std::span<const int> first_outputs,
                              std::vector<int32_t>& words);

}  // namespace millrace::engine
