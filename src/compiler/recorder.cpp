#include "compiler/recorder.h"

#include <algorithm>
#include <deque>

#include "base/numbers.h"
#include "compiler/footprint.h"
#include "drivers/cpu/cpu.h"
#include "kernels/cpu/kernels.h"

namespace millrace::compiler {
namespace {

/// The part of one submission that the launch takes. A submission should take a slow device of its kind well under
/// the two seconds after which desktops reset the GPU, and a fast one long enough to hide the cost of submitting.
double share_of_submission(const gpu::Launch& launch, const DeviceInfo& device) {
    if (device.dialect == Dialect::Host) return 0;
    // A matmul may reach only a tenth of a GPU's peak, and its memory moves a byte for every sixteen operations or so.
    constexpr double seconds_at_peak = 0.01;
    const double unmeasured = device.kind == DeviceKind::Discrete ? 5e11 : 1e11;
    const double peak = device.capabilities.flops;
    const double flops = peak > 0 ? std::max(peak * seconds_at_peak, 1e9) : unmeasured;
    const double bytes = flops / 16;
    const double speedup = device.capabilities.matrix || device.capabilities.fragments ? 4 : 1;
    return launch.worst_case * std::max(launch.flops / (speedup * flops), launch.bytes / bytes);
}

/// Workgroups are independent, so a launch too long for one submission is run some of them at a time. Fewer than the
/// device holds at once would take just as long.
uint32_t groups_at_once(const gpu::Launch& launch, double share, const Capabilities& capabilities) {
    constexpr uint32_t groups_of_a_unit = 4;
    if (share <= 1) return launch.groups;
    const uint32_t wave = std::max(1U, groups_of_a_unit * capabilities.compute_units);
    return round_up(std::max(1U, static_cast<uint32_t>(launch.groups / share)), wave);
}

Command bind_on_host(const Plan& plan, const Arena& arena, const Segment& segment, const Task& step) {
    Command command;
    const auto addresses = [&](const std::vector<graph::Tensor>& tensors) {
        std::vector<std::byte*> result(tensors.size());
        for (size_t index = 0; index < tensors.size(); ++index) {
            if (!tensors[index]) continue;
            const Range& range = command.bindings.emplace_back(arena.locate(plan, tensors[index]));
            result[index] = range.buffer->host() + range.offset;
        }
        return result;
    };
    std::vector<cpu::PlacedNode> nodes;
    for (const int index : step.nodes) {
        const graph::Node& node = segment.nodes[index];
        nodes.push_back({&node, addresses(node.inputs), addresses(node.outputs)});
    }
    cpu::HostFunction function = cpu::bind(nodes, cpu::pool_of(*segment.device));
    command.host = std::move(function.run);
    command.host_state = std::move(function.state);
    return command;
}

struct Bound {
    Submission::Part part;
    Dispatch dispatch;
    double share;
};

std::vector<Bound> bind_segment(const Plan& plan, const Arena& arena, const Segment& segment) {
    const DeviceInfo& device = segment.device->info();
    std::vector<Bound> bound;
    for (const Task& step : segment.steps) {
        if (is_host(*segment.device)) {
            bound.push_back({{&step, 1}, {bind_on_host(plan, arena, segment, step)}, 0});
            continue;
        }
        std::vector<Range> operands;
        operands.reserve(step.launch.operands.size());
        for (const gpu::Operand& operand : step.launch.operands) {
            operands.push_back(arena.locate(plan, operand.tensor, operand.piece));
        }
        const gpu::Launch& launch = step.launch;
        const double share = share_of_submission(launch, device);
        const uint32_t at_once = groups_at_once(launch, share, device.capabilities);
        uint32_t first = 0;
        do {
            const uint32_t groups = std::min(at_once, launch.groups - first);
            const double fraction = groups == launch.groups ? 1 : static_cast<double>(groups) / launch.groups;
            bound.push_back({{&step, fraction},
                             bind_launch(launch, operands, device.capabilities, first, groups),
                             share * fraction});
            bound.back().dispatch.command.barrier = (step.barrier && !step.chained) || first > 0;
            first += groups;
        } while (first < launch.groups);
    }
    return bound;
}

std::vector<Submission> record_segment(Device& device, std::vector<Bound>& bound, const Options& options) {
    std::vector<Submission> submissions;
    for (auto next = bound.begin(); next != bound.end();) {
        Submission& submission = submissions.emplace_back();
        std::vector<Command> commands;
        double load = 0;
        do {
            load += next->share;
            submission.parts.push_back(next->part);
            commands.push_back(std::move(next->dispatch.command));
            ++next;
        } while (next != bound.end() && load + next->share <= 1 &&
                 (!next->part.step->meets_uploads() || next->part.step == submission.parts.front().step) &&
                 (!options.verify || next->part.step == submission.parts.front().step));
        submission.recording = device.record(std::move(commands), is_timed(options));
    }
    return submissions;
}

/// The requests point into the segments.
struct BoundPlan {
    BoundPlan(const Plan& plan, const Arena& arena) {
        for (const Segment& segment : plan.segments) {
            for (Bound& bound : segments.emplace_back(bind_segment(plan, arena, segment))) {
                if (!is_host(*segment.device))
                    requests.push_back({segment.device, &bound.part.step->launch, &bound.dispatch});
            }
        }
    }

    std::deque<std::vector<Bound>> segments;
    std::vector<Pipelines::Request> requests;
};

}  // namespace

void compile_kernels(const Plan& plan, const Arena& arena, Pipelines& pipelines, ThreadPool& pool,
                     const std::stop_token& stop) {
    pipelines.provide(BoundPlan(plan, arena).requests, pool, stop);
}

Recorded record(const Plan& plan, const Arena& arena, Pipelines& pipelines, ThreadPool& pool, const Options& options,
                Counters& counters) {
    auto [segments, requests] = BoundPlan(plan, arena);
    counters.kernels += pipelines.provide(requests, pool);
    Recorded recorded;
    for (size_t index = 0; index < segments.size(); ++index) {
        recorded.push_back(record_segment(*plan.segments[index].device, segments[index], options));
    }
    ++counters.recordings;
    return recorded;
}

}  // namespace millrace::compiler
