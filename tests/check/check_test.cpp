#include "check/check.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/error.h"
#include "base/os.h"
#include "check/first_use.h"
#include "check/fragment_probe.h"
#include "support/devices.h"
#include "support/faulty_device.h"

namespace millrace::test {
namespace {

void expect_pass(const check::Outcome& outcome) { EXPECT_EQ(outcome.failure, "") << outcome.name; }

using Operators = DeviceTest;
INSTANTIATE_TEST_SUITE_P(, Operators, testing::ValuesIn(every_backend()), backend_name);

TEST_P(Operators, MatchTheReference) { EXPECT_EQ(check::check_operators(*device, {}, expect_pass), 0); }

// The plainest kernels run every case. A weight type's decoder is the same in each mixture of capabilities, and is slow
// to compile here, so the mixtures run one type; the simulator runs them all.
TEST(WithoutCapability, ThePlainestOperatorsMatchTheReference) {
    if (!have_backend("vulkan")) return;
    const Disabled all{.matrix = true, .dot = true, .subgroup = true, .f16 = true};
    EXPECT_EQ(check::check_operators(*open_device("vulkan", all), {}, expect_pass), 0);
}

using WithoutOneCapability = testing::TestWithParam<std::string>;
INSTANTIATE_TEST_SUITE_P(, WithoutOneCapability, testing::Values("matrix", "dot", "subgroup", "f16"), backend_name);

TEST_P(WithoutOneCapability, OperatorsMatchTheReference) {
    if (!have_backend("vulkan")) return;
    const auto device = open_device("vulkan", parse_disabled(GetParam()));
    EXPECT_EQ(check::check_operators(*device, {"Q4_K"}, expect_pass), 0);
}

void drop_last_command(std::vector<Command>& commands) { commands.pop_back(); }

TEST(Check, ReportsEveryFailureAndGoesOn) {
    if (!have_backend("vulkan")) return;
    FaultyDevice device(open_device("vulkan"), {.edit_commands = drop_last_command});
    int cases = 0;
    const int failures = check::check_operators(device, {"get_rows"}, [&](const check::Outcome& outcome) {
        ++cases;
        EXPECT_TRUE(outcome.failure.contains("nan")) << outcome.failure;
    });
    EXPECT_GT(cases, 1);
    EXPECT_EQ(failures, cases);
    EXPECT_THROW(check::check_operators(device, {"no such operator"}, expect_pass), UsageError);
}

TEST(Check, TimesWhatItIsAskedFor) {
    std::vector<check::Timing> timings;
    check::time_operators(*open_device("cpu"), {"norm 1 x"},
                          [&](const check::Timing& timing) { timings.push_back(timing); });
    ASSERT_EQ(timings.size(), 1U);
    EXPECT_GT(timings[0].seconds, 0);
    EXPECT_EQ(timings[0].bytes, 2 * 4096 * 4);
}

class FirstUse : public testing::Test {
protected:
    void SetUp() override {
        os::remove(folder);
        have_backend("vulkan");
    }
    void TearDown() override { os::remove(folder); }

    /// Of a driver that goes wrong wherever `wrong` holds.
    std::shared_ptr<FaultyDevice> open(const std::function<bool(const Capabilities&)>& wrong) const {
        const auto opener = [&](const Disabled& disabled) {
            auto device = std::make_shared<FaultyDevice>(open_device("vulkan", disabled));
            if (wrong(device->info().capabilities)) device->faults.edit_commands = drop_last_command;
            return device;
        };
        return std::static_pointer_cast<FaultyDevice>(check::open_checked(opener, {}, folder));
    }

    /// Whether it ran more than the probe of its fragments, which every opening runs.
    static bool was_checked(const FaultyDevice& device) {
        FaultyDevice probed(open_device("vulkan"));
        check::probe_fragments(probed);
        return device.counts.submissions > probed.counts.submissions;
    }

    std::string folder = testing::TempDir() + "millrace-verdicts-test";
};

TEST_F(FirstUse, AWrongFastPathGivesWayWithANoticeAndIsRemembered) {
    const Capabilities all = registry().find("vulkan0").capabilities;
    if (!all.dot) GTEST_SKIP() << "the device has no dot products to get wrong";
    for (const bool first : {true, false}) {
        const auto device = open([](const Capabilities& has) { return has.dot; });
        EXPECT_FALSE(device->info().capabilities.dot);
        EXPECT_EQ(device->info().capabilities.subgroup, all.subgroup);
        EXPECT_EQ(was_checked(*device), first);
        EXPECT_TRUE(std::ranges::any_of(take_notices(),
                                        [](const std::string& line) { return line.contains("--disable dot"); }));
    }
}

TEST_F(FirstUse, ADamagedOrUnwritableVerdictIsReachedAgain) {
    const auto never = [](const Capabilities&) { return false; };
    open(never);
    os::write_atomically(folder + '/' + os::list_folder(folder).at(0), "junk");
    EXPECT_TRUE(was_checked(*open(never)));
    EXPECT_FALSE(was_checked(*open(never)));
    os::remove(folder);
    os::write_atomically(folder, "a file where the folder should be");
    EXPECT_TRUE(was_checked(*open(never)));
}

TEST_F(FirstUse, AFastPathThatIsSlowerGivesWayAndTheRatesAreStored) {
    const auto is_fast = [](const Capabilities& has) { return has.dot || has.matrix; };
    // Each of the two in turn is the only one that the device has.
    for (const Disabled& others : {Disabled{.matrix = true}, Disabled{.dot = true}}) {
        if (!is_fast(without(registry().find("vulkan0").capabilities, others)))
            GTEST_SKIP() << "the device lacks a fast path to slow down";
        const auto opener = [&](const Disabled&) {
            auto device =
                std::make_shared<FaultyDevice>(open_device("vulkan", others), Faults{.kind = DeviceKind::Integrated});
            // As if it were emulated: the timed matmul, which may be repeated without harm, runs many times over.
            device->faults.edit_commands = [&, has = &device->info().capabilities](std::vector<Command>& commands) {
                // The kernel that tells whether the GPU is busy has one binding, and must stay quick.
                const bool is_matmul = commands.back().bindings.size() > 1;
                if (is_fast(*has) && has->flops > 0 && is_matmul)
                    commands.resize(commands.size() + 40, commands.back());
            };
            return device;
        };
        for (const bool first : {true, false}) {
            const auto opened = [&] { return check::open_checked(opener, {}, folder); };
            auto device = std::static_pointer_cast<FaultyDevice>(opened());
            // The timing is put off while the machine is busy.
            for (int tries = 0; first && device->info().capabilities.flops == 0 && tries < 5; ++tries)
                device = std::static_pointer_cast<FaultyDevice>(opened());
            EXPECT_FALSE(is_fast(device->info().capabilities));
            EXPECT_GT(device->info().capabilities.flops, 0);
            EXPECT_GT(device->info().capabilities.compute_units, 0);
            EXPECT_EQ(was_checked(*device), first);
        }
    }
}

TEST_F(FirstUse, ABusyGpuIsTimedAnotherTime) {
    const auto flops = [&](std::chrono::milliseconds wait) {
        const auto opener = [&](const Disabled&) {
            return std::make_shared<FaultyDevice>(open_device("vulkan", {.matrix = true, .dot = true}),
                                                  Faults{.kind = DeviceKind::Integrated, .wait = wait});
        };
        return check::open_checked(opener, {}, folder)->info().capabilities.flops;
    };
    EXPECT_EQ(flops(std::chrono::milliseconds(5)), 0);
    EXPECT_GT(flops({}), 0);
}

TEST(Check, SeesAClampThatDropsNan) {
    if (!have_backend("webgpu")) return;
    const auto drop_nan = [](Source& source) {
        const std::string pack = "pack2x16float(vec2";
        for (size_t at = 0; (at = source.text.find(pack)) != std::string::npos;)
            source.text.replace(at, pack.size(), "drop(vec2");
        source.text +=
            "fn drop(v: vec2<f32>) -> u32 {\n"
            "    let is_nan = (bitcast<vec2<u32>>(v) << vec2(1u)) > vec2(0xff000000u);\n"
            "    return pack2x16float(select(v, vec2(0.0), is_nan));\n}\n";
    };
    FaultyDevice device(open_device("webgpu"), {.edit_source = drop_nan});
    std::string failure;
    check::check_operators(device, {"NaN through"}, [&](const check::Outcome& outcome) { failure = outcome.failure; });
    EXPECT_TRUE(failure.contains("cache_write")) << failure;
}

TEST_F(FirstUse, ADeviceThatIsAlwaysWrongIsRefused) {
    EXPECT_THROW(open([](const Capabilities&) { return true; }), Error);
}

}  // namespace
}  // namespace millrace::test
