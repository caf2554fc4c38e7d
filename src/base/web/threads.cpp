// Threads that need no shared memory, which a page gets only with special HTTP headers. Each is a stack that
// JavaScript Promise Integration suspends while it waits. The linker puts these functions in place of the C library's.
#include <emscripten/em_js.h>
#include <emscripten/emscripten.h>
#include <emscripten/stack.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <memory>

#include "base/web/events.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the toolchain's names
extern "C" void _emscripten_stack_restore(uintptr_t top);

// clang-format off
EM_JS(void, js_prepare, (), {
    const waiting = Module.waiting = new Map();
    Module.wake = (key) => [...waiting.get(key) ?? []].forEach((resume) => resume());
    Module.signalEvent = () => Module.wake(0);
    // A message comes back after the tasks that are pending, without the least delay of a timer.
    Module.turns = new MessageChannel();
    Module.turns.port1.onmessage = () => Module.wake(1);
});
EM_JS(void, js_start, (void* thread), {
    queueMicrotask(() => _millrace_run_thread(thread).catch((error) => Module.onAbort(error)));
});
EM_JS(void, js_wake, (double key), { Module.wake(key); });
EM_JS(void, js_end_turn, (), { Module.turns.port2.postMessage(0); });
EM_ASYNC_JS(void, js_wait, (double key, double milliseconds), {
    const all = Module.waiting.get(key) ?? new Set();
    Module.waiting.set(key, all);
    await new Promise((resolve) => {
        const resume = () => {
            clearTimeout(timer);
            all.delete(resume);
            if (all.size == 0) Module.waiting.delete(key);
            resolve();
        };
        const timer = milliseconds < 0 ? undefined : setTimeout(resume, Math.min(milliseconds, 1e9));
        all.add(resume);
    });
});
// clang-format on

namespace {

constexpr uintptr_t event_key = 0;
constexpr uintptr_t turn_key = 1;
constexpr double forever = -1;

struct alignas(16) Stack {
    std::array<std::byte, 4 << 20> bytes;
};

struct Thread {
    void* (*work)(void*);
    void* argument;
    std::unique_ptr<Stack> stack = std::make_unique_for_overwrite<Stack>();
    bool ended = false;
    bool detached = false;
};

[[gnu::constructor]] void prepare() { js_prepare(); }

Thread* thread_of(pthread_t id) { return reinterpret_cast<Thread*>(id); }  // NOLINT(performance-no-int-to-ptr)
uintptr_t key_of(const void* object) { return reinterpret_cast<uintptr_t>(object); }
void wake(const void* object) { js_wake(static_cast<double>(key_of(object))); }

/// The stack in linear memory is not the browser's to switch, so its pointer is put back here.
[[gnu::noinline]] void wait(uintptr_t key, double milliseconds = forever) {
    const uintptr_t top = emscripten_stack_get_current();
    js_wait(static_cast<double>(key), milliseconds);
    _emscripten_stack_restore(top);
}

double milliseconds_of(const timespec& time) {
    return 1e3 * static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_nsec);
}

/// The first word of a mutex is its kind.
int& state_of(pthread_mutex_t* mutex) { return reinterpret_cast<int*>(mutex)[1]; }
enum : uint8_t { unlocked, locked, wanted };

}  // namespace

void millrace::os::take_turns() {
    js_end_turn();
    wait(turn_key);
}

void millrace::os::await_event() { wait(event_key, 4); }

extern "C" {

/// It has no frame in linear memory, since it leaves the stack on which it was called.
EMSCRIPTEN_KEEPALIVE void millrace_run_thread(void* started) {
    auto* thread = static_cast<Thread*>(started);
    _emscripten_stack_restore(key_of(thread->stack.get() + 1));
    thread->work(thread->argument);
    _emscripten_stack_restore(emscripten_stack_get_base());
    thread->ended = true;
    thread->detached ? delete thread : wake(thread);
}

int __wrap_pthread_create(pthread_t* id, const pthread_attr_t* /*attributes*/, void* (*work)(void*), void* argument) {
    auto* thread = new Thread{work, argument};
    *id = reinterpret_cast<pthread_t>(thread);
    js_start(thread);
    return 0;
}

int __wrap_pthread_join(pthread_t id, void** /*result*/) {
    const std::unique_ptr<Thread> thread(thread_of(id));
    while (!thread->ended) wait(key_of(thread.get()));
    return 0;
}

int __wrap_pthread_detach(pthread_t id) {
    Thread* thread = thread_of(id);
    thread->detached = true;
    if (thread->ended) delete thread;
    return 0;
}

int __wrap_pthread_mutex_trylock(pthread_mutex_t* mutex) {
    if (state_of(mutex) != unlocked) return EBUSY;
    state_of(mutex) = locked;
    return 0;
}

int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
    while (__wrap_pthread_mutex_trylock(mutex) != 0) {
        state_of(mutex) = wanted;
        wait(key_of(mutex));
    }
    return 0;
}

int __wrap_pthread_mutex_unlock(pthread_mutex_t* mutex) {
    if (state_of(mutex) == wanted) wake(mutex);
    state_of(mutex) = unlocked;
    return 0;
}

int __wrap_pthread_cond_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex, const timespec* deadline) {
    const auto left = [&] {
        const std::chrono::duration<double, std::milli> now = std::chrono::system_clock::now().time_since_epoch();
        return std::max(0.0, milliseconds_of(*deadline) - now.count());
    };
    __wrap_pthread_mutex_unlock(mutex);
    wait(key_of(condition), deadline != nullptr ? left() : forever);
    __wrap_pthread_mutex_lock(mutex);
    return deadline != nullptr && left() == 0 ? ETIMEDOUT : 0;
}

int __wrap_pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
    return __wrap_pthread_cond_timedwait(condition, mutex, nullptr);
}

int __wrap_pthread_cond_broadcast(pthread_cond_t* condition) {
    wake(condition);
    return 0;
}

int __wrap_pthread_cond_signal(pthread_cond_t* condition) { return __wrap_pthread_cond_broadcast(condition); }

int __wrap_nanosleep(const timespec* duration, timespec* /*left*/) {
    wait(key_of(duration), milliseconds_of(*duration));
    return 0;
}

int __wrap_sched_yield() {
    millrace::os::await_event();
    return 0;
}

/// The files that are written lie in memory, and the C library's own would suspend without `wait`.
int __wrap_fdatasync(int /*file*/) { return 0; }

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
