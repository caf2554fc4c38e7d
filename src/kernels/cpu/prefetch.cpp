#include <algorithm>

#include "base/numbers.h"
#include "kernels/cpu/kernels.h"

namespace millrace::cpu {
namespace {

constexpr size_t cache_line = 64;
/// About a microsecond's worth, since the next loop waits for the parts that have begun.
constexpr size_t part_bytes = 8 << 10;
/// What a desktop's last-level cache holds. More would push out what was fetched first.
constexpr size_t most_bytes = 24 << 20;

}  // namespace

void prefetch_while_idle(std::vector<std::span<const std::byte>> regions, ThreadPool& pool) {
    size_t total = 0;
    for (const auto region : regions) total += round_up(region.size(), part_bytes);
    // A prefetch cannot fault, so the memory may be paged out, or even freed meanwhile.
    pool.while_idle(std::min(total, most_bytes) / part_bytes, [regions = std::move(regions)](size_t part) {
        size_t first = part * part_bytes;
        auto region = regions.begin();
        for (; first >= region->size(); ++region) first -= round_up(region->size(), part_bytes);
        for (size_t at = first; at < std::min(first + part_bytes, region->size()); at += cache_line)
            __builtin_prefetch(region->data() + at, 0, 2);
    });
}

}  // namespace millrace::cpu
