#include "models/network.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/mapped_file.h"
#include "quant/codes.h"

namespace millrace::models {
namespace {

Extents without_ones(Extents extents) {
    std::ranges::stable_partition(extents, [](int64_t extent) { return extent != 1; });
    return extents;
}

float epsilon(const Keys& keys, std::string_view key) {
    const float value = keys.real(key);
    require(value >= 0, keys.full(key), " is ", value, ", but cannot be negative");
    return value;
}

}  // namespace

Scope::Scope(const Model& model, StepBuilder& step, std::string prefix)
    : model(model), keys(model.keys), step(step), prefix_(std::move(prefix)) {}

std::string Scope::full(std::string_view name) const { return cat(prefix_, name); }

bool Scope::has(std::string_view name) const { return model.file.find(full(name)) != nullptr; }

Tensor Scope::matrix(std::string_view name, int columns, int rows, int experts) const {
    return step.packed(model.tensor(full(name), {columns, rows, experts}));
}

Tensor Scope::part(std::string_view name, int columns, int rows, std::string_view label,
                   const formats::Transform& change) const {
    return step.packed(model.rearranged(model.tensor(full(name), {columns, rows}), label, change));
}

const GgufTensor& Scope::plain_tensor(std::string_view name, int columns, int rows) const {
    const GgufTensor& tensor = model.file.tensor(full(name));
    model.skip(tensor.name);
    if (without_ones(tensor.extents) == without_ones({columns, rows, 1, 1})) return tensor;
    return model.file.tensor(full(name), {columns, rows});
}

std::vector<float> Scope::values(std::string_view name, int columns, int rows) const {
    const GgufTensor& tensor = plain_tensor(name, columns, rows);
    std::vector<float> values(tensor.elements());
    quant::dequantize(tensor.type, os::Readable(tensor.data).data(), tensor.elements(), values.data());
    return values;
}

Tensor Scope::plain(std::string_view name, int columns, int rows) const {
    return step.constant(plain_tensor(name, columns, rows).name, Type::F32, rows, columns,
                         [&] { return values(name, columns, rows); });
}

Tensor Scope::optional(std::string_view name, int columns, int rows) const {
    return has(name) ? plain(name, columns, rows) : Tensor{};
}

Tensor Scope::stacked(std::initializer_list<const char*> names, int columns) const {
    return step.constant(cat(full(*names.begin()), " stacked"), Type::F32, static_cast<int>(names.size()), columns,
                         [&] {
                             std::vector<float> rows;
                             for (const char* name : names) rows.append_range(values(name, columns));
                             return rows;
                         });
}

Tensor Scope::matmul_scale(std::string_view name) const {
    // Gemma 4's router has a longer tensor of this name, which scales its input.
    const GgufTensor* scale = model.file.find(full(cat(name, ".scale")));
    return scale != nullptr && scale->elements() == 1 ? plain(cat(name, ".scale"), 1) : Tensor{};
}

Tensor Scope::adaptation(std::string_view name, const Tensor& x, std::string_view label,
                         const formats::Transform& pick) const {
    // As the weight of a matmul, the embeddings are a tied head.
    const Adapters::Stacked* change =
        model.adapters.find(name == "token_embd" ? "output.weight" : full(cat(name, ".weight")));
    Tensor scales = change != nullptr ? step.adapter_scales() : Tensor{};
    if (!scales) return {};
    if (scales.rows != x.rows) scales = step.wanted_rows(scales);
    const Tensor ranks = matmul(step.packed(change->down), x) * scales;
    return matmul(step.packed(pick ? model.rearranged(change->up, label, pick) : change->up), ranks);
}

Tensor Scope::linear_part(std::string_view name, const Tensor& x, int outputs, std::string_view label,
                          const formats::Transform& pick) const {
    const Tensor product = matmul(part(cat(name, ".weight"), x.columns, outputs, label, pick), x) * matmul_scale(name);
    return product + adaptation(name, x, label, pick);
}

Tensor Scope::linear(std::string_view name, const Tensor& x, int outputs) const {
    const Tensor product = matmul(matrix(cat(name, ".weight"), x.columns, outputs), x) * matmul_scale(name);
    const Tensor biased = product + optional(cat(name, ".bias"), outputs);
    return biased + adaptation(name, x);
}

Tensor Scope::rms_norm(std::string_view name, const Tensor& x, int width) const {
    const int columns = width > 0 ? width : x.columns;
    const Tensor weight = plain(cat(name, ".weight"), columns);
    const Tensor bias = optional(cat(name, ".bias"), columns);
    const graph::Norm norm{.width = columns, .epsilon = rms_epsilon()};
    return x.graph->add(norm, {x, weight, bias}).front();
}

Tensor Scope::layer_norm(std::string_view name, const Tensor& x) const {
    const Tensor weight = plain(cat(name, ".weight"), x.columns);
    const Tensor bias = optional(cat(name, ".bias"), x.columns);
    return graph::layer_norm(x, weight, bias, epsilon(keys, "attention.layer_norm_epsilon"));
}

float Scope::rms_epsilon() const { return epsilon(keys, "attention.layer_norm_rms_epsilon"); }

Layer::Layer(const Model& model, StepBuilder& step, int index, std::string_view prefix)
    : Scope(model, step, cat(prefix, index, ".")), index(index) {}

Tensor Layer::narrow(const Tensor& x) const { return index == model.layers - 1 ? step.wanted_rows(x) : x; }

Tensor Network::embed(float scale) const {
    step.enter(StepBuilder::Part::Input);
    const Tensor tokens = step.look_up(matrix("token_embd.weight", model.width, model.vocabulary)) * scale;
    const auto [is_text, features] = step.image_rows();
    return features ? tokens * is_text + features.slice_columns(0, model.width) : tokens;
}

Layer Network::layer(int index) const {
    step.enter(StepBuilder::Part::Layer, index);
    return {model, step, index};
}

const Scope& Network::output() const {
    step.enter(StepBuilder::Part::Output);
    return *this;
}

}  // namespace millrace::models
