#include "kernels/gpu/attention/schedules.h"
#include "kernels/gpu/fused.h"

namespace millrace::gpu {
namespace {

/// The vector kernel shapes itself.
struct Vector {};
using Schedule = std::variant<Vector, TiledAttentionSchedule, FragmentAttentionSchedule>;

std::string name_of(Vector /*vector*/) { return "vector"; }

}  // namespace

Context::Context(LaunchBuilder& builder, const Attending& job)
    : op(job.op),
      keys(builder.update("keys", job.keys, job.fresh.has_value()), op.key_layout()),
      values(builder.update("values", job.values, job.fresh.has_value()), op.value_layout()),
      row_info{builder.read("row_info", job.row_info)},
      pages(builder, job.pages),
      sinks(builder.read("sinks", job.sinks)) {
    builder.fix(key_of(op));
    if (job.mask) {
        mask = builder.bind("mask", {.tensor = job.mask});
        mask_stride = builder.argument(static_cast<uint32_t>(job.mask.stride));
    }
    // The depth is not known here, only its bound, of which a typical step uses about a third.
    const double depth = std::min(job.pages.columns * graph::page_size / 3, op.window > 0 ? op.window : INT32_MAX);
    const double sizes = op.key_head + op.value_head;
    const double words = op.key_layout().row_words() + (op.latent != 0 ? 0 : op.value_layout().row_words());
    builder.costs(4 * words * depth * job.pages.rows, 2 * sizes * op.heads * depth * job.output.rows);
    builder.at_worst(3);
}

MaskRow Context::mask_of(const Kernel& k, U32 row) const {
    if (mask < 0) return {};
    return {Words(mask), row * mask_stride.in(k), row_info.last(row), row_info.is_uneven(row)};
}

F32 MaskRow::apply(Kernel& k, F32 score, const std::function<U32()>& position) const {
    if (!row_) return score;
    constexpr uint32_t minus_infinity = 0xFC00;
    Var<F32> masked("masked", score);
    k.when(row_->is_uneven, [&] {
        const U32 at = min(position(), row_->last);
        const U32 half = row_->words.load(row_->start + at / 2) >> at % 2 * 16 & 0xFFFF;
        const Bool hidden = half == minus_infinity;
        masked = select(hidden, 2 * no_score, score + low_half(select(hidden, 0, half)));
    });
    return masked;
}

F32 Context::capped(F32 score) const { return op.softcap > 0 ? softcap(score, op.softcap) : score; }

// Floats are exact to 2^24, and adding 2^23 turns one below that back into its bits.
std::array<U32, 2> hull(Kernel& k, const std::vector<Interval>& intervals) {
    constexpr float shift = 0x1p23F;
    Var<F32> lowest("lowest", 1 - shift);
    Var<F32> highest("highest", 0.0F);
    for (const auto& [holds, low, high] : intervals) {
        lowest = max(lowest, select(holds, -to_float(low), 1 - shift));
        highest = max(highest, select(holds, to_float(high + 1), 0.0F));
    }
    const std::vector<F32> both = k.reduce({lowest, highest}, k.threads(), Kernel::larger);
    return {bits_of(shift - both[0]) & 0x7fffffU, bits_of(shift + both[1]) & 0x7fffffU};
}

Attending unfused(Target& target, const Attending& job) {
    Attending left = job;
    left.fresh.reset();
    if (job.fresh) {
        write_cache(target, (*job.fresh)[0], job.row_info, job.pages, job.keys, job.op.key_type);
        write_cache(target, (*job.fresh)[1], job.row_info, job.pages, job.values, job.op.value_type);
    }
    if (job.queries.plain()) return left;
    left.queries = {.x = target.scratch(job.queries.x.rows, job.queries.x.columns), .size = job.queries.size};
    write_heads(target, job.queries, left.queries.x);
    return left;
}

int depth_of(const Attending& job) {
    return std::min(job.pages.columns * graph::page_size, job.op.window > 0 ? job.op.window : INT32_MAX);
}

void attend(Target& target, const Attending& job) {
    const std::vector<TiledAttentionSchedule> tiled = tiled_attention_schedules(target, job);
    Schedule preferred = tiled.empty() || target.policy.deterministic ? Schedule() : tiled.front();
    if (const auto fragments = schedule_fragment_attention(target, job)) preferred = *fragments;
    const AttentionProblem problem{job.op, job.output.rows, job.pages.rows, depth_of(job)};
    const Schedule schedule = target.choose(problem, preferred, [&] {
        std::vector<Schedule> all(1);
        all.append_range(tiled);
        all.append_range(fragment_attention_schedules(target, job));
        return all;
    });
    if (const auto* tiling = std::get_if<FragmentAttentionSchedule>(&schedule))
        return fragment_attention(target, *tiling, job);
    if (const auto* tiling = std::get_if<TiledAttentionSchedule>(&schedule))
        return tiled_attention(target, *tiling, job);
    vector_attention(target, job);
}

}  // namespace millrace::gpu
