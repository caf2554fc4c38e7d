#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace millrace {

/// In bytes.
constexpr int cache_line = 64;

}  // namespace millrace

/// The machine's processor and memory.
namespace millrace::os {

std::string processor_name();

/// The physical cores that this process may use, within its container's quota.
int usable_cores();

struct MemoryStatus {
    size_t total = 0;
    size_t available = 0;  ///< without swapping; files' cached pages count as available
};

/// Within the container's limit, if there is one. This process's Pages count as taken, written or not.
MemoryStatus memory_status();

/// Fresh memory, aligned to a page, that takes room only once it is written. A large block asks for huge pages,
/// which stream faster. Throws OutOfMemory.
class Pages {
public:
    explicit Pages(size_t bytes);
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;
    ~Pages();

    [[nodiscard]] std::byte* data() const { return bytes_.data(); }

private:
    std::span<std::byte> bytes_;
};

}  // namespace millrace::os
