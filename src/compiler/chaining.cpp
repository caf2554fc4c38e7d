// A barrier idles the whole GPU: the last workgroup ends, the next kernel starts, and only then does it ask for its
// weights. In a chain, stages have no barrier between them, as in CUDA's programmatic dependent launch. A workgroup
// starts as soon as there is room, makes its first loads, and waits until a counter shows that the stage before is
// done.

#include <algorithm>
#include <ranges>

#include "compiler/plan.h"
#include "compiler/recorder.h"
#include "compiler/resident.h"
#include "kernels/gpu/chain.h"

namespace millrace::compiler {
namespace {

using Stage = std::span<Task>;

/// Each workgroup pays for a wait and a signal, which costs a long stage more than a barrier does.
bool is_short(const Stage& stage, const Capabilities& capabilities) {
    // For each compute unit.
    constexpr double most_threads = 2048;
    constexpr double most_bytes = 1e6;
    constexpr double most_results = 5500;
    constexpr int least_threads = 128;  // that a workgroup counts for
    double threads = 0;
    double bytes = 0;
    double results = 0;
    for (const Task& step : stage) {
        if (!gpu::Chain::can_take(step.launch, capabilities)) return false;
        threads += 1.0 * step.launch.groups * std::max(step.launch.threads, least_threads);
        bytes += step.launch.bytes;
        for (const gpu::Operand& operand : step.launch.operands)
            if (operand.access == gpu::Operand::Access::Write)
                results += 1.0 * operand.tensor.rows * operand.tensor.columns;
    }
    return std::max({threads / most_threads, bytes / most_bytes, results / most_results}) <= capabilities.compute_units;
}

void mark_settled_operands(std::vector<Task>& steps, size_t values) {
    std::vector<int> writes(values);
    for (const Task& step : steps)
        for (const gpu::Operand& operand : step.launch.operands) writes[operand.tensor.value] += operand.written();
    for (Task& step : steps) {
        for (gpu::Operand& operand : step.launch.operands)
            operand.settled = writes[operand.tensor.value] == int{operand.written()};
    }
}

}  // namespace

void chain_stages(graph::Graph& graph, Segment& segment, const Options& options) {
    const Capabilities& capabilities = segment.device->info().capabilities;
    if (!capabilities.chains || !segment.borrowed.empty() || options.verify || is_timed(options)) return;
    std::vector<Stage> stages;
    for (const auto stage : segment.steps | std::views::chunk_by([](const Task&, const Task& b) { return !b.barrier; }))
        stages.emplace_back(stage);
    std::vector<gpu::Chain::Link> links(stages.size());
    int counters = 0;
    // The first stage clears the counters, so a barrier follows it.
    for (size_t index = 2; index < stages.size(); ++index) {
        if (!is_short(stages[index - 1], capabilities) || !is_short(stages[index], capabilities)) continue;
        if (std::ranges::any_of(stages[index], &gpu::Launch::needs_idle_device, &Task::launch)) continue;
        links[index - 1].signals = links[index].awaits = counters++;
        for (const Task& step : stages[index - 1]) links[index].workgroups += step.launch.groups;
        stages[index].front().chained = true;
    }
    if (counters == 0 && !options.chain_all) return;
    mark_settled_operands(segment.steps, graph.values().size());
    const SharedResident alarm = declare_resident(*segment.device, "alarm", Type::I32, 1, 1);
    alarm->pieces.front().range.buffer = segment.device->alarm();
    const gpu::Chain chain(graph, std::max(counters, 1), graph.use(alarm));
    for (size_t index = 0; index < stages.size(); ++index) {
        const bool is_linked = links[index].awaits != gpu::Chain::none || links[index].signals != gpu::Chain::none;
        for (Task& step : stages[index]) {
            if (is_linked || (options.chain_all && gpu::Chain::can_take(step.launch, capabilities)))
                chain.add(step.launch, links[index]);
        }
    }
    if (counters > 0) segment.steps.insert(segment.steps.begin() + 1, {.launch = chain.clearing(), .barrier = false});
}

}  // namespace millrace::compiler
