#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "ggml/operators.h"
#include "graph/ops.h"

/// ggml's matmuls, rope and Mamba-2.
namespace millrace::ggml {
namespace {

using graph::Strided;
using graph::StridedLayout;
using graph::Tensor;
using Kind = Strided::Kind;

bool accepts_matmul(const ggml_tensor& node) {
    return is_f32(&node) && is_float(node.src[1]) && ggml_is_contiguous(&node) &&
           (is_read_packed(node) || is_float(node.src[0]));
}

void product(Translator& t, const ggml_tensor& node) {
    const ggml_tensor& weight = *node.src[0];
    if (is_read_packed(node) || (is_packable(weight) && weight.ne[2] == 1 && t.is_weight(weight))) {
        return t.emit(node, graph::Matmul{}, {t.packed(weight), t.matrix(*node.src[1])});
    }
    View x = t.source(weight);
    View y = t.source(*node.src[1]);
    const View output = t.target(node);
    const Strided op{.kind = Kind::Contract,
                     .depth = x.layout.extents[0],
                     .depth_strides = {x.layout.strides[0], y.layout.strides[0]}};
    x.layout.extents[0] = output.layout.extents[0];
    x.layout.extents[1] = output.layout.extents[1];
    x.layout.strides[0] = std::exchange(x.layout.strides[1], 0);
    y.layout.extents = output.layout.extents;
    y.layout.strides[0] = 0;
    t.emit(op, {x, y}, output);
}

bool accepts_experts(const ggml_tensor& node) {
    const int64_t inputs = node.src[1]->ne[1];
    return accepts_matmul(node) && (inputs == 1 || inputs == node.ne[1]);
}

void experts(Translator& t, const ggml_tensor& node) {
    t.emit(node, graph::ExpertMatmul{}, {t.packed(*node.src[0]), t.matrix(*node.src[1]), t.matrix(*node.src[2])});
}

/// Where ggml keeps rope's parameters.
enum RopeParameter { Width = 1, Mode, TrainedContext = 4, Base, Scale, Extrapolation, Magnitude, FastTurns, SlowTurns };

bool accepts_rope(const ggml_tensor& node) {
    const auto mode = parameter<int32_t>(node, Mode);
    const ggml_tensor* factors = node.src[2];
    return is_float(&node) && (mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX) &&
           (factors == nullptr || (is_f32(factors) && is_packable(*factors)));
}

/// With YaRN, pairs that turn often within the trained context keep their rate, slow ones are scaled, and those
/// between are blended.
std::vector<int32_t> rope_steps(const ggml_tensor& node, std::span<const std::byte> factors) {
    const auto real = [&](RopeParameter which) { return parameter<float>(node, which); };
    const auto width = parameter<int32_t>(node, Width);
    std::array<float, 2> blended{};
    ggml_rope_yarn_corr_dims(width, parameter<int32_t>(node, TrainedContext), real(Base), real(FastTurns),
                             real(SlowTurns), blended.data());
    std::vector<int32_t> steps(width / 2);
    for (int pair = 0; pair < width / 2; ++pair) {
        float factor = 1;
        if (!factors.empty()) std::memcpy(&factor, &factors[pair * sizeof(float)], sizeof(float));
        const double rate = std::pow(real(Base), -2.0 * pair / width) / factor;
        const double slowness =
            std::clamp((pair - 1.0 * blended[0]) / std::max(0.001F, blended[1] - blended[0]), 0.0, 1.0);
        const double kept = real(Extrapolation) == 0 ? 0 : (1 - slowness) * real(Extrapolation);
        steps[pair] = graph::rope_step(rate * std::lerp(double{real(Scale)}, 1.0, kept));
    }
    return steps;
}

Tensor rope_places(Translator& t, const ggml_tensor& node) {
    Tensor& known = t.row_info[{node.src[1], node.ne[3]}];
    if (known) return known;
    View positions = t.source(*node.src[1]);
    std::swap(positions.layout.extents[0], positions.layout.extents[1]);
    std::swap(positions.layout.strides[0], positions.layout.strides[1]);
    // Rope reads only the first field of a place.
    const View row_info = t.temporary(
        Type::I32, {sizeof(graph::RowInfo) / 4, positions.layout.extents[1], static_cast<int32_t>(node.ne[3]), 1});
    t.emit({Kind::Repeat}, {positions}, row_info);
    return known = row_info.matrix();
}

void rope(Translator& t, const ggml_tensor& node) {
    // llama.cpp asks about a rope of no pairs to decide where the factors go.
    if (parameter<int32_t>(node, Width) < 2) return t.emit({Kind::Repeat}, t.sources(node, 1), t.target(node));
    const std::vector<int32_t> steps = rope_steps(node, node.src[2] ? t.content(*node.src[2]) : std::span<std::byte>());
    const bool adjacent = parameter<int32_t>(node, Mode) == GGML_ROPE_TYPE_NORMAL;
    graph::Rope op{static_cast<int32_t>(node.ne[0]), adjacent ? 1 : static_cast<int32_t>(steps.size()),
                   parameter<float>(node, Magnitude)};
    if (parameter<float>(node, Extrapolation) != 0) op.magnitude *= 1 - 0.1F * std::log(parameter<float>(node, Scale));
    t.emit(node, op,
           {t.matrix(*node.src[0], 2), rope_places(t, node), t.constant(Type::I32, 1, std::as_bytes(std::span(steps)))},
           2);
}

bool accepts_convolution(const ggml_tensor& node) {
    return is_f32(&node) && is_f32(node.src[0]) && is_f32(node.src[1]);
}

/// The input is [taps - 1 + tokens, channels, texts], and the output [channels, tokens, texts].
void convolution(Translator& t, const ggml_tensor& node) {
    View x = t.source(*node.src[0]);
    View taps = t.source(*node.src[1]);
    const View output = t.target(node);
    const Strided op{.kind = Kind::Contract,
                     .depth = taps.layout.extents[0],
                     .depth_strides = {x.layout.strides[0], taps.layout.strides[0]}};
    x.layout.extents = taps.layout.extents = output.layout.extents;
    std::swap(x.layout.strides[0], x.layout.strides[1]);
    taps.layout.strides = {taps.layout.strides[1], 0, 0, 0};
    t.emit(op, {x, taps}, output);
}

/// Mamba-2's, with one rate of decay for each head. Mamba-1 has one for each element of the state.
bool accepts_scan(const ggml_tensor& node) {
    const std::span floats(node.src, 6);
    const int64_t states = ggml_nelements(node.src[0]) / node.src[0]->ne[3] * node.src[1]->ne[3];
    return node.src[3]->ne[0] == 1 && std::ranges::all_of(floats, is_f32) && node.src[0]->ne[0] <= 256 &&
           ggml_nelements(&node) == ggml_nelements(node.src[1]) + states;
}

/// ggml's result is y, and then the new states. The old ones are gathered there, and our scan updates them in place.
void scan(Translator& t, const ggml_tensor& node) {
    const auto [head, heads, tokens, texts] = layout_of(*node.src[1]).extents;
    const View result = t.target(node);
    const View y = result.at(0, StridedLayout::dense(Type::F32, {head * heads, tokens, texts, 1}));
    const auto size = static_cast<int32_t>(node.src[0]->ne[0]) * head * heads;
    const View states = result.at(y.layout.count(), StridedLayout::dense(Type::F32, {size, texts, 1, 1}));
    const View old =
        t.source(*node.src[0])
            .at(0, StridedLayout::dense(Type::F32, {size, static_cast<int32_t>(node.src[0]->ne[3]), 1, 1}));
    t.emit({Kind::Gather}, {old, t.source(*node.src[6])}, states);

    // ggml adds dt's bias and the skip itself, so of the three rows of constants only A is not zero.
    const std::array<float, 3> only_rate = {0, 1, 0};
    const View rows{t.constant(Type::F32, 1, std::as_bytes(std::span(only_rate))),
                    StridedLayout::dense(Type::F32, {1, 3, 1, 1})};
    View rates = t.source(*node.src[3]);
    rates.layout = {Type::F32, {heads, 3, 1, 1}, {rates.layout.strides[1], 0, 0, 0}};
    const View constants = t.temporary(Type::F32, rates.layout.extents);
    t.emit({Kind::Multiply}, {rates, rows}, constants);

    std::vector<graph::SequenceSpan> runs(texts);
    for (int text = 0; text < texts; ++text) runs[text] = {text * tokens, tokens, text, 1};
    t.graph.add(
        graph::Scan{static_cast<int32_t>(node.src[4]->ne[1])},
        {t.matrix(*node.src[1], 2), t.matrix(*node.src[4], 2), t.matrix(*node.src[5], 2), t.matrix(*node.src[2]),
         constants.matrix(), states.matrix(), t.constant(Type::I32, texts, std::as_bytes(std::span(runs)))},
        {y.matrix()});
}

constexpr auto rules = std::to_array<Rule>({
    {GGML_OP_MUL_MAT, accepts_matmul, product},
    {GGML_OP_MUL_MAT_ID, accepts_experts, experts},
    {GGML_OP_ROPE, accepts_rope, rope},
    {GGML_OP_SSM_CONV, accepts_convolution, convolution},
    {GGML_OP_SSM_SCAN, accepts_scan, scan},
});

}  // namespace

std::span<const Rule> layer_rules() { return rules; }

}  // namespace millrace::ggml
