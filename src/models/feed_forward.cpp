#include "models/feed_forward.h"

#include "base/error.h"

namespace millrace::models {

Tensor swiglu(const Tensor& gate, const Tensor& up) { return silu(gate) * up; }

Tensor gated_mlp(const Layer& layer, const Tensor& x, int hidden, Gate gate, std::string_view suffix) {
    const Tensor gates = layer.linear(cat("ffn_gate", suffix), x, hidden);
    const Tensor ups = layer.linear(cat("ffn_up", suffix), x, hidden);
    return layer.linear(cat("ffn_down", suffix), gate(gates, ups), layer.model.width);
}

graph::Routing choose_experts(const Layer& layer, const Tensor& x, bool normalized) {
    const int experts = layer.keys.count("expert_count");
    const int used = layer.keys.count("expert_used_count");
    require(used <= experts, layer.keys.full("expert_used_count"), " is ", used, ", but there are ", experts,
            " experts");
    return route(layer.linear("ffn_gate_inp", x, experts), used, normalized);
}

Tensor expert_mlp(const Layer& layer, const Tensor& x, const graph::Routing& routing, int hidden, Gate gate) {
    const int experts = layer.keys.count("expert_count");
    const auto product = [&](std::string_view name, const Tensor& input, int outputs) {
        const Tensor weights = layer.matrix(cat(name, ".weight"), input.columns, outputs, experts);
        return expert_matmul(weights, input, routing.ids, layer.optional(cat(name, ".bias"), outputs, experts));
    };
    layer.step.enter(Step::Part::Experts, layer.index);
    const Tensor gates = product("ffn_gate_exps", x, hidden);
    const Tensor ups = product("ffn_up_exps", x, hidden);
    const Tensor sum = combine(product("ffn_down_exps", gate(gates, ups), layer.model.width), routing.weights);
    layer.step.enter(Step::Part::Layer, layer.index);
    return sum;
}

Tensor feed_forward(const Layer& layer, const Tensor& x) {
    const Keys& keys = layer.keys;
    if (!layer.has("ffn_gate_inp.weight"))
        return gated_mlp(layer, x, keys.of_layer("feed_forward_length", layer.index));
    const int hidden = keys.count("expert_feed_forward_length", 0);
    const graph::Routing routing = choose_experts(layer, x, keys.flag("expert_weights_norm", true));
    return expert_mlp(layer, x, routing, hidden > 0 ? hidden : keys.of_layer("feed_forward_length", layer.index));
}

}  // namespace millrace::models
