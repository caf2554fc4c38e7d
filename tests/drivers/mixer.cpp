#include "mixer.h"

#include <random>

#include "base/numbers.h"

namespace millrace::test {

void Mix::apply(const uint32_t* source, uint32_t* target) const {
    for (uint32_t i = 0; i < count; ++i) {
        uint32_t word = source[from + i];
        for (uint32_t round = 0; round < rounds; ++round) word = (word ^ (word >> 15)) * 2654435761U + seed;
        target[to + i] = target[to + i] * 3 + word;
    }
}

Source mix_source(const DeviceInfo& device) {
    return {.name = "mix", .text = R"(#version 450
layout(local_size_x=64) in;
layout(binding=0) readonly buffer A { uint a[]; };
layout(binding=1) buffer B { uint b[]; };
layout(push_constant) uniform P { uint from, to, count, seed, rounds; };
void main() { uint i = gl_GlobalInvocationID.x; if (i >= count) return; uint w = a[from+i];
for (uint r = 0; r < rounds; ++r) w = (w ^ (w >> 15)) * 2654435761u + seed; b[to+i] = b[to+i]*3u + w; }
)", .threads = 64, .writable = {false, true}, .arguments = 5};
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

}  // namespace millrace::test
