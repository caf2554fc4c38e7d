#include "compiler/plan.h"

#include <algorithm>

#include "compiler/footprint.h"
#include "compiler/lower.h"

namespace millrace::compiler {
namespace {

using graph::Node;
using graph::Tensor;

/// For each value, the last segment that needs it; past all of them for a resident.
std::vector<size_t> last_segments(const Plan& plan) {
    const auto& values = plan.graph->values();
    std::vector<size_t> last(values.size());
    for (size_t index = 0; index < plan.segments.size(); ++index) {
        for (const Transfer& transfer : plan.segments[index].arrivals) last[transfer.from] = index;
        for (const Node& node : plan.segments[index].nodes) {
            for (const Tensor& input : node.inputs) {
                if (input) last[input.value] = index;
            }
        }
    }
    for (size_t value = 0; value < values.size(); ++value) {
        if (values[value].resident) last[value] = plan.segments.size();
    }
    return last;
}

}  // namespace

void gather_stages(std::vector<Task>& steps, size_t values) {
    std::vector<int> written(values);
    std::vector<int> touched(values);
    std::multimap<int, Task> staged;
    for (Task& step : steps) {
        int stage = 1;
        for (const gpu::Operand& operand : step.launch.operands) {
            stage = std::max(stage, (operand.written() ? touched : written)[operand.tensor.value] + 1);
        }
        for (const gpu::Operand& operand : step.launch.operands) {
            touched[operand.tensor.value] = std::max(touched[operand.tensor.value], stage);
            if (operand.written()) written[operand.tensor.value] = stage;
        }
        staged.emplace(stage, std::move(step));
    }
    steps.clear();
    for (auto& [stage, step] : staged) steps.push_back(std::move(step));
}

void place_barriers(std::vector<Task>& steps) {
    struct Touch {
        Footprint area;
        bool written;
    };
    std::vector<Touch> stage;
    for (Task& step : steps) {
        std::vector<Touch> touches;
        for (const gpu::Operand& operand : step.launch.operands) {
            const Footprint whole{.value = operand.tensor.value, .width = 1, .stride = 1};
            touches.push_back({is_packed(operand.tensor) ? whole : footprint(operand.tensor), operand.written()});
        }
        const auto conflicts = [&](const Touch& touch) {
            return std::ranges::any_of(stage, [&](const Touch& earlier) {
                return (touch.written || earlier.written) && overlap(touch.area, earlier.area);
            });
        };
        step.barrier = stage.empty() || step.meets_uploads() || std::ranges::any_of(touches, conflicts);
        if (step.barrier) stage.clear();
        stage.insert(stage.end(), touches.begin(), touches.end());
    }
}

Plan make_plan(const graph::Graph& graph, const Options& options) {
    Plan plan{.graph = std::make_unique<graph::Graph>(graph)};
    plan.segments = partition(*plan.graph, options);
    // A router that shares its kernel with a guess may add its sums in another order than it does for a prompt.
    if (!options.deterministic) add_forecasts(plan);
    const std::vector<size_t> last = last_segments(plan);
    for (size_t index = 0; index < plan.segments.size(); ++index) {
        Segment& segment = plan.segments[index];
        if (is_host(*segment.device)) {
            lower_on_host(segment, plan.graph->values().size(), options);
            continue;
        }
        std::vector<bool> needed_later(plan.graph->values().size());
        for (size_t value = 0; value < last.size(); ++value) needed_later[value] = last[value] > index;
        const DeviceInfo& device = segment.device->info();
        const gpu::Policy policy{options.schedules ? options.schedules(device) : nullptr, options.deterministic};
        for (Lowered& lowered : lower(*plan.graph, segment.nodes, needed_later, device.capabilities, policy)) {
            segment.steps.push_back({std::move(lowered.launch), std::move(lowered.nodes)});
        }
        plan.copies += separate_operands(*plan.graph, segment);
        if (!segment.borrowed.empty()) {
            fetch_borrowed(plan, segment);
        } else if (!options.verify) {  // the reference can follow only the order of the nodes
            gather_stages(segment.steps, plan.graph->values().size());
        }
    }
    if (!plan.streamed.empty()) schedule_uploads(plan, *options.stream_through);
    for (Segment& segment : plan.segments) {
        if (is_host(*segment.device)) continue;
        place_barriers(segment.steps);
        chain_stages(*plan.graph, segment, options);
    }
    place_values(plan);
    return plan;
}

ArenaSize arena_size(const graph::Graph& graph, const Options& options) { return make_plan(graph, options).arena; }

}  // namespace millrace::compiler
