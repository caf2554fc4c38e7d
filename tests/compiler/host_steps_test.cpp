// Matmuls that share a parallel loop on the CPU.

#include "common.h"
#include "compiler/plan.h"

namespace millrace::test {
namespace {

using Bytes = std::vector<std::byte>;

/// How many nodes each step has that is named so.
std::vector<size_t> sizes_of(const graph::Graph& graph, std::string_view name) {
    const compiler::Plan plan = compiler::make_plan(graph, {});
    std::vector<size_t> sizes;
    for (const compiler::Task& step : plan.segments.front().steps)
        if (step.launch.name == name) sizes.push_back(step.nodes.size());
    return sizes;
}

/// Verifying runs one node at a time.
void expect_same_bits_as_alone(Fixture& f, const Tensor& result, double tolerance) {
    Executor together({.poison = true});
    EXPECT_EQ(failure_of(f, together, tolerance), "");
    const Bytes shared = f.read(result);
    Executor alone({.verify = true});
    EXPECT_EQ(failure_of(f, alone, tolerance), "");
    EXPECT_TRUE(f.read(result) == shared);
}

TEST(HostSteps, IndependentMatmulsOfAnyTypeAndInputShareALoop) {
    const auto cpu = open_device("cpu");
    for (const int rows : {1, 7, 300}) {
        Fixture f(*cpu);
        const Tensor x = f.input(rows, 256);
        const Tensor other = f.input(rows, 512);
        Tensor sum = matmul(f.weight(Type::Q4_K, 200, 256), x);
        for (const Type type : {Type::Q6_K, Type::F16, Type::Q4_K}) sum = sum + matmul(f.weight(type, 200, 256), x);
        sum = sum + matmul(f.weight(Type::Q4_K, 200, 512), other);
        const Tensor ranks = matmul(f.weight(Type::Q8_0, 16, 256), x);
        const Tensor y = f.keep(add, {sum, matmul(f.weight(Type::F16, 200, 16), ranks)});
        EXPECT_EQ(sizes_of(f.graph, "matmul"), (std::vector<size_t>{6, 1}));
        expect_same_bits_as_alone(f, y, check::tolerance::matmul);
    }
}

TEST(HostSteps, TheGatesAndUpsOfExpertsShareALoop) {
    const auto cpu = open_device("cpu");
    for (const int rows : {1, 40}) {
        const check::Case which = check::experts_case(Type::Q8_0, 64, 5, 2, rows);
        Fixture f(*cpu);
        which.build(f);
        EXPECT_EQ(sizes_of(f.graph, "expert_matmul"), (std::vector<size_t>{2, 1}));
        expect_same_bits_as_alone(f, f.graph.nodes().back().outputs.front(), which.tolerance);
    }
}

}  // namespace
}  // namespace millrace::test
