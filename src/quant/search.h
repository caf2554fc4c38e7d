#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "quant/type.h"

namespace millrace::quant {

inline constexpr const char* unstorable_weight = "a weight is not finite, or too large for the type";

/// `quantize`, for a quantised type.
using Search = void (*)(Type type, const float* values, int64_t count, std::byte* blocks);

/// One for each of this processor's instruction sets, the fastest first. They all give the same bytes.
std::vector<Search> searches();

}  // namespace millrace::quant
