#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "device/device.h"

namespace millrace {

/// One compiled kernel's place in the cache on disk, which threads and processes share. A damaged entry reads as
/// absent, and one that cannot be written is not kept: neither is an error.
class CachedKernel {
public:
    /// `compiler` holds all else that shapes the result: the compiler's name, version and options.
    CachedKernel(const DeviceInfo& device, std::string_view compiler, const Source& source);

    std::optional<std::string> load() const;
    void store(std::string_view binary) const;

private:
    std::string key_;
};

/// If the cache holds more than `limit` bytes, deletes its oldest entries down to half of that. The first `store`
/// calls this.
void prune_kernel_cache(uint64_t limit);

}  // namespace millrace
