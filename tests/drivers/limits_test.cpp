// What every back end does at and past its limits, and with its kernel cache.

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/os.h"
#include "lang/kernel.h"
#include "mixer.h"
#include "scratch_cache.h"
#include "support/devices.h"
#include "support/faulty_device.h"

namespace millrace::test {
namespace {

using Memory = DeviceTest;
using Dispatch = DeviceTest;

TEST_P(Memory, TheDeviceDescribesItself) {
    const DeviceInfo& info = device->info();
    EXPECT_TRUE(info.name.starts_with(GetParam()));
    EXPECT_FALSE(info.description.empty() || info.driver.empty() || info.identity.empty());
    EXPECT_GT(info.free_memory, 0U);
    EXPECT_LE(info.free_memory, info.total_memory);
    const Capabilities& limits = info.capabilities;
    EXPECT_LE(limits.max_binding, limits.max_buffer);
    EXPECT_GE(limits.binding_alignment, 16U);
    EXPECT_TRUE(!limits.matrix || (limits.f16 && limits.subgroup > 0));
}

TEST_P(Memory, AnAllocationThatCannotBeMetIsOutOfMemoryAndHarmsNothing) {
    EXPECT_THROW(device->allocate(device->info().capabilities.max_buffer + 4), OutOfMemory);
    EXPECT_THROW(device->allocate(SIZE_MAX - 3), OutOfMemory);
    expect_it_works(*device);
}

TEST_P(Memory, RangesOutsideTheirBufferAreRefused) {
    const Words words = random_words(16, 2);
    const Range whole = upload(*device, words);
    Words host(32);
    for (const Range& bad : {Range{whole.buffer, 0, 68}, Range{whole.buffer, 68, 4},
                             Range{whole.buffer, SIZE_MAX - 3, 8}, Range{nullptr, 0, 4}}) {
        EXPECT_THROW(device->write(bad, host.data()), Error);
        EXPECT_THROW(device->read(bad, host.data()), Error);
        EXPECT_THROW(device->copy(bad, {upload(*device, host).buffer, 0, bad.size}), Error);
    }
    EXPECT_THROW(device->copy({whole.buffer, 0, 8}, {whole.buffer, 16, 4}), Error);
    EXPECT_EQ(download(*device, whole), words);
}

TEST_P(Memory, ThousandsOfSmallBuffersKeepTheirContents) {
    std::vector<Range> buffers;
    const Words words = random_words(2000, 3);
    for (const uint32_t word : words) buffers.push_back(upload(*device, {word}));
    Words seen(words.size());
    for (size_t i = 0; i < seen.size(); ++i) device->read(buffers[i], &seen[i]);
    device->synchronize();
    EXPECT_EQ(seen, words);
}

TEST_P(Memory, EachAllocationFailingInTurnLeaksNothing) {
    for (int nth = 1; nth <= 2; ++nth) {
        FaultyDevice faulty(device, {.failing_allocation = nth, .poison = true});
        EXPECT_THROW(expect_it_works(faulty), OutOfMemory);
        expect_it_works(faulty);
        EXPECT_EQ(faulty.held_bytes(), 0U);
    }
}

TEST_P(Memory, ALostDeviceStaysLostAndCanBeOpenedAgain) {
    {
        FaultyDevice faulty(std::move(device), {.losing_submission = 2});
        expect_it_works(faulty);
        EXPECT_THROW(expect_it_works(faulty), DeviceLost);
        EXPECT_THROW(faulty.allocate(4), DeviceLost);
    }
    expect_it_works(*open_device(GetParam()));
}

TEST_P(Dispatch, ABindingMayStartAtAnyAlignedOffset) {
    const Capabilities& limits = device->info().capabilities;
    const size_t offset = limits.whole_bindings ? 0 : 3 * limits.binding_alignment;
    const Words words = random_words(offset / 4 + Mix::threads, 4);
    Words expected(words.size());
    const Range source = upload(*device, words);
    const Range target = upload(*device, expected);
    const size_t size = Mix::threads * 4;
    device->submit(device->record(
        {Mixer(*device).command({source.buffer, offset, size}, {target.buffer, offset, size}, {})}, false));
    Mix().apply(&words[offset / 4], &expected[offset / 4]);
    EXPECT_EQ(download(*device, target), expected);
}

TEST_P(Dispatch, AKernelMayUseAllTheThreadsAndWorkgroupMemoryThatAreStated) {
    using namespace lang;
    const DeviceInfo& info = device->info();
    const uint32_t threads = std::bit_floor<uint32_t>(info.capabilities.max_threads);
    const int words = (info.capabilities.shared_bytes - Kernel::reduction_bytes) / 4;
    const Signature signature{
        .name = "widest", .threads = static_cast<int>(threads), .binding_of = {0}, .writable = {true}};
    const Source source = print(info.dialect, info.capabilities, signature, [&](Kernel& k) {
        const lang::Words shared = k.shared("numbers", words);
        shared.store(words - 1 - k.thread(), to_float(k.thread()));
        k.barrier();
        const F32 opposite = shared.load_float(words - threads + k.thread());
        k.operand(0, "sums").store(k.thread(), opposite + k.lane_sum(opposite, 64));
    });
    const Range sums = upload(*device, test::Words(threads));
    device->submit(
        device->record({{.pipeline = device->compile(source), .bindings = {sums}, .arguments = {0}}}, false));
    const test::Words seen = download(*device, sums);
    for (uint32_t thread = 0; thread < threads; ++thread) {
        const uint32_t opposite = threads - 1 - thread;
        const uint32_t run = opposite / 64;
        ASSERT_EQ(std::bit_cast<float>(seen[thread]), opposite + run * 64 * 64 + 63 * 32) << "thread " << thread;
    }
}

TEST_P(Dispatch, ABreachOfTheLimitsIsAnErrorAndHarmsNothing) {
    const Capabilities& limits = device->info().capabilities;
    const Mixer mixer(*device);
    const Command good = mixer.command(upload(*device, Words(256)), upload(*device, Words(256)), {});
    const std::vector<std::function<void(Command&)>> breaches{
        [&](Command& command) { command.groups_x = limits.max_groups + 1; },
        [&](Command& command) { command.groups_y = limits.max_groups + 1; },
        [](Command& command) { command.bindings[0] = {command.bindings[0].buffer, 4, 256}; },
        [](Command& command) { command.bindings[1].size += 4; },
        [](Command& command) { command.bindings.pop_back(); },
        [](Command& command) { command.arguments.push_back(0); },
    };
    for (size_t i = 0; i < breaches.size(); ++i) {
        Command command = good;
        breaches[i](command);
        EXPECT_THROW(device->record({command}, false), Error) << i;
    }
    Source source = mix_source(device->info());
    source.threads = limits.max_threads + 1;
    EXPECT_THROW(device->compile(source), Error);
    expect_a_mix_works(*device, mixer);
}

TEST_P(Dispatch, OneBufferBoundForReadingAndWritingWorksOrIsRefused) {
    Words words = random_words(2 * Mix::threads, 5);
    const Range buffer = upload(*device, words);
    const Mix mix{.to = Mix::threads};
    const Command command = Mixer(*device).command(buffer, buffer, mix);
    if (device->info().capabilities.exclusive_writes) {
        EXPECT_THROW(device->record({command}, false), Error);
    } else {
        device->submit(device->record({command}, false));
        mix.apply(words.data(), words.data());
    }
    EXPECT_EQ(download(*device, buffer), words);
}

TEST_P(Dispatch, AKernelThatDoesNotCompileIsNamed) {
    Source source = mix_source(device->info());
    source.name = "misprinted";
    source.text += "\n} nonsense";
    try {
        device->compile(source);
        FAIL();
    } catch (const Error& error) {
        EXPECT_TRUE(std::string_view(error.what()).contains("misprinted")) << error.what();
    }
    expect_it_works(*device);
}

TEST_P(Dispatch, ThreadsCompileWhileTheStreamRuns) {
    const ScratchCache cache;
    std::vector<std::optional<Mixer>> mixers(3);
    const Mixer first(*device);
    cache.clear();
    {
        std::vector<std::jthread> threads;
        threads.reserve(mixers.size());
        for (auto& mixer : mixers) threads.emplace_back([&] { mixer.emplace(*device); });
        expect_a_mix_works(*device, first);
    }
    for (const auto& mixer : mixers) expect_a_mix_works(*device, *mixer);
}

TEST_P(Dispatch, ADamagedOrUnwritableKernelCacheIsRebuiltOrBypassed) {
    const ScratchCache cache;
    expect_it_works(*device);
    for (const std::string& path : cache.entries()) {
        std::string bytes = os::read_file(path);
        std::ranges::fill(bytes.end() - 40, bytes.end(), '\x7f');
        os::write_atomically(path, bytes);
    }
    expect_it_works(*open_device(GetParam()));
    cache.obstruct();
    expect_it_works(*open_device(GetParam()));
}

TEST_P(Dispatch, DisabledCapabilitiesAreGone) {
    const Capabilities left = open_device(GetParam(), parse_disabled("dot,subgroup,f16"))->info().capabilities;
    EXPECT_FALSE(left.dot || left.f16 || left.subgroup > 0 || left.matrix);
}

INSTANTIATE_TEST_SUITE_P(, Memory, testing::ValuesIn(every_backend()), backend_name);
INSTANTIATE_TEST_SUITE_P(, Dispatch, testing::ValuesIn(gpu_backends()), backend_name);

}  // namespace
}  // namespace millrace::test
