// The CPU's weights and KV caches on their way through a GPU.

#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "base/cat.h"
#include "common.h"
#include "compiler/forecast.h"
#include "compiler/plan.h"
#include "compiler/recorder.h"
#include "compiler/transfers.h"
#include "lang/kernel.h"

namespace millrace::test {
namespace {

class Streaming : public testing::Test {
protected:
    // A software driver takes seconds to compile the kernels that use matrices.
    void SetUp() override {
        if (have_backend("vulkan")) gpu = std::make_unique<FaultyDevice>(open_device("vulkan", {.matrix = true}));
    }

    Tensor pinned(Fixture& f, const Tensor& tensor) const {
        f.graph.values()[tensor.value].resident->pinned_for = gpu.get();
        return tensor;
    }

    Tensor host_weight(Fixture& f, Type type, int rows, int columns, int matrices = 1) const {
        f.move_to(*cpu);
        const Tensor weight = pinned(f, f.weight(type, rows, columns, matrices));
        f.move_to(*gpu);
        return weight;
    }

    compiler::Options options() const { return {.poison = true, .stream_through = gpu.get(), .stream_rows = {1, 1}}; }

    std::shared_ptr<Device> cpu = open_device("cpu");
    std::unique_ptr<FaultyDevice> gpu;
};

TEST_F(Streaming, RepacksEveryTypeToTheBytesThatTheHostWouldUpload) {
    for (const TypeInfo& type : weight_types()) {
        // The last tile has one of the CPU's two, and the last word of a plane may be part full.
        const int columns = 3 * std::max(type.block, 8);
        Fixture f(*gpu);
        const Tensor weight = host_weight(f, type.type, 41, columns);
        f.keep(graph::Matmul{}, {weight, f.input(1, columns)});
        f.load();
        compiler::Weights uploaded(*gpu);
        const auto expected = uploaded.add_packed({"", type.type, 41, columns, 1, weight.resident()->original});
        uploaded.load();

        // The matmul is left out, and spared compiling, so the run ends with the weight in the arena.
        Range repacked;
        gpu->faults.edit_source = [](Source& source) {
            if (source.name.starts_with("repack")) return;
            source.text = lang::print(Dialect::SpirV, {.max_threads = source.threads},
                                      {.threads = source.threads, .arguments = 1}, [](lang::Kernel&) {})
                              .text;
        };
        gpu->faults.edit_commands = [&](std::vector<Command>& commands) {
            repacked = commands.front().bindings.back();
            commands.resize(1);
        };
        Executor(options()).run(f.graph);
        const auto bytes_in = [&](const Range& range) {
            std::vector<uint8_t> bytes(range.size);
            gpu->read(range, bytes.data());
            gpu->synchronize();
            return bytes;
        };
        EXPECT_TRUE(bytes_in(repacked) == bytes_in(expected->pieces.front().range)) << type.name;
    }
}

TEST_F(Streaming, SendsAheadTheExpertsThatTheLastStepChoseAndPullsTheRest) {
    constexpr int experts = 6;
    constexpr size_t expert_bytes = 32 * 64 / 32 * 34;
    gpu->faults.late_uploads = true;
    Fixture f(*gpu);
    const Tensor stack = host_weight(f, Type::Q8_0, 32, 64, experts);
    const std::vector chosen{1, 2, 1, 2, 1, 2, 4, 5};
    const Tensor ids = f.resident(Type::I32, 4, 2, chosen);
    const Tensor result = f.keep(graph::ExpertMatmul{}, {stack, f.input(4, 64), ids});
    Executor executor(options());
    EXPECT_EQ(failure_of(f, executor, check::tolerance::matmul), "");
    EXPECT_EQ(executor.counters().uploaded_bytes, 0U);
    const std::vector<std::byte> pulled = f.read(result);

    EXPECT_EQ(failure_of(f, executor, check::tolerance::matmul), "");
    EXPECT_EQ(executor.counters().uploaded_bytes, 2 * expert_bytes);
    EXPECT_EQ(f.read(result), pulled);

    // After a step that chose others, every guess is wrong.
    gpu->write(compiler::whole(*ids.resident()), std::vector{0, 3, 0, 3, 0, 3, 0, 3}.data());
    executor.run(f.graph);
    EXPECT_EQ(failure_of(f, executor, check::tolerance::matmul), "");
    EXPECT_EQ(f.read(result), pulled);
}

TEST_F(Streaming, ALongChainGivesTheSameBitsWheneverItsUploadsLand) {
    std::vector<std::vector<std::byte>> results;
    for (const Faults& faults : {Faults{}, {.late_uploads = true}, {.no_pinned_memory = true}}) {
        gpu->faults = faults;
        Fixture f(*gpu);
        Tensor x = f.input(1, 64);
        for (int layer = 0; layer < 7; ++layer) x = matmul(host_weight(f, Type::Q8_0, 64, 64), x);
        const Tensor result = f.keep(graph::Copy{}, {x});
        Executor executor(options());
        EXPECT_EQ(failure_of(f, executor, 3 * check::tolerance::matmul), "");
        compiler::Program program(f.graph);
        for (int run = 0; run < 20; ++run) {
            executor.run(program);
            results.push_back(f.read(result));
        }
        const compiler::Plan plan = compiler::make_plan(f.graph, options());
        EXPECT_EQ(plan.segments.front().steps.front().starts, (std::vector{0, 1, 2}));
    }
    EXPECT_EQ(std::ranges::count(results, results.front()), 60);
}

TEST_F(Streaming, AWeightPastTheBindingLimitTravelsInParts) {
    Capabilities small = gpu->info().capabilities;
    small.max_binding = 16384;
    gpu = std::make_unique<FaultyDevice>(open_device("vulkan"), Faults{.capabilities = small, .late_uploads = true});
    Fixture f(*gpu);
    const Tensor x = f.input(1, 256);
    f.keep(graph::Matmul{}, {host_weight(f, Type::Q4_K, 300, 256), x});
    f.keep(graph::ExpertMatmul{},
           {host_weight(f, Type::Q4_K, 32, 256, 7), x, f.resident(Type::I32, 1, 4, std::vector{6, 0, 2, 3})});
    Executor executor(options());
    EXPECT_EQ(failure_of(f, executor, check::tolerance::matmul), "");
    EXPECT_GE(compiler::make_plan(f.graph, options()).streamed.size(), 6U);
}

TEST_F(Streaming, DenseWeightsAndExpertsMoveToTheGpuAtTheirOwnRows) {
    const auto streamed = [&](int rows, int experts) {
        Fixture f(*gpu);
        const Tensor weight = host_weight(f, Type::Q8_0, 32, 64, experts);
        const Tensor x = f.input(rows, 64);
        if (experts == 1)
            f.keep(graph::Matmul{}, {weight, x});
        else
            f.keep(graph::ExpertMatmul{}, {weight, x, f.resident(Type::I32, rows, 1, std::vector(rows, 0))});
        const compiler::Options limits{.stream_through = gpu.get(), .stream_rows = {.dense = 20, .expert = 3}};
        return !compiler::make_plan(f.graph, limits).streamed.empty();
    };
    EXPECT_FALSE(streamed(19, 1));
    EXPECT_TRUE(streamed(20, 1));
    // Half of the experts are taken to be in use.
    EXPECT_FALSE(streamed(11, 8));
    EXPECT_TRUE(streamed(12, 8));
}

TEST_F(Streaming, TheBreakEvenPointIsMeasuredOnceAndAgainIfItsFileIsDamaged) {
    const std::string folder = cat(testing::TempDir(), "millrace-rates-", getpid());
    // A software driver would take a minute over the real work.
    gpu->faults.edit_commands = [](std::vector<Command>& commands) { commands.clear(); };
    const auto submissions_for = [&](compiler::BreakEven& rows) {
        gpu->counts.submissions = 0;
        rows = compiler::find_break_even(*cpu, *gpu, folder);
        return gpu->counts.submissions;
    };
    compiler::BreakEven measured;
    compiler::BreakEven kept;
    EXPECT_GT(submissions_for(measured), 0);
    EXPECT_EQ(submissions_for(kept), 0);
    EXPECT_EQ(std::pair(kept.dense, kept.expert), std::pair(measured.dense, measured.expert));

    const std::filesystem::path file = *std::filesystem::directory_iterator(folder);
    std::filesystem::resize_file(file, std::filesystem::file_size(file) - 2);
    EXPECT_GT(submissions_for(kept), 0);
    std::filesystem::remove_all(folder);
}

TEST_F(Streaming, AttentionFollowsTheWeightsAndWritesTheCpusCache) {
    Fixture f(*gpu);
    f.move_to(*cpu);
    const check::Batch batch(f, {{{70, 2}, {0, 1}}});
    const Tensor keys = pinned(f, batch.cache(1, 32, 0, false));
    const Tensor values = pinned(f, batch.cache(1, 32, 0, false));
    const Tensor x = f.input(3, 32);
    const Tensor queries = matmul(host_weight(f, Type::Q8_0, 64, 32), x);
    for (const Tensor& cache : {keys, values})
        f.graph.add(graph::CacheWrite{32}, {x, batch.row_info, batch.pages}, {cache});
    f.keep(graph::Attention{2, 1, 32, 32, 0.2F}, {queries, keys, values, batch.row_info, batch.pages});
    Executor executor(options());
    EXPECT_EQ(failure_of(f, executor, check::tolerance::matmul), "");
    for (const compiler::Segment& segment : compiler::make_plan(f.graph, options()).segments)
        EXPECT_EQ(segment.device, gpu.get());
}

TEST_F(Streaming, TheGpuRunsASharedExpertWhileTheCpuRunsTheOthers) {
    Fixture f(*gpu);
    const Tensor x = rms_norm(f.input(1, 64), {}, 1e-5F);
    const Tensor shared = matmul(f.weight(Type::Q8_0, 64, 64), x);
    const Tensor hidden = silu(matmul(host_weight(f, Type::Q8_0, 64, 64), x));
    f.keep(add, {matmul(host_weight(f, Type::Q8_0, 64, 64), hidden), shared});
    Executor executor({.poison = true});
    EXPECT_EQ(failure_of(f, executor, check::tolerance::matmul), "");
    const compiler::Plan plan = compiler::make_plan(f.graph, {});
    ASSERT_EQ(plan.segments.size(), 4U);
    EXPECT_TRUE(plan.segments[1].meanwhile);
    EXPECT_EQ(plan.segments[2].nodes.size(), 3U) << "the activation stays with the weights";
}

TEST_F(Streaming, TheNextLayersExpertsAreForecastFromThisLayersInput) {
    constexpr int experts = 16;
    Fixture f(*gpu);
    const Tensor x = f.input(1, 64);
    std::vector<Tensor> stacks;
    Tensor chosen;
    for (int layer = 0; layer < 2; ++layer) {
        const graph::Routing routing = route(matmul(f.weight(Type::F32, experts, 64), x) + f.input(1, experts), 3);
        stacks.push_back(host_weight(f, Type::Q8_0, 64, 64, experts));
        f.keep(graph::Combine{}, {expert_matmul(stacks.back(), x, routing.ids), routing.weights});
        chosen = f.keep(graph::Copy{}, {routing.ids});
    }
    Executor executor({.poison = true});
    EXPECT_EQ(failure_of(f, executor, check::tolerance::matmul), "");

    // Both routers have the same input, so the guess is exact.
    const compiler::Plan plan = compiler::make_plan(f.graph, {});
    const auto first = std::ranges::find_if(plan.segments, [](const auto& at) { return bool(at.forecast.ids); });
    ASSERT_NE(first, plan.segments.end());
    compiler::Arena arena;
    arena.grow(plan.arena);
    compiler::Pipelines pipelines("", false);
    compiler::Counters counters;
    ThreadPool pool(1);
    const compiler::Recorded recorded = record(plan, arena, pipelines, pool, {}, counters);
    for (const compiler::Submission& submission : recorded.front()) gpu->submit(submission.recording);
    compiler::Transfers().deliver(plan, arena, *first);
    const auto likely = likely_weights(plan, arena, *first);
    ASSERT_EQ(likely.size(), 3U);
    std::array<int32_t, 3> ids{};
    std::memcpy(ids.data(), f.read(chosen).data(), sizeof ids);
    const Range stack = arena.locate(plan, stacks[1].value);
    for (size_t rank = 0; rank < ids.size(); ++rank) {
        EXPECT_EQ(likely[rank].size(), stack.size / experts);
        EXPECT_EQ(likely[rank].data(), stack.buffer->host() + stack.offset + ids[rank] * likely[rank].size());
    }
}

}  // namespace
}  // namespace millrace::test
