#include "models/decoder.h"

#include "models/feed_forward.h"

namespace millrace::models {

Tensor decoder(const Network& network, const DecoderStyle& style) {
    const Rotary rotary = read_rotary(network.model, style.pairs);
    Tensor x = network.embed();
    for (int index = 0; index < network.model.layers; index++) {
        const Layer layer = network.layer(index);
        AttentionSettings attention = read_attention(layer);
        attention.rotary = rotary;
        attention.head_norms = style.head_norms;
        attention.cache.window = sliding_window(network.keys, index, 0);
        if (attention.cache.window > 0) attention.rotary->base = window_base(network.keys, rotary.base);

        x = layer.narrow(x + self_attention(layer, attention, layer.rms_norm("attn_norm", x)));
        x = x + feed_forward(layer, layer.rms_norm("ffn_norm", x));
    }
    return network.output().rms_norm("output_norm", x);
}

Tensor output_head(const Network& network, const Tensor& hidden) {
    return network.linear(network.has("output.weight") ? "output" : "token_embd", hidden, network.model.vocabulary);
}

}  // namespace millrace::models
