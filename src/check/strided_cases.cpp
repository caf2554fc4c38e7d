#include <cmath>

#include "base/half.h"
#include "check/cases.h"

namespace millrace::check {
namespace {

using graph::Strided;
using graph::StridedLayout;
using Kind = Strided::Kind;

/// A row of words, and how to read it.
struct Operand {
    Tensor words;
    StridedLayout layout;
};

/// Every `period`th element is `special`.
Operand floats(Fixture& f, const StridedLayout& layout, int64_t beyond = 0, float special = 0, int period = 0) {
    const auto words = static_cast<int>(layout.words(beyond));
    std::vector<float> values = f.uniform(static_cast<size_t>(words) * (layout.type == Type::F16 ? 2 : 1), -2, 2);
    for (size_t i = 0; period > 0 && i < values.size(); i += period) values[i] = special;
    if (layout.type == Type::F32) return {f.resident(Type::F32, 1, words, values), layout};
    std::vector<uint16_t> halves(values.size());
    for (size_t i = 0; i < values.size(); ++i) halves[i] = to_f16(values[i]);
    return {f.resident(Type::F32, 1, words, halves), layout};
}

Operand dense(Fixture& f, Type type, const StridedLayout::Axes& extents) {
    return floats(f, StridedLayout::dense(type, extents));
}

Operand result(Fixture& f, const StridedLayout& layout) {
    return {f.output(1, static_cast<int>(layout.words()), layout.type == Type::I32 ? Type::I32 : Type::F32), layout};
}

Operand apply(Fixture& f, Strided op, const std::vector<Operand>& inputs, const Operand& output) {
    std::vector<Tensor> words;
    for (const Operand& input : inputs) {
        op.inputs[words.size()] = input.layout;
        words.push_back(input.words);
    }
    op.output = output.layout;
    f.graph.add(op, words, {output.words});
    return output;
}

Operand apply(Fixture& f, const Strided& op, const std::vector<Operand>& inputs, const StridedLayout::Axes& extents) {
    return apply(f, op, inputs,
                 result(f, StridedLayout::dense(op.kind == Kind::Rank ? Type::I32 : Type::F32, extents)));
}

/// Halves are compared after being widened, since a word of two is no number.
void widen(Fixture& f, const Operand& halves) { apply(f, {Kind::Repeat}, {halves}, halves.layout.extents); }

Operand scratch(Fixture& f, const StridedLayout& layout) {
    return {f.graph.temporary(Type::F32, 1, static_cast<int>(layout.words())), layout};
}

/// Rows of halves or of quantised blocks, as words.
Tensor ggml_cache(Fixture& f, Type type, int rows, int columns) {
    const auto words = static_cast<int>(bytes_of(type, columns) / 4);
    Operand cache = dense(f, Type::F16, {columns, rows, 1, 1});
    if (type != Type::F16) {
        cache = apply(
            f, {.kind = Kind::Quantize, .quantized = type}, {dense(f, Type::F32, {columns, rows, 1, 1})},
            {f.graph.temporary(Type::I32, 1, rows * words), StridedLayout::dense(Type::I32, {words, rows, 1, 1})});
    }
    cache.words.type = Type::I32;
    return cache.words.reshape(rows, words);
}

/// Two runs. Of each four rows of the mask, two are a span of zeros, one has holes and biases, and one hides all.
void masked_attention(Fixture& f, int tokens, Type key_type, Type value_type) {
    constexpr int depth = 150;
    constexpr int head = 64;
    const int rows = 2 * tokens;
    const std::vector<float> biases = f.uniform(static_cast<size_t>(rows) * depth, -2, 2);
    std::vector<uint16_t> halves(biases.size());
    for (int i = 0; i < rows * depth; ++i) {
        const int row = i / depth, position = i % depth;
        const bool is_seen =
            row % 4 != 2 && position >= row + 3 && position < depth - row && (row % 4 != 1 || i % 3 > 0);
        halves[i] = to_f16(!is_seen ? -INFINITY : row % 4 == 1 ? biases[i] : 0);
    }
    const Operand mask{f.resident(Type::F32, 1, rows * depth / 2, halves),
                       StridedLayout::dense(Type::F16, {depth, tokens, 1, 2})};
    const Operand spans =
        apply(f, {Kind::Unmasked}, {mask},
              {f.graph.temporary(Type::I32, 1, 4 * rows), StridedLayout::dense(Type::I32, {4, tokens, 1, 2})});
    Tensor mask_words = mask.words.reshape(rows, depth / 2);
    mask_words.type = Type::I32;
    const int kv_slots = 3 * graph::page_size + depth;
    const graph::Attention op{6, 2, head, head, 0.2F, 0, 5, tokens == 1 ? 1 : 0, key_type, value_type, 0, 1};
    f.keep(op, {dense(f, Type::F32, {6 * head, rows, 1, 1}).words.reshape(rows, 6 * head),
                ggml_cache(f, key_type, kv_slots, 2 * head), ggml_cache(f, value_type, kv_slots, 2 * head),
                spans.words.reshape(rows, 4), f.resident(Type::I32, 2, 4, std::vector{0, 1, 2, 3, 3, 4, 5, 6}),
                dense(f, Type::F32, {6, 1, 1, 1}).words, mask_words});
}

}  // namespace

void add_strided_cases(Cases& cases) {
    static constexpr StridedLayout permuted{Type::F32, {5, 3, 4, 2}, {3, 1, 31, 15}};
    cases.emplace_back("strided copies, through odd halves", tolerance::half, [](Fixture& f) {
        const Operand x = floats(f, permuted, 0, -INFINITY, 7);
        widen(f, apply(f, {Kind::Reshape}, {x}, scratch(f, {Type::F16, {3, 40, 1, 1}, {1, 3}})));
    });
    cases.emplace_back("strided arithmetic, with repetition", tolerance::f32, [](Fixture& f) {
        const Operand x = floats(f, permuted);
        for (const Kind kind : {Kind::Add, Kind::Subtract, Kind::Multiply, Kind::Divide}) {
            apply(f, {kind}, {x, dense(f, Type::F16, {5, 1, 2, 1})}, permuted.extents);
        }
    });
    cases.emplace_back("strided gather and scatter", tolerance::half, [](Fixture& f) {
        const Operand ids{f.resident(Type::I32, 1, 6, std::vector{2, 0, 1, 1, 2, 0}),
                          StridedLayout::dense(Type::I32, {3, 2, 1, 1})};
        const Operand rows = apply(f, {Kind::Gather}, {dense(f, Type::F32, {6, 4, 2, 1}), ids}, {6, 3, 2, 1});
        widen(f, apply(f, {Kind::Scatter}, {rows, ids}, scratch(f, StridedLayout::dense(Type::F16, {6, 3, 2, 1}))));
    });
    cases.emplace_back("strided contraction, with shared heads", tolerance::f32, [](Fixture& f) {
        const Operand x = floats(f, {Type::F16, {7, 3, 2, 1}, {45, 0, 315}}, 44);
        const Operand y = floats(f, {Type::F32, {7, 3, 4, 1}, {0, 1, 135}}, 44 * 3);
        apply(f, {.kind = Kind::Contract, .depth = 45, .depth_strides = {1, 3}}, {x, y}, {7, 3, 4, 1});
    });
    cases.emplace_back("strided softmax and rank", tolerance::f32, [](Fixture& f) {
        const Operand x = floats(f, StridedLayout::dense(Type::F32, {201, 3, 2, 1}), 0, 0.5F, 50);
        const Operand mask = floats(f, StridedLayout::dense(Type::F16, {201, 3, 1, 1}), 0, -INFINITY, 4);
        apply(f, {.kind = Kind::Softmax, .scale = 2}, {x, mask, dense(f, Type::F32, {2, 1, 1, 1})}, x.layout.extents);
        apply(f, {.kind = Kind::Rank, .scale = -1}, {x}, x.layout.extents);
    });
    cases.emplace_back("strided attention, masked and capped", tolerance::attention,
                       [](Fixture& f) { masked_attention(f, 20, Type::F16, Type::F16); });
    cases.emplace_back("strided attention, masked, on GGUF's blocks", tolerance::attention,
                       [](Fixture& f) { masked_attention(f, 9, Type::Q8_0, Type::Q4_0); });
    cases.emplace_back("strided attention, masked, decoding", tolerance::attention,
                       [](Fixture& f) { masked_attention(f, 1, Type::Q4_0, Type::Q8_0); });
}

}  // namespace millrace::check
