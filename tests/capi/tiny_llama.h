#pragma once

#include <random>

#include "base/cat.h"
#include "formats/gguf_writer.h"

namespace millrace {

/// A llama of one layer with random weights, a token for each byte, and a chat template. It never ends a reply.
inline GgufWriter tiny_llama() {
    constexpr int width = 64;
    GgufWriter writer;
    Metadata& metadata = writer.metadata;
    metadata.set_text("general.architecture", "llama");
    metadata.set_integer("llama.block_count", 1);
    metadata.set_integer("llama.context_length", 4096);
    metadata.set_integer("llama.embedding_length", width);
    metadata.set_integer("llama.feed_forward_length", width);
    metadata.set_integer("llama.attention.head_count", 2);
    metadata.set_real("llama.attention.layer_norm_rms_epsilon", 1e-5F);

    std::vector<std::string> tokens{"<unk>", "<s>", "</s>", "<|turn|>", "▁"};
    std::vector<int32_t> types{2, 3, 3, 3, 1};
    constexpr std::string_view digits = "0123456789ABCDEF";
    for (int byte = 0; byte < 256; ++byte) tokens.push_back(cat("<0x", digits[byte >> 4], digits[byte & 15], '>'));
    types.resize(tokens.size(), 6);
    metadata.set_text("tokenizer.ggml.model", "llama");
    metadata.set_texts("tokenizer.ggml.tokens", tokens);
    metadata.set_integers("tokenizer.ggml.token_type", types);
    metadata.set_integers("tokenizer.ggml.suppress_tokens", std::vector{0, 1, 2, 3});
    metadata.set_flag("tokenizer.ggml.add_space_prefix", false);
    metadata.set_text("tokenizer.chat_template",
                      "{% for m in messages %}{{ m.role }}:{{ m.content }}<|turn|>{% endfor %}");

    std::mt19937 random(1);
    const auto add = [&](const std::string& name, int64_t rows) {
        std::vector<float> values(width * rows);
        for (float& value : values) value = std::normal_distribution<float>(rows == 1 ? 1 : 0, 0.2F)(random);
        writer.add(name + ".weight", rows == 1 ? Type::F32 : Type::F16, {width, rows, 1, 1}, values);
    };
    for (const char* name : {"token_embd", "output"}) add(name, std::ssize(tokens));
    for (const char* name : {"output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"}) add(name, 1);
    for (const char* name : {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"}) {
        add(cat("blk.0.", name), width);
    }
    return writer;
}

}  // namespace millrace
