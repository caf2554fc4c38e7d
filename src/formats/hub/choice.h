#pragma once

#include <string>
#include <vector>

namespace millrace::formats {

struct GgufChoice {
    std::string quant;
    std::vector<std::string> paths;  ///< one file or all its shards, in order; none if there is no match
};

/// A GGUF file's path without the shard's mark and the extension.
std::string model_stem(const std::string& path);

/// Picks the model with `quant` in its name from a repository's files. With no `quant`, it picks the usual one.
GgufChoice choose_gguf(const std::vector<std::string>& paths, const std::string& quant);

/// The image encoder among `paths` that belongs to `model`, which is one of them; empty if none is known to.
std::string choose_mmproj(const std::vector<std::string>& paths, const std::string& model);
/// Likewise its MTP head, whose name starts with "mtp-".
std::string choose_assistant(const std::vector<std::string>& paths, const std::string& model);

/// The GGUF models among the files, with commas, for a message.
std::string list_ggufs(const std::vector<std::string>& paths);

}  // namespace millrace::formats
