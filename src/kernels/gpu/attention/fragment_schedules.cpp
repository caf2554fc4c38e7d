// The legal tilings of attention on fragments, and the choice among them.
#include <ranges>

#include "kernels/gpu/attention/schedules.h"

namespace millrace::gpu {
namespace {

constexpr int most_registers = 255;
constexpr int registers_of_a_unit = 65536;
constexpr int most_splits = 128;

bool fits(const FragmentAttentionSchedule& schedule, const Capabilities& capabilities, const graph::Attention& op) {
    const auto [threads, shared_bytes, registers] = footprint_of(schedule, op);
    return threads <= capabilities.max_threads && shared_bytes <= capabilities.shared_bytes &&
           registers <= std::min(most_registers, registers_of_a_unit / threads) + 20 &&
           32 * (schedule.slices - 1) < op.value_head;
}

/// That share a context and a KV head, on average. A step of many rows is mostly one prompt's.
int lines_of(const Attending& job) {
    const int rows = job.output.rows;
    const bool is_prefill = job.op.decoding == 0 && rows >= 128;
    return (is_prefill ? rows : divide_up(rows, job.pages.rows)) * job.op.heads / job.op.kv_heads;
}

int workgroups_of(const FragmentAttentionSchedule& schedule, const Attending& job) {
    return divide_up(job.output.rows * schedule.lines_of_a_row(job.op), schedule.lines()) * job.op.kv_heads;
}

/// About as many as make `waves` times the workgroups that the device holds at once.
int splits_for(const FragmentAttentionSchedule& schedule, const Target& target, const Attending& job, int waves) {
    const Footprint footprint = footprint_of(schedule, job.op);
    // Each quarter of a unit holds whole subgroups. Drivers take more registers than the estimate where there are some.
    const int subgroups = 4 * (registers_of_a_unit / 4 / (32 * std::min(footprint.registers + 52, 256)));
    const int wave = std::max(1, 32 * subgroups / footprint.threads) * target.compute_units();
    const int most = std::clamp(depth_of(job) / (4 * schedule.kv_slots), 1, most_splits);
    const int fewest = std::clamp(waves * wave / workgroups_of(schedule, job), 1, most);
    // A few more may fill the last wave better. To start and to merge, a workgroup costs as much as
    // so many KV slots, and a typical context is a third of its bound.
    constexpr int overhead = 512;
    const auto cost = [&](int splits) {
        return divide_up<int64_t>(int64_t{splits} * workgroups_of(schedule, job), wave) *
               (depth_of(job) / 3 / splits + overhead);
    };
    return std::ranges::min(std::views::iota(fewest, std::min(fewest + 4, most) + 1), {}, cost);
}

/// The best first, as far as they fit. Few lines leave subgroups free to take slices of the head.
std::vector<FragmentAttentionSchedule> tilings_for(int lines, int depth, const graph::Attention& op) {
    const int head = op.value_head;
    const bool is_deep = depth >= 2048;
    // Workgroup memory cannot pass a quantised cache on as fast as it is read.
    if (lines <= 16 && head <= 128 && is_deep && op.quantized()) {
        const auto [better, other] = depth > 32768 ? std::pair(32, 16) : std::pair(16, 32);
        return {{1, 1, 1, better, true}, {1, 1, 1, other, true}, {1, 1, 2, 32}, {1, 1, 1, 32}};
    }
    if (lines <= 32 && head <= 128 && is_deep)
        return {{1, divide_up(lines, 16), 2, 32}, {1, divide_up(lines, 16), 1, 32}, {1, 1, 2, 16}};
    if (lines <= 16) return {{1, 1, head > 128 ? 4 : 2, 32}, {1, 1, 4, 16}, {1, 1, 2, 16}, {1, 1, 1, 32}};
    if (lines <= 32) return {{1, 2, 2, 32}, {1, 2, 4, 16}, {1, 2, 2, 16}, {1, 2, 1, 32}};
    if (head <= 64 && lines >= 512) return {{2, 4, 1, 64}, {1, 4, 1, 64}, {2, 4, 1, 32}};
    if (head <= 128 && lines >= 2048 && is_deep) return {{1, 8, 1, 64}, {1, 4, 1, 64}, {1, 4, 1, 32}};
    if (head <= 128 && (lines >= 512 || is_deep)) return {{1, 4, 1, 64}, {1, 4, 1, 32}};
    if (head <= 128) return {{1, 4, 1, 32}, {1, 2, 2, 32}};
    if (head <= 256 && lines >= 512) return {{1, 8, 1, 32}, {1, 4, 1, 32}, {1, 4, 1, 16}};
    return {{1, 4, 2, 32}, {1, 4, 2, 16}, {1, 2, 4, 16}};
}

/// The vector kernel also rotates the heads and may write the cache, which saves a stage or two in a short context.
bool is_vector_faster(const Attending& job) {
    constexpr int most_drafted_rows = 8;
    // Where only many sequences make it long, it also needs no stage to merge.
    const int most_products = job.op.decoding != 0 && depth_of(job) <= 512 ? 1 << 25 : 1 << 24;
    const bool is_short = int64_t{job.output.rows} * job.op.heads * job.op.key_head * depth_of(job) <= most_products;
    if (job.op.decoding != 0) return is_short || job.op.heads < 3 * job.op.kv_heads;
    return is_short && job.output.rows <= most_drafted_rows;
}

/// A position always goes to the same split, so those that a short context does not reach can be left out.
std::optional<FragmentAttentionSchedule> one_for_all_steps(const Target& target, const Attending& job) {
    constexpr int lines = 64;
    for (FragmentAttentionSchedule schedule : tilings_for(lines, INT32_MAX, job.op)) {
        schedule.splits = deterministic_splits;
        if (!starts_late(job.op, static_cast<bool>(job.mask)))
            schedule.splits = std::min(schedule.splits, divide_up(depth_of(job), schedule.kv_slots));
        if (target.capabilities.fragments && fits(schedule, target.capabilities, job.op)) return schedule;
    }
    return std::nullopt;
}

}  // namespace

std::string name_of(const FragmentAttentionSchedule& schedule) {
    return cat("fragments-m", 16 * schedule.fragments, 'x', schedule.subgroups_m, "-d", schedule.slices, "-c",
               schedule.kv_slots, 'x', schedule.splits, schedule.direct ? "-direct" : "");
}

std::vector<FragmentAttentionSchedule> fragment_attention_schedules(const Target& target, const Attending& job) {
    std::vector<FragmentAttentionSchedule> all;
    if (!target.capabilities.fragments) return all;
    for (FragmentAttentionSchedule schedule : tilings_for(lines_of(job), depth_of(job), job.op)) {
        if (!fits(schedule, target.capabilities, job.op)) continue;
        for (const int waves : {1, 2}) {
            schedule.splits = splits_for(schedule, target, job, waves);
            all.push_back(schedule);
        }
    }
    return all;
}

std::optional<FragmentAttentionSchedule> schedule_fragment_attention(const Target& target, const Attending& job) {
    if (target.policy.deterministic) return one_for_all_steps(target, job);
    if (is_vector_faster(job)) return std::nullopt;
    const std::vector<FragmentAttentionSchedule> all = fragment_attention_schedules(target, job);
    return all.empty() ? std::nullopt : std::optional(all.front());
}

}  // namespace millrace::gpu
