#pragma once

#include <memory>

#include "base/host.h"

namespace millrace::engine {

/// Memory for a device to fill. A large block has huge pages, since faulting in small ones takes longer than the copy.
class HostBytes {
public:
    HostBytes() = default;
    explicit HostBytes(size_t size) {
        constexpr size_t huge_page = 2 << 20;
        if (size < huge_page)
            small_ = std::make_unique_for_overwrite<std::byte[]>(size);
        else
            large_ = std::make_unique<os::Pages>(size);
    }

    /// Null if it was made without a size.
    std::byte* data() const { return large_ ? large_->data() : small_.get(); }

private:
    std::unique_ptr<std::byte[]> small_;
    std::unique_ptr<os::Pages> large_;
};

}  // namespace millrace::engine
