#pragma once

#include <map>
#include <string>

#include "formats/gguf_builder.h"

namespace millrace::formats {

/// LoRA's change to one matrix: scale * up * down. `down` has a row for each of its ranks, and `up` a column.
struct LowRank {
    LazyTensor down;
    LazyTensor up;
    float scale = 1;

    [[nodiscard]] int64_t rank() const { return down.extents[1]; }
};

/// A LoRA adapter, by the names of the base model's tensors.
using Adapter = std::map<std::string, LowRank>;

/// The tensor that an adapter's entry of this name changes.
const GgufTensor& adapted_matrix(const Gguf& base, const std::string& name);

/// Reads a GGUF adapter or a PEFT folder. One that does not fit `base`, or is more than plain LoRA, is refused.
Adapter read_adapter(const std::string& path, const Gguf& base);

}  // namespace millrace::formats
