#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "device/device.h"
#include "engine/host_bytes.h"

namespace millrace::engine {

/// Where a page or a slot lies: a range in each layer.
struct Scattered {
    std::vector<std::pair<Device*, Range>> parts;

    size_t bytes() const;
    /// To another of its kind, behind the steps already submitted.
    void copy_to(const Scattered& target) const;
};

/// A page or a slot in RAM. The copy is queued behind the steps already submitted, and waited for only when it is used.
class HostCopy {
public:
    explicit HostCopy(const Scattered& source);
    HostCopy(const HostCopy&) = delete;
    HostCopy& operator=(const HostCopy&) = delete;
    ~HostCopy();

    void copy_to(const Scattered& target);

private:
    void wait();

    HostBytes bytes_;
    std::vector<std::pair<Device*, Event>> arrivals_;
};

}  // namespace millrace::engine
