#pragma once

#include "device/capabilities.h"
#include "graph/graph.h"
#include "kernels/gpu/launch.h"

namespace millrace::gpu {

/// Counters in device memory, by which launches wait for each other in place of a barrier.
class Chain {
public:
    static constexpr int none = -1;

    /// A launch's counters.
    struct Link {
        int awaits = none;
        uint32_t workgroups = 0;  ///< that signal the one it awaits
        int signals = none;
    };

    /// `alarm` is that of Device::alarm.
    Chain(graph::Graph& graph, int counters, const graph::Tensor& alarm);

    /// Whether the launch has room for the operands and the arguments that `add` gives it.
    static bool can_take(const Launch& launch, const Capabilities& capabilities);

    /// It must end before any launch of the chain starts.
    Launch clearing() const;
    void add(Launch& launch, const Link& link) const;

private:
    graph::Tensor counters_;
    graph::Tensor alarm_;
};

}  // namespace millrace::gpu
