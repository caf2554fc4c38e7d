#include "base/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/host.h"

namespace millrace {
namespace {

constexpr int max_threads = 1024;

/// Longer than the gaps between a step's operators, and far shorter than a step.
constexpr std::chrono::microseconds spin_time{100};
/// Longer than a GPU takes for a layer's attention or for the output head, in decoding.
constexpr std::chrono::microseconds awake_time{2000};

using Clock = std::chrono::steady_clock;

void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#elifdef __aarch64__
    asm volatile("yield");
#endif
}

/// Returns the first value other than `old`.
uint32_t await_change(const std::atomic<uint32_t>& value, uint32_t old,
                      const std::atomic<Clock::time_point>& awake_until) {
    const auto deadline = Clock::now() + spin_time;
    do {
        for (int i = 0; i < 32; ++i) {
            if (const uint32_t now = value.load(); now != old) return now;
            relax();
        }
    } while (Clock::now() < std::max(deadline, awake_until.load()));
    value.wait(old);
    return value.load();
}

}  // namespace

int default_threads() {
    static const int threads = std::clamp(os::usable_cores(), 1, max_threads);
    return threads;
}

/// A loop waits only for the workers that joined it, so one that the system has put aside delays nothing.
struct ThreadPool::Shared {
    struct alignas(cache_line) Counter {
        std::atomic<int64_t> next = 0;
    };

    struct Loop {
        int stripes = 1;
        int64_t each = 0;
        const void* task = nullptr;
        Caller caller = nullptr;
    };

    explicit Shared(int threads) : counters(threads) {}

    alignas(cache_line) std::atomic<uint32_t> epoch = 0;  ///< odd while a loop is open to workers
    alignas(cache_line) std::atomic<uint32_t> joined = 0;
    alignas(cache_line) Loop loop;
    std::vector<Counter> counters;  ///< for each stripe
    std::atomic<bool> busy = false;
    std::atomic<bool> failed = false;
    std::atomic<bool> stopping = false;
    std::atomic<Clock::time_point> awake_until;
    std::exception_ptr failure;
    std::function<void(int64_t)> idle_task;
    std::vector<std::thread> workers;

    ~Shared() {
        stopping = true;
        cancel();
        epoch += 2;
        epoch.notify_all();
        for (std::thread& worker : workers) worker.join();
    }

    /// Only the loop of `while_idle` can still be open.
    void end_idle_loop() {
        if (epoch % 2 == 0) return;
        cancel();
        close();
    }

    void open(const Loop& next) {
        loop = next;
        for (Counter& counter : std::span(counters).first(loop.stripes))
            counter.next.store(0, std::memory_order_relaxed);
        ++epoch;
        epoch.notify_all();
    }

    void cancel() {
        for (Counter& counter : std::span(counters).first(loop.stripes))
            counter.next.store(loop.each, std::memory_order_relaxed);
    }

    void close() {
        ++epoch;
        for (uint32_t left = joined; left != 0;) left = await_change(joined, left, awake_until);
    }

    void drain(int thread) {
        try {
            for (int turn = 0; turn < (loop.task == &idle_task ? 1 : loop.stripes); ++turn) {
                const int stripe = (thread + turn) % loop.stripes;
                std::atomic<int64_t>& next = counters[stripe].next;
                if (turn > 0 && next >= loop.each) continue;
                for (int64_t index = next++; index < loop.each; index = next++)
                    loop.caller(loop.task, stripe * loop.each + index);
            }
        } catch (...) {
            if (!failed.exchange(true)) failure = std::current_exception();
            cancel();
        }
    }

    void serve(int thread) {
        for (uint32_t seen = 0; !stopping;) {
            seen = await_change(epoch, seen, awake_until);
            if (seen % 2 == 0) continue;
            ++joined;
            if (epoch == seen) drain(thread);
            if (--joined == 0) joined.notify_one();
        }
    }
};

ThreadPool::ThreadPool(int threads) {
    require<UsageError>(threads >= 0 && threads <= max_threads, "the thread count must be from 1 to ", max_threads,
                        ", not ", threads);
    if (threads == 0) threads = default_threads();
    shared_ = std::make_unique<Shared>(threads);
    for (int i = 1; i < threads; ++i) shared_->workers.emplace_back(&Shared::serve, shared_.get(), i);
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::size() const { return static_cast<int>(shared_->workers.size()) + 1; }

void ThreadPool::stay_awake() { shared_->awake_until = Clock::now() + awake_time; }

void ThreadPool::while_idle(int64_t each, std::function<void(int64_t)> task) {
    Shared& shared = *shared_;
    if (shared.workers.empty() || shared.busy.exchange(true)) return;
    shared.end_idle_loop();
    shared.idle_task = std::move(task);
    shared.open({size(), each, &shared.idle_task, call<decltype(task)>});
    shared.busy = false;
}

void ThreadPool::run(int stripes, int64_t each, const void* task, Caller caller) {
    Shared& shared = *shared_;
    if (stripes * each <= 1 || shared.workers.empty() || shared.busy.exchange(true)) {
        for (int64_t index = 0; index < stripes * each; ++index) caller(task, index);
        return;
    }
    shared.end_idle_loop();
    shared.open({stripes, each, task, caller});
    shared.drain(0);
    shared.close();

    const std::exception_ptr failure = std::exchange(shared.failure, nullptr);
    shared.failed = false;
    shared.busy = false;
    if (failure) std::rethrow_exception(failure);
}

}  // namespace millrace
