#pragma once

#include <cstddef>
#include <vector>

#include "graph/tensor.h"

namespace millrace::gpu {

/// Packed weights come in tiles of this many rows, one after the other. Each matrix of a stack starts a new tile.
constexpr int tile_rows = 32;

/// Each piece of a weight starts with its type's codebook, if it has one, which kernels read where it lies.
/// Its size is a multiple of 128 bytes. There is a word for each point: four values, or eight digits of four bits.
std::vector<uint32_t> codebook(Type type);
size_t codebook_bytes(Type type);

/// A multiple of 128.
size_t tile_bytes(Type type, int columns);

/// Rows of a weight that share a tile, and where that lies in their piece.
struct TilePlace {
    int first_row;
    int rows;
    size_t offset;
};
std::vector<TilePlace> tiles_of(const graph::Resident& weight, const graph::Resident::Piece& piece);

/// Repacks up to `tile_rows` rows from the file's layout, without loss. Missing rows become zeros.
void pack_tile(Type type, int columns, const std::byte* rows, int row_count, std::byte* tile);
/// Its inverse. Scales that kernels take for zero, which MXFP4 and NVFP4 can write in several ways, come back in one.
void unpack_tile(Type type, int columns, const std::byte* tile, int row_count, std::byte* rows);

}  // namespace millrace::gpu
