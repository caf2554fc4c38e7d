#include "mixer.h"

#include <gtest/gtest.h>

#include <random>

#include "base/numbers.h"
#include "lang/kernel.h"

namespace millrace::test {

void Mix::apply(const uint32_t* source, uint32_t* target) const {
    for (uint32_t i = 0; i < count; ++i) {
        uint32_t word = source[from + i];
        for (uint32_t round = 0; round < rounds; ++round) word = (word ^ (word >> 15)) * 2654435761U + seed;
        target[to + i] = target[to + i] * 3 + word;
    }
}

Source mix_source(const DeviceInfo& device) {
    using namespace lang;
    const Signature signature{
        .name = "mix", .threads = Mix::threads, .binding_of = {0, 1}, .writable = {false, true}, .arguments = 3};
    return print(device.dialect, device.capabilities, signature, [](Kernel& k) {
        const lang::Words source = k.operand(0, "source");
        const lang::Words target = k.operand(1, "target");
        const U32 i = k.group_id() * Mix::threads + k.thread();
        k.leave_if(i >= k.argument(0));
        Var<U32> word("word", source.load(i));
        k.loop("round", 0, k.argument(2), 1,
               [&](U32 /*round*/) { word = (word.get() ^ (word.get() >> 15)) * 2654435761U + k.argument(1); });
        target.store(i, target.load(i) * 3 + word.get());
    });
}

Mixer::Mixer(Device& device) {
    if (device.info().dialect != Dialect::Host) pipeline_ = device.compile(mix_source(device.info()));
}

Command Mixer::command(const Range& source, const Range& target, const Mix& mix) const {
    Command command{.pipeline = pipeline_,
                    .bindings = {source, target},
                    .arguments = {mix.from, mix.to, mix.count, mix.seed, mix.rounds},
                    .groups_x = divide_up(mix.count, Mix::threads)};
    if (pipeline_) return command;
    const auto words_of = [](const Range& range) {
        return reinterpret_cast<uint32_t*>(range.buffer->host() + range.offset);
    };
    command.host = [mix, from = words_of(source), to = words_of(target)] { mix.apply(from, to); };
    return command;
}

Words random_words(size_t count, uint32_t seed) {
    Words words(count);
    uint32_t state = std::mt19937(seed)();
    for (uint32_t& word : words) word = state = state * 1664525 + 1013904223;
    return words;
}

Range upload(Device& device, const Words& words) {
    Range range{device.allocate(words.size() * 4), 0, words.size() * 4};
    device.write(range, words.data());
    return range;
}

Words download(Device& device, const Range& range) {
    Words words(range.size / 4);
    device.read(range, words.data());
    device.synchronize();
    return words;
}

void expect_a_mix_works(Device& device, const Mixer& mixer) {
    const Words words = random_words(Mix::threads, 1);
    Words expected(Mix::threads);
    const Range target = upload(device, expected);
    device.submit(device.record({mixer.command(upload(device, words), target, {})}, false));
    Mix().apply(words.data(), expected.data());
    EXPECT_EQ(download(device, target), expected);
}

void expect_it_works(Device& device) { expect_a_mix_works(device, Mixer(device)); }

}  // namespace millrace::test
