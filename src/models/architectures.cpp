#include "models/architectures.h"

#include "models/decoder.h"

namespace millrace::models {

std::span<const Architecture> architectures() {
    static constexpr Architecture table[] = {
        {"llama", llama, output_head},
        {"qwen2", qwen2, output_head},
        {"qwen3", qwen3, output_head},
    };
    return table;
}

}  // namespace millrace::models
