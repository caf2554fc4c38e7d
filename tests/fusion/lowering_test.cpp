// Lowers and prints whole layers with no device, so it can cover hardware that is not at hand.
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "base/cat.h"
#include "compiler/lower.h"
#include "graph/ops.h"
#include "lang/print.h"
#include "support/devices.h"

namespace millrace {
namespace {

using graph::Tensor;

constexpr Capabilities card(int threads, int shared_bytes, int units, int subgroup,
                            std::optional<MatrixShape> matrix = {}) {
    return {.max_threads = threads,
            .shared_bytes = shared_bytes,
            .max_bindings = 32,
            .compute_units = units,
            .subgroup = subgroup,
            .f16 = matrix.has_value(),
            .dot = subgroup > 0,
            .matrix = matrix};
}

constexpr Capabilities large_card = card(1024, 48 << 10, 132, 32, MatrixShape{16, 16, 16});

struct Shape {
    int rows = 1;
    int width = 4096;
    int hidden = 14336;
    int kv_heads = 8;
    int group = 4;
    int head = 128;
    int pages = 4;
    int experts = 0;
    int used = 8;
    Type type = Type::Q4_K;
    bool decoding = true;
};

/// A transformer's layer, whose residents have shapes but no memory.
class Layer {
public:
    explicit Layer(const Shape& shape) : device_(test::open_device("cpu")), graph_(*device_), shape_(shape) {
        const Tensor x = plain(shape.rows, shape.width);
        const Tensor mixed = x + attend(rms_norm(x, plain(1, shape.width), 1e-5F));
        const Tensor normal = rms_norm(mixed, plain(1, shape.width), 1e-5F);
        const Tensor change = shape.experts > 0 ? experts(normal) : feed_forward(normal);
        graph_.add(graph::Binary{graph::Binary::Kind::Add}, {mixed, change}, {plain(shape.rows, shape.width)});
    }

    std::vector<compiler::Lowered> lower(const Capabilities& capabilities) {
        const std::vector<graph::Node> nodes = graph_.nodes();
        return compiler::lower(graph_, nodes, std::vector<bool>(graph_.values().size()), capabilities);
    }

    size_t nodes() const { return graph_.nodes().size(); }

private:
    Tensor resident(Type type, int rows, int columns, bool packed, int matrices = 1) {
        return graph_.use(std::make_shared<graph::Resident>(graph::Resident{
            "test", device_.get(), type, rows * matrices, columns, matrices, packed, {{.rows = rows * matrices}}}));
    }
    Tensor plain(int rows, int columns, Type type = Type::F32) { return resident(type, rows, columns, false); }
    Tensor weight(int rows, int columns, int matrices = 1) {
        return resident(columns % info(shape_.type).block == 0 ? shape_.type : Type::F16, rows, columns, true,
                        matrices);
    }

    Tensor attend(const Tensor& x) {
        const int head = shape_.head;
        const int heads = shape_.kv_heads * shape_.group;
        const Tensor row_info = plain(shape_.rows, 4, Type::I32);
        const Tensor pages = plain(shape_.decoding ? shape_.rows : 1, shape_.pages, Type::I32);
        const Tensor steps = plain(1, head / 2, Type::I32);
        const auto project = [&](int count) { return matmul(weight(count * head, x.columns), x); };
        const auto turn = [&](const Tensor& y) {
            return rope(rms_norm(y, plain(1, head), 1e-5F, head), row_info, steps, {head, head / 2});
        };
        const auto cached = [&](const Tensor& y) {
            return cache_write(plain(4096, shape_.kv_heads * graph::padded_head(head), Type::F16), y, row_info, pages,
                               head);
        };
        const Tensor q = turn(project(heads));
        const Tensor keys = cached(turn(project(shape_.kv_heads)));
        const Tensor values = cached(project(shape_.kv_heads));
        const graph::Attention op{heads, shape_.kv_heads, head, head, 0.1F, 0, 0, shape_.decoding ? 1 : 0};
        return matmul(weight(x.columns, heads * head), attention(q, keys, values, row_info, pages, op));
    }

    Tensor feed_forward(const Tensor& x) {
        const Tensor gate = matmul(weight(shape_.hidden, x.columns), x);
        const Tensor up = matmul(weight(shape_.hidden, x.columns), x);
        return matmul(weight(x.columns, shape_.hidden), silu(gate) * up);
    }

    Tensor experts(const Tensor& x) {
        const graph::Routing routing =
            route(matmul(resident(Type::F32, shape_.experts, x.columns, true), x), shape_.used);
        const auto project = [&](int rows, const Tensor& y) {
            return expert_matmul(weight(rows, y.columns, shape_.experts), y, routing.ids);
        };
        const Tensor gate = project(shape_.hidden, x);
        const Tensor up = project(shape_.hidden, x);
        return combine(project(x.columns, silu(gate) * up), routing.weights);
    }

    std::shared_ptr<Device> device_;
    graph::Graph graph_;
    Shape shape_;
};

/// The longest chain of launches in which each reads what the one before wrote.
int stages_of(const std::vector<compiler::Lowered>& launches) {
    std::map<int, int> ready;
    int longest = 0;
    for (const auto& [launch, nodes] : launches) {
        int stage = 1;
        for (const gpu::Operand& operand : launch.operands) stage = std::max(stage, ready[operand.tensor.value] + 1);
        for (const gpu::Operand& operand : launch.operands) {
            if (operand.written()) ready[operand.tensor.value] = stage;
        }
        longest = std::max(longest, stage);
    }
    return longest;
}

TEST(Fusion, ADecodingLayerIsFiveLaunches) { EXPECT_EQ(Layer({}).lower(large_card).size(), 5); }

TEST(Fusion, ADeepContextAddsOnlyTheMerge) { EXPECT_EQ(stages_of(Layer({.pages = 512}).lower(large_card)), 6); }

TEST(Fusion, ExpertsAddOnlyTheRouter) {
    EXPECT_EQ(stages_of(Layer({.width = 2048, .hidden = 768, .experts = 128}).lower(large_card)), 6);
}

void expect_printable(const gpu::Launch& launch, const Capabilities& capabilities) {
    lang::Signature signature{.name = launch.name,
                              .threads = launch.threads,
                              .binding_of = std::vector<int>(launch.operands.size()),
                              .arguments = static_cast<int>(launch.arguments.size())};
    std::iota(signature.binding_of.begin(), signature.binding_of.end(), 0);
    std::set<int> values;
    for (const gpu::Operand& operand : launch.operands) {
        signature.writable.push_back(operand.written());
        values.insert(operand.tensor.value);
    }
    EXPECT_LE(values.size(), capabilities.max_bindings) << launch.name;
    EXPECT_LE(launch.operands.size() + launch.arguments.size(), 29) << launch.name;
    EXPECT_EQ(launch.threads % std::max(1, capabilities.subgroup), 0) << launch.name;
    // Printing refuses a kernel with too many threads or too much workgroup memory.
    EXPECT_NO_THROW(lang::print(Dialect::SpirV, capabilities, signature, launch.build));
}

TEST(Lowering, AnyLayerFitsAnyDevice) {
    const std::vector<Capabilities> devices = {{},
                                               large_card,
                                               card(1024, 64 << 10, 96, 64, MatrixShape{16, 16, 16}),
                                               card(1024, 64 << 10, 12, 32, MatrixShape{16, 16, 16}),
                                               card(1024, 48 << 10, 0, 16, MatrixShape{8, 16, 16}),
                                               card(1024, 32 << 10, 0, 16, MatrixShape{8, 8, 16}),
                                               card(1024, 32 << 10, 2, 128),
                                               card(384, 16 << 10, 0, 16),
                                               card(256, 32 << 10, 36, 0),
                                               card(128, 16 << 10, 0, 4)};
    std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
    const auto any = [&](std::initializer_list<int> choices) { return choices.begin()[random() % choices.size()]; };
    for (size_t round = 0; round < 200; ++round) {
        Shape shape{.rows = any({1, 1, 2, 3, 4, 8, 12, 16, 24, 64, 512}),
                    .width = any({96, 203, 576, 896, 2048, 2880, 5120, 16384}),
                    .hidden = any({50, 512, 768, 1408, 4864, 11008, 53248}),
                    .kv_heads = any({1, 2, 3, 8, 32}),
                    .group = any({1, 2, 3, 7, 8, 16}),
                    .head = any({8, 22, 40, 64, 80, 128, 256, 512}),
                    .pages = any({4, 8, 128, 2048}),
                    .experts = any({0, 0, 8, 60, 512}),
                    .used = any({1, 2, 6, 8}),
                    .type = weight_types()[random() % weight_types().size()].type};
        shape.decoding = shape.rows <= 24;
        if (shape.experts > 0) shape.hidden = std::min(shape.hidden, 4864);
        const Capabilities& capabilities = devices[round % devices.size()];
        SCOPED_TRACE(cat("round ", round));
        Layer layer(shape);
        size_t nodes = 0;
        for (const compiler::Lowered& lowered : layer.lower(capabilities)) {
            expect_printable(lowered.launch, capabilities);
            nodes += lowered.nodes.size();
        }
        EXPECT_EQ(nodes, layer.nodes());
    }
}

}  // namespace
}  // namespace millrace
