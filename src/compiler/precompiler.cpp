#include "compiler/precompiler.h"

namespace millrace::compiler {

Precompiler::Precompiler(Pipelines& pipelines, const Options& options)
    : pipelines_(pipelines), options_(options), thread_([this](const std::stop_token& stop) { serve(stop); }) {}

void Precompiler::add(Program program, Arena arena) {
    const std::scoped_lock lock(mutex_);
    queue_.emplace_back(std::move(program), std::move(arena));
    changed_.notify_all();
}

void Precompiler::wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return queue_.empty(); });
}

bool Precompiler::is_busy() {
    const std::scoped_lock lock(mutex_);
    return !queue_.empty();
}

void Precompiler::serve(const std::stop_token& stop) {
    // Most cores stay free for the steps that run meanwhile.
    ThreadPool pool(std::max(1, default_threads() / 4));
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [this] { return !queue_.empty(); }) && !stop.stop_requested()) {
        const auto& [program, arena] = queue_.front();
        lock.unlock();
        try {
            const Plan plan = make_plan(program.graph(), options_);
            if (arena.holds(plan.arena)) compile_kernels(plan, arena, pipelines_, pool, stop);
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it fails again, aloud, if it is ever run
        }
        lock.lock();
        queue_.pop_front();
        changed_.notify_all();
    }
}

}  // namespace millrace::compiler
