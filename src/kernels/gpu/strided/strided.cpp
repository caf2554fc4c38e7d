#include "kernels/gpu/strided/strided.h"

namespace millrace::gpu {
namespace {

using graph::Strided;
using graph::StridedLayout;
using Access = Operand::Access;
using Kind = Strided::Kind;

constexpr int threads = 128;

/// The bits of the nearest half. Packing is defined only within f16's range, but masks hold infinities.
U32 half_of(U32 bits) {
    const U32 magnitude = bits & 0x7FFFFFFF;
    const Bool fits = magnitude < std::bit_cast<uint32_t>(65520.0F);
    const U32 packed = pack_halves(min(max(as_float(select(fits, bits, 0)), -65504.0F), 65504.0F), 0.0F);
    return select(fits, packed, (bits >> 16 & 0x8000) | select(magnitude > 0x7F800000, U32(0x7E00), 0x7C00));
}

Access access_in_step(const Strided& op) {
    const StridedLayout& x = op.inputs[0];
    const bool in_step = op.kind != Kind::Gather && op.kind != Kind::Scatter && x.type == op.output.type &&
                         x.extents == op.output.extents && x.strides == op.output.strides;
    return in_step ? Access::ReadInPlace : Access::Read;
}

/// The kinds that make each element from one of x, and perhaps one of y.
class Mapping {
public:
    Mapping(LaunchBuilder& builder, const graph::Node& node, const Strided& op)
        : kind_(op.kind),
          x_(builder, "x", node.inputs[0], op.inputs[0].type, access_in_step(op)),
          y_(builder, "y", node.inputs[1], op.inputs[1].type),
          domain_(builder, (kind_ == Kind::Scatter ? op.inputs[0] : op.output).extents, 0, 3),
          x_strides_(builder, op.inputs[0].strides),
          y_strides_(builder, op.inputs[1].strides, 0, y_ ? 4 : 0),
          output_strides_(builder, op.output.strides),
          extents_(builder, op.inputs[y_ ? 1 : 0].extents),
          last_row_(builder.argument((kind_ == Kind::Gather ? op.inputs[0] : op.output).extents[1] - 1)) {}

    /// Where element `number` goes, and its bits.
    std::pair<U32, U32> operator()(Kernel& k, U32 number) const {
        const Index at = domain_.split(k, number);
        if (kind_ == Kind::Gather || kind_ == Kind::Scatter) {
            const U32 id = y_.bits(y_strides_.place(k, extents_.wrap(k, {at[1], at[2], at[3], 0})));
            const Index chosen{at[0], min(id, last_row_.in(k)), at[2], at[3]};
            const bool gathers = kind_ == Kind::Gather;
            return {output_strides_.place(k, gathers ? at : chosen),
                    x_.bits(x_strides_.place(k, gathers ? chosen : at))};
        }
        return {output_strides_.place(k, at), bits(k, number, at)};
    }

private:
    U32 bits(Kernel& k, U32 number, const Index& at) const {
        if (!y_)
            return x_.bits(
                x_strides_.place(k, kind_ == Kind::Reshape ? extents_.split(k, number) : extents_.wrap(k, at)));
        const F32 x = x_.load(x_strides_.place(k, at));
        const F32 y = y_.load(y_strides_.place(k, extents_.wrap(k, at)));
        if (kind_ == Kind::Add || kind_ == Kind::Subtract) return bits_of(kind_ == Kind::Add ? x + y : x - y);
        return bits_of(kind_ == Kind::Multiply ? x * y : x / y);
    }

    Kind kind_;
    Elements x_;
    Elements y_;
    AxisArguments domain_;
    AxisArguments x_strides_;
    AxisArguments y_strides_;
    AxisArguments output_strides_;
    AxisArguments extents_;  ///< y's, or x's if there is no y
    Argument last_row_;
};

/// Memory is written by words. Halves that do not come in aligned pairs take two launches, one for each half of a word,
/// so that no two threads write the same.
enum class Storing { Words, Pairs, LowHalves, HighHalves };

Launch map(const graph::Node& node, const Strided& op, Storing storing) {
    static constexpr std::array names = {"reshape",  "repeat", "add",    "multiply",
                                         "subtract", "divide", "gather", "scatter"};
    LaunchBuilder builder(cat("strided_", names.at(static_cast<size_t>(op.kind))));
    const Mapping mapping(builder, node, op);
    const Elements output(builder, "output", node.outputs[0], op.output.type, Access::Update);
    const int64_t elements = (op.kind == Kind::Scatter ? op.inputs[0] : op.output).count();
    const int64_t items = storing == Storing::Pairs ? elements / 2 : elements;
    const Argument count = builder.argument(static_cast<uint32_t>(items));
    builder.fix(static_cast<int>(storing));
    builder.costs(1.0 * elements * (info(op.inputs[0].type).bytes + info(op.output.type).bytes), 0);
    return builder.finish(divide_up<int64_t>(items, threads), threads, [=](Kernel& k) {
        const U32 item = k.let("item", k.group_id() * threads + k.thread());
        k.leave_if(item >= count.in(k));
        const auto [place, bits] = mapping(k, storing == Storing::Pairs ? item * 2 : item);
        const Words words = output.words();
        if (storing == Storing::Words) return words.store(place, bits);
        if (storing == Storing::Pairs) {
            return words.store(place / 2, half_of(bits) | half_of(mapping(k, item * 2 + 1).second) << 16);
        }
        const int high = storing == Storing::HighHalves ? 1 : 0;
        k.leave_if(place % 2 != high);
        words.store(place / 2, (words.load(place / 2) & (0xFFFF0000U >> (16 * high))) | half_of(bits) << (16 * high));
    });
}

void map(Target& target, const graph::Node& node, const Strided& op) {
    const auto& [type, extents, strides] = op.output;
    const bool pairs = strides[0] == 1 && (extents[0] | strides[1] | strides[2] | strides[3]) % 2 == 0;
    if (type != Type::F16 || pairs) {
        target.launches.push_back(map(node, op, type == Type::F16 ? Storing::Pairs : Storing::Words));
        return;
    }
    for (const Storing storing : {Storing::LowHalves, Storing::HighHalves})
        target.launches.push_back(map(node, op, storing));
}

Launch contract(const graph::Node& node, const Strided& op) {
    LaunchBuilder builder("strided_contract");
    const Elements x(builder, "x", node.inputs[0], op.inputs[0].type);
    const Elements y(builder, "y", node.inputs[1], op.inputs[1].type);
    const Elements output(builder, "output", node.outputs[0], Type::F32, Access::Write);
    const StridedLayout::Axes& extents = op.output.extents;
    const AxisArguments domain(builder, extents, 0, 3);
    const AxisArguments x_strides(builder, op.inputs[0].strides);
    const AxisArguments y_strides(builder, op.inputs[1].strides);
    const AxisArguments sharing(
        builder, {1, 1, extents[2] / op.inputs[0].extents[2], extents[3] / op.inputs[0].extents[3]}, 2, 2);
    const AxisArguments deeper(builder, {op.depth_strides[0], op.depth_strides[1], op.depth, 0}, 0, 3);
    const Argument count = builder.argument(static_cast<uint32_t>(op.output.count()));
    const int lanes = op.depth < 32 ? 1 : 8;
    builder.fix(lanes);
    // It has no tiles, so its cost to a watchdog is that of loading both factors of every matmul.
    const double products = 1.0 * op.output.count() * op.depth;
    builder.costs(4 * products, 2 * products);
    return builder.finish(divide_up<int64_t>(op.output.count(), threads / lanes), threads, [=](Kernel& k) {
        const U32 item = k.let("item", k.group_id() * (threads / lanes) + k.thread() / lanes);
        const Index at = domain.split(k, min(item, count.in(k)-1));
        const U32 x_start =
            k.let("x_start", x_strides.place(k, {at[0], at[1], at[2] / sharing.in(k, 2), at[3] / sharing.in(k, 3)}));
        const U32 y_start = k.let("y_start", y_strides.place(k, at));
        Var<F32> sum("sum", 0.0F);
        k.loop("j", k.thread() % lanes, deeper.in(k, 2), lanes, [&](U32 j) {
            sum = fma(x.load(x_start + j * deeper.in(k, 0)), y.load(y_start + j * deeper.in(k, 1)), sum);
        });
        const F32 total = k.lane_sum(sum, lanes);
        k.when(item < count.in(k) && k.thread() % lanes == 0, [&] { output.words().store(item, total); });
    });
}

/// Stands for minus infinity, with which shading languages need not compute.
constexpr float masked_score = -1e30F;

/// The score plus the mask's element, or `masked_score`.
F32 masked(F32 score, U32 mask_bits) {
    const Bool hidden = mask_bits == 0xFF800000U;
    return select(hidden, masked_score, max(score + as_float(select(hidden, 0, mask_bits)), masked_score));
}

Launch softmax(const graph::Node& node, const Strided& op) {
    LaunchBuilder builder("strided_softmax");
    const Elements x(builder, "x", node.inputs[0], op.inputs[0].type, access_in_step(op));
    const Elements mask(builder, "mask", node.inputs[1], op.inputs[1].type);
    const Elements sinks(builder, "sinks", node.inputs[2], op.inputs[2].type);
    const Elements output(builder, "output", node.outputs[0], Type::F32, Access::Write);
    const AxisArguments domain(builder, op.output.extents, 0, 3);
    const AxisArguments x_strides(builder, op.inputs[0].strides);
    const AxisArguments mask_strides(builder, op.inputs[1].strides);
    const AxisArguments mask_extents(builder, op.inputs[1].extents);
    const Argument scale = builder.argument(std::bit_cast<uint32_t>(op.scale));
    builder.costs(8.0 * op.output.count(), 0);
    return builder.finish(op.output.count() / op.output.extents[0], threads, [=](Kernel& k) {
        const U32 width = domain.in(k, 0);
        const U32 first = k.let("first", k.group_id() * width);
        const Index row = domain.split(k, first);
        const U32 x_start = k.let("x_start", x_strides.place(k, row));
        const U32 mask_start = k.let("mask_start", mask_strides.place(k, mask_extents.wrap(k, row)));
        const auto for_each_score = [&](const std::function<void(U32, F32)>& body) {
            k.loop("i", k.thread(), width, threads, [&](U32 i) {
                const F32 score = x.load(x_start + i * x_strides.in(k, 0)) * as_float(scale.in(k));
                body(i, masked(score, mask ? mask.bits(mask_start + i * mask_strides.in(k, 0)) : U32(0)));
            });
        };
        const F32 sink = sinks ? sinks.load(row[2]) : F32(masked_score);
        // Starting above masked scores gives a row of nothing else zeros.
        Var<F32> largest("largest", max(sink, masked_score / 2));
        for_each_score([&](U32 /*i*/, F32 score) { largest = max(largest, score); });
        const F32 top = k.let("top", k.workgroup_max(largest));
        Var<F32> sum("sum", 0.0F);
        for_each_score([&](U32 /*i*/, F32 score) { sum += exp(score - top); });
        const F32 total = k.let("total", max(k.workgroup_sum(sum) + exp(sink - top), 1.0F));
        for_each_score([&](U32 i, F32 score) { output.words().store(first + i, exp(score - top) / total); });
    });
}

/// Each element counts those that come before it.
Launch rank(const graph::Node& node, const Strided& op) {
    LaunchBuilder builder("strided_rank");
    const Elements x(builder, "x", node.inputs[0], op.inputs[0].type);
    const Elements output(builder, "output", node.outputs[0], Type::I32, Access::Write);
    const AxisArguments domain(builder, op.output.extents, 0, 3);
    const AxisArguments strides(builder, op.inputs[0].strides);
    const Argument flip = builder.argument(op.scale < 0 ? UINT32_MAX : 0);
    const Argument count = builder.argument(static_cast<uint32_t>(op.output.count()));
    builder.costs(8.0 * op.output.count(), 4.0 * op.output.count() * op.output.extents[0]);
    return builder.finish(divide_up<int64_t>(op.output.count(), threads), threads, [=](Kernel& k) {
        const U32 item = k.let("item", k.group_id() * threads + k.thread());
        k.leave_if(item >= count.in(k));
        const Index at = domain.split(k, item);
        const U32 start = k.let("start", strides.place(k, {0, at[1], at[2], at[3]}));
        // As integers even NaNs are ordered, so the result is always a permutation.
        const auto key = [&](U32 i) {
            const U32 bits = x.bits(start + i * strides.in(k, 0));
            return select(as_signed(bits) < 0, ~bits, bits | 0x80000000U) ^ flip.in(k);
        };
        const U32 own = k.let("own", key(at[0]));
        Var<U32> before("before", 0);
        k.loop("i", 0, domain.in(k, 0), 1, [&](U32 i) {
            const U32 other = key(i);
            before += select(other < own || (other == own && i < at[0]), U32(1), 0);
        });
        output.words().store(item - at[0] + before, at[0]);
    });
}

}  // namespace

AxisArguments::AxisArguments(LaunchBuilder& builder, const StridedLayout::Axes& values, int first, int count) {
    for (int axis = first; axis < first + count; ++axis) arguments_[axis] = builder.argument(values[axis]);
}

Index AxisArguments::split(const Kernel& k, U32 number) const {
    const U32 row = number / in(k, 0);
    const U32 plane = row / in(k, 1);
    const U32 block = plane / in(k, 2);
    return {number - row * in(k, 0), row - plane * in(k, 1), plane - block * in(k, 2), block};
}

Index AxisArguments::wrap(const Kernel& k, const Index& at) const {
    return {at[0] % in(k, 0), at[1] % in(k, 1), at[2] % in(k, 2), at[3] % in(k, 3)};
}

U32 AxisArguments::place(const Kernel& k, const Index& at) const {
    return at[0] * in(k, 0) + at[1] * in(k, 1) + at[2] * in(k, 2) + at[3] * in(k, 3);
}

Elements::Elements(LaunchBuilder& builder, const char* name, const Tensor& tensor, Type type, Access access) {
    if (!tensor) return;
    operand = builder.bind(name, {.tensor = tensor, .access = access});
    half = type == Type::F16;
    builder.fix(half ? "half" : "word");
}

U32 Elements::bits(U32 element) const {
    if (!half) return words().load(element);
    const U32 own = words().load(element / 2) >> (element % 2 * 16) & 0xFFFF;
    return select((own & 0x7FFF) == 0x7C00, (own & 0x8000) << 16 | 0x7F800000, bits_of(low_half(own)));
}

void strided(Target& target, const graph::Node& node) {
    const Strided& op = *node.as<Strided>();
    switch (op.kind) {
        case Kind::Contract: return target.launches.push_back(contract(node, op));
        case Kind::Softmax: return target.launches.push_back(softmax(node, op));
        case Kind::Rank: return target.launches.push_back(rank(node, op));
        case Kind::Unmasked: return target.launches.push_back(find_unmasked(node, op));
        case Kind::Quantize: return target.launches.push_back(quantize_rows(node, op));
        default: return map(target, node, op);
    }
}

}  // namespace millrace::gpu
