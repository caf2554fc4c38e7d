#include "formats/convert/family.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "formats/names.h"

namespace millrace::formats {
namespace {

constexpr int64_t largest_size = 1 << 24;
constexpr int most_layers = 4096;

constexpr std::string_view common_defaults =
    R"({"rms_norm_eps": 1e-6, "rope_theta": 10000, "rope_local_base_freq": 10000})";
constexpr std::string_view common_fixed = R"({"is_encoder_decoder": false, "add_cross_attention": false})";

const Family& find_family(const Field& model_type) {
    std::string supported;
    for (const Family& family : families()) {
        const std::vector<std::string_view> names = split(family.model_types, ' ');
        if (std::ranges::contains(names, model_type.text())) return family;
        add_to_list(supported, names.front());
    }
    model_type.refuse("the supported ones are " + supported);
}

double positive(const Field& number) {
    const double value = number.real();
    if (value <= 0 || value > 1e30) number.refuse("it must be positive and finite");
    return value;
}

/// Llama 3 slows the long waves by `factor`, leaves the short ones, and blends those between.
LazyTensor llama3_factors(const Rotation& rotation, int64_t turned) {
    const double factor = positive(rotation.parameters["factor"]);
    const double low = positive(rotation.parameters["low_freq_factor"]);
    const double high = positive(rotation.parameters["high_freq_factor"]);
    const double context = positive(rotation.parameters["original_max_position_embeddings"]);
    std::vector<float> factors(turned / 2);
    for (size_t pair = 0; pair < factors.size(); ++pair) {
        const double turns = context * std::pow(rotation.base, -2.0 * pair / turned) / (2 * std::numbers::pi);
        const double kept = turns >= high ? 1 : std::max(0.0, (turns - low) / (high - low));
        factors[pair] = static_cast<float>(1 / (kept + (1 - kept) / factor));
    }
    return from_values(std::move(factors), {turned / 2, 1, 1, 1});
}

/// The pairs past the fraction stand still, which a vast divisor of their frequency expresses.
LazyTensor proportional_factors(const Rotation& rotation, int64_t turned) {
    std::vector<float> factors(turned / 2, 1e30F);
    std::fill_n(factors.begin(), static_cast<int64_t>(rotation.fraction * turned) / 2,
                rotation.parameters["factor"].real(1));
    return from_values(std::move(factors), {turned / 2, 1, 1, 1});
}

void describe_yarn(Conversion& c, const Field& yarn) {
    const Field original = yarn["original_max_position_embeddings"];
    const int64_t context = original ? original.integer(1, largest_size) : c.config.size("max_position_embeddings");
    const double factor =
        yarn["factor"] ? positive(yarn["factor"]) : 1.0 * c.config.size("max_position_embeddings") / context;
    c.keys.set_text("rope.scaling.type", "yarn");
    c.keys.set_real("rope.scaling.factor", factor);
    c.keys.set_integer("rope.scaling.original_context_length", context);

    // GGUF states the gain relative to YaRN's own.
    const auto gain = [&](double strength) { return 1 + 0.1 * strength * std::log(std::max(factor, 1.0)); };
    const bool has_ratio = yarn["mscale"].real(0) != 0 && yarn["mscale_all_dim"].real(0) != 0;
    const double implied = has_ratio ? gain(yarn["mscale"].real()) / gain(yarn["mscale_all_dim"].real()) : gain(1);
    const double wanted = yarn["attention_factor"].real(implied);
    double assumed = gain(1);
    // For these two, readers take a part or all of that gain off by another key, which each scales in its own way.
    const double strength = yarn["mscale_all_dim"].real(0);
    if (strength != 0 && (c.architecture == "mistral3" || c.architecture == "deepseek2")) {
        const bool deepseek = c.architecture == "deepseek2";
        c.keys.set_real("rope.scaling.yarn_log_multiplier", deepseek ? 0.1 * strength : strength);
        assumed /= gain(deepseek ? 1 : strength);
    }
    if (wanted != assumed) c.keys.set_real("rope.scaling.attn_factor", wanted / assumed);
    if (yarn["attn_factor"]) c.keys.set_real("rope.scaling.yarn_attn_factor", positive(yarn["attn_factor"]));
    if (yarn["beta_fast"].real(32) != 32) c.keys.set_real("rope.scaling.yarn_beta_fast", positive(yarn["beta_fast"]));
    if (yarn["beta_slow"].real(1) != 1) c.keys.set_real("rope.scaling.yarn_beta_slow", positive(yarn["beta_slow"]));
    const bool truncates = yarn["truncate"].flag(true);
    if (!truncates || c.architecture == "gpt-oss") c.keys.set_flag("rope.scaling.yarn_truncate", truncates);
}

void describe_long_rope(Conversion& c, const Field& rope, int64_t turned) {
    constexpr std::string_view context_key = "original_max_position_embeddings";
    const int64_t context = (rope[context_key] ? rope[context_key] : c.config[context_key]).integer(2, largest_size);
    const double factor = rope["factor"].real(1.0 * c.config.size("max_position_embeddings") / context);
    const double usual_gain = std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(context));
    c.keys.set_integer("rope.scaling.original_context_length", context);
    c.keys.set_real("rope.scaling.attn_factor", rope["attention_factor"].real(usual_gain));
    for (const char* kind : {"long", "short"}) {
        const Field listed = rope[cat(kind, "_factor")];
        std::vector<float> factors;
        for (const Field& divisor : listed.elements()) factors.push_back(static_cast<float>(positive(divisor)));
        if (std::ssize(factors) != turned / 2) listed.refuse("it must list ", turned / 2, " numbers");
        c.made[cat("rope_factors_", kind, ".weight")] = from_values(std::move(factors), {turned / 2, 1, 1, 1});
    }
}

/// Nemotron-H's configuration may only list its layers.
int count_layers(const Config& config) {
    const auto listed = std::ssize(config["layers_block_type"].elements());
    if (!config["num_hidden_layers"] && listed > 0 && listed <= most_layers) return static_cast<int>(listed);
    return static_cast<int>(config["num_hidden_layers"].integer(1, most_layers));
}

}  // namespace

Config::Config(const std::string& folder) {
    const Field root = read_json(folder + "/config.json");
    require(static_cast<bool>(root), folder, " has no config.json, so it is not a Hugging Face model's folder");
    family_ = &find_family(root["model_type"]);
    layers_ = {root["text_config"], root};
    defaults_ = {parse_json(family_->defaults, "config.json"), parse_json(common_defaults, "config.json")};
    aliases_ = parse_json(family_->aliases, "aliases");

    for (const Field& head : root["architectures"].elements())
        if (head.text().contains("Classification")) classifier_ = head;
    const Field method = root["quantization_config"]["quant_method"];
    if (method.text("mxfp4") != "mxfp4")
        method.refuse("only unquantised weights can be converted; use those, or a GGUF file");
    for (const std::string_view fixed : {common_fixed, family_->fixed}) {
        for (const Field& only : parse_json(fixed, "fixed").entries()) {
            const Field value = (*this)[only.key()];
            if (value && value != only) value.refuse(cat("only ", only.describe(), " is supported"));
        }
    }
}

Field Config::operator[](std::string_view key) const {
    for (const std::string& name : {std::string(key), aliases_[key].text(key)}) {
        for (const Field& layer : layers_) {
            if (layer.has(name)) return layer[name];
        }
    }
    for (const Field& layer : defaults_) {
        if (layer.has(key)) return layer[key];
    }
    return layers_.back()[key];
}

int64_t Config::size(std::string_view key) const { return (*this)[key].integer(1, largest_size); }

Conversion::Conversion(const std::string& folder)
    : config(folder), architecture(config.family().architecture), layers(count_layers(config)) {
    keys.set_integer("block_count", layers);
    copy_size("embedding_length", "hidden_size");
    config.family().describe(*this);
}

void Conversion::copy_size(std::string_view key, std::string_view config_key) {
    keys.set_integer(key, config.size(config_key));
}
void Conversion::copy_real(std::string_view key, std::string_view config_key) {
    keys.set_real(key, positive(config[config_key]));
}

void Conversion::transform(std::string_view to, const Transform& step) {
    for (Rule& rule : rules) {
        if (rule.to == to) rule.transform = rule.transform ? then(rule.transform, step) : step;
    }
}

int64_t head_size(const Config& config) {
    return config["head_dim"] ? config.size("head_dim")
                              : config.size("hidden_size") / config.size("num_attention_heads");
}

void describe_stack(Conversion& c) {
    c.copy_size("context_length", "max_position_embeddings");
    c.copy_real("attention.layer_norm_rms_epsilon", "rms_norm_eps");
    if (!c.config["is_causal"].flag(true)) c.config["is_causal"].refuse("this family is only supported as causal");
    c.add({{"embed_tokens", "token_embd"},
           {"norm", "output_norm"},
           {"lm_head", "output"},
           {"layers.#.input_layernorm", "attn_norm"}});
}

void describe_attention(Conversion& c, std::string_view module) {
    c.copy_size("attention.head_count", "num_attention_heads");
    c.copy_size("attention.head_count_kv",
                c.config["num_key_value_heads"] ? "num_key_value_heads" : "num_attention_heads");
    c.keys.set_integer("attention.key_length", head_size(c.config));
    c.keys.set_integer("attention.value_length", head_size(c.config));
    const std::string prefix = cat("layers.#.", module, '.');
    c.add({{prefix + "q_proj", "attn_q"},
           {prefix + "k_proj", "attn_k"},
           {prefix + "v_proj", "attn_v"},
           {prefix + "o_proj", "attn_output"},
           {prefix + "rotary_emb.inv_freq", ""}});
}

void describe_gated_mlp(Conversion& c) {
    c.copy_size("feed_forward_length", "intermediate_size");
    c.add({{"layers.#.mlp.gate_proj", "ffn_gate"},
           {"layers.#.mlp.up_proj", "ffn_up"},
           {"layers.#.mlp.down_proj", "ffn_down"}});
}

void describe_expert_counts(Conversion& c) {
    c.copy_size("expert_count", c.config["num_experts"] ? "num_experts" : "num_local_experts");
    c.copy_size("expert_used_count", "num_experts_per_tok");
}

Rotation::Rotation(const Config& config, std::string_view layer_type) {
    const bool sliding = layer_type == "sliding_attention";
    const Field older = sliding ? Field() : config["rope_scaling"];
    const Field newer =
        config["rope_parameters"].has(layer_type) ? config["rope_parameters"][layer_type] : config["rope_parameters"];
    parameters = older ? older : newer;
    type = parameters[parameters.has("rope_type") ? "rope_type" : "type"];
    const auto setting = [&](std::string_view key, std::string_view outer_key) {
        if (parameters[key]) return parameters[key];
        return newer[key] ? newer[key] : config[outer_key];
    };
    base = positive(setting("rope_theta", sliding ? "rope_local_base_freq" : "rope_theta"));
    const Field part = setting("partial_rotary_factor", "partial_rotary_factor");
    fraction = part.real(1);
    if (fraction <= 0 || fraction > 1) part.refuse("it must be above 0 and at most 1");
}

void describe_rotation(Conversion& c, const Rotation& rotation, int64_t turned) {
    require(turned >= 2 && turned % 2 == 0, "config.json implies that ", turned,
            " elements of a head turn, which must be even");
    c.keys.set_integer("rope.dimension_count", turned);
    c.keys.set_real("rope.freq_base", rotation.base);
    const std::string type = rotation.type.text("default");
    if (type == "linear") {
        c.keys.set_text("rope.scaling.type", type);
        c.keys.set_real("rope.scaling.factor", positive(rotation.parameters["factor"]));
    } else if (type == "yarn" && c.architecture != "phi3") {
        describe_yarn(c, rotation.parameters);
    } else if (c.architecture == "phi3" && (type == "longrope" || type == "su")) {
        describe_long_rope(c, rotation.parameters, turned);
    } else if (type == "llama3" && (c.architecture == "llama" || c.architecture.starts_with("granite"))) {
        c.made["rope_freqs.weight"] = llama3_factors(rotation, turned);
    } else if (type == "proportional" && c.architecture.starts_with("gemma4")) {
        c.made["rope_freqs.weight"] = proportional_factors(rotation, turned);
    } else if (type != "default" && type != "dynamic") {  // Dynamic scaling begins only past the model's context.
        rotation.type.refuse(cat("that scaling of positions is not supported for ", c.architecture));
    }
}

std::vector<bool> full_attention_layers(const Conversion& c, int64_t period) {
    const Field types = c.config["layer_types"];
    std::vector<bool> full;
    for (const Field& type : types.elements()) {
        constexpr std::array known{"full_attention",   "attention", "sliding_attention",
                                   "linear_attention", "mamba",     "conv"};
        const auto kind = std::ranges::find(known, type.text()) - known.begin();
        if (kind == std::ssize(known)) type.refuse("that kind of layer is not supported");
        full.push_back(kind < 2);
    }
    for (int layer = 0; !types && layer < c.layers; ++layer) full.push_back((layer + 1) % period == 0);
    if (std::ssize(full) != c.layers) types.refuse(cat("the model has ", c.layers, " layers"));
    return full;
}

int64_t full_attention_period(const Conversion& c, int64_t fallback) {
    const std::vector<bool> full = full_attention_layers(c, fallback);
    const int64_t first = std::ranges::find(full, true) - full.begin();
    const int64_t period = first < c.layers ? first + 1 : std::max(fallback, first + 1);
    for (int layer = 0; layer < c.layers; ++layer) {
        if (full[layer] != ((layer + 1) % period == 0))
            c.config["layer_types"].refuse("full attention must come at a fixed period");
    }
    return period;
}

}  // namespace millrace::formats
