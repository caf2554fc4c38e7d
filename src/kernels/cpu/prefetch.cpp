#include <algorithm>

#include "base/host.h"
#include "base/numbers.h"
#include "kernels/cpu/kernels.h"

namespace millrace::cpu {
namespace {

/// About a microsecond's worth, since the next loop waits for the parts that have begun.
constexpr size_t part_bytes = 8 << 10;
/// What a core's caches can be expected to keep. More would push out what was fetched first.
constexpr size_t most_bytes = 2 << 20;

}  // namespace

// A thread fetches the stripe of each matrix that it will multiply: on a Xeon, reading from another core's cache is
// little faster than from RAM. A prefetch cannot fault, so the memory may be paged out, or even freed meanwhile.
void prefetch_while_idle(std::vector<std::span<const std::byte>> matrices, ThreadPool& pool) {
    const size_t threads = pool.size();
    const auto stripe_bytes = [threads](std::span<const std::byte> matrix) { return matrix.size() / threads; };
    size_t total = 0;
    for (const auto matrix : matrices) total += round_up(stripe_bytes(matrix), part_bytes);
    const size_t parts = std::min(total, most_bytes) / part_bytes;
    pool.while_idle(parts, [=, matrices = std::move(matrices)](size_t index) {
        size_t first = index % parts * part_bytes;
        auto matrix = matrices.begin();
        for (; first >= stripe_bytes(*matrix); ++matrix) first -= round_up(stripe_bytes(*matrix), part_bytes);
        const auto stripe = matrix->subspan(index / parts * stripe_bytes(*matrix), stripe_bytes(*matrix));
        for (size_t at = first; at < std::min(first + part_bytes, stripe.size()); at += cache_line)
            __builtin_prefetch(&stripe[at], 0, 2);
    });
}

}  // namespace millrace::cpu
