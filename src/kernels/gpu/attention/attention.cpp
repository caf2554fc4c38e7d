#include "kernels/gpu/attention/schedules.h"
#include "kernels/gpu/fused.h"

namespace millrace::gpu {

Context::Context(Draft& draft, const Attending& job)
    : op(job.op),
      keys(draft.update("keys", job.keys, job.fresh.has_value())),
      values(draft.update("values", job.values, job.fresh.has_value())),
      places{draft.read("places", job.places)},
      pages(draft, job.pages),
      sinks(draft.read("sinks", job.sinks)) {
    draft.fix(key_of(op));
    // The depth is not known here, only its bound, of which a typical step uses about a third.
    const double depth = std::min(job.pages.columns * graph::page_cells / 3, op.window > 0 ? op.window : INT32_MAX);
    const double sizes = op.key_head + op.value_head;
    draft.costs(2 * sizes * op.kv_heads * depth * job.pages.rows, 2 * sizes * op.heads * depth * job.output.rows);
    draft.at_worst(3);
}

F32 Context::capped(F32 score) const { return op.softcap > 0 ? softcap(score, op.softcap) : score; }

void attend(Target& target, const Attending& job) {
    if (!attend_by_tiles(target, job)) attend_by_rows(target, job);
}

}  // namespace millrace::gpu
