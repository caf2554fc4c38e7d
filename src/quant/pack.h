#pragma once

#include "quant/codes.h"

namespace millrace::quant {

/// The inverse of unpack, for the types without a grid.
void pack(Type type, const Codes& codes, int count, std::byte* blocks);
/// For the others, one block from its groups and the bits of its factor.
void pack_grid(Type type, std::span<const GridGroup, 8> groups, uint16_t factor, std::byte* block);

}  // namespace millrace::quant
