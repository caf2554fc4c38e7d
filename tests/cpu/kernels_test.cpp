#include "kernels/cpu/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "check/cases.h"
#include "drivers/cpu/cpu.h"
#include "graph/ops.h"

namespace millrace {
namespace {

using check::Fixture;
using graph::Tensor;
namespace tolerance = check::tolerance;

class CpuKernels : public testing::Test {
protected:
    /// Runs the nodes one by one, without the compiler, and returns the bytes of all plain residents.
    static std::vector<std::byte> run(Fixture& fixture, std::string_view instruction_set, ThreadPool& pool) {
        fixture.load();
        const std::vector<graph::Graph::Value>& values = fixture.graph.values();
        std::vector<std::vector<float>> temporaries(values.size());
        const auto address = [&](const Tensor& tensor) -> std::byte* {
            if (!tensor) return nullptr;
            const size_t offset = bytes_of(tensor.type, tensor.offset);
            if (const graph::Resident* resident = tensor.resident()) {
                return resident->pieces[0].range.buffer->host() + resident->pieces[0].range.offset + offset;
            }
            temporaries[tensor.value].resize(values[tensor.value].rows * values[tensor.value].columns, NAN);
            return reinterpret_cast<std::byte*>(temporaries[tensor.value].data()) + offset;
        };
        for (const graph::Node& node : fixture.graph.nodes()) {
            std::vector<std::byte*> inputs(node.inputs.size()), outputs(node.outputs.size());
            std::ranges::transform(node.inputs, inputs.begin(), address);
            std::ranges::transform(node.outputs, outputs.begin(), address);
            cpu::bind(std::array{cpu::PlacedNode{&node, inputs, outputs}}, pool, instruction_set).run();
        }
        std::vector<std::byte> all;
        for (const graph::Graph::Value& value : values) {
            if (!value.resident || value.resident->packed) continue;
            const std::vector<std::byte> bytes = fixture.read(fixture.graph.use(value.resident));
            all.insert(all.end(), bytes.begin(), bytes.end());
        }
        return all;
    }

    /// On each instruction set, the result is the reference's and has the same bits on one thread and on five.
    void expect_right(const check::Case& which, uint32_t seed = 1) {
        Fixture fixture(*device, seed);
        which.build(fixture);
        for (const std::string_view set : cpu::instruction_sets()) {
            const std::vector<std::byte> alone = run(fixture, set, one);
            EXPECT_TRUE(run(fixture, set, five) == alone) << which.name << " on " << set << ", seed " << seed;
            EXPECT_EQ(check::judge(fixture, which.tolerance).failure, "")
                << which.name << " on " << set << ", seed " << seed;
        }
    }

    void expect_all_right(void (*add)(check::Cases&)) {
        check::Cases cases;
        add(cases);
        ASSERT_FALSE(cases.empty());
        for (const check::Case& which : cases) expect_right(which);
    }

    std::unique_ptr<Device> device = cpu::open(1);
    ThreadPool one{1};
    ThreadPool five{5};
};

TEST_F(CpuKernels, RowOperators) { expect_all_right(check::add_row_cases); }
TEST_F(CpuKernels, MatmulKernels) { expect_all_right(check::add_matmul_cases); }
TEST_F(CpuKernels, Attention) { expect_all_right(check::add_attention_cases); }
TEST_F(CpuKernels, RecurrentOperators) { expect_all_right(check::add_recurrent_cases); }

/// Whole numbers that reach 127 in each slice lose nothing as int8, which leaves no room for a slip in a scale, a min
/// or a sum that saturates. Float weights are held to the same bound.
TEST_F(CpuKernels, MatmulsOfRandomShapesAreExactOnWholeNumbers) {
    uint32_t seed = 0;
    for (const TypeInfo& type : weight_types()) {
        for (const int lines : {1, 2, 13, 41}) {
            const auto build = [&](Fixture& fixture) {
                const int columns = type.block * (1 + fixture.below(1400 / type.block));
                std::vector<float> x(lines * columns);
                for (size_t i = 0; i < x.size(); ++i) x[i] = i % 32 == 0 || i < 64 ? 127 : fixture.below(255) - 127;
                fixture.keep(graph::Matmul{}, {fixture.weight(type.type, 20 + fixture.below(130), columns),
                                               fixture.resident(Type::F32, lines, columns, x)});
            };
            expect_right({std::string(type.name), tolerance::f32, build}, ++seed);
        }
    }
}

TEST_F(CpuKernels, ARowOfAMatmulHasTheSameBitsAloneAndInAnyBatch) {
    for (const Type type :
         {Type::Q4_K, Type::Q6_K, Type::Q8_0, Type::IQ1_M, Type::IQ3_S, Type::BF16, Type::F16, Type::F32}) {
        Fixture fixture(*device);
        const int columns = is_quantized(type) ? 1280 : 2307;
        const Tensor weight = fixture.weight(type, 50, columns), x = fixture.input(301, columns);
        const Tensor batch = fixture.keep(graph::Matmul{}, {weight, x});
        std::vector<Tensor> ends;
        for (int rows = 1; rows <= 40; ++rows)
            ends.push_back(fixture.keep(graph::Matmul{}, {weight, x.slice_rows(301 - rows, rows)}));
        for (const std::string_view set : cpu::instruction_sets()) {
            run(fixture, set, five);
            const std::vector<std::byte> all = fixture.read(batch);
            for (const Tensor& end : ends) {
                EXPECT_TRUE(std::ranges::equal(fixture.read(end), std::span(all).last(end.rows * 50 * 4)))
                    << info(type).name << " on " << set << ", " << end.rows << " rows";
            }
        }
    }
}

TEST_F(CpuKernels, ARowOfExpertsHasTheSameBitsInStripesAndInALongBatch) {
    for (const Type type : {Type::Q4_K, Type::Q6_K, Type::IQ2_XS, Type::BF16}) {
        for (const int rows : {1, 2, 5, 7}) {
            Fixture fixture(*device, rows);
            const int outputs = 20 + fixture.below(400), used = 1 + fixture.below(11);
            std::vector<int32_t> chosen(40 * used);
            for (int32_t& expert : chosen) expert = fixture.below(12);
            const Tensor weights = fixture.weight(type, outputs, 256, 12), x = fixture.input(40, 256);
            const Tensor ids = fixture.resident(Type::I32, 40, used, chosen), bias = fixture.input(12, outputs);
            const Tensor batch = fixture.keep(graph::ExpertMatmul{}, {weights, x, ids, bias});
            const Tensor few =
                fixture.keep(graph::ExpertMatmul{}, {weights, x.slice_rows(0, rows), ids.slice_rows(0, rows), bias});
            for (const std::string_view set : cpu::instruction_sets()) {
                run(fixture, set, five);
                EXPECT_EQ(std::memcmp(fixture.read(batch).data(), fixture.read(few).data(), rows * used * outputs * 4),
                          0)
                    << info(type).name << " on " << set << ", " << rows << " rows";
            }
        }
    }
}

TEST_F(CpuKernels, RoundingDoesNotHideAnActivationThatIsNotFinite) {
    for (const float broken : {NAN, INFINITY}) {
        Fixture fixture(*device);
        std::vector<float> x(256, 1);
        x[77] = broken;
        const Tensor y =
            fixture.keep(graph::Matmul{}, {fixture.weight(Type::Q4_K, 1, 256), fixture.resident(Type::F32, 1, 256, x)});
        for (const std::string_view set : cpu::instruction_sets()) {
            run(fixture, set, one);
            float result = 0;
            std::memcpy(&result, fixture.read(y).data(), sizeof result);
            EXPECT_FALSE(std::isfinite(result)) << set;
        }
    }
}

TEST_F(CpuKernels, AttentionOfRandomShapesKeepsFloatAccuracy) {
    const auto build = [](Fixture& fixture) {
        const int kv_heads = 1 + fixture.below(3);
        const graph::Attention op{.heads = kv_heads * (1 + fixture.below(6)),
                                  .kv_heads = kv_heads,
                                  .key_head = 1 + fixture.below(90),
                                  .value_head = 1 + fixture.below(90),
                                  .scale = 0.5F,
                                  .window = fixture.below(2) * (1 + fixture.below(100)),
                                  .softcap = fixture.below(2) * 3.0F};
        const check::Batch batch(
            fixture, {{{fixture.below(200), 1}, {fixture.below(200), 1 + fixture.below(40)}, {0, 2}}, 2, 4});
        fixture.keep(
            op, {fixture.input(batch.rows, op.heads * op.key_head), batch.cache(kv_heads, op.key_head, op.window, true),
                 batch.cache(kv_heads, op.value_head, op.window, true), batch.row_info, batch.pages,
                 fixture.below(2) ? fixture.input(1, op.heads) : Tensor{}});
    };
    for (uint32_t seed = 1; seed <= 12; ++seed) expect_right({"attention", tolerance::f32, build}, seed);
}

TEST_F(CpuKernels, RecurrentOperatorsOfRandomShapes) {
    const auto build = [](Fixture& fixture) {
        const int groups = 1 + fixture.below(2), heads = groups * (1 + fixture.below(3));
        const int width = heads * (1 + fixture.below(11)), size = 1 + fixture.below(40), taps = 2 + fixture.below(3);
        const check::Batch batch(fixture, {{{0, 1 + fixture.below(9)}, {5, 1 + fixture.below(3)}}, 1});
        const auto input = [&](int columns) { return fixture.input(batch.rows, columns); };
        fixture.keep(graph::Convolve{},
                     {input(width), fixture.input(width, taps), {}, batch.state((taps - 1) * width), batch.runs});
        fixture.keep(graph::Scan{groups}, {input(width), input(groups * size), input(groups * size), input(heads),
                                           fixture.input(3, heads, -1, 0), batch.state(width * size), batch.runs});
        fixture.keep(graph::DeltaRule{groups, 1e-6F},
                     {input(groups * size), input(groups * size), input(width), input(heads), input(heads),
                      fixture.input(2, heads, -1, 0), batch.state(width * size), batch.runs});
    };
    for (uint32_t seed = 1; seed <= 20; ++seed) expect_right({"recurrence", tolerance::f32, build}, seed);
}

TEST_F(CpuKernels, OperandsMayBeAnyViewsOfOneMatrix) {
    const auto build = [](Fixture& fixture) {
        const Tensor all = fixture.input(9, 70);
        const auto view = [&](int rows = 7) {
            return all.slice_rows(fixture.below(3), rows).slice_columns(fixture.below(3) * 19, 32);
        };
        fixture.graph.add(graph::Binary{graph::Binary::Kind::Add}, {view(), view()}, {view()});
        fixture.graph.add(graph::Norm{16, 1e-5F, 1}, {view(), view(1), view(1)}, {view()});
        fixture.graph.add(graph::Matmul{}, {fixture.weight(Type::F16, 32, 32), view()}, {view()});
        fixture.graph.add(graph::Unary{graph::Unary::Kind::Silu}, {view()}, {view()});
        graph::copy_to(view(), view());
    };
    for (uint32_t seed = 1; seed <= 40; ++seed) expect_right({"views", tolerance::f32, build}, seed);
}

TEST_F(CpuKernels, APageOutsideTheCacheIsAnErrorAndNoStrayWrite) {
    Fixture fixture(*device);
    graph::cache_write(fixture.output(64, 8, Type::F16), fixture.input(1, 8),
                       fixture.resident(Type::I32, 1, 4, std::vector{0, 0, 0, 0}),
                       fixture.resident(Type::I32, 1, 1, std::vector{1}), 8);
    EXPECT_THROW(run(fixture, {}, one), Error);
}

TEST(CpuPacking, AddsAtMostASixteenthOrToIq1SATwelfth) {
    for (const TypeInfo& type : weight_types()) {
        if (type.type == Type::Q2_K) continue;
        const size_t original = bytes_of(type.type, 64 * 1024);
        EXPECT_LE(cpu::packed_bytes({type.type, 64, 1024}), original + original / (type.type == Type::IQ1_S ? 12 : 16))
            << type.name;
    }
}

}  // namespace
}  // namespace millrace
