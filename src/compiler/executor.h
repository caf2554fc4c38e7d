#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "compiler/streaming/break_even.h"
#include "graph/graph.h"
#include "kernels/gpu/schedule.h"

namespace millrace::compiler {

struct Options {
    bool replay = true;        ///< false: every run is recorded afresh
    bool profile = false;      ///< times each kernel, for `Executor::profile`; runs then wait for the device
    bool verify = false;       ///< compares each step with the reference, and throws at the first that differs
    bool poison = false;       ///< fills the arena with NaN before each run, and checks the kernels' keys
    std::string trace;         ///< the file for `Executor::write_trace`; runs then wait for the device
    std::string dump_kernels;  ///< a folder for the source of each kernel
    /// Who chooses the schedules on a device. Where either function is absent, they are the defaults.
    std::function<gpu::ChooseSchedule(const DeviceInfo&)> schedules;
    bool chain_all = false;      ///< where a device has chains, every kernel takes the form that it has in one
    bool deterministic = false;  ///< as in gpu::Policy
    /// A GPU that takes over the CPU's matmuls once they have enough rows to pay for sending it their weights.
    Device* stream_through = nullptr;
    BreakEven stream_rows;
};

struct Counters {
    uint64_t runs = 0;
    uint64_t plans = 0;       ///< graphs compiled
    uint64_t recordings = 0;  ///< times that a plan was recorded
    uint64_t evictions = 0;   ///< plans that were let go of
    uint64_t kernels = 0;     ///< compiled
    // Of the plans compiled, each counted once:
    uint64_t launches = 0;
    uint64_t barriers = 0;
    uint64_t copies = 0;  ///< made because a kernel cannot work in place
    uint64_t streamed_weights = 0;
    uint64_t uploaded_bytes = 0;  ///< of those, sent ahead of their use, in all runs
};

/// The memory that graphs need for their temporaries. All the plans of a device share it.
struct ArenaSize {
    /// For each device, the size of each buffer; some may be 0.
    std::map<Device*, std::vector<size_t>> buffers;

    /// Grows to serve `other`'s graphs too.
    void include(const ArenaSize& other);
    size_t bytes(Device& device) const;
};

/// Allocates and compiles nothing, and the graph's residents need no memory yet.
/// Throws OutOfMemory if a temporary exceeds its device's binding limit: fewer rows mend that.
ArenaSize arena_size(const graph::Graph& graph, const Options& options = {});

struct RecordedPlan;

/// A copy of a graph that owns its plan, once it has run. It may be dropped while its work is queued, and its devices
/// must outlive it.
class Program {
public:
    explicit Program(const graph::Graph& graph) : graph_(std::make_unique<graph::Graph>(graph)) {}
    const graph::Graph& graph() const { return *graph_; }

private:
    friend class Executor;
    std::unique_ptr<const graph::Graph> graph_;
    std::shared_ptr<RecordedPlan> plan_;
};

/// Compiles programs to plans and runs them, with one set of kernels and one arena. One thread uses it at a time, and
/// the devices must outlive it.
class Executor {
public:
    explicit Executor(Options options = {});
    Executor(const Executor&) = delete;
    Executor& operator=(const Executor&) = delete;
    ~Executor();

    /// Allocates the arena now. Without this it grows on demand, and each growth has the plans recorded again.
    void reserve(const ArenaSize& size);

    /// Compiles and records without running.
    void prepare(Program& program);
    /// Compiles its kernels on another thread, so that an equal program is later quick to prepare. Its residents must
    /// keep their memory meanwhile.
    void precompile(Program program);
    void wait_for_precompiling();
    bool is_precompiling() const;

    /// Queues the work on its devices' streams, after what was asked of them before. It waits only where one device
    /// needs another's result. Follow it with Device::read and signal.
    void run(Program& program);
    /// For a graph that runs once: its plan is not kept.
    void run(const graph::Graph& graph);

    const Counters& counters() const;

    /// A table of the kernels timed since the last `reset_profile`.
    std::string profile() const;
    void reset_profile();
    /// Writes them to `Options::trace`, if set, as Perfetto's JSON.
    void write_trace() const;

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace millrace::compiler
