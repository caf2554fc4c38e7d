#include "compiler/uploader.h"

#include <algorithm>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/numbers.h"
#include "compiler/footprint.h"
#include "kernels/cpu/kernels.h"
#include "kernels/gpu/packing.h"

namespace millrace::compiler {
namespace {

constexpr size_t batch_bytes = size_t{16} << 20;

}  // namespace

std::vector<graph::Resident::Piece> pieces_of(const DeviceInfo& device, const WeightSource& source) {
    if (device.dialect == Dialect::Host) {
        const size_t bytes = cpu::packed_bytes({source.type, source.rows, source.columns, source.matrices});
        return {{.range = {.size = bytes}, .rows = source.rows}};
    }
    const int unit_rows = source.matrices > 1 ? source.rows / source.matrices : gpu::tile_rows;
    const size_t unit_bytes = divide_up(unit_rows, gpu::tile_rows) * gpu::tile_bytes(source.type, source.columns);
    const size_t codebook = gpu::codebook_bytes(source.type);
    require<OutOfMemory>(codebook + unit_bytes <= binding_limit(device), source.name,
                         " cannot be split into parts under ", unit_bytes, " bytes, but ", device.name,
                         " binds at most ", binding_limit(device), "; keep it on the CPU");
    const int units = divide_up(source.rows, unit_rows);
    const int units_a_piece =
        static_cast<int>(std::min<size_t>(units, (binding_limit(device) - codebook) / unit_bytes));
    std::vector<graph::Resident::Piece> pieces;
    for (int first = 0; first < units; first += units_a_piece) {
        const int count = std::min(units_a_piece, units - first);
        pieces.push_back({.range = {.size = codebook + count * unit_bytes},
                          .first_row = first * unit_rows,
                          .rows = std::min(count * unit_rows, source.rows - first * unit_rows)});
    }
    return pieces;
}

SharedResident declare_packed(Device& device, const WeightSource& source) {
    require(source.rows > 0 && source.columns > 0 && source.matrices > 0 && source.rows % source.matrices == 0 &&
                source.columns % info(source.type).block == 0,
            source.name, " cannot be ", source.matrices, " matrices of ", info(source.type).name, " in ", source.rows,
            " x ", source.columns);
    const size_t expected = bytes_of(source.type, int64_t{source.rows} * source.columns);
    require(source.bytes.size() == expected, source.name, " has ", source.bytes.size(), " bytes, but its shape needs ",
            expected);
    return std::make_shared<graph::Resident>(source.name, &device, source.type, source.rows, source.columns,
                                             source.matrices, true, pieces_of(device.info(), source), source.bytes);
}

void Uploader::add(const graph::Resident& weight, const graph::Resident::Piece& piece, const Range& target) {
    const size_t tile_bytes = gpu::tile_bytes(weight.type, weight.columns);
    const std::vector<uint32_t> codebook = gpu::codebook(weight.type);
    if (!codebook.empty())
        device_->write({target.buffer, target.offset, gpu::codebook_bytes(weight.type)}, codebook.data());
    for (const auto [row, rows, offset] : gpu::tiles_of(weight, piece)) {
        if (filling_.size >= batch_bytes) advance();
        if (filling_.targets.empty() || row == piece.first_row)
            filling_.targets.push_back({target.buffer, target.offset + offset, 0});
        filling_.tiles.push_back({&weight, row, rows, filling_.size});
        filling_.targets.back().size += tile_bytes;
        filling_.size += tile_bytes;
    }
}

void Uploader::finish() {
    advance();
    advance();
}

void Uploader::advance() {
    if (filling_.staging.size() < filling_.size) filling_.staging.resize(filling_.size);
    pool_->for_each(std::ssize(filling_.tiles) + 1, [&](int64_t task) {
        if (task == 0) {
            const std::byte* source = packed_.staging.data();
            for (const Range& target : packed_.targets) {
                device_->write(target, source);
                source += target.size;
            }
            return;
        }
        const Tile& tile = filling_.tiles[task - 1];
        const graph::Resident& weight = *tile.weight;
        const size_t row_bytes = bytes_of(weight.type, weight.columns);
        const os::Readable rows(weight.original.subspan(tile.first_row * row_bytes, tile.rows * row_bytes));
        gpu::pack_tile(weight.type, weight.columns, rows.data(), tile.rows, &filling_.staging[tile.at]);
    });
    std::swap(filling_, packed_);
    filling_ = {.staging = std::move(filling_.staging)};
}

}  // namespace millrace::compiler
