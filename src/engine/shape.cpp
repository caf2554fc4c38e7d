#include "engine/shape.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/numbers.h"

namespace millrace::engine {
namespace {

using graph::page_size;

constexpr int largest_bucket = 8192;

/// Multiples of the matmuls' tiles, so close that from 128 rows on under an eighth of a step is padding.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a few hundred bytes
const std::vector<int> row_buckets = [] {
    std::vector<int> buckets{1, 2, 4, 8, 12, 16};
    while (buckets.back() < largest_bucket) {
        const int last = buckets.back();
        buckets.push_back(
            last + (last < 64 ? 8 : std::max(16, static_cast<int>(std::bit_floor(static_cast<unsigned>(last))) / 8)));
    }
    return buckets;
}();

int power_of_two_from(int value) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(value))); }

int page_bucket(int kv_slots) {
    const int pages = divide_up(kv_slots, page_size);
    if (pages <= 4) return 4;
    int bucket = 8;
    while (bucket < pages) bucket *= 4;
    return bucket;
}

Shape shape_for(const Capacity& capacity, int rows, int runs, int wanted, int depth) {
    Shape shape{.rows = rows, .runs = runs, .outputs = std::max(wanted, 1), .decoding = rows == runs};
    shape.pages = page_bucket(depth);
    if (!capacity.exact_rows) {
        // Runs and outputs of padding cost little, and each further shape costs kernels to compile.
        shape.rows = row_bucket(rows);
        if (runs > 1) shape.runs = std::min(shape.rows, row_bucket(capacity.sequences));
        const int most = capacity.samples && wanted <= capacity.sequences ? capacity.sequences : capacity.outputs;
        if (wanted > 1) shape.outputs = std::min(shape.rows, row_bucket(most));
    }
    if (shape.decoding && runs <= capacity.outputs) shape.outputs = shape.rows;
    return shape;
}

template <class Row>
void put(std::vector<int32_t>& words, const ParameterLayout::Table& table, int row, const Row& value) {
    std::memcpy(&words[table.offset + row * table.columns], &value, sizeof value);
}

graph::Sampling sampling_of(const BatchEntry& run, int wanted_row) {
    graph::Sampling sampling = run.sampling;
    sampling.counter += wanted_row;
    return sampling;
}

void write_pages(const BatchEntry& run, int index, const ParameterLayout& layout, const Capacity& capacity,
                 std::vector<int32_t>& words) {
    const int used = divide_up(run.end(), page_size);
    std::ranges::copy(run.pages.first(used), &words[layout.pages.offset + index * layout.pages.columns]);
    if (capacity.ring_pages == 0) return;
    int32_t* ring = &words[layout.ring.offset + index * layout.ring.columns];
    for (int page = std::max(0, used - capacity.ring_pages); page < used; page++)
        ring[page % layout.ring.columns] = run.slot.ring * capacity.ring_pages + page % capacity.ring_pages;
}

void write_encoder_tables(const Batch& batch, const ParameterLayout& layout, int window, std::vector<int32_t>& words) {
    int row = 0;
    for (int index = 0; index < std::ssize(batch); index++) {
        const BatchEntry& run = batch[index];
        for (int position = run.position; position < run.end(); position++, row++) {
            put(words, layout.segments, row, position >= run.first_segment ? 1 : 0);
            const graph::RowInfo info{position, index, std::min(position + window, run.end()) - 1};
            if (window > 0) put(words, layout.window_row_info, row, info);
        }
    }
}

/// Time, height and width. Text has the same on all three.
std::array<int32_t, 4> grid_position(std::span<const PromptImage> images, int position) {
    int saved = 0;
    for (const PromptImage& image : images) {
        const ImageTile& tile = *image.tile;
        const int index = position - image.position;
        const int start = image.position - saved;
        if (index < 0) break;
        if (index < tile.tokens()) return {start, start + index / tile.across, start + index % tile.across};
        saved += tile.tokens() - std::max(tile.across, tile.down);
    }
    return {position - saved, position - saved, position - saved};
}

}  // namespace

int row_bucket(int rows) {
    const auto bucket = std::ranges::lower_bound(row_buckets, rows);
    require(bucket != row_buckets.end(), "a step of ", rows, " rows is past the limit of ", largest_bucket);
    return *bucket;
}

int row_bucket_within(int64_t rows) { return std::ranges::upper_bound(row_buckets, std::max<int64_t>(rows, 1))[-1]; }

Shape shape_of(const Batch& batch, const Capacity& capacity, Stage stage) {
    int rows = 0;
    int wanted = 0;
    int depth = 0;
    for (const BatchEntry& run : batch) {
        rows += run.rows();
        wanted += run.wanted;
        depth = std::max(depth, run.end());
    }
    const int runs = static_cast<int>(batch.size());
    require(runs > 0 && runs <= capacity.sequences && rows <= capacity.rows && wanted <= capacity.outputs &&
                depth <= capacity.sequence_limit,
            "a step of ", runs, " runs, ", rows, " rows and ", wanted, " outputs at depth ", depth,
            " exceeds what the model was loaded for");
    Shape shape = shape_for(capacity, rows, runs, wanted, depth);
    shape.keeps_values = !capacity.samples ||
                         std::ranges::any_of(batch, [](const BatchEntry& run) { return run.reads || run.adjusted; });
    shape.has_images = std::ranges::any_of(batch, &BatchEntry::has_images);
    require(!shape.has_images || capacity.images.features > 0, "the model was loaded with no room for images");
    shape.stage = stage;
    return shape;
}

bool is_one_off(const Shape& shape, const Capacity& capacity) {
    constexpr int short_prompt = 32;
    return capacity.exact_rows && !shape.decoding && (shape.runs > 1 || shape.rows > short_prompt);
}

std::vector<Shape> largest_shapes(const Capacity& capacity) {
    // Attention splits its context further, with more scratch space, the fewer rows it has.
    constexpr int few_rows = 32;
    const int sequences = capacity.sequences;
    std::vector<Shape> shapes;
    for (const int rows : {capacity.rows, std::clamp(few_rows, sequences, capacity.rows), sequences}) {
        Shape shape = shape_for(capacity, rows, sequences, std::min(rows, capacity.outputs), capacity.sequence_limit);
        shape.keeps_values = !capacity.samples;
        shape.has_images = capacity.images.features > 0;
        if (shapes.empty() || shapes.back() != shape) shapes.push_back(shape);
    }
    if (capacity.mtp) shapes.emplace_back(shapes.back()).stage = Stage::MtpHead;
    if (capacity.samples) shapes.push_back(sampler_for(shapes.front()));
    return shapes;
}

std::vector<Shape> usual_shapes(const Capacity& capacity) {
    std::vector<Shape> shapes;
    const auto add = [&](const Shape& shape) {
        if (!std::ranges::contains(shapes, shape)) shapes.push_back(shape);
    };
    for (int depth = 1; depth <= capacity.sequence_limit; depth = page_bucket(depth) * page_size + 1) {
        for (const Shape& shape : reply_shapes(capacity, depth, false)) add(shape);
        for (const int bucket : row_buckets) {
            const int runs = std::min(bucket, capacity.sequences);
            add(shape_for(capacity, runs, runs, runs, depth));
            // Only attention depends on the depth, and one size of prompt has its kernels.
            const int rows = depth == 1 ? std::min(bucket, capacity.rows) : capacity.rows;
            add(shape_for(capacity, rows, 1, 1, depth));
            const int beside = std::clamp(rows - 1, 1, capacity.sequences);
            if (depth == 1) add(shape_for(capacity, rows, beside, beside, depth));
        }
    }
    for (const Shape& shape : reply_shapes(capacity, 1, true)) add(shape);
    return shapes;
}

std::vector<Shape> reply_shapes(const Capacity& capacity, int depth, bool keeps_values) {
    std::vector<Shape> shapes;
    for (int rows = 1; rows <= capacity.most_draft + 1; rows = row_bucket(rows) + 1) {
        Shape shape = shape_for(capacity, rows, 1, rows, std::min(depth, capacity.sequence_limit));
        if (rows == 1 && capacity.mtp) shapes.emplace_back(shape).stage = Stage::MtpHead;
        shape.keeps_values = keeps_values;
        shapes.push_back(shape);
        if (keeps_values) shapes.push_back(sampler_for(shape));
    }
    return shapes;
}

ParameterLayout::ParameterLayout(const Shape& shape, const Capacity& capacity) {
    const auto add = [this](int rows, size_t row_bytes) {
        const Table table{words, rows, static_cast<int>(row_bytes / sizeof(int32_t))};
        // Kernels may load four words at once.
        words += round_up(table.rows * table.columns, 4);
        return table;
    };
    ids = add(shape.rows, sizeof(Token));
    row_info = add(shape.rows, sizeof(graph::RowInfo));
    runs = add(shape.runs, sizeof(graph::SequenceSpan));
    wanted = add(shape.outputs, sizeof(int32_t));
    settings = add(shape.outputs, sizeof(graph::Sampling));
    pages = add(shape.runs, shape.pages * sizeof(int32_t));
    if (capacity.pooling != models::Pooling::None) segments = add(shape.rows, sizeof(int32_t));
    if (capacity.images.has_grid || capacity.assisted) positions = add(shape.rows, sizeof(graph::RowInfo));
    const bool images_see_ahead = shape.has_images && capacity.images.attention == models::ImageAttention::InWindows;
    if ((!capacity.causal || images_see_ahead) && capacity.window > 0)
        window_row_info = add(shape.rows, sizeof(graph::RowInfo));
    if (capacity.ring_pages > 0)
        ring = add(shape.runs, std::min(shape.pages, power_of_two_from(capacity.ring_pages)) * sizeof(int32_t));
}

std::vector<int> write_parameters(const Batch& batch, const Shape& shape, const Capacity& capacity,
                                  std::vector<int32_t>& words) {
    const ParameterLayout layout(shape, capacity);
    const bool gathered = shape.outputs < shape.rows;
    const int rope_lead = capacity.assisted && shape.stage == Stage::MtpHead ? 1 : 0;
    words.assign(layout.words, 0);
    std::vector<int> first_outputs;
    int row = 0;
    int output = 0;
    for (int index = 0; index < std::ssize(batch); index++) {
        const BatchEntry& run = batch[index];
        graph::SequenceSpan span{row, run.rows(), run.slot.state, run.position,
                                 static_cast<int>(run.draft_states.size())};
        std::ranges::copy(run.draft_states, span.draft_slots);
        put(words, layout.runs, index, span);
        write_pages(run, index, layout, capacity, words);
        first_outputs.push_back(gathered ? output : row + run.first_wanted);
        for (int i = 0; i < run.wanted; i++, output++) {
            put(words, layout.wanted, output, row + run.first_wanted + i);
            put(words, layout.settings, first_outputs.back() + i, sampling_of(run, i));
        }
        for (int i = 0; i < run.rows(); i++, row++) {
            const int position = run.position + i;
            const PromptImage* image = shape.has_images ? run.image_at(position) : nullptr;
            const graph::RowInfo usual{position, index, capacity.causal ? position : run.end() - 1};
            const graph::RowInfo ahead{position, index, image != nullptr ? image->end() - 1 : usual.last};
            // Gemma 4 looks an image's rows up in its second table as padding, which is token 0.
            put(words, layout.ids, row, image != nullptr ? 0 : run.tokens[i]);
            put(words, layout.row_info, row,
                capacity.images.attention == models::ImageAttention::Everywhere ? ahead : usual);
            if (layout.window_row_info.rows > 0) put(words, layout.window_row_info, row, ahead);
            if (layout.positions.rows > 0)
                put(words, layout.positions, row, grid_position(run.images, position + rope_lead));
        }
    }
    for (; row < shape.rows; row++) {
        put(words, layout.row_info, row, graph::RowInfo{.run = -1});
        if (layout.window_row_info.rows > 0) put(words, layout.window_row_info, row, graph::RowInfo{.run = -1});
    }
    if (!capacity.causal && layout.segments.rows > 0) write_encoder_tables(batch, layout, capacity.window, words);
    return first_outputs;
}

SamplerLayout::SamplerLayout(int outputs)
    : settings{0, outputs, sizeof(graph::Sampling) / sizeof(int32_t)},
      index{outputs * settings.columns, outputs, sizeof(graph::AdjustmentIndex) / sizeof(int32_t)},
      words(index.offset + outputs * index.columns) {}

int64_t SamplerLayout::most_words(int vocabulary) const {
    const int64_t changes = std::min(vocabulary, max_logit_changes) * sizeof(graph::LogitChange) / sizeof(int32_t);
    return round_up(words + index.rows * (divide_up(vocabulary, 32) + changes), 4);
}

void write_sampler_parameters(const Batch& batch, const Shape& shape, std::span<const int> first_outputs,
                              std::vector<int32_t>& words) {
    const SamplerLayout layout(shape.outputs);
    words.assign(layout.words, 0);
    for (int output = 0; output < shape.outputs; output++) put(words, layout.index, output, graph::AdjustmentIndex{});
    const auto append = [&](const auto& items) {
        const std::span bytes = std::as_bytes(std::span(items));
        const size_t offset = words.size();
        words.resize(offset + bytes.size() / sizeof(int32_t));
        std::ranges::copy(bytes, reinterpret_cast<std::byte*>(words.data() + offset));
        return static_cast<int32_t>(offset);
    };
    for (size_t index = 0; index < batch.size(); index++) {
        const BatchEntry& run = batch[index];
        for (int i = 0; i < run.wanted; i++) {
            put(words, layout.settings, first_outputs[index] + i, sampling_of(run, i));
            if (run.adjustments.empty()) continue;
            const auto& [changes, allowed] = run.adjustments[i];
            const graph::AdjustmentIndex entry{allowed.empty() ? -1 : append(allowed), append(changes),
                                               static_cast<int32_t>(changes.size())};
            put(words, layout.index, first_outputs[index] + i, entry);
        }
    }
}

}  // namespace millrace::engine
