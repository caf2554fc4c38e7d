#pragma once

#include "models/network.h"

namespace millrace::models {

/// Joins the gate's and the up projection's results.
using Gate = Tensor (*)(const Tensor& gate, const Tensor& up);

Tensor swiglu(const Tensor& gate, const Tensor& up);

/// Through ffn_gate, ffn_up and ffn_down, each with `suffix`.
Tensor gated_mlp(const Layer& layer, const Tensor& x, int hidden, Gate gate = swiglu, std::string_view suffix = "");

/// Chooses each row's experts through ffn_gate_inp. `normalized`: their weights add up to 1.
graph::Routing choose_experts(const Layer& layer, const Tensor& x, bool normalized = true);

/// The weighted sum of the chosen experts' gated MLPs, computed on the experts' device.
Tensor expert_mlp(const Layer& layer, const Tensor& x, const graph::Routing& routing, Gate gate = swiglu);

/// The experts if the layer has a router, with the shared expert if there is one; else one gated MLP.
Tensor feed_forward(const Layer& layer, const Tensor& x, Gate gate = swiglu);

}  // namespace millrace::models
