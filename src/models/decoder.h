#pragma once

#include "models/attention.h"

namespace millrace::models {

struct DecoderStyle {
    Rotary::Pairs pairs = Rotary::Pairs::Halves;
    bool head_norms = false;
};

/// The pre-norm transformer that Llama made the usual one.
Tensor decoder(const Network& network, const DecoderStyle& style);

/// Through `output`, or through the embeddings where they are tied.
Tensor output_head(const Network& network, const Tensor& hidden);

}  // namespace millrace::models
