// Stages that wait for each other on counters.

#include "support/chaining.h"

#include "base/error.h"
#include "common.h"
#include "compiler/plan.h"
#include "lang/kernel.h"

namespace millrace::test {
namespace {

class Chaining : public testing::Test {
protected:
    void SetUp() override {
        if (!have_backend("vulkan")) return;
        const std::shared_ptr<Device> real = open_device("vulkan");
        if (!real->info().capabilities.matrix) GTEST_SKIP() << "this driver may lack Vulkan's memory model";
        device = std::make_unique<FaultyDevice>(real, chaining(*real));
    }

    std::vector<compiler::Task> steps_of(const check::Case& which, const compiler::Options& options = {}) const {
        Fixture f(*device);
        which.build(f);
        return compiler::make_plan(f.graph, options).segments.front().steps;
    }

    std::unique_ptr<FaultyDevice> device;
};

TEST_F(Chaining, OnlyTheStageThatClearsTheCountersIsFollowedByABarrier) {
    int barriers = 0;
    device->faults.edit_commands = [&](std::vector<Command>& commands) {
        barriers += std::ranges::count_if(commands.begin() + 1, commands.end(), &Command::barrier);
        add_barriers(commands);
    };
    Executor executor({.poison = true});
    EXPECT_EQ(check::run_case(check::chain_case(256), *device, executor).failure, "");
    EXPECT_EQ(barriers, 1);
}

TEST_F(Chaining, EveryKindOfKernelGivesTheSameBitsInAChain) {
    check::Cases cases{check::feed_forward_case(Type::Q4_K, 256, 256, 2), check::experts_case(Type::Q8_0, 64, 5, 2, 1),
                       check::attention_case("decoding", {4, 2, 64}, {{{100, 1}}})};
    check::add_recurrent_cases(cases);
    const Capabilities all = device->info().capabilities;
    for (const check::Case& which : cases) {
        std::vector<std::vector<std::byte>> results;
        for (const bool chains : {true, false}) {
            device->refine(without(all, {.chain = !chains}));
            Fixture f(*device);
            add_chain(f, f.input(1, 64));
            which.build(f);
            Executor executor({.poison = true});
            EXPECT_EQ(failure_of(f, executor, which.tolerance), "") << which.name;
            results.push_back(f.read(f.graph.nodes().back().outputs.front()));
        }
        EXPECT_TRUE(results[0] == results[1]) << which.name;
    }
}

TEST_F(Chaining, LongStagesAndTimedRunsKeepTheirBarriers) {
    const auto is_chained = [](const std::vector<compiler::Task>& steps) {
        return std::ranges::any_of(steps, &compiler::Task::chained);
    };
    EXPECT_TRUE(is_chained(steps_of(check::chain_case(256))));
    EXPECT_FALSE(is_chained(steps_of(check::chain_case(256), {.profile = true})));
    EXPECT_FALSE(is_chained(steps_of(check::chain_case(4096))));
}

TEST_F(Chaining, ADeterministicRunIsChainedAndLeavesTheDriverNoChoiceOfRounding) {
    const auto steps = steps_of(check::chain_case(256), {.deterministic = true});
    EXPECT_TRUE(std::ranges::any_of(steps, &compiler::Task::chained));
    for (const compiler::Task& step : steps) EXPECT_TRUE(step.launch.precise || step.nodes.empty()) << step.launch.name;
    const auto words_of = [&](bool precise) {
        const lang::Signature signature{.threads = 64, .binding_of = {0}, .writable = {true}, .precise = precise};
        const auto build = [](lang::Kernel& k) {
            const lang::Words x = k.operand(0, "x");
            x.store(k.thread() * 4 + 3, x.load_float(0) * x.load_float(1) + x.load_float(2));
        };
        return lang::print(Dialect::SpirV, device->info().capabilities, signature, build).text.size() / 4;
    };
    EXPECT_EQ(words_of(true) - words_of(false), 2 * 3) << "a decoration of three words for each operation on floats";
}

TEST_F(Chaining, AKernelThatUsesAnUnsettledOperandBeforeItsWaitIsRefused) {
    const auto print = [&](bool settled, bool writes) {
        const lang::Signature signature{.threads = 64, .binding_of = {0}, .writable = {true}, .settled = {settled}};
        lang::print(Dialect::SpirV, device->info().capabilities, signature, [&](lang::Kernel& k) {
            const lang::Words words = k.operand(0, "words");
            const lang::U32 early = words.load(0);
            if (writes) words.store(2, early);
            k.buffer_barrier();
            words.store(1, early);
        });
    };
    EXPECT_NO_THROW(print(true, false));
    EXPECT_THROW(print(false, false), Error);
    EXPECT_THROW(print(true, true), Error);
}

TEST_F(Chaining, AWaitThatNothingEndsLosesTheDeviceAndDeliversNoResult) {
    device->faults.edit_commands = [](std::vector<Command>& commands) {
        commands.erase(commands.begin() + 4);
        add_barriers(commands);
    };
    Executor executor;
    try {
        check::run_case(check::chain_case(64), *device, executor);
        ADD_FAILURE() << "the result was read";
    } catch (const DeviceLost& loss) {
        EXPECT_TRUE(std::string_view(loss.what()).contains("--disable chain")) << loss.what();
    }
}

}  // namespace
}  // namespace millrace::test
