// Chooses experts, and lists the rows of each.
#include "kernels/gpu/fused.h"
#include "kernels/gpu/matmul/parts.h"

namespace millrace::gpu {

namespace {

/// Numbers the floats in their order, with NaN first.
U32 standing(F32 logit) {
    const U32 bits = bits_of(logit);
    const U32 size = bits & 0x7fffffffU;
    return select(size > 0x7f800000U, 0, select(as_signed(bits) < 0, 0x80000000U - size, 0x80000000U + size));
}

constexpr float lowest = -3e38F;

/// How many of `count` others rank before score `own`: the larger, and the equal with a lower number.
U32 rank_among(Kernel& k, const Row& scores, U32 own, U32 count, const std::function<U32(U32)>& other_at) {
    const U32 own_standing = standing(scores.load(own));
    Var<U32> before("before", 0);
    k.loop("other", 0, count, 1, [&](U32 index) {
        const U32 other = other_at(index);
        before += select(standing(scores.load(other)) + select(other < own, U32(1), 0) > own_standing, U32(1), 0);
    });
    return before;
}

/// Gives the lowest score to the experts outside the best groups.
void limit_groups(Kernel& k, const graph::Route& op, const Row& scores, int experts) {
    const int size = experts / op.groups;
    const Row totals(k.shared("group_scores", op.groups), 0, 0, op.groups, false);
    k.spread(op.groups, [&](U32 group) {
        Var<F32> best("best", lowest);
        Var<F32> second("second", lowest);
        k.loop("member", 0, size, 1, [&](U32 member) {
            const F32 score = scores.load(group * size + member);
            second = max(second.get(), min(best.get(), score));
            best = max(best.get(), score);
        });
        totals.store(group, op.sigmoid != 0 ? best.get() + second.get() : best.get());
    });
    k.barrier();
    k.spread(experts, [&](U32 expert) {
        const U32 rank = rank_among(k, totals, expert / size, op.groups, std::identity());
        k.when(rank >= op.groups_used, [&] { scores.store(expert, lowest); });
    });
    k.barrier();
}

/// What the experts are ranked by.
Row scores_of(Kernel& k, const graph::Route& op, const Row& logits, const View& bias, int experts) {
    if (op.ranks_logits()) return logits;
    const Row scores(k.shared("scores", experts), 0, 0, experts, false);
    k.spread(experts, [&](U32 expert) {
        const F32 score = op.sigmoid != 0 ? sigmoid(logits.load(expert)) : logits.load(expert);
        scores.store(expert, bias ? score + bias[0].load(expert) : score);
    });
    k.barrier();
    if (op.groups > 1) limit_groups(k, op, scores, experts);
    return scores;
}

}  // namespace

// The maxima of a few groups rule out all but a few more experts than are used, and only those are ranked.
Words best_experts(Kernel& k, const Row& scores, int experts, int used) {
    const Words maxima = k.shared("maxima", ranking_groups);
    const Words candidates = k.shared("candidates", experts);
    const Words best = k.shared("best", used);
    const lang::Counter found = k.counter("found");
    k.when(k.thread() == 0, [&] { found.set(0); });
    k.spread(ranking_groups, [&](U32 group) {
        Var<U32> most("most", 0);
        for (int first = 0; first < experts; first += ranking_groups) {
            const U32 own = standing(scores.load(min(group + first, experts - 1)));
            most = max(most.get(), select(group + first < experts, own, 0));
        }
        maxima.store(group, most.get());
    });
    k.barrier();
    k.spread(experts, [&](U32 expert) {
        const U32 own = standing(scores.load(expert));
        Var<U32> beaten("beaten", 0);
        for (int vec4 = 0; vec4 < ranking_groups / 4; ++vec4) {
            const UVec4 four = maxima.load_vec4(vec4);
            for (int i = 0; i < 4; ++i) beaten += select(four[i] > own, U32(1), 0);
        }
        k.when(beaten.get() < used, [&] { candidates.store(found.add(1), expert); });
    });
    k.barrier();
    const U32 count = k.let("count", found.get());
    k.loop("candidate", k.thread(), count, k.threads(), [&](U32 candidate) {
        const U32 expert = candidates.load(candidate);
        const U32 rank = rank_among(k, scores, expert, count, [&](U32 other) { return candidates.load(other); });
        k.when(rank < used, [&] { best.store(rank, expert); });
    });
    k.barrier();
    return best;
}

void route(Target& target, const graph::Node& node) {
    const graph::Route op = *node.as<graph::Route>();
    LaunchBuilder builder("route");
    const View logits = builder.read("logits", node.inputs[0]);
    const View bias = builder.read("bias", node.inputs[1]);
    const View ids = builder.write("ids", node.outputs[0]);
    const View shares = builder.write("shares", node.outputs[1]);
    builder.fix(key_of(op));
    const int experts = logits.columns;
    const int threads = target.threads(std::clamp(power_above(experts), 64, 256));
    target.launches.push_back(builder.finish(node.inputs[0].rows, threads, [=](Kernel& k) {
        const U32 row = k.group_id();
        const Words best = best_experts(k, scores_of(k, op, logits[row], bias, experts), experts, op.used);
        const auto logit_of = [&](U32 expert) {
            const F32 logit = logits[row].load(expert);
            return select(standing(logit) == 0, lowest, max(logit, lowest));
        };
        const F32 top = logit_of(best.load(0));
        const auto mass = [&](U32 expert) {
            return op.sigmoid != 0 ? sigmoid(logit_of(expert)) : exp(logit_of(expert) - top);
        };
        const int summed = op.normalized != 0 ? op.used : op.sigmoid != 0 ? 0 : experts;
        Var<F32> own("own", 0.0F);
        if (summed > 0) k.spread(summed, [&](U32 i) { own += mass(op.normalized != 0 ? best.load(i) : i); });
        const F32 total = summed > 0 ? k.workgroup_sum(own) + graph::Route::least_sum : F32(1.0F);
        k.spread(op.used, [&](U32 rank) {
            const U32 expert = best.load(rank);
            ids.words().store(row * ids.stride + rank, expert);
            shares[row].store(rank, mass(expert) / total * op.scale);
        });
    }));
}

// An expert with `before` rows of other experts ahead of it has the tiles from expert + before / tokens. That leaves it
// enough, and takes no sum over the other experts' tiles.
// The order of an expert's rows varies from run to run. No result depends on it, as each row is summed on its own.
Tensor group_by_expert(Target& target, const Tensor& ids, int experts, int tokens) {
    const int rows = ids.rows * ids.columns;
    const Tensor table = target.graph.temporary(Type::I32, experts + rows / tokens, tile_header + tokens);
    LaunchBuilder builder("group_by_expert");
    const View chosen = builder.read("ids", ids);
    const Words tiles(builder.bind("tiles", {.tensor = table, .access = Operand::Access::Write}));
    const Argument all = builder.argument(rows);
    builder.fix(tokens);
    target.launches.push_back(builder.finish(experts, target.threads(1024), [=](Kernel& k) {
        const U32 expert = k.group_id();
        const lang::Counter found = k.counter("found");
        const Words any = k.shared("any", 1);
        const auto id_of = [&](U32 row) { return chosen.word(row / chosen.columns, row % chosen.columns); };
        k.when(k.thread() == 0, [&] { found.set(0); });
        Var<F32> earlier("earlier", 0.0F);
        k.loop("row", k.thread(), all.in(k), k.threads(),
               [&](U32 row) { earlier += select(id_of(row) < expert, F32(1.0F), 0.0F); });
        const U32 before = k.let("before", bits_of(k.workgroup_sum(earlier) + 0x1p23F) & 0x7fffffU);
        const U32 first = k.let("first", expert + before / tokens);
        const auto put = [&](U32 place, U32 row) {
            tiles.store((first + place / tokens) * (tile_header + tokens) + place % tokens + tile_header, row);
        };
        k.barrier();
        k.loop("row", k.thread(), all.in(k), k.threads(), [&](U32 row) {
            k.when(id_of(row) == expert, [&] {
                const U32 place = found.add(1);
                put(place, row);
                k.when(place == 0, [&] { any.store(0, row); });
            });
        });
        k.barrier();
        const U32 count = k.let("count", found.get());
        k.loop("place", count + k.thread(), (count + (tokens - 1)) / tokens * tokens, k.threads(),
               [&](U32 place) { put(place, any.load(0)); });
        k.loop("tile", k.thread(), expert + 1 + (before + count) / tokens - first, k.threads(), [&](U32 tile) {
            const U32 header = (first + tile) * (tile_header + tokens);
            tiles.store(header, expert);
            tiles.store(header + 1, count - min(count, tile * tokens));
        });
    }));
    return table;
}

}  // namespace millrace::gpu
