#pragma once

#include <cstddef>

#include "base/host.h"
#include "base/numbers.h"
#include "quant/codes.h"

namespace millrace::cpu {

/// Quantised weights come in tiles of this many rows, so that each lane of a vector serves one row and no sum runs
/// across lanes. Each matrix of a stack starts a new tile.
constexpr int tile_rows = 16;

/// Columns that share one scale of the activations.
constexpr int slice_columns = 32;

/// A quad is four adjacent codes of a row, a byte each: what a lane of an integer dot product takes.
constexpr int slice_quads = slice_columns / 4;

/// One 32-bit word for each row of a tile.
constexpr int line_bytes = tile_rows * 4;

/// A code is split in a low plane of 2, 4 or 8 bits and a high plane of the rest. For a slice, a plane of n bits is
/// n lines, which hold quad j in line j % n, from bit j / n * n of each byte.
constexpr int low_bits(int code_bits) { return code_bits >= 8 ? 8 : code_bits >= 4 ? 4 : 2; }

/// How a weight lies in memory. A float type keeps the file's rows. A quantised one is tiles, and a tile is one record
/// for each of the type's blocks along the row. A record holds, each as arrays over the tile's rows: the factor, the
/// min factor, each span's scale and each span's min (those that the type has), and then each slice's planes.
/// With a grid, the factor is followed by lines that hold the members of each slice's `quant::GridGroup`: all scales,
/// all high bits, and all words. A row's fields fill its word of a line from the lowest bit.
struct PanelLayout {
    PanelLayout(Type type, int columns);

    /// Of whole tiles, so also the offset of a row that starts one.
    size_t bytes(int rows) const { return quantized ? divide_up(rows, tile_rows) * tile_bytes : rows * row_bytes; }

    Type type;
    int columns;
    bool quantized;
    size_t row_bytes;  ///< in the file

    quant::Scheme scheme{};
    float unit = 1;
    /// Factors are the exponent bytes of f32 numbers, not f16. One under 2^-126 counts as zero.
    bool exponents = false;
    quant::GridFields grid;
    int slices = 0;  ///< in a record; with more than one, it has scales
    int min_factors_at = 0;
    int scales_at = 0;
    int mins_at = 0;
    int highs_at = 0;
    int planes_at = 0;
    int record_bytes = 0;
    size_t tile_bytes = 0;
};

/// Expands one row of a packed matrix.
void read_row(const PanelLayout& layout, const std::byte* matrix, int row, float* out);

}  // namespace millrace::cpu
