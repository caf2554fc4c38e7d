#include "models/classifier.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "base/mapped_file.h"
#include "quant/codes.h"

namespace millrace::models {
namespace {

std::vector<float> values(const Gguf& file, const std::string& name, int64_t columns, int64_t rows = 1) {
    const GgufTensor& tensor = file.tensor(name, {columns, rows});
    std::vector<float> result(tensor.elements());
    quant::dequantize(tensor.type, os::Readable(tensor.data).data(), tensor.elements(), result.data());
    return result;
}

std::vector<float> bias_of(const Gguf& file, std::string_view layer, int64_t size) {
    const std::string name = cat(layer, ".bias");
    return file.find(name) != nullptr ? values(file, name, size) : std::vector<float>(size);
}

}  // namespace

Classifier::Classifier(const Gguf& file, const Keys& keys, int width, bool causal) {
    const int64_t labels = file.tensor("cls.output.weight").rows();
    require(labels == 1 || (causal && labels == 2), "cls.output.weight has ", labels,
            " labels; classifiers are supported only as rerankers, with one score");
    output_ = {values(file, "cls.output.weight", width, labels), bias_of(file, "cls.output", labels)};
    if (causal) return;
    require(file.find("cls.weight") != nullptr, file.path(),
            " lacks cls.weight, the pooler that llama.cpp's converter drops, so its scores would be wrong; "
            "name the model's Hugging Face repository in its place");
    dense_ = {values(file, "cls.weight", width, width), bias_of(file, "cls", width)};
    if (file.find("cls.norm.weight") == nullptr) return;
    norm_ = {values(file, "cls.norm.weight", width), bias_of(file, "cls.norm", width),
             keys.real("attention.layer_norm_epsilon")};
}

std::vector<float> Classifier::Linear::operator()(const std::vector<float>& x) const {
    std::vector<float> y = bias;
    for (size_t row = 0; row < y.size(); ++row)
        y[row] += std::transform_reduce(x.begin(), x.end(), weight.begin() + row * x.size(), 0.0F);
    return y;
}

void Classifier::activate(std::vector<float>& x) const {
    for (float& value : x)
        value = norm_ ? value * (1 + std::erf(value / std::numbers::sqrt2_v<float>)) / 2 : std::tanh(value);
    if (!norm_) return;
    const auto count = static_cast<float>(x.size());
    const float mean = std::reduce(x.begin(), x.end()) / count;
    for (float& value : x) value -= mean;
    const float deviation =
        std::sqrt(std::transform_reduce(x.begin(), x.end(), x.begin(), 0.0F) / count + norm_->epsilon);
    for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] / deviation * norm_->weight[i] + norm_->bias[i];
}

float Classifier::score(std::vector<float> state) const {
    if (dense_) {
        state = (*dense_)(state);
        activate(state);
        return output_(state).front();
    }
    // One logit is already the difference between those of "yes" and "no".
    const std::vector<float> logits = output_(state);
    return 1 / (1 + std::exp((logits.size() == 2 ? logits[1] : 0) - logits[0]));
}

}  // namespace millrace::models
