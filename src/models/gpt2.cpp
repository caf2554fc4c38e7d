#include "base/error.h"
#include "models/architectures.h"
#include "models/attention.h"
#include "models/feed_forward.h"

namespace millrace::models {

/// Layer norms, and a table of positions.
Tensor gpt2(const Network& network) {
    const Model& model = network.model;
    require(network.step.context() <= model.trained_context, "this model has embeddings for only ",
            model.trained_context, " positions, which is less than the context of ", network.step.context());
    const Tensor words = network.embed();
    const Tensor positions = network.matrix("position_embd.weight", model.width, model.trained_context);
    Tensor x = words + get_rows(positions, network.step.row_info().slice_columns(0, 1));
    for (int index = 0; index < model.layers; index++) {
        const Layer layer = network.layer(index);
        x = layer.narrow(x + self_attention(layer, read_attention(layer), layer.layer_norm("attn_norm", x)));
        x = x + feed_forward(layer, layer.layer_norm("ffn_norm", x), {.activation = graph::gelu_tanh});
    }
    return network.output().layer_norm("output_norm", x);
}

}  // namespace millrace::models
