#pragma once

#include <cstddef>
#include <optional>

#include "base/host.h"

namespace millrace::cpu {

/// Working memory that grows to the largest size asked for. Kernels keep theirs thread_local, so that a step in its
/// steady state allocates nothing large.
class Scratch {
public:
    /// Of unspecified content, aligned for any vector, and valid until the next call.
    template <class T>
    T* get(size_t count) {
        if (!pages_ || count * sizeof(T) > size_) {
            pages_.emplace(count * sizeof(T));
            size_ = count * sizeof(T);
        }
        return reinterpret_cast<T*>(pages_->data());
    }

private:
    std::optional<os::Pages> pages_;
    size_t size_ = 0;
};

}  // namespace millrace::cpu
