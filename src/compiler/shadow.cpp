#include "compiler/shadow.h"

#include "compiler/footprint.h"
#include "reference/reference.h"

namespace millrace::compiler {

std::vector<std::byte>& Shadow::image(const graph::Tensor& tensor) {
    const size_t bytes = value_bytes(tensor.graph->values()[tensor.value]);
    return images_.try_emplace(tensor.value, bytes, std::byte{0xFF}).first->second;
}

void Shadow::run(const graph::Node& node) {
    const auto addresses = [&](const std::vector<graph::Tensor>& tensors) {
        std::vector<std::byte*> result;
        result.reserve(tensors.size());
        for (const graph::Tensor& tensor : tensors) {
            result.push_back(!tensor || is_packed(tensor) ? nullptr : &image(tensor)[within_value(tensor).begin]);
        }
        return result;
    };
    reference::run(node, addresses(node.inputs), addresses(node.outputs));
}

}  // namespace millrace::compiler
