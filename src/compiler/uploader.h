#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "compiler/weights.h"

namespace millrace::compiler {

/// How a weight is split for a device: by whole tiles, or by whole matrices of a stack.
std::vector<graph::Resident::Piece> pieces_of(const DeviceInfo& device, const WeightSource& source);

/// A packed resident whose pieces have their sizes but no memory.
SharedResident declare_packed(Device& device, const WeightSource& source);

/// Repacks weights for a GPU on all threads, one of which meanwhile uploads the batch before.
class Uploader {
public:
    Uploader(Device& device, ThreadPool& pool) : device_(&device), pool_(&pool) {}

    void add(const graph::Resident& weight, const graph::Resident::Piece& piece, const Range& target);
    /// Returns when all is on the device's stream.
    void finish();

private:
    struct Tile {
        const graph::Resident* weight;
        int first_row;
        int rows;
        size_t at;  ///< in the batch
    };

    struct Batch {
        std::vector<Tile> tiles;
        std::vector<Range> targets;  ///< of consecutive parts of `staging`
        size_t size = 0;
        std::vector<std::byte> staging;
    };

    void advance();

    Device* device_;
    ThreadPool* pool_;
    Batch filling_;
    Batch packed_;
};

}  // namespace millrace::compiler
