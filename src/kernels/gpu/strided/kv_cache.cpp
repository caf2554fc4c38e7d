// What attention needs around it to work on ggml's KV cache.
#include "kernels/gpu/attention/schedules.h"
#include "kernels/gpu/strided/strided.h"

namespace millrace::gpu {
namespace {

constexpr int threads = 128;
constexpr int block = quant::CacheLayout::block;

/// A block's scale and codes, 16 bits at a time.
std::vector<U32> quantize_block(Type type, const std::vector<F32>& values) {
    Var<F32> extreme("extreme", 0.0F);
    for (const F32& value : values) extreme = select(abs(value) > abs(extreme.get()), value, extreme);
    const F32 scale = type == Type::Q8_0 ? abs(extreme.get()) / 127.0F : extreme.get() / -8.0F;
    const F32 inverse = select(scale == 0.0F, 0.0F, 1.0F / select(scale == 0.0F, 1.0F, scale));
    const auto nibble = [&](int i) { return bits_of(min(values[i] * inverse, 7.0F) + (rounder + 8)) & 15; };
    const auto byte = [&](int i) {
        return type == Type::Q8_0 ? bits_of(values[i] * inverse + rounder) & 255 : nibble(i) | nibble(i + 16) << 4;
    };
    std::vector<U32> halves{pack_for_cache(scale, 0.0F)};
    for (int i = 0; i < info(type).bytes - 2; i += 2) halves.push_back(byte(i) | byte(i + 1) << 8);
    return halves;
}

}  // namespace

Launch find_unmasked(const graph::Node& node, const graph::Strided& op) {
    LaunchBuilder builder("strided_unmasked");
    const Elements mask(builder, "mask", node.inputs[0], op.inputs[0].type);
    const Elements output(builder, "output", node.outputs[0], Type::I32, Operand::Access::Write);
    const AxisArguments extents(builder, op.inputs[0].extents, 0, 3);
    const AxisArguments strides(builder, op.inputs[0].strides);
    builder.costs(2.0 * op.inputs[0].count(), 0);
    return builder.finish(op.output.count() / 4, threads, [=](Kernel& k) {
        const U32 width = extents.in(k, 0);
        const Index row = extents.split(k, k.group_id() * width);
        const U32 start = k.let("start", strides.place(k, row));
        Var<U32> low("low", width);
        Var<U32> high("high", 0);
        Var<F32> zeros("zeros", 0.0F);
        k.loop("i", k.thread(), width, threads, [&](U32 i) {
            const U32 bits = mask.bits(start + i * strides.in(k, 0));
            low = select(bits == 0xFF800000U, low, min(low.get(), i));
            high = select(bits == 0xFF800000U, high, i);
            zeros += select((bits << 1) == 0, F32(1.0F), 0.0F);
        });
        const std::array<U32, 2> span = hull(k, {{low.get() < width, low, high}});
        const Bool is_even = k.workgroup_sum(zeros) == to_float(span[1] - span[0]);
        const std::array<U32, 4> fields{span[0], row[3], span[1] - 1, select(is_even, U32(0), 1)};
        k.when(k.thread() == 0, [&] {
            for (int i = 0; i < 4; ++i)
                output.words().store(k.group_id() * 4 + i, select(span[1] > 0, fields[i], i == 1 ? UINT32_MAX : 0));
        });
    });
}

// A thread takes two blocks, which are whole words.
Launch quantize_rows(const graph::Node& node, const graph::Strided& op) {
    LaunchBuilder builder(cat("strided_quantize_", info(op.quantized).name));
    const Elements x(builder, "x", node.inputs[0], op.inputs[0].type);
    const Elements output(builder, "output", node.outputs[0], Type::I32, Operand::Access::Write);
    const AxisArguments extents(builder, op.inputs[0].extents, 0, 3);
    const AxisArguments strides(builder, op.inputs[0].strides);
    const int64_t pairs = op.inputs[0].count() / (2 * block);
    const Argument count = builder.argument(static_cast<uint32_t>(pairs));
    builder.costs(5.0 * op.inputs[0].count(), 0);
    return builder.finish(divide_up<int64_t>(pairs, threads), threads, [=, type = op.quantized](Kernel& k) {
        const U32 item = k.let("item", k.group_id() * threads + k.thread());
        k.leave_if(item >= count.in(k));
        const U32 start = k.let("start", strides.place(k, extents.split(k, item * (2 * block))));
        std::vector<U32> halves;
        for (const int first : {0, block}) {
            std::vector<F32> values;
            values.reserve(block);
            for (int i = first; i < first + block; ++i) values.push_back(x.load(start + strides.in(k, 0) * i));
            append(halves, quantize_block(type, values));
        }
        const int words = info(type).bytes / 2;
        for (int i = 0; i < words; ++i) output.words().store(item * words + i, halves[2 * i] | halves[2 * i + 1] << 16);
    });
}

}  // namespace millrace::gpu
