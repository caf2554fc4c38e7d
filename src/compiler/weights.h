#pragma once

#include <functional>
#include <span>
#include <vector>

#include "compiler/resident.h"

namespace millrace::compiler {

/// A weight as its file lays it out.
struct WeightSource {
    std::string name;
    Type type = Type::F32;
    int rows = 0;  ///< of all matrices together
    int columns = 0;
    int matrices = 1;
    std::span<const std::byte> bytes;  ///< must outlive the resident
    bool pageable = true;              ///< it depends on nothing but the file that Weights::page_from names
};

/// What the weight adds to `Weights::bytes` when packed for `device`, for choosing where it goes.
size_t packed_bytes(const DeviceInfo& device, const WeightSource& source);

/// One device's weights. They are declared first, which costs nothing and gives residents that graphs can use, and
/// then loaded together, into a few large buffers that hold nothing else. No graph may write to them.
class Weights {
public:
    explicit Weights(Device& device) : device_(&device) {}

    /// The weight of a matmul, or the table of get_rows.
    SharedResident add_packed(const WeightSource& source);
    /// Row-major F32 or I32: a norm's weight, a bias. `bytes` is copied.
    SharedResident add_plain(std::string name, Type type, int rows, int columns, std::span<const std::byte> bytes);

    /// For the CPU, before `load`: the weights are paged from files and take no private memory. `source` is the file
    /// that they lie in.
    void page_from(std::string source);

    /// Exactly what `load` will allocate, or on the CPU use where it lies.
    size_t bytes() const;

    /// Allocates, repacks on all cores and uploads all that was added since the last call, and waits for it.
    /// `progress` gets the source bytes done and in all, on this thread, and may throw to stop the load.
    /// `release` gets source bytes that the device no longer needs, so that a mapped file can drop their pages.
    void load(const std::function<void(size_t done, size_t total)>& progress = {},
              const std::function<void(std::span<const std::byte>)>& release = {});

private:
    struct Pending {
        SharedResident resident;
        std::vector<std::byte> plain;
        bool pageable = false;
        bool mapped = false;  ///< it lies in a file
    };

    void map_all(const std::function<void(const graph::Resident&)>& done);
    void allocate_all();

    Device* device_;
    std::vector<Pending> pending_;
    std::string paged_source_;
};

}  // namespace millrace::compiler
