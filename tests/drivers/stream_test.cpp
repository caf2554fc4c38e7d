// What device.h promises of the stream, on every back end.

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <numeric>
#include <random>

#include "base/error.h"
#include "mixer.h"
#include "support/devices.h"
#include "support/faulty_device.h"

namespace millrace::test {
namespace {

using Stream = DeviceTest;

Range part(const Range& whole, size_t first, size_t count) { return {whole.buffer, first * 4, count * 4}; }

/// Makes random calls, and keeps on the host what they must come to.
class RandomRun {
public:
    RandomRun(Device& device, uint32_t seed) : device_(device), mixer_(device), random_(seed) {
        for (size_t i = 0; i < buffers_.size(); ++i) {
            model_[i] = random_words(length, random_());
            buffers_[i] = upload(device, model_[i]);
        }
    }

    /// Returns all that was read.
    std::deque<Words> run(int calls) {
        for (int call = 0; call < calls; ++call) step();
        for (size_t i = 0; i < buffers_.size(); ++i) read(i, 0, length);
        wait({device_.signal(), seen_.size()});
        return seen_;
    }

private:
    static constexpr uint32_t length = 12000;

    struct Step {
        size_t source;
        size_t target;
        Mix mix;
    };

    struct Recorded {
        std::shared_ptr<Recording> recording;
        std::vector<Step> steps;
    };

    struct Mark {
        Event event;
        size_t reads;
    };

    uint32_t below(size_t bound) { return random_() % bound; }
    // Drivers treat small and large transfers differently.
    uint32_t some_count() { return 1 + below(below(2) == 0 ? 100 : length / 2); }
    // Mostly near the start, so that ranges meet.
    uint32_t some_start(uint32_t count) { return below(below(3) > 0 ? 100 : length - count); }

    void step() {
        const uint32_t count = some_count();
        switch (below(10)) {
            case 0:
            case 1: write(below(3), some_start(count), count); break;
            case 2:
            case 3: read(below(3), some_start(count), count); break;
            case 4: copy(count); break;
            case 5: record(); break;
            case 6:
            case 7: submit(); break;
            case 8: marks_.push_back({device_.signal(), seen_.size()}); break;
            default:
                if (!marks_.empty()) wait(marks_[below(marks_.size())]);
        }
    }

    void write(size_t buffer, uint32_t first, uint32_t count) {
        Words words = random_words(count, random_());
        std::ranges::copy(words, model_[buffer].begin() + first);
        device_.write(part(buffers_[buffer], first, count), words.data());
        std::ranges::fill(words, 0);
    }

    void read(size_t buffer, uint32_t first, uint32_t count) {
        expected_.emplace_back(model_[buffer].begin() + first, model_[buffer].begin() + first + count);
        device_.read(part(buffers_[buffer], first, count), seen_.emplace_back(count).data());
    }

    void copy(uint32_t count) {
        const size_t source = below(3);
        const size_t target = below(3);
        const uint32_t from = source == target ? length - count : some_start(count);
        const uint32_t to = source == target ? below(length - 2 * count + 1) : some_start(count);
        std::copy_n(model_[source].begin() + from, count, model_[target].begin() + to);
        device_.copy(part(buffers_[source], from, count), part(buffers_[target], to, count));
    }

    void record() {
        Recorded recorded;
        std::vector<Command> commands;
        for (uint32_t left = 1 + below(3); left > 0; --left) {
            const size_t source = below(3);
            const size_t target = (source + 1 + below(2)) % 3;
            const uint32_t count = some_count();
            const Mix mix{some_start(count), some_start(count), count, below(1000)};
            recorded.steps.push_back({source, target, mix});
            commands.push_back(mixer_.command(buffers_[source], buffers_[target], mix));
        }
        recorded.recording = device_.record(std::move(commands), below(4) == 0);
        recorded_[below(recorded_.size())] = std::move(recorded);  // drops one that may be in flight
    }

    void submit() {
        const Recorded& recorded = recorded_[below(recorded_.size())];
        if (!recorded.recording) return;
        for (const Step& step : recorded.steps) step.mix.apply(model_[step.source].data(), model_[step.target].data());
        device_.submit(recorded.recording);
    }

    void wait(const Mark& mark) {
        device_.wait(mark.event);
        EXPECT_TRUE(device_.finished(mark.event));
        for (; checked_ < mark.reads; ++checked_) {
            EXPECT_TRUE(seen_[checked_] == expected_[checked_]) << "read " << checked_;
        }
    }

    Device& device_;
    Mixer mixer_;
    std::mt19937 random_;
    std::array<Range, 3> buffers_;
    std::array<Words, 3> model_;
    std::array<Recorded, 3> recorded_;
    std::vector<Mark> marks_;
    std::deque<Words> seen_;
    std::deque<Words> expected_;
    size_t checked_ = 0;
};

TEST_P(Stream, RandomCallsMatchARunThatWaitsAfterEach) {
    FaultyDevice waiting(device, {.always_wait = true});
    for (uint32_t seed = 1; seed <= 3; ++seed) {
        SCOPED_TRACE(seed);
        const std::deque<Words> asynchronous = RandomRun(*device, seed).run(200);
        EXPECT_TRUE(asynchronous == RandomRun(waiting, seed).run(200));
    }
}

TEST_P(Stream, AnUploadIsSeenByTheNextSubmissionTimedOrNot) {
    constexpr uint32_t length = 3 << 20;  // of several staging blocks
    const Mix tail{.from = length - Mix::threads};
    const Mixer mixer(*device);
    for (const bool timed : {false, true}) {
        const Range source{device->allocate(length * 4), 0, length * 4};
        Words expected(Mix::threads);
        const Range target = upload(*device, expected);
        const auto recording = device->record({mixer.command(source, target, tail)}, timed);
        Words words = random_words(length, timed ? 1 : 2);
        tail.apply(words.data(), expected.data());
        device->write(source, words.data());
        words.back() = 0;
        device->submit(recording);
        EXPECT_EQ(download(*device, target), expected) << "timed " << timed;
    }
}

TEST_P(Stream, TransfersLargerThanAnyStagingArriveWhole) {
    const Words words = random_words((10 << 20) + 3, 5);
    EXPECT_TRUE(download(*device, upload(*device, words)) == words);
}

TEST_P(Stream, ManySmallTransfersBetweenTwoSignalsAllArrive) {
    const Words words = random_words(600, 6);
    const Range buffer = upload(*device, Words(words.size()));
    Words seen(words.size());
    for (size_t i = 0; i < words.size(); ++i) device->write(part(buffer, i, 1), &words[i]);
    for (size_t i = 0; i < words.size(); ++i) device->read(part(buffer, i, 1), &seen[i]);
    device->synchronize();
    EXPECT_EQ(seen, words);
}

// This is how tokens are decoded.
TEST_P(Stream, ARecordingIsReplayedWhileInFlightWithTheNextStepQueuedAhead) {
    const Mix mix{.count = 1, .rounds = 1000};
    const Range input = upload(*device, {0});
    const Range state = upload(*device, {0});
    const auto recording = device->record({Mixer(*device).command(input, state, mix)}, false);
    Words seen(40);
    Event previous = device->signal();
    uint32_t expected = 0;
    for (uint32_t step = 0; step < seen.size(); ++step) {
        device->write(input, &step);
        device->submit(recording);
        device->read(state, &seen[step]);
        device->wait(std::exchange(previous, device->signal()));
        if (step > 0) {
            EXPECT_EQ(seen[step - 1], expected) << "step " << step;
        }
        mix.apply(&step, &expected);
    }
    device->wait(previous);
    EXPECT_EQ(seen.back(), expected);
}

TEST_P(Stream, BuffersPipelinesAndRecordingsMayBeDroppedInFlight) {
    const Mix mix{.count = 1024, .rounds = 200};
    Words expected(mix.count);
    const Range target = upload(*device, expected);
    for (uint32_t round = 0; round < 8; ++round) {
        const Words words = random_words(mix.count, round);
        const Range second = upload(*device, Words(mix.count));
        device->copy(upload(*device, words), second);
        device->submit(device->record({Mixer(*device).command(second, target, mix)}, false));
        mix.apply(words.data(), expected.data());
        if (round % 2 == 0) device->signal();
    }
    EXPECT_EQ(download(*device, target), expected);
}

TEST_P(Stream, IndependentCommandsNeedNoBarrier) {
    const Mixer mixer(*device);
    const Words words = random_words(Mix::threads, 7);
    const Range source = upload(*device, words);
    const Range left = upload(*device, Words(Mix::threads));
    const Range right = upload(*device, Words(Mix::threads));
    std::vector commands{mixer.command(source, left, {}), mixer.command(source, right, {}),
                         mixer.command(left, right, {})};
    commands[0].barrier = commands[1].barrier = false;
    device->submit(device->record(commands, false));
    Words once(Mix::threads);
    Mix().apply(words.data(), once.data());
    Words twice = once;
    Mix().apply(once.data(), twice.data());
    EXPECT_EQ(download(*device, right), twice);
}

TEST_P(Stream, EmptyWorkIsNoError) {
    device->synchronize();
    EXPECT_EQ(device->allocate(0)->size(), 0U);
    const Words words = random_words(Mix::threads, 8);
    const Range buffer = upload(*device, words);
    uint32_t word = 0;
    device->write(part(buffer, 0, 0), &word);
    device->read(part(buffer, 0, 0), &word);
    device->copy(part(buffer, 0, 0), part(buffer, 1, 0));
    device->submit(device->record({}, false));
    device->submit(device->record({Mixer(*device).command(upload(*device, words), buffer, {.count = 0})}, false));
    EXPECT_EQ(download(*device, buffer), words);
    EXPECT_EQ(word, 0U);
}

TEST_P(Stream, ADeviceMayBeClosedWithWorkInFlightAndOpenedAgain) {
    const Words words = random_words(4096, 9);
    device->submit(device->record(
        {Mixer(*device).command(upload(*device, words), upload(*device, words), {.count = 4096, .rounds = 1000})},
        false));
    device->signal();
    device.reset();
    device = open_device(GetParam());
    EXPECT_EQ(download(*device, upload(*device, words)), words);
}

template <class Work>
double seconds_for(const Work& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// A recording of a light command and then heavy ones, which keeps the device busy for a twentieth of a second or more.
struct LongWork {
    LongWork(Device& device, bool timed) : mixer(device) {
        const Mix heavy{.count = 512, .rounds = 20000};
        source = upload(device, Words(heavy.count, 1));
        target = upload(device, Words(heavy.count));
        commands = {mixer.command(source, target, {})};
        const auto run = [&] {
            device.submit(recording);
            device.synchronize();
        };
        do {
            commands.resize(commands.size() * 2, mixer.command(source, target, heavy));
            recording = device.record(commands, timed);
            run();  // a driver may compile on first use
        } while (seconds_for(run) < 0.05 && commands.size() < 4096);
    }

    Mixer mixer;
    Range source;
    Range target;
    std::vector<Command> commands;
    std::shared_ptr<Recording> recording;
};

// No data shows whether work is done without a read, which would itself wait. So the clock does: what is left for a
// later read to wait for is next to nothing. A busy machine can stretch that read, so the best of three counts.
bool synchronize_completes(Device& tested, Device& real, const LongWork& work) {
    for (int attempt = 0; attempt < 3; ++attempt) {
        const double until_synchronized = seconds_for([&] {
            tested.submit(work.recording);
            tested.synchronize();
        });
        if (seconds_for([&] { download(real, part(work.target, 0, 1)); }) < until_synchronized / 3) return true;
    }
    return false;
}

TEST_P(Stream, SynchronizeCompletesTheWorkWithoutAReadBack) {
    const LongWork work(*device, false);
    EXPECT_TRUE(synchronize_completes(*device, *device, work));
    if (device->info().kind == DeviceKind::Cpu) return;  // its calls finish before they return
    FaultyDevice idle(device, {.never_wait = true});
    EXPECT_FALSE(synchronize_completes(idle, *device, work));
}

TEST_P(Stream, AWaitDoesNotWaitForLaterWork) {
    const LongWork work(*device, false);
    bool overtook = device->info().kind == DeviceKind::Cpu;
    for (int attempt = 0; attempt < 3 && !overtook; ++attempt) {
        uint32_t word = 0;
        device->read(part(work.source, 0, 1), &word);
        const Event early = device->signal();
        device->submit(work.recording);
        const Event late = device->signal();
        device->wait(early);
        EXPECT_EQ(word, 1U);
        overtook = !device->finished(late);
        device->wait(late);
        EXPECT_TRUE(device->finished(early) && device->finished(late));
    }
    EXPECT_TRUE(overtook);
}

TEST_P(Stream, SignalledWorkFinishesWithoutAWait) {
    const Range buffer = upload(*device, {7});
    device->copy(buffer, upload(*device, {0}));
    const Event event = device->signal();
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    while (!device->finished(event)) ASSERT_TRUE(std::chrono::steady_clock::now() < deadline);
}

TEST_P(Stream, ATimedRecordingAccountsForItsTime) {
    const LongWork work(*device, true);
    const double wall = seconds_for([&] {
        device->submit(work.recording);
        device->synchronize();
    });
    const std::vector<double> seconds = work.recording->seconds();
    ASSERT_EQ(seconds.size(), work.commands.size());
    const double total = std::accumulate(seconds.begin(), seconds.end(), 0.0);
    EXPECT_GE(std::ranges::min(seconds), 0);
    EXPECT_LE(total, wall * 1.05);
    EXPECT_GE(total, wall / 10);
}

INSTANTIATE_TEST_SUITE_P(, Stream, testing::ValuesIn(every_backend()), backend_name);

}  // namespace
}  // namespace millrace::test
