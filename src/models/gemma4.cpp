#include "base/error.h"
#include "models/architectures.h"
#include "models/feed_forward.h"
#include "models/gemma.h"

namespace millrace::models {
namespace {

constexpr int window_period = 6;

int cache_owners(const Model& model) { return model.layers - model.keys.count("attention.shared_kv_layers", 0); }

/// The last layers may have no keys and values, and read those of the latest layer of their kind that has.
int cache_source(const Model& model, const Layer& reader) {
    const int window = sliding_window(reader.keys, reader.index, window_period);
    for (int source = cache_owners(model) - 1; source >= 0; source--)
        if (sliding_window(model.keys, source, window_period) == window) return source;
    fail(reader.keys.full("attention.shared_kv_layers"), " leaves no layer whose keys layer ", reader.index,
         " could share");
}

/// Scores are not scaled, values are normalised, and without attn_v the keys' projection gives the values too.
Tensor attention(const Layer& layer, const Tensor& x, std::optional<int> source) {
    const int window = sliding_window(layer.keys, layer.index, window_period);
    AttentionSettings settings = gemma_attention(layer, window, window > 0 ? "_swa" : "");
    if (settings.scale == 0) settings.scale = 1;
    Projections projections{layer.linear("attn_q", x, settings.query_columns())};
    if (!source) {
        projections.keys = layer.linear("attn_k", x, settings.key_columns());
        const Tensor values =
            layer.has("attn_v.weight") ? layer.linear("attn_v", x, settings.value_columns()) : projections.keys;
        projections.values = rms_norm(values, {}, layer.rms_epsilon(), settings.cache.value_head);
    } else {
        // Published checkpoints hold these, and transformers does not use them either.
        for (const char* unused : {"attn_k.weight", "attn_k_norm.weight", "attn_v.weight"})
            layer.model.skip(layer.full(unused));
    }
    return layer.linear("attn_output", attend(layer, settings, projections, source), layer.model.width);
}

/// One MLP, and experts beside it if the layer has a router. Each has norms of its own.
Tensor mlp(const Layer& layer, const Tensor& x) {
    const int hidden = layer.keys.of_layer("feed_forward_length", layer.index);
    const Tensor dense = gated_mlp(layer, layer.rms_norm("ffn_norm", x), hidden, geglu);
    if (!layer.has("ffn_gate_inp.weight")) return dense;

    const Tensor router_weight = layer.step.constant(layer.full("router's norm"), Type::F32, 1, x.columns, [&] {
        std::vector<float> weight = layer.values("ffn_gate_inp.scale", x.columns);
        for (float& element : weight) element /= root(x.columns);
        return weight;
    });
    const graph::Routing routing = choose_experts(layer, rms_norm(x, router_weight, layer.rms_epsilon()));
    const Tensor shared = layer.rms_norm("post_ffw_norm_1", dense);
    const Tensor routed = expert_mlp(layer, layer.rms_norm("pre_ffw_norm_2", x), routing, {.gate = geglu});
    return layer.rms_norm("post_ffw_norm_2", routed) + shared;
}

/// The small models give each layer `size` further inputs for a token: from a table, and from the token's embedding.
Tensor layer_inputs(const Network& network, const Tensor& embedded, int size) {
    const Model& model = network.model;
    const int columns = checked_extent(int64_t{size} * model.layers, "inputs for the layers");
    const Tensor table = network.matrix("per_layer_token_embd.weight", columns, model.vocabulary);
    const Tensor looked_up = network.step.look_up(table);
    const Tensor projected = network.linear("per_layer_model_proj", embedded, columns) * (1 / root(model.width));
    return (network.rms_norm("per_layer_proj_norm", projected, size) + looked_up * root(size)) * (1 / root(2));
}

Tensor gated_input(const Layer& layer, const Tensor& x, const Tensor& input) {
    const Tensor gated = geglu(layer.linear("inp_gate", x, input.columns), input);
    return layer.rms_norm("post_norm", layer.linear("proj", gated, x.columns));
}

Tensor after_attention(const Layer& layer, const Tensor& x, std::optional<int> source) {
    return x + layer.rms_norm("post_attention_norm", attention(layer, layer.rms_norm("attn_norm", x), source));
}

Tensor after_mlp(const Layer& layer, const Tensor& x) { return x + layer.rms_norm("post_ffw_norm", mlp(layer, x)); }
Tensor scaled(const Layer& layer, const Tensor& x) { return x * layer.optional("layer_output_scale.weight", 1); }

}  // namespace

Tensor gemma4(const Network& network) {
    Tensor x = network.embed(root(network.model.width));
    const int input_size = network.keys.count("embedding_length_per_layer_input", 0);
    const Tensor inputs = input_size > 0 ? layer_inputs(network, x, input_size) : Tensor{};
    for (int index = 0; index < network.model.layers; index++) {
        const Layer layer = network.layer(index);
        std::optional<int> source;
        if (index >= cache_owners(network.model)) source = cache_source(network.model, layer);
        x = after_mlp(layer, layer.narrow(after_attention(layer, x, source)));
        if (inputs) x = x + gated_input(layer, x, layer.narrow(inputs.slice_columns(index * input_size, input_size)));
        x = scaled(layer, x);
    }
    return network.output().rms_norm("output_norm", x);
}

/// The assistant: a few narrow layers, all of which share the model's keys and values, and an output head of its own.
Prediction gemma4_mtp(const Network& network, const Tensor& hidden, MtpWork work) {
    if (work == MtpWork::CacheOnly) return {};
    const Model& assistant = *network.model.assistant;
    const Tensor embedded = network.embed(root(network.model.width));
    network.step.enter(StepBuilder::Part::Assistant);
    const Network own(assistant, network.step);
    Tensor x = own.linear("nextn.pre_projection", concatenate(embedded, hidden), assistant.width);
    for (int index = 0; index < assistant.layers; index++) {
        const Layer layer(assistant, network.step, index);
        x = scaled(layer, after_mlp(layer, after_attention(layer, x, cache_source(network.model, layer))));
    }
    x = own.rms_norm("output_norm", x);
    const Prediction prediction{own.linear("nextn.post_projection", x, hidden.columns), output_head(own, x)};
    assistant.skip("token_embd.weight");
    assistant.refuse_ignored();
    return prediction;
}

}  // namespace millrace::models
