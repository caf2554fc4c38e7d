// Families in which some or all layers are recurrent, with the rest of Granite.
#include <algorithm>
#include <cmath>

#include "base/numbers.h"
#include "formats/convert/families.h"

namespace millrace::formats {
namespace {

void granite_scales(Conversion& c) {
    c.copy_real("attention.scale", "attention_multiplier");
    c.copy_real("embedding_scale", "embedding_multiplier");
    c.copy_real("residual_scale", "residual_multiplier");
    c.copy_real("logit_scale", "logits_scaling");
}

void granite(Conversion& c) {
    decoder(c);
    describe_gated_mlp(c);
    rotate_neighbours(c);
    granite_scales(c);
}

/// Without experts, the shared MLP is the only one.
void granite_moe(Conversion& c) {
    decoder(c);
    rotate_neighbours(c);
    granite_scales(c);
    const bool routed = c.config["num_local_experts"].integer() != 0;
    const std::string kind = routed ? "_shexp" : "";
    c.add({{"layers.#.shared_mlp.input_linear", "ffn_gate" + kind, pick_rows(half(0))},
           {"layers.#.shared_mlp.input_linear", "ffn_up" + kind, pick_rows(half(1))},
           {"layers.#.shared_mlp.output_linear", "ffn_down" + kind}});
    c.copy_size("feed_forward_length", routed ? "intermediate_size" : "shared_intermediate_size");
    if (!routed) return;
    experts_under(c, "layers.#.block_sparse_moe.experts");
    if (c.config["shared_intermediate_size"].integer(0) != 0) {
        c.copy_size("expert_shared_feed_forward_length", "shared_intermediate_size");
    }
    c.add({{"layers.#.block_sparse_moe.router.layer", "ffn_gate_inp"},
           {"layers.#.block_sparse_moe.router", "ffn_gate_inp"},
           {"layers.#.block_sparse_moe.input_linear", "ffn_gate_exps", pick_rows(half(0))},
           {"layers.#.block_sparse_moe.input_linear", "ffn_up_exps", pick_rows(half(1))},
           {"layers.#.block_sparse_moe.output_linear", "ffn_down_exps"}});
}

Transform decay_rate() {
    return map_values([](float logarithm) { return -std::exp(logarithm); });
}

void mamba_mixer(Conversion& c, const std::string& module, int64_t inner_size) {
    c.copy_size("ssm.conv_kernel", "conv_kernel");
    c.copy_size("ssm.state_size", "state_size");
    c.copy_size("ssm.group_count", "n_groups");
    c.copy_size("ssm.time_step_rank", "num_heads");
    c.keys.set_integer("ssm.inner_size", inner_size);
    const std::vector<Field> limits = c.config["time_step_limit"].elements();
    if (limits.size() == 2 && (limits[0].real() > 0 || !(limits[1].is_object() || limits[1].real() > 1e30))) {
        c.config["time_step_limit"].refuse("only an unlimited time step is supported");
    }
    c.add({{module + ".in_proj", "ssm_in"},
           {module + ".conv1d.weight", "ssm_conv1d.weight", with_row_length(c.config.size("conv_kernel"))},
           {module + ".conv1d.bias", "ssm_conv1d.bias"},
           {module + ".dt_bias", "ssm_dt.bias"},
           {module + ".A_log", "ssm_a", then(decay_rate(), with_row_length(1))},
           {module + ".D", "ssm_d", with_row_length(1)},
           {module + ".norm", "ssm_norm", with_rows(c.config.size("n_groups"))},
           {module + ".out_proj", "ssm_out"}});
}

int64_t expanded_width(const Conversion& c) { return c.config.size("expand") * c.config.size("hidden_size"); }

void mamba_stack(Conversion& c) {
    c.copy_real("attention.layer_norm_rms_epsilon", "layer_norm_epsilon");
    c.add({{"embeddings", "token_embd"},
           {"embedding", "token_embd"},
           {"norm_f", "output_norm"},
           {"lm_head", "output"},
           {"layers.#.norm", "attn_norm"}});
}

/// Turns a key's one number into a list, with 0 for the layers that are not chosen.
void only_in_layers(Conversion& c, std::string_view key, const std::vector<bool>& chosen) {
    std::vector<int32_t> values(chosen.begin(), chosen.end());
    for (int32_t& value : values) value *= c.keys.integer(key);
    c.keys.set_integers(key, values);
}

void mamba2(Conversion& c) {
    mamba_stack(c);
    mamba_mixer(c, "layers.#.mixer", expanded_width(c));
    c.keys.set_integer("context_length", 1 << 20);
    c.keys.set_integer("feed_forward_length", 0);
    // Some releases of llama.cpp take the count of heads from here.
    c.copy_size("attention.head_count", "num_heads");
    c.keys.set_integer("attention.head_count_kv", 0);
}

void granite_hybrid(Conversion& c) {
    granite_moe(c);
    // This key has come to say whether Granite turns its heads at all.
    c.keys.set_flag("rope.scaling.finetuned", c.config["position_embedding_type"].text("") == "rope");
    const std::vector<bool> attends = full_attention_layers(c, c.layers + 1);
    if (!std::ranges::contains(attends, false)) {
        c.architecture = c.keys.has("expert_count") ? "granitemoe" : "granite";
        return;
    }
    mamba_mixer(c, "layers.#.mamba", expanded_width(c));
    only_in_layers(c, "attention.head_count_kv", attends);
}

/// A letter for each layer: M for Mamba-2, * for attention, - for an MLP and E for experts.
std::string nemotron_pattern(const Conversion& c) {
    const Field types = c.config["layers_block_type"];
    const Field given = types ? types : c.config["hybrid_override_pattern"];
    const std::map<std::string, char> letters{{"mamba", 'M'},     {"linear_attention", 'M'},
                                              {"attention", '*'}, {"full_attention", '*'},
                                              {"mlp", '-'},       {"moe", 'E'}};
    std::string pattern = types ? "" : given.text();
    for (const Field& type : types.elements()) pattern += letters.contains(type.text()) ? letters.at(type.text()) : '?';
    if (std::ssize(pattern) != c.layers) given.refuse("the model has ", c.layers, " layers");
    if (pattern.find_first_not_of("M*-E") != std::string::npos)
        given.refuse("it has a kind of layer that is not supported");
    if (pattern.contains('-') && pattern.contains('E')) given.refuse("GGUF cannot mix dense MLPs with experts here");
    return pattern;
}

void nemotron_experts(Conversion& c) {
    c.architecture = "nemotron_h_moe";
    experts_under(c, "layers.#.mixer.experts");
    describe_routing(c, Gating::Sigmoid);
    mlp_under(c, "layers.#.mixer.shared_experts", "_shexp");
    c.copy_size("expert_feed_forward_length", "moe_intermediate_size");
    c.copy_size("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size");
    if (c.config["moe_latent_size"]) c.copy_size("moe_latent_size", "moe_latent_size");
    c.add({{"layers.#.mixer.experts.up_proj", "ffn_up_exps.weight"},
           {"layers.#.mixer.gate", "ffn_gate_inp"},
           {"layers.#.mixer.gate.e_score_correction_bias", "exp_probs_b.bias"},
           {"layers.#.mixer.fc1_latent_proj", "ffn_latent_down"},
           {"layers.#.mixer.fc2_latent_proj", "ffn_latent_up"}});
}

void nemotron_h(Conversion& c) {
    const std::string pattern = nemotron_pattern(c);
    const bool routed = pattern.contains('E');
    const auto layers_of = [&](char letter) {
        std::vector<bool> chosen;
        for (const char kind : pattern) chosen.push_back(kind == letter);
        return chosen;
    };
    mamba_stack(c);
    mamba_mixer(c, "layers.#.mixer", c.config.size("num_heads") * c.config.size("mamba_head_dim"));
    describe_attention(c, "mixer");
    mlp_under(c, "layers.#.mixer", "");
    if (routed) nemotron_experts(c);
    c.copy_size("context_length", "max_position_embeddings");
    c.copy_size("feed_forward_length", routed ? "moe_intermediate_size" : "intermediate_size");
    only_in_layers(c, "feed_forward_length", layers_of(routed ? 'E' : '-'));
    only_in_layers(c, "attention.head_count_kv", layers_of('*'));
}

std::vector<bool> lfm2_attention_layers(const Conversion& c) {
    const Field listed = c.config["full_attn_idxs"];
    if (c.config["layer_types"] || !listed) return full_attention_layers(c, 1);
    std::vector<bool> attends(c.layers);
    for (const Field& layer : listed.elements()) attends[layer.integer(0, c.layers - 1)] = true;
    return attends;
}

void lfm2_mixers(Conversion& c) {
    describe_stack(c);
    describe_attention(c);
    whole_head_rotation(c);
    only_in_layers(c, "attention.head_count_kv", lfm2_attention_layers(c));
    c.copy_size("shortconv.l_cache", "conv_L_cache");
    numbered_mlp_under(c, "layers.#.feed_forward", "");
    c.add({{"embedding_norm", "token_embd_norm"},
           {"layers.#.operator_norm", "attn_norm"},
           {"layers.#.ffn_norm", "ffn_norm"},
           {"layers.#.self_attn.q_layernorm", "attn_q_norm"},
           {"layers.#.self_attn.k_layernorm", "attn_k_norm"},
           {"layers.#.self_attn.out_proj", "attn_output"},
           {"layers.#.conv.conv.weight", "shortconv.conv.weight", with_row_length(c.config.size("conv_L_cache"))},
           {"layers.#.conv.in_proj.weight", "shortconv.in_proj.weight"},
           {"layers.#.conv.out_proj.weight", "shortconv.out_proj.weight"}});
}

void lfm2(Conversion& c) {
    lfm2_mixers(c);
    int64_t hidden = c.config.size(c.config["block_ff_dim"] ? "block_ff_dim" : "intermediate_size");
    if (c.config["block_auto_adjust_ff_dim"].flag(true)) {
        hidden = 2 * hidden / 3;
        if (const Field multiplier = c.config["block_ffn_dim_multiplier"]) {
            if (multiplier.real() <= 0 || multiplier.real() > 64)
                multiplier.refuse("it must be above 0 and at most 64");
            hidden = round_up(static_cast<int64_t>(multiplier.real() * hidden), c.config.size("block_multiple_of"));
        }
    }
    c.keys.set_integer("feed_forward_length", hidden);
}

void lfm2_moe(Conversion& c) {
    lfm2_mixers(c);
    experts_under(c, "layers.#.feed_forward.experts");
    describe_routing(c, Gating::Sigmoid);
    c.copy_size("feed_forward_length", "intermediate_size");
    c.copy_size("expert_feed_forward_length", "moe_intermediate_size");
    c.keys.set_integer("leading_dense_block_count", c.config["num_dense_layers"].integer(0, c.layers));
    c.add({{"layers.#.feed_forward.gate", "ffn_gate_inp"}, {"layers.#.feed_forward.expert_bias", "exp_probs_b.bias"}});
}

struct DeltaNet {
    int64_t key_heads;
    int64_t values;  ///< heads for each key head
    int64_t size;
    Transform taps;
};

/// All of Qwen's hybrids but their MLPs and the tensors of their delta nets that have a part for each head.
DeltaNet qwen_hybrid(Conversion& c) {
    const int64_t key_heads = c.config["linear_num_key_heads"].integer(1, 4096);
    const int64_t value_heads = c.config["linear_num_value_heads"].integer(1, 4096);
    const int64_t size = c.config.size("linear_key_head_dim");
    if (value_heads % key_heads != 0)
        c.config["linear_num_value_heads"].refuse("it must be a multiple of the key heads");
    if (c.config.size("linear_value_head_dim") != size)
        c.config["linear_value_head_dim"].refuse("it must equal linear_key_head_dim");
    c.copy_size("ssm.conv_kernel", "linear_conv_kernel_dim");
    c.keys.set_integer("ssm.state_size", size);
    c.keys.set_integer("ssm.group_count", key_heads);
    c.keys.set_integer("ssm.time_step_rank", value_heads);
    c.keys.set_integer("ssm.inner_size", value_heads * size);
    describe_stack(c);
    describe_attention(c);
    head_norms(c);
    partial_rotation(c);
    c.keys.set_integer("full_attention_interval", full_attention_period(c, c.config.size("full_attention_interval")));
    c.add({{"layers.#.post_attention_layernorm", "post_attention_norm"}, {"layers.#.linear_attn.norm", "ssm_norm"}});
    add_one(c, {"attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm"});
    return {key_heads, value_heads / key_heads, size, with_row_length(c.config.size("linear_conv_kernel_dim"))};
}

void qwen_experts(Conversion& c) {
    routed_mlp(c, "moe_intermediate_size");
    mlp_under(c, "layers.#.mlp.shared_expert", "_shexp");
    c.copy_size("expert_shared_feed_forward_length", "shared_expert_intermediate_size");
    c.add({{"layers.#.mlp.shared_expert_gate", "ffn_gate_inp_shexp"}});
}

/// One matrix holds each key head's query, key, values and gates in turn.
void qwen3_next(Conversion& c) {
    const auto [key_heads, values, size, taps] = qwen_hybrid(c);
    qwen_experts(c);
    if (!c.config["norm_topk_prob"].flag(true)) c.keys.set_flag("expert_weights_norm", false);
    const int64_t period = 2 * (1 + values) * size;
    c.add({{"layers.#.linear_attn.in_proj_qkvz", "attn_qkv",
            pick_rows(stretches(period, {{0, size}, {size, size}, {2 * size, values * size}}))},
           {"layers.#.linear_attn.in_proj_qkvz", "attn_gate",
            pick_rows(stretches(period, {{(2 + values) * size, values * size}}))},
           {"layers.#.linear_attn.in_proj_ba", "ssm_ba"},
           {"layers.#.linear_attn.conv1d", "ssm_conv1d", taps},
           {"layers.#.linear_attn.A_log", "ssm_a", decay_rate()},
           {"layers.#.linear_attn.dt_bias", "ssm_dt.bias"},
           {"layers.#.linear_attn.out_proj", "ssm_out"}});
}

/// transformers keeps together the value heads that share a key head. In GGUF value head i has key head i % count.
void qwen35_mixers(Conversion& c) {
    const auto [key_heads, each, size, taps] = qwen_hybrid(c);
    const Order heads = swap_axes(key_heads, each, 1);
    const Order values = swap_axes(key_heads, each, size);
    const Order after_keys = swap_axes(key_heads, each, size, 2 * key_heads * size);
    c.add({{"layers.#.linear_attn.in_proj_qkv", "attn_qkv", pick_rows(after_keys)},
           {"layers.#.linear_attn.in_proj_z", "attn_gate", pick_rows(values)},
           {"layers.#.linear_attn.in_proj_a", "ssm_alpha", pick_rows(heads)},
           {"layers.#.linear_attn.in_proj_b", "ssm_beta", pick_rows(heads)},
           {"layers.#.linear_attn.conv1d", "ssm_conv1d", then(taps, pick_rows(after_keys))},
           {"layers.#.linear_attn.A_log", "ssm_a", then(decay_rate(), pick_columns(heads))},
           {"layers.#.linear_attn.dt_bias", "ssm_dt.bias", pick_columns(heads)},
           {"layers.#.linear_attn.out_proj", "ssm_out", pick_columns(values)}});
    describe_axes(c, {11, 11, 10});
    c.keeps_mtp = c.config["mtp_num_hidden_layers"].integer(1) == 1;
    c.add({{"layers.#.fc", "nextn.eh_proj.weight"},
           {"layers.#.pre_fc_norm_embedding", "nextn.enorm.weight"},
           {"layers.#.pre_fc_norm_hidden", "nextn.hnorm.weight"},
           {"layers.#.norm", "nextn.shared_head_norm.weight"}});
    add_one(c, {"nextn.enorm.weight", "nextn.hnorm.weight", "nextn.shared_head_norm.weight"});
}

void qwen35(Conversion& c) {
    qwen35_mixers(c);
    describe_gated_mlp(c);
}

void qwen35_moe(Conversion& c) {
    qwen35_mixers(c);
    qwen_experts(c);
}

constexpr std::string_view qwen35_defaults =
    R"({"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4})";
constexpr std::string_view qwen35_fixed =
    R"({"hidden_act": "silu", "attention_bias": false, "attn_output_gate": true, "mlp_only_layers": []})";
constexpr std::string_view lfm2_defaults =
    R"({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "conv_L_cache": 3, "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1, "num_dense_layers": 2})";
constexpr std::string_view lfm2_fixed = R"({"conv_bias": false})";
constexpr std::string_view lfm2_aliases = R"({"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding"})";

constexpr auto table = std::to_array<Family>({
    {"qwen3_next", "qwen3next", qwen3_next, qwen35_defaults,
     R"({"hidden_act": "silu", "attention_bias": false, "decoder_sparse_step": 1, "mlp_only_layers": []})"},
    {"qwen3_5 qwen3_5_text", "qwen35", qwen35, qwen35_defaults, qwen35_fixed},
    {"qwen3_5_moe qwen3_5_moe_text", "qwen35moe", qwen35_moe, qwen35_defaults, qwen35_fixed},
    {"granite", "granite", granite, "{}", silu},
    {"granitemoe granitemoeshared", "granitemoe", granite_moe, "{}", silu},
    {"granitemoehybrid", "granitehybrid", granite_hybrid, "{}",
     R"({"hidden_act": "silu", "mamba_proj_bias": false, "normalization_function": "rmsnorm"})",
     R"({"conv_kernel": "mamba_d_conv", "state_size": "mamba_d_state", "n_groups": "mamba_n_groups",
         "num_heads": "mamba_n_heads", "expand": "mamba_expand"})"},
    {"mamba2", "mamba2", mamba2,
     R"({"layer_norm_epsilon": 1e-5, "conv_kernel": 4, "state_size": 128, "n_groups": 8, "expand": 2})",
     R"({"hidden_act": "silu", "use_bias": false, "use_conv_bias": true, "rms_norm": true})"},
    {"nemotron_h", "nemotron_h", nemotron_h,
     R"({"layer_norm_epsilon": 1e-5, "conv_kernel": 4, "n_groups": 8, "head_dim": 128, "mamba_head_dim": 64})",
     R"({"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_bias": false, "sliding_window": null})",
     R"({"state_size": "ssm_state_size", "num_heads": "mamba_num_heads", "head_dim": "attention_head_dim",
         "num_local_experts": "n_routed_experts"})"},
    {"lfm2", "lfm2", lfm2, lfm2_defaults, lfm2_fixed, lfm2_aliases},
    {"lfm2_moe", "lfm2moe", lfm2_moe, lfm2_defaults, lfm2_fixed, lfm2_aliases},
});

}  // namespace

std::span<const Family> hybrids() { return table; }

}  // namespace millrace::formats
