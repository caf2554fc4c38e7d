#include "models/architectures.h"

#include "models/decoder.h"

namespace millrace::models {

std::span<const Architecture> architectures() {
    static constexpr Architecture table[] = {
        {"llama", llama, output_head},
        {"qwen2", qwen2, output_head},
        {"qwen3", qwen3, output_head},
        {"qwen3moe", qwen3, output_head},
        {"qwen35", qwen35, output_head},
        {"qwen35moe", qwen35, output_head},
        {"granite", granite, granite_head},
        {"granitemoe", granite, granite_head},
        {"granitehybrid", granite, granite_head},
        {"mamba2", mamba2, output_head},
        {"gemma3", gemma3, gemma_head},
        {"gemma4", gemma4, gemma_head},
        {"gpt-oss", gpt_oss, output_head},
        {"bert", bert, nullptr},
        {"nomic-bert", nomic_bert, nullptr},
    };
    return table;
}

}  // namespace millrace::models
