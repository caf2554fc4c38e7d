#include "ggml/operators.h"

#include <algorithm>

#include "base/error.h"
#include "compiler/footprint.h"

namespace millrace::ggml {
namespace {

const Rule* rule_for(const ggml_tensor& node) {
    for (const std::span<const Rule> rules : {element_rules(), layer_rules(), attention_rules()}) {
        const auto found = std::ranges::find(rules, node.op, &Rule::op);
        if (found != rules.end()) return &*found;
    }
    return nullptr;
}

bool is_plain(const DeviceInfo& device, const ggml_tensor& tensor) {
    if (!is_float(&tensor) && tensor.type != GGML_TYPE_I32 && tensor.type != GGML_TYPE_I64 && !is_in_blocks(tensor))
        return false;
    const auto whole_elements = [&](size_t stride) { return stride % ggml_type_size(tensor.type) == 0; };
    // It may be copied to F32, or be a view of a temporary; attention's partial sums are a quarter larger still.
    const size_t owned =
        ggml_nbytes(tensor.view_src != nullptr && tensor.view_src->op != GGML_OP_NONE ? tensor.view_src : &tensor);
    const size_t widened = ggml_nelements(&tensor) * (tensor.op == GGML_OP_FLASH_ATTN_EXT ? 5 : 4);
    return tensor.view_offs % 4 == 0 && std::ranges::all_of(tensor.nb, whole_elements) &&
           std::max(owned, widened) + compiler::value_alignment(device) <= compiler::binding_limit(device);
}

bool is_usable_weight(const DeviceInfo& device, const ggml_tensor& tensor) try {
    if (!is_packable(tensor)) return false;
    compiler::pieces_of(device, shape_of(tensor));
    return room_for(device, tensor) <= largest_buffer(device);
} catch (const OutOfMemory&) {
    return false;
}

}  // namespace

bool supports(const DeviceInfo& device, const ggml_tensor& node) {
    if (is_view(node)) return true;
    const Rule* rule = rule_for(node);
    if (rule == nullptr || ggml_is_empty(&node)) return rule != nullptr;
    if (!is_plain(device, node)) return false;
    for (const ggml_tensor* const& source : node.src) {
        if (source == nullptr) continue;
        const bool packed = &source == &node.src[0] && is_read_packed(node);
        if (ggml_is_empty(source) || !(packed ? is_usable_weight(device, *source) : is_plain(device, *source)))
            return false;
    }
    return rule->accepts(node);
}

bool is_read_packed(const ggml_tensor& node) {
    if (node.op == GGML_OP_MUL_MAT_ID) return true;
    if (node.op != GGML_OP_MUL_MAT && node.op != GGML_OP_GET_ROWS) return false;
    const ggml_tensor& first = *node.src[0];
    if (!is_packable(first) || first.ne[2] != 1) return false;
    // A large matrix of floats cannot be bound whole on every device, and is worth packing wherever it lives.
    constexpr size_t large = size_t{32} << 20;
    return !is_float(&first) || (node.op == GGML_OP_MUL_MAT && ggml_nbytes(&first) >= large);
}

void translate(Translator& translator, const ggml_tensor& node) { rule_for(node)->translate(translator, node); }

}  // namespace millrace::ggml
