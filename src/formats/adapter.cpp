#include "formats/adapter.h"

#include "base/error.h"
#include "base/os.h"
#include "formats/convert/peft.h"

namespace millrace::formats {
namespace {

Adapter read_gguf_adapter(const std::string& path, const Gguf& base) {
    const Gguf file = Gguf::open(path);
    const Metadata& metadata = file.metadata();
    require(metadata.text("adapter.type", "") == "lora", "it is not a LoRA adapter: adapter.type does not say so");
    require(file.architecture() == base.architecture(), "it is for the architecture ", printable(file.architecture()),
            ", and the model's is ", printable(base.architecture()));
    require(!metadata.has("adapter.alora.invocation_tokens"),
            "it has adapter.alora.invocation_tokens, and activated LoRA is not supported");
    Adapter adapter;
    for (const auto& [name, tensor] : builder_of(file).tensors) {
        const bool is_down = name.ends_with(".lora_a");
        require(is_down || name.ends_with(".lora_b"), "its tensor ", printable(name), " is no part of plain LoRA");
        LowRank& change = adapter[name.substr(0, name.rfind('.'))];
        (is_down ? change.down : change.up) = tensor;
    }
    const float alpha = metadata.real("adapter.lora.alpha", 0);
    for (auto& [name, change] : adapter) change.scale = alpha == 0 ? 1 : alpha / static_cast<float>(change.rank());
    return adapter;
}

void require_fit(const std::string& name, const LowRank& change, const Gguf& base) {
    require(change.down.read && change.up.read, "it has only one of the two matrices for ", printable(name));
    require(name != "token_embd.weight", "it changes token_embd.weight, which is not supported");
    const GgufTensor& matrix = adapted_matrix(base, name);
    require(matrix.rows() == matrix.extents[1], "it changes the experts of ", name, ", which is not supported");
    const Extents down{matrix.extents[0], change.rank(), 1, 1};
    const Extents up{change.rank(), matrix.extents[1], 1, 1};
    require(change.down.extents == down && change.up.extents == up, "it is for another model: its matrices for ", name,
            " are ", describe(change.down.extents), " and ", describe(change.up.extents), ", and that is ",
            describe(matrix.extents));
}

}  // namespace

const GgufTensor& adapted_matrix(const Gguf& base, const std::string& name) {
    // A model with no head of its own uses its embeddings.
    const bool is_tied = name == "output.weight" && base.find(name) == nullptr;
    const GgufTensor* matrix = base.find(is_tied ? "token_embd.weight" : name);
    require(matrix != nullptr, "it changes ", printable(name), ", which the model does not have");
    return *matrix;
}

Adapter read_adapter(const std::string& path, const Gguf& base) try {
    require(os::exists(path), "there is no such file or folder");
    const bool is_in_folder = path.ends_with("adapter_model.safetensors") || path.ends_with("adapter_config.json");
    Adapter adapter = os::is_folder(path) ? read_peft_adapter(path, base)
                      : is_in_folder      ? read_peft_adapter(os::parent_of(path), base)
                                          : read_gguf_adapter(path, base);
    require(!adapter.empty(), "it holds no tensors");
    for (const auto& [name, change] : adapter) require_fit(name, change, base);
    return adapter;
} catch (const Error& error) {
    fail("cannot use the adapter ", path, ": ", error.what());
}

}  // namespace millrace::formats
