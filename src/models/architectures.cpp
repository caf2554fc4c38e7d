#include "models/architectures.h"

#include "models/decoder.h"

namespace millrace::models {

std::span<const Architecture> architectures() {
    static constexpr Architecture table[] = {
        {"llama", llama, output_head},
        {"mistral3", mistral3, output_head},
        {"smollm3", smollm3, output_head},
        {"phi3", phi3, output_head},
        {"qwen2", qwen2, output_head},
        {"qwen3", qwen3, output_head},
        {"qwen3moe", qwen3, output_head},
        {"qwen3vl", qwen3, output_head},
        {"qwen3vlmoe", qwen3, output_head},
        {"qwen3next", qwen35, output_head},
        {"qwen35", qwen35, output_head, qwen35_mtp, true},
        {"qwen35moe", qwen35, output_head, qwen35_mtp, true},
        {"granite", granite, granite_head},
        {"granitemoe", granite, granite_head},
        {"granitehybrid", granite, granite_head},
        {"mamba2", mamba2, output_head},
        {"nemotron_h", nemotron_h, output_head},
        {"nemotron_h_moe", nemotron_h, output_head},
        {"lfm2", lfm2, output_head},
        {"lfm2moe", lfm2, output_head},
        {"gemma2", gemma2, gemma2_head},
        {"gemma3", gemma3, gemma_head},
        {"gemma4", gemma4, gemma_head, gemma4_mtp},
        {"glm4", glm4, output_head},
        {"glm4moe", glm4_moe, output_head},
        {"minimax-m2", minimax_m2, output_head},
        {"deepseek2", deepseek2, output_head},
        {"gpt2", gpt2, output_head},
        {"gpt-oss", gpt_oss, output_head},
        {"bert", bert, nullptr},
        {"nomic-bert", nomic_bert, nullptr},
        {"modern-bert", modern_bert, nullptr},
        {"gemma-embedding", gemma_embedding, nullptr},
    };
    return table;
}

}  // namespace millrace::models
