#pragma once

#include <functional>

#include "models/attention.h"
#include "models/feed_forward.h"

namespace millrace::models {

/// What mixes a layer's normalised rows: attention, or a recurrent layer in its place.
using Mixer = std::function<Tensor(const Layer& layer, const Tensor& x)>;

struct DecoderStyle {
    MlpStyle mlp;
    float embedding_scale = 1;
    bool post_norms = false;  ///< post_attention_norm and post_ffw_norm, on each sublayer's result
    const char* mlp_norm = "ffn_norm";
    const char* output_norm = "output_norm";
};

/// The pre-norm transformer that Llama made the usual one.
Tensor decoder(const Network& network, const Mixer& mixer, const DecoderStyle& style = {});

/// Self-attention as `rotary_attention` reads it.
Mixer rotary_mixer(Rotary::Pairs pairs, bool head_norms = false);

/// Through `output`, or through the embeddings where they are tied.
Tensor output_head(const Network& network, const Tensor& hidden);

/// The columns of both, side by side.
Tensor concatenate(const Tensor& left, const Tensor& right);

}  // namespace millrace::models
