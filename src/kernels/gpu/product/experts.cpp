// Chooses experts, and lists the rows of each.
#include "kernels/gpu/product/parts.h"

namespace millrace::gpu {

void route(Target& target, const graph::Node& node) {
    const graph::Route op = *node.as<graph::Route>();
    Draft draft("route");
    const View logits = draft.read("logits", node.inputs[0]);
    const View ids = draft.write("ids", node.outputs[0]);
    const View shares = draft.write("shares", node.outputs[1]);
    draft.fix(key_of(op));
    const int experts = logits.columns;
    const int quads = divide_up(experts, 4);
    const int threads = target.threads(std::clamp(power_above(experts), 64, 512));
    target.launches.push_back(draft.finish(node.inputs[0].rows, threads, [=](Kernel& k) {
        const U32 row = k.group_id();
        const Words scores = k.shared("scores", 4 * quads);
        const Words sorted = k.shared("sorted", experts);
        // NaN ranks last, so that the ranks are a permutation whatever the logits hold.
        k.spread(4 * quads, [&](U32 expert) {
            const F32 logit = logits[row].load(min(expert, experts - 1));
            const Bool usable = expert < experts && (bits_of(logit) & 0x7fffffffU) <= 0x7f800000U;
            scores.store(expert, select(usable, max(logit, -3e38F), -3e38F));
        });
        k.barrier();
        k.spread(experts, [&](U32 expert) {
            const F32 own = scores.load_float(expert);
            Var<U32> rank("rank", 0);
            k.loop("quad", 0, quads, 1, [&](U32 quad) {
                const Four others = floats_of(scores.load_quad(quad));
                for (int i = 0; i < 4; ++i) {
                    rank += select(others[i] > own || (others[i] == own && quad * 4 + i < expert), U32(1), 0);
                }
            });
            sorted.store(rank, own);
            k.when(rank < op.used, [&] { ids.words().store(row * ids.stride + rank, expert); });
        });
        k.barrier();
        k.spread(op.used, [&](U32 rank) {
            const F32 top = sorted.load_float(0);
            Var<F32> total("total", 0.0F);
            k.loop("other", 0, op.normalized != 0 ? op.used : experts, 1,
                   [&](U32 other) { total += exp(sorted.load_float(other) - top); });
            shares[row].store(rank, exp(sorted.load_float(rank) - top) / total);
        });
    }));
}

// The order within a list varies from run to run. No result depends on it, as each row is summed on its own.
Tensor group_by_expert(Target& target, const Tensor& ids, int experts) {
    const int rows = ids.rows * ids.columns;
    const Tensor table = target.graph.temporary(Type::I32, experts, rows + 1);
    Draft draft("group_by_expert");
    const View chosen = draft.read("ids", ids);
    const Words lists(draft.bind("groups", {.tensor = table, .access = Operand::Access::Write}));
    const Argument count = draft.argument(rows);
    target.launches.push_back(draft.finish(experts, target.threads(1024), [=](Kernel& k) {
        const lang::Counter found = k.counter("found");
        const U32 list = k.let("list", k.group_id() * (count.in(k) + 1));
        k.when(k.thread() == 0, [&] { found.set(0); });
        k.barrier();
        k.loop("row", k.thread(), count.in(k), k.threads(), [&](U32 row) {
            k.when(chosen.word(row / chosen.columns, row % chosen.columns) == k.group_id(),
                   [&] { lists.store(list + 1 + found.add(1), row); });
        });
        k.barrier();
        k.when(k.thread() == 0, [&] { lists.store(list, found.get()); });
    }));
    return table;
}

}  // namespace millrace::gpu
