#pragma once

#include "quant/codes.h"

namespace millrace::quant {

/// The inverse of unpack, for the types that can_quantize.
void pack(Type type, const Codes& codes, int count, std::byte* blocks);

}  // namespace millrace::quant
