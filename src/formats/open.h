#pragma once

#include <functional>
#include <string>

#include "base/progress.h"
#include "formats/gguf.h"

namespace millrace {

/// Fails if the model cannot run.
using ModelCheck = std::function<void(const Gguf&)>;

struct ModelChecks {
    ModelCheck header;  ///< of a GGUF file on the hub, before its weights are fetched; it sees no tensor's data
    ModelCheck whole;
};

/// Opens what a user calls a model: a GGUF file under any name, any shard of a split one, a Hugging Face folder with
/// safetensors, or a hub name `owner/name[:QUANT]`. What must be fetched or converted is kept in the cache, and opens
/// from there with no network afterwards.
Gguf open_model(const std::string& model, const Progress& progress = {}, const ModelCheck& header_check = {});

/// As open_model, but asks the hub whether a stored model has changed, and replaces it by one that passes `checks`.
/// Returns the path of the GGUF file.
std::string pull_model(const std::string& model, const ModelChecks& checks, const Progress& progress = {});

/// The mmproj file in a GGUF file's folder that belongs to it; empty if there is none.
std::string mmproj_beside(const std::string& path);

/// Whether a model of its architecture has its MTP head in a file of its own.
inline bool takes_assistant(const Gguf& file) { return file.architecture() == "gemma4"; }
/// That file, as for mmproj_beside.
std::string assistant_beside(const std::string& path);

/// Writes `model` to `output` in a quantisation such as "Q4_K_M", on `threads` threads, or on all cores for 0.
/// The file appears only once it is whole, and replaces nothing but a GGUF file.
void quantize_model(const std::string& model, const std::string& output, const std::string& mix,
                    const Progress& progress = {}, int threads = 0);

}  // namespace millrace
