#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/os.h"
#include "common.h"

namespace millrace::test {
namespace {

using Replay = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, Replay, testing::ValuesIn(every_backend()), backend_name);

TEST_P(Replay, EachRunSeesTheUploadBeforeItAndNotTheOneAfter) {
    for (const bool profile : {false, true}) {
        Fixture f(*device);
        const Tensor x = f.input(1, 64);
        const Tensor sum = f.resident(Type::F32, 1, 64, std::vector<float>(64));
        f.graph.add(add, {sum, x}, {sum});
        f.load();
        Executor executor({.profile = profile});
        compiler::Program program(f.graph);
        std::vector<float> upload(64);
        std::vector<std::vector<float>> sums(20, upload);
        for (int step = 0; step < 20; ++step) {
            std::ranges::fill(upload, static_cast<float>(1 << step));
            device->write(compiler::whole(*x.resident()), upload.data());
            executor.run(program);
            device->read(compiler::whole(*sum.resident()), sums[step].data());
        }
        device->synchronize();
        for (int step = 0; step < 20; ++step) EXPECT_EQ(sums[step], std::vector<float>(64, (2 << step) - 1));
    }
}

TEST_P(Replay, GivesTheBitsOfRecordingAfreshAndRecordsOnce) {
    std::vector<std::vector<std::byte>> results;
    for (const bool replay : {true, false}) {
        Fixture f(*device);
        const Tensor x = f.input(2, 64);
        copy_to(add_chain(f, x), x);
        f.load();
        Executor executor({.replay = replay});
        compiler::Program program(f.graph);
        for (int step = 0; step < 10; ++step) executor.run(program);
        executor.run(program);
        results.push_back(f.read(x));
        EXPECT_EQ(executor.counters().plans, 1U);
        EXPECT_EQ(executor.counters().recordings, replay ? 1U : 11U);
    }
    EXPECT_EQ(results[0], results[1]);
}

TEST_P(Replay, AChangedShapeGrowsTheArenaAndTheOldPlanStillWorks) {
    Fixture small(*device);
    add_chain(small, small.input(2, 64));
    Fixture large(*device);
    add_chain(large, large.input(40, 64));
    Executor executor({.poison = true});
    std::array programs{compiler::Program(small.graph), compiler::Program(large.graph)};
    for (const int index : {0, 1, 0, 1}) {
        Fixture& f = index == 0 ? small : large;
        f.load();
        executor.run(programs[index]);
        EXPECT_EQ(check::judge(f, check::tolerance::f32).failure, "");
    }
    EXPECT_EQ(executor.counters().plans, 2U);
    EXPECT_EQ(executor.counters().recordings, 3U);
}

TEST_P(Replay, AReplacedBufferIsRecordedAgain) {
    Fixture f(*device);
    const Tensor result = add_chain(f, f.input(2, 64));
    f.load();
    Executor executor;
    compiler::Program program(f.graph);
    executor.run(program);
    compiler::allocate(*f.graph.values()[result.value].resident);
    f.load();
    executor.run(program);
    EXPECT_EQ(check::judge(f, check::tolerance::f32).failure, "");
    EXPECT_EQ(executor.counters().recordings, 2U);
}

TEST_P(Replay, AProgramOwnsItsPlanAndMayBeDroppedInFlight) {
    std::deque<Fixture> fixtures;
    std::deque<compiler::Program> programs;
    for (uint32_t seed = 0; seed < 3; ++seed) {
        Fixture& f = fixtures.emplace_back(*device, seed);
        add_chain(f, f.input(2, 64));
        f.load();
        programs.emplace_back(f.graph);
    }
    Executor executor;
    for (const int index : {0, 1, 0, 2, 0, 1}) executor.run(programs[index]);
    programs.pop_front();
    programs.pop_front();
    for (const Fixture& f : fixtures) EXPECT_EQ(check::judge(f, check::tolerance::f32).failure, "");
    EXPECT_EQ(executor.counters().plans, 3U);
    EXPECT_EQ(executor.counters().evictions, 2U);
}

using Plans = VulkanTest;

TEST_F(Plans, TheValidationLayerNoticesEachRemovedBarrier) {
    for (const size_t removed : {1, 2}) {
        device->faults.edit_commands = [&](std::vector<Command>& commands) { commands.at(removed).barrier = false; };
        Fixture f(*device);
        add_chain(f, f.input(2, 64));
        Executor executor;
        failure_of(f, executor);
        EXPECT_TRUE(
            std::ranges::any_of(take_notices(), [](const std::string& line) { return line.contains("hazard"); }));
    }
}

TEST_F(Plans, VerifyNamesTheFirstStepThatDiffers) {
    Fixture f(*device);
    add_chain(f, f.input(2, 64));
    Executor sound({.verify = true});
    EXPECT_EQ(failure_of(f, sound), "");

    int recorded = 0;
    device->faults.edit_commands = [&](std::vector<Command>& commands) {
        if (++recorded == 2) commands.front().groups_x = 0;
    };
    Executor faulty({.verify = true, .poison = true});
    try {
        failure_of(f, faulty);
        ADD_FAILURE() << "a step that does nothing passed";
    } catch (const Error& error) {
        EXPECT_TRUE(std::string_view(error.what()).starts_with("step 2 of 3")) << error.what();
    }
}

TEST_F(Plans, ProfileTraceAndDumpShowEachKernel) {
    const std::string folder = testing::TempDir() + "millrace-plans-test";
    os::remove(folder);
    Fixture f(*device);
    add_chain(f, f.input(2, 64));
    Executor executor({.profile = true, .trace = folder + "/trace.json", .dump_kernels = folder + "/kernels"});
    EXPECT_EQ(failure_of(f, executor), "");
    executor.write_trace();
    EXPECT_TRUE(executor.profile().contains("norm")) << executor.profile();
    const std::string trace = os::read_file(folder + "/trace.json");
    EXPECT_EQ(std::ranges::count(trace, 'X'), 3) << trace;
    EXPECT_EQ(os::list_folder(folder + "/kernels").size(), executor.counters().kernels);
    os::remove(folder);
}

TEST_F(Plans, EachAllocationMayFailAndTheNextRunIsRight) {
    for (int failing = 1;; ++failing) {
        Fixture f(*device);
        add_chain(f, f.input(2, 64));
        Executor executor;
        device->faults.failing_allocation = device->counts.allocations + failing;
        try {
            EXPECT_EQ(failure_of(f, executor), "");
            EXPECT_EQ(failing, 4) << "two residents and the arena";
            return;
        } catch (const OutOfMemory&) {
            EXPECT_EQ(failure_of(f, executor), "");
        }
    }
}

TEST_F(Plans, ASubmissionFollowsTheMeasuredRate) {
    const auto submissions_at = [&](double flops) {
        Capabilities measured = device->info().capabilities;
        measured.flops = flops;
        FaultyDevice gpu(open_device("vulkan"), {.capabilities = measured});
        Fixture f(gpu);
        const Tensor x = f.input(1024, 1024);
        for (int copy = 0; copy < 20; ++copy) f.graph.add(graph::Norm{1024, 1}, {x}, {x});
        f.load();
        compiler::Program program(f.graph);
        Executor().prepare(program);
        return gpu.counts.recordings;
    };
    EXPECT_EQ(submissions_at(5e13), 1);
    EXPECT_EQ(submissions_at(1e11), 3);
}

TEST_F(Plans, ALongKernelIsSpreadOverSubmissions) {
    // The table allows 16 million positions, and the plan must be safe for that depth, though these rows are shallow.
    FaultyDevice slow(open_device("vulkan"), {.kind = DeviceKind::Integrated});
    Fixture f(slow);
    const check::Batch batch(f, {{{0, 1}, {70, 1}, {9, 1}, {200, 1}}, 0, 1 << 18});
    f.keep(graph::Attention{8, 2, 64, 64, 0.3F, 0, 0, 1},
           {f.input(4, 512), batch.cache(2, 64, 0, true), batch.cache(2, 64, 0, true), batch.row_info, batch.pages});
    Executor executor;
    EXPECT_EQ(failure_of(f, executor, check::tolerance::attention), "");
    EXPECT_GE(slow.counts.submissions, 3);
}

TEST_F(Plans, ALongKernelIsCutOnlyIntoWholeWaves) {
    Capabilities measured = without(device->info().capabilities, {.matrix = true});
    measured.flops = 1e11;
    measured.compute_units = 50;
    std::vector<uint32_t> groups;
    const auto note = [&](std::vector<Command>& commands) {
        for (const Command& command : commands) groups.push_back(command.groups_x);
    };
    FaultyDevice gpu(open_device("vulkan"), {.capabilities = measured, .edit_commands = note});
    Fixture f(gpu);
    const check::Batch batch(f, {{{0, 250}}, 0, 1 << 11});
    f.keep(graph::Attention{2, 2, 64, 64, 0.3F},
           {f.input(250, 128), batch.cache(2, 64, 0, true), batch.cache(2, 64, 0, true), batch.row_info, batch.pages});
    Executor executor;
    EXPECT_EQ(failure_of(f, executor, check::tolerance::attention), "");
    EXPECT_EQ(groups, (std::vector<uint32_t>{200, 200, 100}));
}

}  // namespace
}  // namespace millrace::test
