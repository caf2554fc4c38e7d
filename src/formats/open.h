#pragma once

#include <string>

#include "base/progress.h"
#include "formats/gguf.h"

namespace millrace {

/// Opens what a user calls a model: a GGUF file under any name, any shard of a split one, a Hugging Face folder with
/// safetensors, or a hub name `owner/name[:QUANT]`. What must be fetched or converted is kept in the cache, and opens
/// from there with no network afterwards.
Gguf open_model(const std::string& model, const Progress& progress = {});

}  // namespace millrace
