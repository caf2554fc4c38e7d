#include "models/architectures.h"
#include "models/decoder.h"

namespace millrace::models {

/// Its queries, keys and values have biases, which come with the file.
Tensor qwen2(const Network& network) { return decoder(network, {}); }

/// Also with experts, and as an embedder.
Tensor qwen3(const Network& network) { return decoder(network, {.head_norms = true}); }

}  // namespace millrace::models
