#include "models/architectures.h"
#include "models/decoder.h"
#include "models/recurrent.h"

namespace millrace::models {
namespace {

bool is_recurrent(const Layer& layer) {
    const bool listed = layer.keys.has("attention.recurrent_layers");
    return listed ? layer.keys.of_layer("attention.recurrent_layers", layer.index) != 0
                  : layer.keys.in_pattern("full_attention_interval", layer.index, 4);
}

AttentionSettings attention_of(const Layer& layer, const Rotary& rotary) {
    AttentionSettings settings = read_attention(layer);
    settings.rotary = rotary;
    settings.head_norms = true;
    return settings;
}

/// attn_q holds each head's query and then its gate. Parted at load, they need no step to part their results.
Tensor gated_attention(const Layer& layer, const Rotary& rotary, const Tensor& x) {
    const AttentionSettings settings = attention_of(layer, rotary);
    const int head = settings.cache.key_head;
    const auto product = [&](const char* label, int first) {
        const formats::Transform pick = formats::pick_rows(formats::stretches(2 * head, {{first, head}}));
        return layer.linear_part("attn_q", x, 2 * settings.query_columns(), label, pick);
    };
    const Tensor gate = sigmoid(product("gates", head));
    const Projections projections{product("queries", 0), layer.linear("attn_k", x, settings.key_columns()),
                                  layer.linear("attn_v", x, settings.value_columns())};
    return layer.linear("attn_output", attend(layer, settings, projections) * gate, layer.model.width);
}

}  // namespace

/// Gated delta nets, with gated attention every few layers; also with experts, and as Qwen3-Next.
Tensor qwen35(const Network& network) {
    const Rotary rotary = read_rotary(network.model, Rotary::Pairs::Halves);
    const auto mixer = [&](const Layer& layer, const Tensor& x) {
        return is_recurrent(layer) ? delta_net(layer, x) : gated_attention(layer, rotary, x);
    };
    return decoder(network, mixer, {.mlp_norm = "post_attention_norm"});
}

/// One more attention layer, on a projection of the token's embedding beside the hidden state before it.
Prediction qwen35_mtp(const Network& network, const Tensor& hidden, MtpWork work) {
    const int width = network.model.width;
    const Rotary rotary = read_rotary(network.model, Rotary::Pairs::Halves);
    const Tensor embedded = network.embed();
    const Layer layer = network.layer(network.model.layers);
    const Tensor token = layer.rms_norm("nextn.enorm", embedded);
    Tensor x = layer.linear("nextn.eh_proj", concatenate(token, layer.rms_norm("nextn.hnorm", hidden)), width);
    const Tensor normed = layer.rms_norm("attn_norm", x);
    if (work == MtpWork::CacheOnly) {
        const AttentionSettings settings = attention_of(layer, rotary);
        write_cache(layer, settings, layer.linear("attn_k", normed, settings.key_columns()),
                    layer.linear("attn_v", normed, settings.value_columns()));
        return {};
    }
    x = x + gated_attention(layer, rotary, normed);
    x = x + feed_forward(layer, layer.rms_norm("post_attention_norm", x));
    const Scope& output = network.output();
    x = layer.has("nextn.shared_head_norm.weight") ? layer.rms_norm("nextn.shared_head_norm", x)
                                                   : output.rms_norm("output_norm", x);
    return {x, output_head(network, x)};
}

}  // namespace millrace::models
