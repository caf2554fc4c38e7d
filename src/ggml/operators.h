#pragma once

#include <bit>

#include "ggml/translator.h"

namespace millrace::ggml {

/// True exactly if `translate` takes the node, and the device can run what it makes.
bool supports(const DeviceInfo& device, const ggml_tensor& node);

void translate(Translator& translator, const ggml_tensor& node);

/// Whether the node's first source is packed even if it is not among a model's weights.
bool is_read_packed(const ggml_tensor& node);

/// One of ggml's operators. `accepts` may take for granted that each operand is read packed, or of a plain type
/// or in blocks, at a whole word and small enough to bind.
struct Rule {
    ggml_op op;
    bool (*accepts)(const ggml_tensor& node);
    void (*translate)(Translator& translator, const ggml_tensor& node);
};

std::span<const Rule> attention_rules();
std::span<const Rule> element_rules();
std::span<const Rule> layer_rules();

template <class T>
T parameter(const ggml_tensor& node, int index) {
    return std::bit_cast<T>(node.op_params[index]);
}

inline bool is_f32(const ggml_tensor* tensor) { return tensor->type == GGML_TYPE_F32; }
/// A quantised KV cache, or a part of one, whose rows are whole words.
inline bool is_in_blocks(const ggml_tensor& tensor) {
    return (tensor.type == GGML_TYPE_Q8_0 || tensor.type == GGML_TYPE_Q4_0) && tensor.ne[0] % 64 == 0 &&
           tensor.nb[0] == ggml_type_size(tensor.type) && (tensor.nb[1] | tensor.nb[2] | tensor.nb[3]) % 4 == 0;
}
inline bool is_float(const ggml_tensor* tensor) { return is_f32(tensor) || tensor->type == GGML_TYPE_F16; }

}  // namespace millrace::ggml
