#include "models/decoder.h"

namespace millrace::models {

Tensor decoder(const Network& network, const Mixer& mixer, const DecoderStyle& style) {
    Tensor x = network.embed(style.embedding_scale);
    for (int index = 0; index < network.model.layers; index++) {
        const Layer layer = network.layer(index);
        const auto after = [&](const char* norm, const Tensor& y) {
            return style.post_norms ? layer.rms_norm(norm, y) : y;
        };
        x = layer.narrow(x + after("post_attention_norm", mixer(layer, layer.rms_norm("attn_norm", x))));
        x = x + after("post_ffw_norm", feed_forward(layer, layer.rms_norm(style.mlp_norm, x), style.mlp));
        // Qwen3-VL's DeepStack: the first layers get features from inside the image's encoder.
        if (const Tensor features = layer.step.image_rows().features; features.columns >= (index + 2) * x.columns)
            x = x + layer.narrow(features.slice_columns((index + 1) * x.columns, x.columns));
    }
    return network.output().rms_norm(style.output_norm, x);
}

Mixer rotary_mixer(Rotary::Pairs pairs, bool head_norms) {
    return [=](const Layer& layer, const Tensor& x) {
        AttentionSettings attention = rotary_attention(layer, pairs);
        attention.head_norms = head_norms;
        return self_attention(layer, attention, x);
    };
}

Tensor output_head(const Network& network, const Tensor& hidden) {
    return network.linear(network.has("output.weight") ? "output" : "token_embd", hidden, network.model.vocabulary);
}

Tensor concatenate(const Tensor& left, const Tensor& right) {
    const Tensor both = left.graph->temporary(Type::F32, left.rows, left.columns + right.columns);
    copy_to(left, both.slice_columns(0, left.columns));
    copy_to(right, both.slice_columns(left.columns, right.columns));
    return both;
}

}  // namespace millrace::models
