#include "engine/image_encoder.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "check/schedules.h"
#include "engine/devices.h"
#include "engine/shape.h"
#include "engine/workspace.h"

namespace millrace::engine {

using compiler::SharedResident;
using graph::Tensor;

/// The encoder on one device. Its residents are declared for the largest tile, and allocated by `load`.
class ImageEncoder::Loaded final : public models::StepBuilder {
public:
    Loaded(const models::Vision& vision, const Options& options)
        : vision_(vision),
          devices_(options),
          device_(*devices_.chosen().front()),
          weights_(device_),
          executor_({.poison = options.poison, .schedules = check::tuned_schedules}),
          most_tokens_(padded(vision.processor.most_tokens)),
          tokens_(most_tokens_) {
        for (int stage = 0; stage < vision.stages(); stage++) {
            const std::unique_ptr<graph::Graph> graph = build(stage);
            if (stage < 2 || stage + 1 == vision.stages()) arena_.include(compiler::arena_size(*graph));
        }
        vision.model.refuse_ignored();
    }

    bool is_on_cpu() const { return is_cpu(device_); }

    void load() {
        size_t needed = weights_.bytes() + arena_.bytes(device_);
        for (const auto& [name, resident] : buffers_) needed += compiler::allocated_bytes(*resident);
        require<OutOfMemory>(is_on_cpu() || needed <= devices_.budget(device_), "it needs ", needed >> 20, " MiB, and ",
                             device_.info().name, " has ", devices_.budget(device_) >> 20, " MiB left");
        for (const auto& [name, resident] : buffers_) compiler::allocate(*resident);
        if (!is_on_cpu()) executor_.reserve(arena_);
        weights_.load();
        vision_.model.file.require_unchanged();
    }

    void begin(const ImageTile& tile) {
        const media::Processor& processor = vision_.processor;
        tokens_ = padded(tile.tokens());
        const int real = tile.tokens() * processor.merge * processor.merge;
        pixels_.assign(size_t{3} * processor.patch * processor.patch * rows(), 0);
        processor.write_patches(tile.pixels, pixels_);
        std::vector<std::array<int32_t, 4>> ids(rows()), positions(rows());
        std::vector<std::array<float, 4>> weights(rows());
        std::vector<graph::RowInfo> infos(rows(), {.run = -1});
        for (int index = 0; index < real; index++) {
            const auto [column, row] = processor.place_of(tile.pixels, index);
            const models::Blend blend = vision_.blend_of(tile.pixels, column, row);
            ids[index] = blend.ids;
            weights[index] = blend.weights;
            positions[index] = vision_.position_of(column, row);
            infos[index] = {index, 0, real - 1};
        }
        const std::vector<int32_t> pages(std::from_range, std::views::iota(0, page_columns(most_tokens_)));
        write("pixels", pixels_);
        write("ids", ids);
        write("weights", weights);
        write("positions", positions);
        write("row_info", infos);
        write("pages", pages);
    }

    void run(int stage) { executor_.run(*build(stage)); }

    HostBytes features_of(const ImageTile& tile) {
        HostBytes features(sizeof(float) * tile.tokens() * vision_.traits.features);
        device_.read(compiler::rows_of(*buffers_.at("features"), 0, tile.tokens()), features.data());
        device_.synchronize();
        if (is_on_cpu()) vision_.model.file.require_unchanged();
        return features;
    }

    Tensor packed(const GgufTensor& tensor) override {
        SharedResident& resident = named_weights_[tensor.name];
        if (!resident) {
            const int rows = models::checked_extent(tensor.rows(), "rows of a matrix");
            resident = weights_.add_packed(
                {tensor.name, tensor.type, rows, static_cast<int>(tensor.extents[0]), 1, tensor.data});
        }
        return graph_->use(resident);
    }

    Tensor constant(const std::string& name, Type type, int rows, int columns,
                    const std::function<std::vector<float>()>& compute) override {
        SharedResident& resident = named_weights_["plain " + name];
        if (!resident)
            resident = weights_.add_plain(name, type, rows, columns, std::as_bytes(std::span<const float>(compute())));
        return graph_->use(resident);
    }

    /// A layer's keys and values are of no use to the next, so all share one cache.
    models::Cache cache(int /*layer*/, const models::CacheShape& shape) override {
        const auto half = [&](const char* name, int head) {
            const auto columns = static_cast<int>(2 * quant::CacheLayout{Type::F16, shape.kv_heads, head}.row_words());
            return buffer(cat(name, columns), Type::F16, round_up(rows_of(most_tokens_), graph::page_size), columns);
        };
        const Tensor pages =
            buffer("pages", Type::I32, 1, page_columns(most_tokens_)).slice_columns(0, page_columns(tokens_));
        return {
            half("keys", shape.key_head), half("values", shape.value_head), row_info(), pages, Type::F16, Type::F16};
    }

    Tensor row_info() override { return of_patches("row_info", Type::I32, 4); }
    models::Positions positions() override { return {of_patches("positions", Type::I32, 4), true}; }

    // An image has no tokens, no history and no adapters, and its encoder lies on one device.
    void enter(Part /*part*/, int /*layer*/) override {}
    Tensor state(const std::string& /*name*/, int /*size*/) override { return {}; }
    Tensor look_up(const Tensor& /*table*/) override { return {}; }
    Tensor runs() override { return {}; }
    models::ImageRows image_rows() override { return {}; }
    int context() const override { return rows(); }
    Tensor segments() override { return {}; }
    Tensor adapter_scales() override { return {}; }
    bool decoding() const override { return false; }
    Tensor wanted_rows(const Tensor& x) override { return x; }

private:
    /// A GPU's kernels are specialised by the number of rows.
    int padded(int tokens) const { return is_on_cpu() || tokens > max_batch ? tokens : row_bucket(tokens); }
    int rows_of(int tokens) const { return tokens * vision_.processor.merge * vision_.processor.merge; }
    int rows() const { return rows_of(tokens_); }
    int page_columns(int tokens) const {
        return static_cast<int>(std::bit_ceil<unsigned>(divide_up(rows_of(tokens), graph::page_size)));
    }

    std::unique_ptr<graph::Graph> build(int stage) {
        auto graph = std::make_unique<graph::Graph>(device_);
        graph_ = graph.get();
        const int patch = vision_.processor.patch;
        const models::Patches patches{of_patches("pixels", Type::F32, 3 * patch * patch),
                                      of_patches("ids", Type::I32, 4).reshape(4 * rows(), 1),
                                      of_patches("weights", Type::F32, 4)};
        positions();
        vision_.build(*this, stage, patches, of_patches("hidden", Type::F32, vision_.model.width),
                      buffer("features", Type::F32, most_tokens_, vision_.traits.features).slice_rows(0, tokens_));
        return graph;
    }

    Tensor buffer(const std::string& name, Type type, int rows, int columns) {
        SharedResident& resident = buffers_[name];
        if (!resident) resident = declare_bindable(device_, "an image's " + name, type, rows, columns);
        return graph_->use(resident);
    }

    Tensor of_patches(const char* name, Type type, int columns) {
        return buffer(name, type, rows_of(most_tokens_), columns).slice_rows(0, rows());
    }

    template <class Element>
    void write(const char* name, const std::vector<Element>& elements) {
        write_start(*buffers_.at(name), std::as_bytes(std::span(elements)));
    }

    const models::Vision& vision_;
    Devices devices_;
    Device& device_;
    compiler::Weights weights_;
    std::map<std::string, SharedResident> named_weights_;
    std::map<std::string, SharedResident> buffers_;
    compiler::ArenaSize arena_;
    compiler::Executor executor_;
    std::vector<float> pixels_;  ///< kept, as fresh memory costs more than filling it
    int most_tokens_;
    int tokens_;                     ///< of the tile at hand, with padding
    graph::Graph* graph_ = nullptr;  ///< that is being built
};

namespace {

Options on_cpu(Options options) {
    options.devices = {"cpu"};
    return options;
}

}  // namespace

ImageEncoder::ImageEncoder(std::shared_ptr<const models::Vision> vision, Options options)
    : vision_(std::move(vision)), options_(std::move(options)) {
    options_.shares.clear();
    const Loaded unloaded(*vision_, on_cpu(options_));
}

ImageEncoder::~ImageEncoder() = default;

void ImageEncoder::load() {
    const auto on = [&](const Options& options) {
        auto loaded = std::make_unique<Loaded>(*vision_, options);
        loaded->load();
        return loaded;
    };
    try {
        loaded_ = on(options_);
    } catch (const OutOfMemory& error) {
        loaded_ = on(on_cpu(options_));
        notice("the image encoder runs on the CPU: ", error.what());
    }
}

void ImageEncoder::advance(const std::shared_ptr<ImageTile>& tile) {
    if (!loaded_) load();
    // After a failure, the tile starts again.
    if (std::exchange(tile_, nullptr) != tile) {
        loaded_->begin(*tile);
        stage_ = 0;
    }
    loaded_->run(stage_);
    if (++stage_ < vision_->stages())
        tile_ = tile;
    else
        tile->features = loaded_->features_of(*tile);
}

}  // namespace millrace::engine
