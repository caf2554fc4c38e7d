// The generations of Gemma.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "formats/convert/families.h"

namespace millrace::formats {
namespace {

void gemma_layers(Conversion& c) {
    describe_stack(c);
    describe_attention(c);
    describe_gated_mlp(c);
    c.copy_size("attention.sliding_window", "sliding_window");
    if (c.config["final_logit_softcapping"]) c.copy_real("final_logit_softcapping", "final_logit_softcapping");
    c.add({{"layers.#.post_attention_layernorm", "post_attention_norm"},
           {"layers.#.pre_feedforward_layernorm", "ffn_norm"},
           {"layers.#.post_feedforward_layernorm", "post_ffw_norm"}});
}

void gemma2(Conversion& c) {
    gemma_layers(c);
    whole_head_rotation(c);
    for (const char* cap : {"attn_logit_softcapping", "final_logit_softcapping"})
        c.keys.set_real(cap, c.config[cap].real(0));
    const int64_t period = full_attention_period(c, 2);
    if (period != 2) c.keys.set_integer("attention.sliding_window_pattern", period);
    add_one(c, {"attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "output_norm"});
    c.keys.set_real("attention.scale", 1 / std::sqrt(c.config.size("query_pre_attn_scalar")));
}

/// From Gemma 3 on.
void gemma(Conversion& c) {
    gemma_layers(c);
    head_norms(c);
    const Rotation local(c.config, "sliding_attention");
    require(local.type.text("default") == "default" && local.fraction == 1,
            "config.json: only the default rope_parameters are supported for sliding_attention");
    c.keys.set_real("rope.freq_base_swa", local.base);
}

void gemma3(Conversion& c) {
    if (c.config["use_bidirectional_attention"].flag()) {
        c.architecture = "gemma-embedding";
        c.keys.set_flag("attention.causal", false);
    }
    gemma(c);
    whole_head_rotation(c);
    const int64_t period = full_attention_period(c, c.config.size("sliding_window_pattern"));
    if (period != 6) c.keys.set_integer("attention.sliding_window_pattern", period);
    add_one(c, {"attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "attn_q_norm", "attn_k_norm",
                "output_norm"});
    // GGUF has no key for the scores' scale: readers infer it, and know the 27B model by its 62 layers.
    // Any other scale goes into the queries' norm.
    const int64_t inferred =
        c.layers == 62 ? c.config.size("hidden_size") / c.config.size("num_attention_heads") : head_size(c.config);
    const auto gain = static_cast<float>(std::sqrt(inferred / c.config["query_pre_attn_scalar"].real()));
    c.transform("attn_q_norm", map_values([gain](float weight) { return gain * weight; }));
}

/// Gemma 4's layers of full attention have heads of their own size and count, which config.json states in two ways.
void gemma4_heads(Conversion& c) {
    std::vector<bool> sliding = full_attention_layers(c, 6);
    sliding.back() = true;
    sliding.flip();
    const int64_t local_heads = c.keys.integer("attention.head_count_kv");
    const bool has_own_count = c.config["attention_k_eq_v"].flag() && c.config["num_global_key_value_heads"];
    int64_t heads = has_own_count ? c.config.size("num_global_key_value_heads") : local_heads;
    int64_t size = c.config.size("global_head_dim");
    if (const Field overrides = c.config["per_layer_config"]) {
        const std::vector<Field> layers = overrides.entries();
        const Field full = layers.empty() ? Field() : layers.front();
        const bool alike = std::ranges::count(layers, full) == std::ranges::count(sliding, false);
        const int known = static_cast<int>(full.has("head_dim")) + static_cast<int>(full.has("num_key_value_heads"));
        if ((full && !alike) || std::ssize(full.entries()) != known)
            overrides.refuse("only the heads of full attention may differ");
        size = full["head_dim"] ? full["head_dim"].integer(1, 65536) : head_size(c.config);
        heads = full["num_key_value_heads"].integer(local_heads);
    }
    std::vector<int32_t> key_heads(sliding.begin(), sliding.end());
    for (int32_t& count : key_heads) count = static_cast<int32_t>(count != 0 ? local_heads : heads);
    if (heads != local_heads) c.keys.set_integers("attention.head_count_kv", key_heads);
    c.keys.set_flags("attention.sliding_window_pattern", sliding);
    for (const char* key : {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
        c.keys.set_integer(key, size);
        c.keys.set_integer(cat(key, "_swa"), head_size(c.config));
    }
    const Rotation rotation(c.config);
    if (rotation.type.text("default") != "proportional") rotation.type.refuse("full attention must be proportional");
    describe_rotation(c, rotation, size);
}

void gemma4(Conversion& c) {
    gemma(c);
    gemma4_heads(c);
    const Field both_ways = c.config["use_bidirectional_attention"];
    if (both_ways.text("vision") != "vision") both_ways.refuse("text is only supported as causal");
    const auto shared = c.config["num_kv_shared_layers"].integer(0, c.layers);
    c.keys.set_integer("attention.shared_kv_layers", shared);
    c.keys.set_integer("embedding_length_per_layer_input", c.config["hidden_size_per_layer_input"].integer(0));
    if (c.config["use_double_wide_mlp"].flag()) {
        std::vector<int32_t> widths(c.layers, static_cast<int32_t>(c.config.size("intermediate_size")));
        std::fill(widths.end() - shared, widths.end(), 2 * widths.front());
        c.keys.set_integers("feed_forward_length", widths);
    }
    c.add({{"embed_tokens_per_layer", "per_layer_token_embd"},
           {"per_layer_model_projection", "per_layer_model_proj"},
           {"per_layer_projection_norm", "per_layer_proj_norm"},
           {"layers.#.per_layer_input_gate", "inp_gate"},
           {"layers.#.per_layer_projection", "proj"},
           {"layers.#.post_per_layer_input_norm", "post_norm"},
           {"layers.#.layer_scalar", "layer_output_scale.weight"}});
    if (!c.config["enable_moe_block"].flag()) return;
    describe_expert_counts(c);
    c.copy_size("expert_feed_forward_length", "moe_intermediate_size");
    c.add({{"layers.#.router.proj", "ffn_gate_inp"},
           {"layers.#.router.scale", "ffn_gate_inp.scale"},
           {"layers.#.router.per_expert_scale", "ffn_down_exps.scale"},
           {"layers.#.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
           {"layers.#.experts.down_proj", "ffn_down_exps.weight"},
           {"layers.#.pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
           {"layers.#.post_feedforward_layernorm_1", "post_ffw_norm_1"},
           {"layers.#.post_feedforward_layernorm_2", "post_ffw_norm_2"}});
}

void gemma4_assistant(Conversion& c) {
    gemma4(c);
    c.copy_size("embedding_length_out", "backbone_hidden_size");
    c.keys.set_integer("attention.shared_kv_layers", c.layers);
    c.keys.set_integer("nextn_predict_layers", c.layers);
    c.add({{"pre_projection", "nextn.pre_projection.weight"},
           {"post_projection", "nextn.post_projection.weight"},
           {"masked_embedding.centroids", ""},
           {"masked_embedding.token_ordering", ""}});
}

constexpr auto table = std::to_array<Family>({
    {"gemma2", "gemma2", gemma2,
     R"({"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096, "attn_logit_softcapping": 50,
         "final_logit_softcapping": 30})",
     R"({"hidden_activation": "gelu_pytorch_tanh", "attention_bias": false, "use_bidirectional_attention": false})"},
    {"gemma3 gemma3_text", "gemma3", gemma3,
     R"({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
         "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6})",
     R"({"hidden_activation": "gelu_pytorch_tanh", "attention_bias": false, "attn_logit_softcapping": null})"},
    {"gemma4 gemma4_text", "gemma4", gemma4, R"({"global_head_dim": 512, "num_kv_shared_layers": 0})",
     R"({"hidden_activation": "gelu_pytorch_tanh", "attention_bias": false})",
     R"({"num_experts_per_tok": "top_k_experts", "moe_intermediate_size": "expert_intermediate_size"})"},
    {"gemma4_assistant", "gemma4-assistant", gemma4_assistant,
     R"({"global_head_dim": 512, "num_kv_shared_layers": 0, "backbone_hidden_size": 1536})",
     R"({"hidden_activation": "gelu_pytorch_tanh", "attention_bias": false})"},
});

}  // namespace

std::span<const Family> gemmas() { return table; }

}  // namespace millrace::formats
