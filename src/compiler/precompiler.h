#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "compiler/recorder.h"

namespace millrace::compiler {

/// A thread that compiles the kernels of programs that are expected, while others run.
class Precompiler {
public:
    Precompiler(Pipelines& pipelines, const Options& options);

    /// A program that would need a larger arena is passed over.
    void add(Program program, Arena arena);
    /// Returns once all that were added are compiled.
    void wait();
    bool is_busy();

private:
    void serve(const std::stop_token& stop);

    Pipelines& pipelines_;
    const Options& options_;
    std::mutex mutex_;
    std::condition_variable_any changed_;
    std::deque<std::pair<Program, Arena>> queue_;  ///< the first is being compiled
    std::jthread thread_;
};

}  // namespace millrace::compiler
