#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <ctime>
#include <latch>
#include <thread>

#include "base/error.h"

namespace millrace {
namespace {

TEST(ThreadPool, RunsEachIndexOnce) {
    ThreadPool pool(4);
    for (int round = 0; round < 2000; ++round) {
        std::vector<int> calls(round % 37);
        pool.for_each(calls.size(), [&](int64_t i) { ++calls[i]; });
        ASSERT_EQ(calls, std::vector(calls.size(), 1));
    }
}

TEST(ThreadPool, SleepsWhenIdleAndWakesAllItsThreads) {
    ThreadPool pool(3);
    for (int round = 0; round < 2; ++round) {
        std::latch all_running(3);
        pool.for_each(3, [&](int64_t) { all_running.arrive_and_wait(); });
        const std::clock_t before = std::clock();
        std::this_thread::sleep_for(std::chrono::milliseconds(200));
        EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 100);
    }
}

TEST(ThreadPool, RunsEachIndexOfStripesOnceAndStartsEachThreadOnItsOwn) {
    ThreadPool pool(4);
    for (int round = 0; round < 500; ++round) {
        std::vector<int> calls(round % 7 * 4);
        pool.for_each_in_stripes(round % 7, [&](int64_t i) { ++calls[i]; });
        ASSERT_EQ(calls, std::vector(calls.size(), 1));
    }
    std::array<std::array<std::thread::id, 4>, 2> takers;
    for (auto& taker : takers) {
        std::latch all_running(4);
        pool.for_each_in_stripes(1, [&](int64_t i) {
            taker[i] = std::this_thread::get_id();
            all_running.arrive_and_wait();
        });
    }
    EXPECT_EQ(takers[0], takers[1]);
}

TEST(ThreadPool, AnIdleLoopRunsUnattendedAndGivesWayToTheNextLoop) {
    ThreadPool pool(3);
    for (int round = 0; round < 50; ++round) {
        std::atomic<int64_t> done = 0;
        pool.while_idle(INT64_MAX / 4, [&](int64_t) { ++done; });
        while (done < 10) std::this_thread::yield();
        std::vector<int> calls(20);
        pool.for_each(calls.size(), [&](int64_t i) { ++calls[i]; });
        ASSERT_EQ(calls, std::vector(calls.size(), 1));
        const int64_t at_end = done;
        std::this_thread::sleep_for(std::chrono::microseconds(200));
        ASSERT_EQ(done, at_end);
    }
}

TEST(ThreadPool, PassesOnAnExceptionAndGoesOnWorking) {
    ThreadPool pool(3);
    EXPECT_THROW(pool.for_each(100, [](int64_t i) { require<UsageError>(i < 50, "too large"); }), UsageError);
    std::atomic<int> calls = 0;
    pool.for_each(100, [&](int64_t) { ++calls; });
    EXPECT_EQ(calls, 100);
}

TEST(ThreadPool, TakesLoopsFromInsideATaskAndFromSeveralThreads) {
    ThreadPool pool(3);
    std::atomic<int> calls = 0;
    const auto work = [&] {
        for (int round = 0; round < 200; ++round) {
            pool.for_each(5, [&](int64_t) { pool.for_each(3, [&](int64_t) { ++calls; }); });
        }
    };
    std::thread other(work);
    work();
    other.join();
    EXPECT_EQ(calls, 2 * 200 * 5 * 3);
}

TEST(ThreadPool, RefusesAnAbsurdSize) {
    EXPECT_THROW(ThreadPool(-1), UsageError);
    EXPECT_THROW(ThreadPool(1025), UsageError);
    EXPECT_EQ(ThreadPool().size(), default_threads());
}

}  // namespace
}  // namespace millrace
