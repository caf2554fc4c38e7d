// The steps of a segment on the CPU.

#include <algorithm>

#include "compiler/footprint.h"
#include "compiler/plan.h"
#include "kernels/cpu/kernels.h"

namespace millrace::compiler {
namespace {

using graph::Node;
using graph::Tensor;

gpu::Launch describe(const Node& node) {
    gpu::Launch launch{.name = std::string(name_of(node.op))};
    const auto add = [&](const Tensor& tensor, gpu::Operand::Access access) {
        if (!tensor) return;
        launch.operands.push_back({tensor, access});
        double rows = tensor.rows;
        if (is_packed(tensor)) {
            const double results = node.outputs[0].rows;
            const double matrix_rows = rows / tensor.resident()->matrices;
            const bool lookup = node.as<graph::GetRows>() != nullptr;
            rows = std::min(rows, lookup ? results : results * matrix_rows);
            launch.flops = lookup ? 0 : 2 * results * matrix_rows * tensor.columns;
        }
        // Of a state, only the slots of the runs are touched.
        if (node.outputs.size() > 1 && tensor == node.outputs[1]) rows = node.inputs.back().rows;
        // How much of a cache is touched is known only when the step runs.
        if (tensor.type == Type::F16 && !is_packed(tensor)) rows = 0;
        launch.bytes += rows * static_cast<double>(bytes_of(tensor.type, tensor.columns));
    };
    for (const Tensor& input : node.inputs) add(input, gpu::Operand::Access::Read);
    for (const Tensor& output : node.outputs) add(output, gpu::Operand::Access::Write);
    return launch;
}

void absorb(Task& step, const Task& other) {
    step.nodes.append_range(other.nodes);
    step.launch.operands.append_range(other.launch.operands);
    step.launch.bytes += other.launch.bytes;
    step.launch.flops += other.launch.flops;
}

/// Threads wait at the end of every parallel loop, and a small matmul alone would keep only one of them busy.
void share_loops(Segment& segment) {
    std::vector<Task> steps;
    size_t stage = 0;
    for (Task& step : segment.steps) {
        if (step.barrier) stage = steps.size();
        const auto partner = std::ranges::find_if(steps.begin() + stage, steps.end(), [&](const Task& earlier) {
            return cpu::can_share_loop(segment.nodes[earlier.nodes[0]], segment.nodes[step.nodes[0]]);
        });
        partner == steps.end() ? steps.push_back(std::move(step)) : absorb(*partner, step);
    }
    for (Task& step : steps) step.barrier = true;
    segment.steps = std::move(steps);
}

}  // namespace

void lower_on_host(Segment& segment, size_t values, const Options& options) {
    for (int node = 0; node < std::ssize(segment.nodes); ++node)
        segment.steps.push_back({describe(segment.nodes[node]), {node}});
    if (options.verify) return;  // the reference can follow only the order of the nodes
    gather_stages(segment.steps, values);
    place_barriers(segment.steps);
    share_loops(segment);
}

}  // namespace millrace::compiler
