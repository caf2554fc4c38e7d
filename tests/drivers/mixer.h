#pragma once

#include "device/device.h"

namespace millrace::test {

using Words = std::vector<uint32_t>;

/// Scrambles `count` words of one buffer into another's. The result depends on the old target too, so that a step
/// that is lost, repeated or out of order shows.
struct Mix {
    static constexpr uint32_t threads = 64;

    uint32_t from = 0;
    uint32_t to = 0;
    uint32_t count = threads;
    uint32_t seed = 1;
    uint32_t rounds = 1;

    void apply(const uint32_t* source, uint32_t* target) const;
};

Source mix_source(const DeviceInfo& device);

/// Makes mixes into commands, on a GPU or the CPU.
class Mixer {
public:
    explicit Mixer(Device& device);
    Command command(const Range& source, const Range& target, const Mix& mix) const;

private:
    std::shared_ptr<Pipeline> pipeline_;
};

Words random_words(size_t count, uint32_t seed);
/// A new buffer, with a write of `words` queued.
Range upload(Device& device, const Words& words);
Words download(Device& device, const Range& range);

/// They upload, run and read back, and check the result.
void expect_a_mix_works(Device& device, const Mixer& mixer);
void expect_it_works(Device& device);

}  // namespace millrace::test
