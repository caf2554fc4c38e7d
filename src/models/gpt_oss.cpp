#include <limits>

#include "models/architectures.h"
#include "models/attention.h"
#include "models/feed_forward.h"

namespace millrace::models {
namespace {

constexpr int window_period = 2;

Tensor clamped_swiglu(const Tensor& gate, const Tensor& up) {
    constexpr float limit = 7;
    constexpr float slope = 1.702F;
    const Tensor opening = silu(clamp(gate, std::numeric_limits<float>::lowest(), limit), slope);
    return opening * (clamp(up, -limit, limit) + 1);
}

}  // namespace

/// Every other layer has a window. The attention sinks and the biases come with the file.
Tensor gpt_oss(const Network& network) {
    const Rotary rotary = read_rotary(network.model, Rotary::Pairs::Halves);
    Tensor x = network.embed();
    for (int index = 0; index < network.model.layers; index++) {
        const Layer layer = network.layer(index);
        AttentionSettings attention = read_attention(layer);
        attention.rotary = rotary;
        attention.cache.window = sliding_window(network.keys, index, window_period);
        if (attention.cache.window > 0) attention.rotary->base = window_base(network.keys, rotary.base);

        x = layer.narrow(x + self_attention(layer, attention, layer.rms_norm("attn_norm", x)));
        x = x + feed_forward(layer, layer.rms_norm("post_attention_norm", x), clamped_swiglu);
    }
    return network.output().rms_norm("output_norm", x);
}

}  // namespace millrace::models
