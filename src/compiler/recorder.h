#pragma once

#include <stop_token>

#include "compiler/memory.h"
#include "compiler/pipelines.h"

namespace millrace::compiler {

struct Submission {
    struct Part {
        const Task* step;
        double fraction;  ///< of its work
    };

    std::shared_ptr<Recording> recording;
    std::vector<Part> parts;  ///< for each command
};

/// For each segment, its submissions.
using Recorded = std::vector<std::vector<Submission>>;

/// Binds the plan to the arena as it is now, compiles the kernels that are new, and records the commands.
Recorded record(const Plan& plan, const Arena& arena, Pipelines& pipelines, ThreadPool& pool, const Options& options,
                Counters& counters);

/// Only compiles them, on any thread.
void compile_kernels(const Plan& plan, const Arena& arena, Pipelines& pipelines, ThreadPool& pool,
                     const std::stop_token& stop);

inline bool is_timed(const Options& options) { return options.profile || !options.trace.empty(); }

}  // namespace millrace::compiler
