#pragma once

#include <cmath>

#include "models/attention.h"

/// What the generations of Gemma share.
namespace millrace::models {

inline float root(int count) { return std::sqrt(static_cast<float>(count)); }

Tensor geglu(const Tensor& gate, const Tensor& up);

/// Layers with a `window` turn their heads at a base of their own, which is never scaled for long contexts.
AttentionSettings gemma_attention(const Layer& layer, int window, std::string_view size_suffix = "");

}  // namespace millrace::models
