#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace millrace {

/// The physical cores that this process may use, within its container's quota.
int default_threads();

/// Threads for parallel loops. Between loops they spin for a fraction of a millisecond, and then sleep.
class ThreadPool {
public:
    /// `threads` counts the caller of `for_each`, which works too. 0 stands for `default_threads()`.
    explicit ThreadPool(int threads = 0);
    ThreadPool(const ThreadPool&) = delete;
    ThreadPool& operator=(const ThreadPool&) = delete;
    ~ThreadPool();

    int size() const;

    /// Keeps the threads spinning for a while longer, since the next loop comes as soon as a GPU has answered.
    void stay_awake();

    /// Calls `task(i)` for each i in [0, count), handing them out in rising order, and returns when all are done. A
    /// task should be worth a microsecond or more. The first exception ends the loop and is thrown again here.
    /// A loop that finds the pool busy, as one inside a task does, runs on its caller alone.
    template <class Task>
    void for_each(int64_t count, const Task& task) {
        run(1, count, &task, call<Task>);
    }

    /// The same for `size() * each` tasks. Thread t takes the `each` from t * each before it helps the others, so a
    /// stripe of tasks mostly runs on the same core from loop to loop.
    template <class Task>
    void for_each_in_stripes(int64_t each, const Task& task) {
        run(size(), each, &task, call<Task>);
    }

    /// Starts such a loop on the other threads, and returns at once. Each takes only its own stripe, and the next loop
    /// ends this one, so any task may never run. Tasks must not throw.
    void while_idle(int64_t each, std::function<void(int64_t)> task);

private:
    struct Shared;
    using Caller = void (*)(const void*, int64_t);

    template <class Task>
    static void call(const void* task, int64_t index) {
        (*static_cast<const Task*>(task))(index);
    }

    void run(int stripes, int64_t each, const void* task, Caller caller);

    std::unique_ptr<Shared> shared_;
};

}  // namespace millrace
