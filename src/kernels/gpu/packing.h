#pragma once

#include <cstddef>

#include "quant/type.h"

namespace millrace::gpu {

/// Packed weights come in tiles of this many rows, one after the other. Each matrix of a stack starts a new tile.
constexpr int tile_rows = 32;

/// A multiple of 128.
size_t tile_bytes(Type type, int columns);

/// Repacks up to `tile_rows` rows from the file's layout, without loss. Missing rows become zeros.
void pack_tile(Type type, int columns, const std::byte* rows, int row_count, std::byte* tile);

}  // namespace millrace::gpu
