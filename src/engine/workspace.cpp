#include "engine/workspace.h"

#include <algorithm>
#include <climits>
#include <cstring>

#include "base/error.h"
#include "check/schedules.h"
#include "engine/device_pool.h"

namespace millrace::engine {

using graph::page_size;
using graph::Tensor;

namespace {

Survey::Role role_of(const std::string& name, models::StepBuilder::Part part) {
    using Part = models::StepBuilder::Part;
    if (part == Part::Experts) return Survey::Role::Expert;
    if (part == Part::Input && name.ends_with("token_embd.weight")) return Survey::Role::Table;
    return name.contains(".ffn_") && !name.contains("_inp") ? Survey::Role::FeedForward : Survey::Role::Other;
}

/// A row's features, and then whether it is text, in whole vec4s.
int image_row_size(const Capacity& capacity) { return round_up(capacity.images.features + 1, 4); }

constexpr const char* hidden_state = "the last hidden state";

}  // namespace

SharedResident declare_bindable(Device& device, const std::string& name, Type type, int64_t rows, int columns) {
    const size_t limit = device.info().capabilities.max_binding;
    const size_t bytes = bytes_of(type, rows * columns);
    require<OutOfMemory>(bytes <= limit && rows <= INT_MAX, name, " needs ", bytes >> 20, " MiB, but a buffer of ",
                         device.info().name, " holds at most ", limit >> 20, " MiB; lower -c or -np");
    return compiler::declare_resident(device, name, type, static_cast<int>(rows), columns);
}

void write_start(const graph::Resident& resident, std::span<const std::byte> bytes) {
    Range range = compiler::whole(resident);
    range.size = bytes.size();
    resident.device->write(range, bytes.data());
}

/// Builds one shape's graph, and declares in the workspace whatever the model asks for first.
class Workspace::Builder final : public models::StepBuilder {
public:
    Builder(Workspace& workspace, const Shape& shape)
        : workspace_(workspace),
          placement_(workspace.layout_.placement),
          capacity_(workspace.layout_.capacity),
          shape_(shape),
          layout_(shape, capacity_),
          device_(&placement_.input()),
          graph_(*device_) {}

    compiler::Program build() {
        const Tensor values = compute();
        enter(Part::Output, 0);
        const Outputs& outputs = workspace_.outputs_;
        if (shape_.keeps_values)
            copy_to(values, output_rows(outputs.values));
        else
            sample(values, settings(), output_rows(outputs.tokens));
        return compiler::Program(graph_);
    }

    void enter(Part part, int layer) override {
        part_ = part;
        // The MTP head's layer goes with the last one.
        const int last = workspace_.model_->layers - 1;
        layer_ = part == Part::Input ? 0 : part >= Part::Output ? last : std::min(layer, last);
        device_ = (part == Part::Experts ? placement_.experts : placement_.layers).at(layer_);
        graph_.run_on(*device_);
    }

    Tensor packed(const GgufTensor& tensor) override {
        const std::string name = qualified(tensor.name);
        Device& device = placement_.device_of(name, *device_);
        SharedResident& resident = workspace_.named_weights_[{&device, name}];
        if (!resident) {
            require(tensor.rows() <= INT_MAX, tensor.name, " has ", tensor.rows(), " rows, past the limit of ",
                    INT_MAX);
            resident = weights(device).add_packed({.name = name,
                                                   .type = tensor.type,
                                                   .rows = static_cast<int>(tensor.rows()),
                                                   .columns = static_cast<int>(tensor.extents[0]),
                                                   .matrices = static_cast<int>(tensor.extents[2]),
                                                   .bytes = tensor.data,
                                                   .pageable = !workspace_.model_->adapters.holds(tensor)});
        }
        const Survey::Role role = role_of(tensor.name, part_);
        if (role != Survey::Role::Table) pin(*resident);
        Survey::Weight& surveyed = workspace_.survey_.weights[name];
        surveyed = {layer_, std::max(surveyed.role, role), tensor.data.size()};
        return graph_.use(resident);
    }

    Tensor constant(const std::string& name, Type type, int rows, int columns,
                    const std::function<std::vector<float>()>& compute) override {
        Device& device = placement_.device_of(qualified(name), *device_);
        SharedResident& resident = workspace_.named_weights_[{&device, "plain " + qualified(name)}];
        if (!resident) {
            const std::vector<float> values = compute();
            resident = weights(device).add_plain(name, type, rows, columns, std::as_bytes(std::span(values)));
        }
        return graph_.use(resident);
    }

    models::Cache cache(int layer, const models::CacheShape& shape) override {
        workspace_.survey_.window = std::max(workspace_.survey_.window, shape.window);
        const bool ring = shape.window > 0 && capacity_.ring_pages > 0;
        const int64_t pages = ring ? int64_t{capacity_.slots} * capacity_.ring_pages : capacity_.pages;
        const auto half = [&](const char* kind, Type type, int head) {
            const int columns = 2 * static_cast<int>(quant::CacheLayout{type, shape.kv_heads, head}.row_words());
            const std::string name = cat("the cache of layer ", layer, "'s ", kind);
            if (shape.window == 0 && !workspace_.memories_.contains(name))
                surveyed().kv_slot_bytes += bytes_of(Type::F16, columns);
            return memory(name, Type::F16, pages * page_size, columns, ring ? Memory::Unit::Ring : Memory::Unit::Page);
        };
        const Tensor keys = half("keys", capacity_.key_type, shape.key_head);
        const Tensor values = shape.latent ? keys : half("values", capacity_.value_type, shape.value_head);
        const bool sees_ahead = shape.window > 0 && layout_.window_row_info.rows > 0;
        Device& home = *keys.resident()->device;
        return {keys,
                values,
                parameter(sees_ahead ? layout_.window_row_info : layout_.row_info, home),
                parameter(ring ? layout_.ring : layout_.pages, home),
                capacity_.key_type,
                capacity_.value_type};
    }

    Tensor state(const std::string& name, int size) override {
        if (!workspace_.memories_.contains(name)) workspace_.survey_.state_bytes += bytes_of(Type::F32, size);
        return memory(name, Type::F32, capacity_.slots + capacity_.draft_states, size, Memory::Unit::State);
    }

    Tensor look_up(const Tensor& table) override {
        // Only a model on one device has its steps queued ahead; elsewhere the tokens would have to be fetched.
        const bool feeds_itself = capacity_.samples && placement_.devices().size() == 1;
        return get_rows(table, parameter(layout_.ids),
                        feeds_itself ? graph_.use(workspace_.outputs_.tokens) : Tensor{});
    }

    models::Positions positions() override {
        if (!capacity_.images.has_grid && part_ != Part::Assistant) return {row_info()};
        return {parameter(layout_.positions), shape_.has_images};
    }

    models::ImageRows image_rows() override {
        if (!shape_.has_images || shape_.stage != Stage::Model) return {};
        const int features = capacity_.images.features;
        SharedResident& table = workspace_.image_rows_[device_];
        if (!table)
            table = declare_bindable(*device_, "a step's images", Type::F32, most_rows(), image_row_size(capacity_));
        const Tensor rows = graph_.use(table).slice_rows(0, shape_.rows);
        return {rows.slice_columns(features, 1), rows.slice_columns(0, features)};
    }

    Tensor row_info() override { return parameter(layout_.row_info); }
    Tensor runs() override { return parameter(layout_.runs); }
    int context() const override { return capacity_.sequence_limit; }
    Tensor segments() override { return parameter(layout_.segments); }

    Tensor adapter_scales() override {
        if (!shape_.adapted) return {};
        SharedResident& table = workspace_.adapter_scales_[device_];
        if (!table)
            table = declare_bindable(*device_, "the adapters' scales", Type::F32, most_rows(),
                                     workspace_.model_->adapters.rank());
        return graph_.use(table).slice_rows(0, shape_.rows);
    }

    bool decoding() const override { return shape_.decoding; }

    Tensor wanted_rows(const Tensor& x) override { return narrows_late() ? x : gathered(x); }

private:
    std::string qualified(const std::string& name) const { return part_ == Part::Assistant ? "mtp." + name : name; }
    int most_rows() const { return capacity_.exact_rows ? capacity_.rows : row_bucket(capacity_.rows); }

    /// The MTP head needs the hidden state of every row, and a deterministic step rounds as if there were one.
    bool narrows_late() const { return capacity_.mtp || capacity_.deterministic; }

    Tensor compute() {
        const models::Model& model = *workspace_.model_;
        const Outputs& outputs = workspace_.outputs_;
        if (shape_.stage == Stage::Sampler) {
            enter(Part::Output, 0);
            const Tensor words = graph_.use(workspace_.sampler_parameters_);
            return adjust(output_rows(outputs.values), table_in(words, SamplerLayout(shape_.outputs).index), words);
        }
        if (shape_.stage == Stage::MtpHead) {
            const auto [hidden, logits] =
                model.predict_further(*this, output_rows(outputs.hidden), models::MtpWork::Whole);
            copy_to(hidden, output_rows(outputs.hidden));
            return logits;
        }
        const bool embeds = capacity_.pooling != models::Pooling::None;
        if (!narrows_late()) return embeds ? model.hidden(*this) : model.logits(*this);
        const Tensor hidden = model.hidden(*this);
        if (embeds) return gathered(hidden);
        if (capacity_.mtp) model.predict_further(*this, of_rows_before(hidden), models::MtpWork::CacheOnly);
        enter(Part::Output, 0);
        return model.head(*this, gathered(hidden));
    }

    /// For each row, that of the token before it: a convolution whose state carries it from step to step.
    Tensor of_rows_before(const Tensor& hidden) {
        const Tensor taps = constant("a delay of one row", Type::F32, hidden.columns, 2, [&] {
            std::vector<float> values(size_t{2} * hidden.columns);
            for (size_t i = 0; i < values.size(); i += 2) values[i] = 1;
            return values;
        });
        return graph_
            .add(graph::Convolve{.activated = 0}, {hidden, taps, {}, state(hidden_state, hidden.columns), runs()})
            .front();
    }

    Tensor gathered(const Tensor& x) {
        if (shape_.outputs < shape_.rows) return get_rows(x, parameter(layout_.wanted));
        return capacity_.deterministic ? copy(x) : x;  // which keeps kernels from fusing, as gathering does
    }

    Tensor settings() {
        if (shape_.stage != Stage::Sampler) return parameter(layout_.settings);
        return table_in(graph_.use(workspace_.sampler_parameters_), SamplerLayout(shape_.outputs).settings);
    }

    static Tensor table_in(const Tensor& words, const ParameterLayout::Table& table) {
        return words.slice_columns(table.offset, table.rows * table.columns).reshape(table.rows, table.columns);
    }

    compiler::Weights& weights(Device& device) {
        return workspace_.weights_.try_emplace(&device, device).first->second;
    }

    /// What is pinned once it is loaded is settled by then.
    void pin(graph::Resident& resident) const {
        if (is_cpu(*resident.device) && !resident.pieces.front().range.buffer)
            resident.pinned_for = placement_.stream_through;
    }

    Survey::Layer& surveyed() { return workspace_.survey_.layers.at(layer_); }
    Tensor output_rows(const SharedResident& resident) { return graph_.use(resident).slice_rows(0, shape_.outputs); }

    Tensor memory(const std::string& name, Type type, int64_t rows, int columns, Memory::Unit unit) {
        Memory& memory = workspace_.memories_[name];
        if (!memory.resident) memory = {declare_bindable(*device_, name, type, rows, columns), unit};
        if (type != Type::F32) pin(*memory.resident);  // a KV cache, which a GPU may borrow with the layer's weights
        return graph_.use(memory.resident);
    }

    Tensor parameter(const ParameterLayout::Table& table) { return parameter(table, *device_); }

    Tensor parameter(const ParameterLayout::Table& table, Device& device) {
        SharedResident& resident = workspace_.parameters_[&device];
        if (!resident) resident = declare_bindable(device, "the page table", Type::I32, 1, workspace_.parameter_words_);
        return table_in(graph_.use(resident), table);
    }

    Workspace& workspace_;
    const Placement& placement_;
    const Capacity& capacity_;
    Shape shape_;
    ParameterLayout layout_;
    Part part_ = Part::Input;
    int layer_ = 0;
    Device* device_;
    graph::Graph graph_;
};

Workspace::Workspace(const models::Model& model, ModelLayout layout) : model_(&model), layout_(std::move(layout)) {
    survey_.layers.resize(model.layers);
    const std::vector<Shape> shapes = largest_shapes(layout_.capacity);
    parameter_words_ = ParameterLayout(shapes.front(), layout_.capacity).words;
    declare_outputs();
    const compiler::Options options{.schedules = check::tuned_schedules,
                                    .deterministic = layout_.capacity.deterministic,
                                    .stream_through = layout_.placement.stream_through,
                                    .stream_rows = layout_.placement.stream_rows};
    for (Shape shape : shapes) {
        arena_.include(compiler::arena_size(build(shape).graph(), options));
        shape.adapted = model.adapters.rank() > 0;
        if (shape.adapted) arena_.include(compiler::arena_size(build(shape).graph(), options));
    }
    for (const auto& [device, weights] : weights_) weight_bytes_[device] = weights.bytes();
}

void Workspace::declare_outputs() {
    const Capacity& capacity = layout_.capacity;
    const int rows = capacity.exact_rows ? capacity.outputs : row_bucket(capacity.outputs);
    const auto declare = [&](const char* name, Type type, int columns) {
        return declare_bindable(layout_.placement.output(), name, type, rows, columns);
    };
    const bool embeds = capacity.pooling != models::Pooling::None;
    outputs_.values = declare("a step's results", Type::F32, embeds ? model_->width : model_->vocabulary);
    if (!capacity.samples) return;
    outputs_.tokens = declare("a step's tokens", Type::I32, 1);
    if (capacity.mtp) outputs_.hidden = declare("a step's hidden states", Type::F32, model_->width);
    sampler_parameters_ = declare_bindable(layout_.placement.output(), "a step's masks and penalties", Type::I32, 1,
                                           static_cast<int>(SamplerLayout(rows).most_words(model_->vocabulary)));
}

compiler::Program Workspace::build(const Shape& shape) { return Builder(*this, shape).build(); }

std::vector<SharedResident> Workspace::step_residents() const {
    std::vector<SharedResident> residents{outputs_.tokens, outputs_.values, outputs_.hidden, sampler_parameters_};
    std::erase(residents, nullptr);
    for (const auto& [device, resident] : parameters_) residents.push_back(resident);
    for (const auto& [device, resident] : image_rows_) residents.push_back(resident);
    for (const auto& [device, resident] : adapter_scales_) residents.push_back(resident);
    return residents;
}

Footprint Workspace::footprint(Device& device) const {
    Footprint footprint{.device = device.info().name, .scratch = arena_.bytes(device)};
    if (weight_bytes_.contains(&device)) footprint.weights = weight_bytes_.at(&device);
    for (const auto& [name, memory] : memories_)
        if (memory.resident->device == &device) footprint.cache += compiler::allocated_bytes(*memory.resident);
    for (const SharedResident& resident : step_residents())
        if (resident->device == &device) footprint.scratch += compiler::allocated_bytes(*resident);
    return footprint;
}

void Workspace::load(const Progress& progress) {
    for (const auto& [name, memory] : memories_) compiler::allocate(*memory.resident);
    for (const SharedResident& resident : step_residents()) compiler::allocate(*resident);

    size_t total = 0;
    for (const auto& [device, bytes] : weight_bytes_) total += bytes;
    size_t before = 0;
    for (auto& [device, weights] : weights_) {
        const size_t bytes = weight_bytes_.at(device);
        const auto report = [&](size_t done, size_t of) {
            if (progress && done < of)
                progress("loading", before + static_cast<size_t>(1.0 * bytes * done / of), total);
        };
        if (layout_.paged && is_cpu(*device)) weights.page_from(model_->file.path());
        weights.load(report, [this](std::span<const std::byte> part) {
            model_->file.release(part);
            if (model_->assistant) model_->assistant->file.release(part);
        });
        before += bytes;
    }
    if (progress) progress("loading", total, total);
}

void Workspace::poison() {
    for (const auto& [name, memory] : memories_) {
        const Range range = compiler::whole(*memory.resident);
        // All ones is NaN as f16 and as f32.
        memory.resident->device->write(range, std::vector<uint8_t>(range.size, 0xff).data());
    }
}

Scattered Workspace::page(int index) const {
    Scattered page;
    for (const auto& [name, memory] : memories_)
        if (memory.unit == Memory::Unit::Page)
            page.parts.emplace_back(memory.resident->device,
                                    compiler::rows_of(*memory.resident, index * page_size, page_size));
    return page;
}

Scattered Workspace::slot(Slot slot) const {
    const int ring_rows = layout_.capacity.ring_pages * page_size;
    Scattered parts;
    for (const auto& [name, memory] : memories_) {
        const graph::Resident& resident = *memory.resident;
        if (memory.unit == Memory::Unit::Ring)
            parts.parts.emplace_back(resident.device, compiler::rows_of(resident, slot.ring * ring_rows, ring_rows));
        if (memory.unit == Memory::Unit::State)
            parts.parts.emplace_back(resident.device, compiler::rows_of(resident, slot.state, 1));
    }
    return parts;
}

void Workspace::recall_hidden_state(Slot slot, int row) {
    const graph::Resident& states = *memories_.at(hidden_state).resident;
    states.device->copy(compiler::rows_of(states, slot.state, 1), compiler::rows_of(*outputs_.hidden, row, 1));
}

void Workspace::write_adapter_scales(std::span<const float> table) {
    for (const auto& [device, resident] : adapter_scales_)
        device->write(compiler::rows_of(*resident, 0, static_cast<int>(table.size()) / resident->columns),
                      table.data());
}

void Workspace::write_parameters(const std::vector<int32_t>& words) {
    for (const auto& [device, resident] : parameters_) write_start(*resident, std::as_bytes(std::span(words)));
}

void Workspace::write_sampler_parameters(const std::vector<int32_t>& words) {
    write_start(*sampler_parameters_, std::as_bytes(std::span(words)));
}

void Workspace::write_image_rows(const Batch& batch, const Shape& shape) {
    const size_t features = layout_.capacity.images.features;
    const size_t row_bytes = features * sizeof(float);
    const size_t size = image_row_size(layout_.capacity);
    std::vector<float>& rows = staged_image_rows_;
    rows.assign(shape.rows * size, 0);
    float* row = rows.data();
    for (const BatchEntry& run : batch) {
        for (int position = run.position; position < run.end(); position++, row += size) {
            const PromptImage* image = run.image_at(position);
            row[features] = image != nullptr ? 0 : 1;
            if (image == nullptr) continue;
            require(image->tile->features.data() != nullptr, "a step has an image that is not encoded");
            std::memcpy(row, image->tile->features.data() + (position - image->position) * row_bytes, row_bytes);
        }
    }
    for (const auto& [device, resident] : image_rows_) write_start(*resident, std::as_bytes(std::span(rows)));
}

}  // namespace millrace::engine
