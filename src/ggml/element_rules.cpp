#include <algorithm>
#include <array>
#include <cfloat>
#include <utility>

#include "ggml/operators.h"
#include "graph/ops.h"

/// ggml's operators on elements and rows. Each becomes one of our own where the shapes allow, since those fuse.
namespace millrace::ggml {
namespace {

using graph::Strided;
using graph::Tensor;
using graph::Unary;
using Kind = Strided::Kind;

constexpr graph::Binary multiply{graph::Binary::Kind::Multiply};

bool all_float(const ggml_tensor& node) {
    return is_float(&node) &&
           std::ranges::all_of(node.src, [](const ggml_tensor* source) { return !source || is_float(source); });
}

bool moves_values(const ggml_tensor& node) {
    const bool integers = node.type == GGML_TYPE_I32 && node.src[0]->type == GGML_TYPE_I32;
    return integers || (is_float(&node) && is_float(node.src[0]));
}

bool stores_values(const ggml_tensor& node) {
    return moves_values(node) || (is_in_blocks(node) && is_float(node.src[0]) && node.src[0]->ne[0] % 64 == 0);
}

/// The node's first source, quantised if the node is.
View to_store(Translator& t, const ggml_tensor& node) {
    const View values = t.source(*node.src[0]);
    if (!ggml_is_quantized(node.type)) return values;
    graph::StridedLayout::Axes extents = values.layout.extents;
    extents[0] = static_cast<int32_t>(ggml_row_size(node.type, extents[0]) / 4);
    const View words = t.temporary(Type::I32, extents);
    t.emit({.kind = Kind::Quantize, .quantized = static_cast<Type>(node.type)}, {values}, words);
    return words;
}

void copy(Translator& t, const ggml_tensor& node) {
    const View from = to_store(t, node);
    const View to = t.target(node);
    Tensor rows = from.matrix();
    Tensor into = to.matrix();
    if (!rows || !into || (rows.columns != into.columns && !rows.contiguous() && !into.contiguous())) {
        return t.emit({Kind::Reshape}, {from}, to);
    }
    if (rows.columns != into.columns) {
        if (into.contiguous()) {
            into = into.reshape(rows.rows, rows.columns);
        } else {
            rows = rows.reshape(into.rows, into.columns);
        }
    }
    copy_to(rows, into);
}

void repeat(Translator& t, const ggml_tensor& node) {
    t.emit({Kind::Repeat}, {t.source(*node.src[0])}, t.target(node));
}

bool accepts_concat(const ggml_tensor& node) { return moves_values(node) && node.type != GGML_TYPE_F16; }

void concat(Translator& t, const ggml_tensor& node) {
    const View whole = t.target(node);
    const auto axis = parameter<int32_t>(node, 0);
    int64_t done = 0;
    for (const ggml_tensor* part : {node.src[0], node.src[1]}) {
        const View from = t.source(*part);
        const graph::StridedLayout layout{whole.layout.type, from.layout.extents, whole.layout.strides};
        t.emit({Kind::Repeat}, {from}, whole.at(done * layout.strides[axis], layout));
        done += part->ne[axis];
    }
}

template <Kind K>
void binary(Translator& t, const ggml_tensor& node) {
    const ggml_tensor& other = *node.src[1];
    const View x = t.source(*node.src[0]);
    const View y = t.source(other);
    const bool columns_fit = other.ne[0] == node.ne[0] || other.ne[0] == 1;
    const bool rows_fit = ggml_nrows(&other) == ggml_nrows(&node) || ggml_nrows(&other) == 1;
    if ((K == Kind::Add || K == Kind::Multiply) && columns_fit && rows_fit && x.matrix() && y.matrix()) {
        return t.emit(node, K == Kind::Add ? graph::Binary{graph::Binary::Kind::Add} : multiply,
                      {x.matrix(), y.matrix()});
    }
    t.emit({K}, {x, y}, t.target(node));
}

void square(Translator& t, const ggml_tensor& node) {
    const Tensor x = t.matrix(*node.src[0]);
    t.emit(node, multiply, {x, x});
}

constexpr Unary quick_gelu{Unary::Kind::Silu, 1.702F};

std::optional<Unary> function_of(const ggml_tensor& node) {
    using enum Unary::Kind;
    if (node.op == GGML_OP_SCALE) return Unary{Affine, parameter<float>(node, 0), parameter<float>(node, 1)};
    if (node.op == GGML_OP_CLAMP) {
        const Unary clamp{Clamp, std::max(parameter<float>(node, 0), -FLT_MAX),
                          std::min(parameter<float>(node, 1), FLT_MAX)};
        return clamp.a <= clamp.b ? std::optional(clamp) : std::nullopt;
    }
    switch (ggml_get_unary_op(&node)) {
        case GGML_UNARY_OP_NEG: return Unary{Affine, -1};
        case GGML_UNARY_OP_TANH: return Unary{Softcap};
        case GGML_UNARY_OP_RELU: return Unary{Relu};
        case GGML_UNARY_OP_SIGMOID: return Unary{Sigmoid};
        case GGML_UNARY_OP_GELU: return Unary{GeluTanh};
        case GGML_UNARY_OP_GELU_ERF: return Unary{GeluErf};
        case GGML_UNARY_OP_GELU_QUICK: return quick_gelu;
        case GGML_UNARY_OP_SILU: return Unary{Silu};
        default: return std::nullopt;
    }
}

bool accepts_function(const ggml_tensor& node) { return all_float(node) && function_of(node); }
void function(Translator& t, const ggml_tensor& node) { t.emit(node, *function_of(node), {t.matrix(*node.src[0])}); }

std::optional<Unary> gate_of(const ggml_tensor& node) {
    switch (ggml_get_glu_op(&node)) {
        case GGML_GLU_OP_REGLU: return Unary{Unary::Kind::Relu};
        case GGML_GLU_OP_GEGLU: return Unary{Unary::Kind::GeluTanh};
        case GGML_GLU_OP_GEGLU_ERF: return Unary{Unary::Kind::GeluErf};
        case GGML_GLU_OP_GEGLU_QUICK: return quick_gelu;
        case GGML_GLU_OP_SWIGLU: return Unary{Unary::Kind::Silu};
        case GGML_GLU_OP_SWIGLU_OAI: return Unary{Unary::Kind::Silu, parameter<float>(node, 2)};
        default: return std::nullopt;
    }
}

bool accepts_gated(const ggml_tensor& node) { return all_float(node) && gate_of(node); }

void gated(Translator& t, const ggml_tensor& node) {
    Tensor gate = t.matrix(*node.src[0]);
    Tensor up;
    if (node.src[1] != nullptr) {
        up = t.matrix(*node.src[1]);
    } else {
        const int half = gate.columns / 2;
        const bool swapped = parameter<int32_t>(node, 1) != 0;
        up = gate.slice_columns(swapped ? 0 : half, half);
        gate = gate.slice_columns(swapped ? half : 0, half);
    }
    if (ggml_get_glu_op(&node) == GGML_GLU_OP_SWIGLU_OAI) {
        const auto limit = parameter<float>(node, 3);
        gate = clamp(gate, -FLT_MAX, limit);
        up = clamp(up, -limit, limit) + 1.0F;
    }
    t.emit(node, multiply, {t.graph.add(*gate_of(node), {gate}).front(), up});
}

/// ggml says a norm's weight and bias as operators of their own.
void norm(Translator& t, const ggml_tensor& node) {
    std::vector<Tensor> inputs{t.matrix(*node.src[0])};
    const ggml_tensor* last = &node;
    for (const ggml_op op : {GGML_OP_MUL, GGML_OP_ADD}) {
        const ggml_tensor* next = op == GGML_OP_MUL || node.op == GGML_OP_NORM ? t.absorb(*last, op) : nullptr;
        inputs.push_back(next != nullptr ? t.matrix(*next->src[1]) : Tensor{});
        if (next != nullptr) last = next;
    }
    const int centered = node.op == GGML_OP_NORM ? 1 : 0;
    t.emit(*last, graph::Norm{inputs[0].columns, parameter<float>(node, 0), centered}, inputs);
}

bool accepts_get_rows(const ggml_tensor& node) {
    if (is_read_packed(node)) return is_f32(&node);
    return moves_values(node) && node.src[0]->ne[2] == node.ne[2] && node.src[0]->ne[3] == node.ne[3];
}

void get_rows(Translator& t, const ggml_tensor& node) {
    if (is_read_packed(node))
        return t.emit(node, graph::GetRows{}, {t.packed(*node.src[0]), t.matrix(*node.src[1], 0)});
    t.emit({Kind::Gather}, {t.source(*node.src[0]), t.source(*node.src[1])}, t.target(node));
}

void set_rows(Translator& t, const ggml_tensor& node) {
    t.emit({Kind::Scatter}, {to_store(t, node), t.source(*node.src[1])}, t.target(node));
}

bool accepts_add_id(const ggml_tensor& node) { return is_f32(&node) && is_f32(node.src[0]) && is_f32(node.src[1]); }

void add_id(Translator& t, const ggml_tensor& node) {
    const View rows = t.temporary(Type::F32, layout_of(node).extents);
    View table = t.source(*node.src[1]);
    table.layout.extents[2] = rows.layout.extents[2];
    t.emit({Kind::Gather}, {table, t.source(*node.src[2])}, rows);
    t.emit(node, graph::Binary{graph::Binary::Kind::Add}, {t.matrix(*node.src[0]), rows.matrix()});
}

bool is_dense_f32(const ggml_tensor& node) { return is_f32(&node) && is_f32(node.src[0]) && ggml_is_contiguous(&node); }

void sum_rows(Translator& t, const ggml_tensor& node) {
    View x = t.source(*node.src[0]);
    const int32_t length = std::exchange(x.layout.extents[0], 1);
    const float factor = node.op == GGML_OP_MEAN ? 1.0F / static_cast<float>(length) : 1;
    const View factors{t.constant(Type::F32, 1, std::as_bytes(std::span(&factor, 1))), {Type::F32, x.layout.extents}};
    t.emit({.kind = Kind::Contract, .depth = length, .depth_strides = {x.layout.strides[0], 0}}, {x, factors},
           t.target(node));
}

bool accepts_softmax(const ggml_tensor& node) {
    return is_dense_f32(node) && all_float(node) && parameter<float>(node, 1) == 0;
}

void softmax(Translator& t, const ggml_tensor& node) {
    t.emit({.kind = Kind::Softmax, .scale = parameter<float>(node, 0)}, t.sources(node, 3), t.target(node));
}

bool accepts_argsort(const ggml_tensor& node) {
    constexpr int longest = 2048;  // each element is compared with every other
    return is_f32(node.src[0]) && node.ne[0] <= longest;
}

void argsort(Translator& t, const ggml_tensor& node) {
    const bool falling = parameter<int32_t>(node, 0) == GGML_SORT_ORDER_DESC;
    t.emit({.kind = Kind::Rank, .scale = falling ? -1.0F : 1.0F}, t.sources(node, 1), t.target(node));
}

constexpr auto rules = std::to_array<Rule>({
    {GGML_OP_DUP, moves_values, copy},
    {GGML_OP_CPY, stores_values, copy},
    {GGML_OP_CONT, moves_values, copy},
    {GGML_OP_REPEAT, moves_values, repeat},
    {GGML_OP_CONCAT, accepts_concat, concat},
    {GGML_OP_ADD, all_float, binary<Kind::Add>},
    {GGML_OP_SUB, all_float, binary<Kind::Subtract>},
    {GGML_OP_MUL, all_float, binary<Kind::Multiply>},
    {GGML_OP_DIV, all_float, binary<Kind::Divide>},
    {GGML_OP_SQR, all_float, square},
    {GGML_OP_SCALE, accepts_function, function},
    {GGML_OP_CLAMP, accepts_function, function},
    {GGML_OP_UNARY, accepts_function, function},
    {GGML_OP_GLU, accepts_gated, gated},
    {GGML_OP_NORM, all_float, norm},
    {GGML_OP_RMS_NORM, all_float, norm},
    {GGML_OP_GET_ROWS, accepts_get_rows, get_rows},
    {GGML_OP_SET_ROWS, stores_values, set_rows},
    {GGML_OP_ADD_ID, accepts_add_id, add_id},
    {GGML_OP_SUM_ROWS, is_dense_f32, sum_rows},
    {GGML_OP_MEAN, is_dense_f32, sum_rows},
    {GGML_OP_SOFT_MAX, accepts_softmax, softmax},
    {GGML_OP_ARGSORT, accepts_argsort, argsort},
});

}  // namespace

std::span<const Rule> element_rules() { return rules; }

}  // namespace millrace::ggml
