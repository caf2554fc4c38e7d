// The simulator itself: each kind of faulty kernel is caught.

#include <gmock/gmock.h>

#include "base/error.h"
#include "card.h"
#include "lang/kernel.h"

namespace millrace::simulator {
namespace {

using lang::Kernel;
using lang::U32;
using lang::Words;

constexpr int threads = 128;

/// The 128 words that two workgroups of 128 threads leave in their operand.
std::vector<uint32_t> run(const std::function<void(Kernel&, Words)>& build) {
    const Capabilities capabilities{.subgroup = 64};
    const auto card = open_card(capabilities);
    const lang::Signature signature{.name = "probe", .threads = threads, .binding_of = {0}, .writable = {true}};
    const auto pipeline = card->compile(
        lang::print(Dialect::SpirV, capabilities, signature, [&](Kernel& k) { build(k, k.operand(0, "out")); }));
    const Range all{card->allocate(4 * threads), 0, 4 * threads};
    card->submit(card->record({{.pipeline = pipeline, .bindings = {all}, .arguments = {0}, .groups_x = 2}}, false));
    std::vector<uint32_t> words(threads);
    card->read(all, words.data());
    return words;
}

auto throws(const std::string& part) { return testing::ThrowsMessage<Error>(testing::HasSubstr(part)); }

/// Each thread passes its number to the one 64 away.
std::vector<uint32_t> exchange(const std::function<void(Kernel&)>& between) {
    return run([&](Kernel& k, Words out) {
        const Words shared = k.shared("numbers", threads);
        shared.store(k.thread(), k.thread());
        between(k);
        k.when(k.group_id() == 0, [&] { out.store(k.thread(), shared.load(k.thread() ^ 64)); });
    });
}

TEST(Simulator, AnExchangeNeedsABarrierThatAllThreadsReach) {
    EXPECT_EQ(exchange([](Kernel& k) { k.barrier(); })[1], 65U);
    EXPECT_THAT([] { exchange([](Kernel&) {}); }, throws("may not have written"));
    EXPECT_THAT([] { exchange([](Kernel& k) { k.subgroup_barrier(); }); }, throws("may not have written"));
    EXPECT_THAT([] { exchange([](Kernel& k) { k.when(k.thread() < 64, [&] { k.barrier(); }); }); },
                throws("not all threads"));
}

TEST(Simulator, WorkgroupsMayNotShareAWordThatOneWrites) {
    EXPECT_THAT([] { run([](Kernel& k, Words out) { out.store(k.thread(), k.thread()); }); }, throws("also writes"));
    const auto overtakes = [](Kernel& k, Words out) { out.store(k.thread(), out.load(k.thread() ^ 1) + 1); };
    EXPECT_THAT([&] { run(overtakes); }, throws("may not have read"));
}

TEST(Simulator, AWaitOrdersOnlyTheWorkgroupsThatItHasSeen) {
    const auto wait_for = [](uint32_t increments, bool acquires) {
        const auto card = open_card({});
        const Range all{card->allocate(16), 0, 16};
        const auto command = [&](uint32_t groups, const std::function<void(Kernel&, Words)>& build) -> Command {
            const lang::Signature signature{.name = "probe", .threads = 1, .binding_of = {0}, .writable = {true}};
            const auto whole = [&](Kernel& k) { build(k, k.operand(0, "words")); };
            return {false, card->compile(lang::print(Dialect::SpirV, {}, signature, whole)), {all}, {0}, groups};
        };
        const auto produce = [](Kernel& k, Words words) {
            words.store(k.group_id() + 1, k.group_id());
            words.increment(0);
        };
        const auto consume = [&](Kernel& k, Words words) {
            k.loop("poll", 0, 10, 1, [&](U32) { k.break_if(words.load_atomic(0) >= increments); });
            if (acquires) k.acquire();
            k.buffer_barrier();
            words.store(3, words.load(2));
        };
        card->write(all, std::array<uint32_t, 4>{}.data());
        card->submit(card->record({command(2, produce), command(1, consume)}, false));
    };
    EXPECT_NO_THROW(wait_for(2, true));
    EXPECT_THAT([&] { wait_for(1, true); }, throws("may not have written"));
    EXPECT_THAT([&] { wait_for(2, false); }, throws("may not have written"));
}

TEST(Simulator, AnAccessOutOfBoundsIsCaught) {
    EXPECT_THAT([] { run([](Kernel& k, Words out) { out.store(k.thread() + 1, U32(0)); }); },
                throws("word 128 of out"));
}

TEST(Simulator, AShuffleWithALaneThatIsNotRunningIsUndefined) {
    const std::vector<uint32_t> words = run([](Kernel& k, Words out) {
        k.when(k.group_id() == 0 && k.thread() < 3, [&] { out.store(k.thread(), k.lane_sum(1.0F, 2)); });
    });
    EXPECT_EQ(std::bit_cast<float>(words[0]), 2);
    EXPECT_THAT(std::bit_cast<float>(words[2]), testing::IsNan());
}

}  // namespace
}  // namespace millrace::simulator
