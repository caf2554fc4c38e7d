#pragma once

#include <ggml.h>

#include <map>

#include "compiler/uploader.h"

namespace millrace::ggml {

/// ggml names device memory by pointers, which it never follows. Ours are numbers that are never used twice.
using Address = uintptr_t;

inline Address address_of(const ggml_tensor& tensor) { return reinterpret_cast<Address>(tensor.data); }

/// Whether the tensor can be the packed weight of a matmul: a whole leaf, of one of our weight types.
bool is_packable(const ggml_tensor& tensor);

/// Of a packable tensor, without its bytes.
compiler::WeightSource shape_of(const ggml_tensor& tensor);

/// The bytes to set aside for a tensor, so that a weight can be repacked where it lies.
size_t room_for(const DeviceInfo& device, const ggml_tensor& tensor);

/// The largest buffer that a Store allocates.
size_t largest_buffer(const DeviceInfo& device);

/// ggml's buffers on one device. They always seem to hold ggml's layout, whatever has been repacked in them.
class Store {
public:
    explicit Store(Device& device) : device_(&device), uploader_(device, pool_) {}

    Address allocate(size_t bytes);
    void free(Address base);
    /// Says that the buffer around `address` holds weights, which graphs do not write.
    void hold_weights(Address address) { buffer_at(address)->second.weights = true; }
    bool holds_weights(Address address) { return buffer_at(address)->second.weights; }

    // These take any offset and size, and go on the device's stream.
    void write(Address target, const void* source, size_t bytes);
    void fill(Address target, uint8_t value, size_t bytes);
    /// `target` is filled once the device has been synchronized.
    void read(Address source, void* target, size_t bytes);
    void copy(Address source, Address target, size_t bytes);

    struct Location {
        compiler::SharedResident buffer;  ///< all of it, as words
        size_t offset;
    };
    /// For a graph that will read or write these bytes as ggml lays them out.
    Location for_reading(Address address, size_t bytes);
    Location for_writing(Address address, size_t bytes);

    /// The tensor in the layout of our matmuls: in its own place if that is allowed and has room, else in a copy.
    compiler::SharedResident packed(const ggml_tensor& tensor, bool allow_in_place);
    /// The tensor's bytes, for a plan to be built on.
    std::span<const std::byte> constant(const ggml_tensor& tensor);

    /// How many buffers, packed tensors and constants have gone; and how many of the last two have come. A plan from
    /// before a removal may use what is gone, and one from before an addition may write under it unnoticed.
    uint64_t removals() const { return removals_; }
    uint64_t additions() const { return additions_; }

private:
    struct Allocation {
        compiler::SharedResident words;
        bool weights = false;
    };

    /// What was made of a tensor's bytes.
    struct Derived {
        size_t room = 0;
        std::vector<std::byte> constant;
        compiler::SharedResident packed;
        bool in_place = false;
    };

    std::map<Address, Allocation>::iterator buffer_at(Address address);
    Range range_of(Address address, size_t bytes);
    /// Forgets what was derived from these bytes, and gives them ggml's layout again.
    void release(Address address, size_t bytes, bool only_in_place);
    void put(Address target, const std::byte* source, size_t bytes);
    std::vector<std::byte> fetch(Address source, size_t bytes);
    /// A packed weight's bytes in ggml's layout.
    std::vector<std::byte> unpacked(const graph::Resident& weight);
    Derived& derive(const ggml_tensor& tensor);

    Device* device_;
    ThreadPool pool_;
    compiler::Uploader uploader_;
    std::map<Address, Allocation> buffers_;
    std::map<Address, Derived> derived_;
    uint64_t removals_ = 0;
    uint64_t additions_ = 0;
};

}  // namespace millrace::ggml
