#include "compiler/lower.h"

#include <algorithm>

#include "base/error.h"
#include "compiler/fusion/fuse.h"
#include "kernels/gpu/strided/strided.h"

namespace millrace::compiler {
namespace {

struct Emitter {
    gpu::Target& target;
    const Flow& flow;

    void operator()(const Elementwise& work) const { gpu::elementwise(target, work.output); }
    void operator()(const Normalizing& work) const {
        gpu::norm(target, work.op, work.x, work.weight, work.bias, work.output);
    }
    void operator()(const MatmulGroup& work) const { gpu::multiply(target, work.x, work.matmuls, work.experts); }
    void operator()(const Combining& work) const { gpu::combine(target, work.results, work.weights, work.output); }
    void operator()(const Rotating& work) const { gpu::write_heads(target, work.heads, work.output); }
    void operator()(const gpu::Attending& work) const { gpu::attend(target, work); }

    void operator()(const Caching& work) const {
        const graph::Node& node = flow[work.node];
        gpu::write_cache(target, work.heads, node.inputs[1], node.inputs[2], node.outputs[0],
                         node.as<graph::CacheWrite>()->type);
    }

    void operator()(const Alone& work) const {
        const graph::Node& node = flow[work.node];
        if (node.as<graph::GetRows>() != nullptr) return gpu::get_rows(target, node);
        if (node.as<graph::Copy>() != nullptr)
            return target.launches.push_back(gpu::copy(node.inputs[0], node.outputs[0]));
        if (node.as<graph::Route>() != nullptr) return gpu::route(target, node);
        if (node.as<graph::Convolve>() != nullptr) return gpu::convolve(target, node);
        if (node.as<graph::Scan>() != nullptr) return gpu::scan(target, node);
        if (node.as<graph::DeltaRule>() != nullptr) return gpu::delta_rule(target, node);
        if (node.as<graph::Adjust>() != nullptr) return gpu::adjust(target, node);
        if (node.as<graph::Sample>() != nullptr) return gpu::sample(target, node);
        if (node.as<graph::Strided>() != nullptr) return gpu::strided(target, node);
        fail("no GPU kernel computes ", name_of(node.op));
    }
};

}  // namespace

std::vector<Lowered> lower(graph::Graph& graph, std::span<const graph::Node> nodes,
                           const std::vector<bool>& needed_later, const Capabilities& capabilities,
                           const gpu::Policy& policy) {
    const Flow flow(graph, nodes, needed_later);
    std::vector<Lowered> launches;
    for (Group& group : fuse(flow, capabilities, policy)) {
        gpu::Target target{capabilities, graph, {}, policy};
        std::visit(Emitter{target, flow}, group.work);
        for (gpu::Launch& launch : target.launches) {
            // Else a driver may round one formula differently in a chain, or in the kernel of another tile.
            launch.precise = policy.deterministic;
            launches.push_back({.launch = std::move(launch)});
        }
        std::ranges::sort(group.nodes);
        launches.back().nodes = std::move(group.nodes);
    }
    return launches;
}

gpu::Launch lower_copy(const graph::Tensor& from, const graph::Tensor& to, const Capabilities& /*capabilities*/) {
    return gpu::copy(from, to);
}

}  // namespace millrace::compiler
