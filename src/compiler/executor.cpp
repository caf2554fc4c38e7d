#include "compiler/executor.h"

#include <algorithm>
#include <optional>

#include "base/os.h"
#include "compiler/footprint.h"
#include "compiler/forecast.h"
#include "compiler/precompiler.h"
#include "compiler/profile.h"
#include "compiler/recorder.h"
#include "compiler/streaming/streamer.h"
#include "compiler/transfers.h"
#include "compiler/verifier.h"
#include "drivers/cpu/cpu.h"
#include "kernels/cpu/kernels.h"

namespace millrace::compiler {

struct RecordedPlan {
    /// A piece of a resident, and the memory that it had when the plan was made.
    struct Anchor {
        const Range* piece;
        Range seen;
    };

    const void* owner = nullptr;
    Plan plan;
    std::vector<Anchor> anchors;
    std::optional<Recorded> recorded;

    bool is_current() const {
        return std::ranges::all_of(anchors, [](const Anchor& anchor) {
            return anchor.piece->buffer == anchor.seen.buffer && anchor.piece->offset == anchor.seen.offset;
        });
    }
};

struct Executor::State {
    explicit State(Options chosen) : options(std::move(chosen)) {}

    State(const State&) = delete;
    State& operator=(const State&) = delete;

    ~State() {
        for (const auto& weak : plans)
            if (const auto plan = weak.lock()) *plan = {};
    }

    void reserve(const ArenaSize& size) {
        if (arena.holds(size)) return;
        for (const auto& weak : plans)
            if (const auto plan = weak.lock()) plan->recorded.reset();
        arena.grow(size);
    }

    void count_evictions() {
        counters.evictions += std::erase_if(plans, [](const auto& plan) { return plan.expired(); });
    }

    std::shared_ptr<RecordedPlan> compile(const graph::Graph& graph) {
        auto kept = std::make_shared<RecordedPlan>(this, make_plan(graph, options));
        for (const auto& value : graph.values()) {
            if (!value.resident) continue;
            for (const auto& piece : value.resident->pieces) kept->anchors.push_back({&piece.range, piece.range});
        }
        count_evictions();
        plans.push_back(kept);
        ++counters.plans;
        counters.copies += kept->plan.copies;
        for (const Segment& segment : kept->plan.segments) {
            counters.launches += segment.steps.size();
            counters.barriers += std::ranges::count_if(segment.steps, &Task::barrier);
            counters.streamed_weights +=
                std::ranges::count_if(segment.borrowed, [](const Borrowed& held) { return held.source->packed; });
        }
        return kept;
    }

    RecordedPlan& plan_of(const graph::Graph& graph, std::shared_ptr<RecordedPlan>& own) {
        if (!own || own->owner != this || !own->is_current()) own = compile(graph);
        return *own;
    }

    void prepare(RecordedPlan& kept) {
        if (kept.recorded) return;
        reserve(kept.plan.arena);
        kept.recorded = record(kept.plan, arena, pipelines, pool(), options, counters);
    }

    void run(RecordedPlan& kept) {
        if (!options.replay) kept.recorded.reset();
        prepare(kept);
        const Plan& plan = kept.plan;
        if (options.poison) arena.poison(plan.arena);
        transfers.reset();
        const bool borrows = std::ranges::any_of(plan.segments, [](const Segment& at) { return !at.borrowed.empty(); });
        if (borrows) streamer().begin_run(plan);
        for (size_t index = 0; index < plan.segments.size(); ++index) {
            const Segment& segment = plan.segments[index];
            if (segment.meanwhile && !is_timed(options)) transfers.request(plan, arena, plan.segments[index + 1]);
            if (!segment.arrivals.empty()) {
                const double start = now();
                time_since(start, *segment.device, "transfer", transfers.deliver(plan, arena, segment));
            }
            auto likely = likely_weights(plan, arena, segment);
            submit(plan, segment, (*kept.recorded)[index]);
            if (!likely.empty()) cpu::prefetch_while_idle(std::move(likely), cpu::pool_of(*segment.device));
            if (segment.meanwhile) segment.device->signal();
            if (is_host(*segment.device) && index + 1 < plan.segments.size() &&
                plan.segments[index + 1].device->info().kind == DeviceKind::Discrete) {
                cpu::pool_of(*segment.device).stay_awake();
            }
        }
        // The CPU's stream knows nothing of what the GPU does with its memory.
        if (borrows) streamer().finish_run();
        ++counters.runs;
    }

    void meet_uploads(const Plan& plan, Device& device, const Task& step) {
        for (const int part : step.starts) {
            const double start = now();
            const size_t bytes = streamer().start(plan, arena, part);
            counters.uploaded_bytes += bytes;
            if (!is_timed(options) || bytes == 0) continue;
            streamer().join_all();
            time_since(start, device, "upload", bytes);
        }
        if (step.joins >= 0) streamer().join(plan, arena, step.joins);
    }

    void submit(const Plan& plan, const Segment& segment, const std::vector<Submission>& submissions) {
        Device& device = *segment.device;
        Verifier verifier(plan, arena, segment);
        for (const Submission& submission : submissions) {
            // A driver may gather submissions into one batch until it is told to start.
            if (&submission != submissions.data()) device.signal();
            const Task* step = submission.parts.front().step;
            const bool begins = &submission == submissions.data() || (&submission - 1)->parts.back().step != step;
            if (begins) meet_uploads(plan, device, *step);
            if (options.verify && !step->fetches) verifier.before(*step);
            if (is_timed(options)) {
                submit_timed(device, submission);
            } else {
                device.submit(submission.recording);
            }
            const bool goes_on = &submission != &submissions.back() && (&submission + 1)->parts.front().step == step;
            if (options.verify && !goes_on) verifier.after(*step);
        }
    }

    void submit_timed(Device& device, const Submission& submission) {
        double start = now();
        device.submit(submission.recording);
        device.synchronize();
        const std::vector<double> seconds = submission.recording->seconds();
        for (size_t index = 0; index < seconds.size(); ++index) {
            const auto [step, fraction] = submission.parts[index];
            const gpu::Launch& launch = step->launch;
            profile.add(device, {launch.name, launch.bytes * fraction, launch.flops * fraction}, start, seconds[index]);
            start += seconds[index];
        }
    }

    void time_since(double start, Device& device, const char* name, size_t bytes) {
        if (!is_timed(options)) return;
        device.synchronize();
        profile.add(device, {name, static_cast<double>(bytes)}, start, now() - start);
    }

    Streamer& streamer() { return streaming ? *streaming : streaming.emplace(*options.stream_through); }
    ThreadPool& pool() { return threads ? *threads : threads.emplace(); }

    Options options;
    Counters counters;
    Profile profile{!options.trace.empty()};
    Pipelines pipelines{options.dump_kernels, options.poison || options.verify};
    Arena arena;
    std::vector<std::weak_ptr<RecordedPlan>> plans;  ///< of the programs
    Transfers transfers;
    std::optional<Streamer> streaming;
    std::optional<ThreadPool> threads;
    std::optional<Precompiler> precompiler;
};

Executor::Executor(Options options) : state_(std::make_unique<State>(std::move(options))) {}
Executor::~Executor() = default;

void Executor::reserve(const ArenaSize& size) { state_->reserve(size); }
void Executor::prepare(Program& program) { state_->prepare(state_->plan_of(program.graph(), program.plan_)); }
void Executor::run(Program& program) { state_->run(state_->plan_of(program.graph(), program.plan_)); }
void Executor::run(const graph::Graph& graph) { state_->run(*state_->compile(graph)); }

void Executor::precompile(Program program) {
    if (!state_->precompiler) state_->precompiler.emplace(state_->pipelines, state_->options);
    state_->precompiler->add(std::move(program), state_->arena);
}

void Executor::wait_for_precompiling() {
    if (state_->precompiler) state_->precompiler->wait();
}

bool Executor::is_precompiling() const { return state_->precompiler && state_->precompiler->is_busy(); }

const Counters& Executor::counters() const {
    state_->count_evictions();
    return state_->counters;
}

std::string Executor::profile() const { return state_->profile.table(); }
void Executor::reset_profile() { state_->profile = Profile(!state_->options.trace.empty()); }

void Executor::write_trace() const {
    if (!state_->options.trace.empty()) os::write_atomically(state_->options.trace, state_->profile.trace());
}

}  // namespace millrace::compiler
