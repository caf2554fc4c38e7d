// Split-K over the context: several workgroups each attend to a part of it, and a second launch merges their results.
#include "kernels/gpu/attention/schedules.h"

namespace millrace::gpu {

Tensor partials_of(const Target& target, const Attending& job, int splits) {
    return target.scratch(job.output.rows * job.op.heads * splits, round_up(job.op.value_head + 2, 4));
}

// A few lanes share each column's splits, so that every load is in flight at once.
void merge_splits(Target& target, const Attending& job, const Tensor& partials, int splits) {
    LaunchBuilder builder("attention_merge");
    const View parts = builder.read("partials", partials);
    const View y = builder.write("output", job.output);
    const int heads = job.op.heads;
    const int size = job.op.value_head;
    // One lane adds in order, so that empty splits at the end change nothing.
    const int most_lanes = target.policy.deterministic ? 1 : std::clamp(target.capabilities.subgroup, 1, 4);
    const int lanes = std::clamp(power_above(splits / 4), 1, most_lanes);
    builder.fix(splits, heads, lanes);
    constexpr int threads = 128;
    const int blocks = divide_up(size, threads / lanes);
    target.launches.push_back(
        builder.finish(static_cast<int64_t>(job.output.rows) * heads * blocks, threads, [=](Kernel& k) {
            const U32 item = k.let("item", k.group_id() / blocks);
            const U32 column = k.let("column", k.group_id() % blocks * (threads / lanes) + k.thread() / lanes);
            std::vector<std::array<F32, 3>> own;
            Var<F32> largest("largest", no_score);
            for (int first = 0; first < splits; first += lanes) {
                const U32 split = k.thread() % lanes + first;
                const Row part = parts[item * splits + min(split, splits - 1)];
                own.push_back({part.load(min(column, size - 1)), select(split < splits, part.load(size), 2 * no_score),
                               part.load(size + 1)});
            }
            for (const auto& part : own) largest = max(largest, part[1]);
            const F32 top = k.lane_max(largest, lanes);
            Var<F32> sum("sum", 0.0F);
            Var<F32> total("total", 0.0F);
            for (const auto& [value, own_top, own_total] : own) {
                const F32 fade = select(own_top == top, 1.0F, exp(own_top - top));
                sum += value * fade;
                total += own_total * fade;
            }
            const std::vector<F32> all = k.reduce({sum, total}, lanes, Kernel::add);
            k.when(k.thread() % lanes == 0 && column < size, [&] {
                const F32 mean = all[0] * (1.0F / all[1]);  // as a context that is not split has it
                y[item / heads].store(item % heads * size + column, select(all[1] == 0.0F, 0.0F, mean));
            });
        }));
}

}  // namespace millrace::gpu
