#include "kernels/gpu/attention/heads.h"

#include <cmath>
#include <numbers>

#include "kernels/gpu/fused.h"

namespace millrace::gpu {
namespace {

/// Every thread calls it, also one whose head is past the last and does not `exist`.
using Store = std::function<void(Kernel&, Bool exists, U32 row, U32 head, U32 lane, const std::vector<F32>& values)>;

Launch each_head(const Target& target, LaunchBuilder& builder, const Heads& heads, Type type, const Store& store) {
    const bool quantized = is_quantized(type);
    const HeadReader reader(builder, heads);
    const int padded = quantized ? round_up(heads.size, 2 * quant::CacheLayout::block) : graph::padded_head(heads.size);
    // Teams that exchange columns keep within the usual subgroup.
    const int most_lanes = heads.hadamard > 1 && !quantized ? 32 : 64;
    // A thread makes whole words of the cache.
    const int least_span = quantized ? 32 / quant::CacheLayout{type}.bits() : 2;
    const int span = std::max(least_span, HeadReader::span_for(padded, std::min(most_lanes, target.threads(256))));
    const int lanes = power_above(divide_up(padded, span));
    const int threads = target.threads(128);
    const int count = heads.x.columns / heads.size;
    const Argument total = builder.argument(heads.x.rows * count);
    builder.fix(heads.hadamard);
    return builder.finish(divide_up(heads.x.rows * count, threads / lanes), threads, [=](Kernel& k) {
        const U32 item = k.let("item", k.group_id() * (threads / lanes) + k.thread() / lanes);
        const U32 row = k.let("row", min(item, total.in(k)-1) / count);
        const U32 head = k.let("head", item % count);
        const U32 lane = k.let("lane", k.thread() % lanes);
        const HeadReader::Slice slice = reader.read(row, head, lane, span);
        const F32 scale = reader.scale(reader.normalized() ? k.lane_sum(slice.squares, lanes) : slice.squares) *
                          (1 / std::sqrt(static_cast<float>(heads.hadamard)));
        std::vector<F32> values;
        values.reserve(span);
        for (const F32& value : slice.values) values.push_back(value * scale);
        store(k, item < total.in(k), row, head, lane, hadamard(k, values, heads.hadamard));
    });
}

}  // namespace

HeadReader::HeadReader(LaunchBuilder& builder, const Heads& heads)
    : heads_(heads), x_(builder.read("heads", heads.x)), weight_(builder.read("norm", heads.norm_weight)) {
    builder.fix(heads.size, normalized(), std::bit_cast<uint32_t>(heads.epsilon.value_or(0)));
    if (!heads.rope) return;
    steps_ = builder.read("steps", heads.steps);
    row_info_ = {builder.read("row_info", heads.row_info)};
    builder.fix(key_of(*heads.rope), heads.steps.rows);
}

HeadReader::Slice HeadReader::read(U32 row, U32 head, U32 lane, int span) const {
    const int size = heads_.size;
    const auto raw = [&](U32 column) { return x_[row].load(head * size + column); };
    const auto weighted = [&](U32 column, F32 value) {
        return weight_ ? value * weight_[0].load(weight_.columns == size ? column : head * size + column) : value;
    };
    const auto rotated = [&](U32 column, F32 own) {
        const int pairs = steps_.columns;
        const int distance = heads_.rope->distance;
        const Bool second = distance == 1 ? column % 2 == 1 : column >= distance;
        const U32 pair = distance == 1 ? column / 2 : select(second, column - distance, column);
        const Bool turns = pair < pairs;
        const U32 other = select(turns, select(second, column - distance, column + distance), column);
        const U32 axis = heads_.steps.rows > 1 ? steps_.word(1, min(pair, pairs - 1)) : U32(0);
        const U32 phase = row_info_.view.word(row, axis) * steps_.word(0, min(pair, pairs - 1));
        const F32 angle = to_float(as_signed(phase)) * (std::numbers::pi_v<float> / 0x1p31F);
        const F32 cross = weighted(other, raw(other)) * sin(angle);
        return select(turns, fma(own, cos(angle), select(second, cross, -cross)) * heads_.rope->magnitude, own);
    };
    std::vector<F32> values;
    Var<F32> squares("squares", 0.0F);
    for (int i = 0; i < span; ++i) {
        const Bool inside = lane * span + i < size;
        const U32 column = min(lane * span + i, size - 1);
        const F32 x = raw(column);
        if (normalized()) squares += select(inside, x * x, 0.0F);
        values.push_back(
            select(inside, heads_.rope ? rotated(column, weighted(column, x)) : weighted(column, x), 0.0F));
    }
    return {values, squares};
}

F32 HeadReader::scale(F32 squares) const {
    return normalized() ? rsqrt(squares / static_cast<float>(heads_.size) + *heads_.epsilon) : F32(1.0F);
}

void write_heads(Target& target, const Heads& heads, const Tensor& output) {
    LaunchBuilder builder(heads.rope ? "rope" : "heads");
    const View y = builder.write("output", output);
    const int size = heads.size;
    const auto store = [=](Kernel& k, Bool exists, U32 row, U32 head, U32 lane, const std::vector<F32>& values) {
        for (size_t i = 0; i < values.size(); ++i) {
            const U32 column = lane * values.size() + i;
            k.when(exists && column < size, [&] { y[row].store(head * size + column, values[i]); });
        }
    };
    target.launches.push_back(each_head(target, builder, heads, Type::F32, store));
}

void write_cache(Target& target, const Heads& heads, const Tensor& row_info, const Tensor& pages, const Tensor& cache,
                 Type type) {
    LaunchBuilder builder(cat("cache_write_", info(type).name));
    const RowInfos place{builder.read("row_info", row_info)};
    const Pages table(builder, pages);
    const KvCache y(builder.update("cache", cache), {type, heads.x.columns / heads.size, heads.size});
    const auto store = [=](Kernel& k, Bool exists, U32 row, U32 head, U32 lane, const std::vector<F32>& values) {
        const U32 run = place.run(row);
        const auto kv_slot = [&] { return table.kv_slot(k, run, place.position(row)); };
        y.write(k, exists && !RowInfos::padding(run), kv_slot, head, lane, values);
    };
    target.launches.push_back(each_head(target, builder, heads, type, store));
}

}  // namespace millrace::gpu
