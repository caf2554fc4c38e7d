#pragma once

#include <cstddef>
#include <cstdint>

#include "quant/type.h"

namespace millrace::quant {

/// All weight types but NVFP4 and those with a grid, which need statistics of the activations to be of use.
bool can_quantize(Type type);

/// Stores `count` finite values, a whole number of blocks, with scales searched for a small error. The same values give
/// the same bytes.
void quantize(Type type, const float* values, int64_t count, std::byte* blocks);

}  // namespace millrace::quant
