#pragma once

#include <memory>
#include <vector>

#include "compiler/executor.h"
#include "kernels/gpu/launch.h"

/// A graph with everything decided but its addresses. Making one touches no device.
namespace millrace::compiler {

/// A dispatch. On the CPU it is one node or several matmuls, whose operands and cost `launch` describes.
struct Task {
    gpu::Launch launch;
    std::vector<int> nodes;  ///< of its segment, that are complete once it is
    bool barrier = true;
    bool chained = false;     ///< its stage waits by a counter, so that barrier is not recorded
    bool fetches = false;     ///< it brings something that the segment borrows, and stands for no node
    std::vector<int> starts;  ///< streamed parts whose upload starts before it
    int joins = -1;           ///< a streamed part that it waits for

    bool meets_uploads() const { return !starts.empty() || joins >= 0; }
};

/// A weight or a KV cache of the CPU's that a GPU uses.
struct Borrowed {
    const graph::Resident* source = nullptr;
    graph::Tensor stand_in;
    graph::Tensor selector;  ///< the ids of the experts or the table of the pages in use; absent for a dense weight
};

/// A part of a borrowed weight, as it crosses the bus in the CPU's layout.
struct StreamedPart {
    const graph::Resident* weight = nullptr;
    size_t offset = 0;     ///< in bytes
    graph::Tensor staged;  ///< a row of words for each matrix
    graph::Tensor counts;  ///< of experts: how often the step chooses each
    graph::Tensor sent;    ///< of pinned experts: whether each was uploaded ahead
    int choices = 0;
    /// Of the first part of each piece of the stand-in, which starts with its type's codebook.
    graph::Tensor opens;
    int piece = 0;
};

/// Copies the same bytes of one value to another, on another device.
struct Transfer {
    int from = 0;
    int to = 0;
    size_t offset = 0;
    size_t size = 0;
};

/// A guess at the experts that the CPU's next segment will read.
struct Forecast {
    std::vector<graph::Tensor> stacks;
    graph::Tensor ids;  ///< among the segment's arrivals; absent without a guess
};

/// Consecutive work on one device.
struct Segment {
    Device* device = nullptr;
    std::vector<Transfer> arrivals;  ///< before its steps
    std::vector<Borrowed> borrowed;
    /// The next segment needs none of its results, so that one's arrivals are sent off first, and both run at once.
    bool meanwhile = false;
    std::vector<graph::Node> nodes;
    std::vector<Task> steps;
    Forecast forecast;  ///< only on the CPU
};

/// A place in a device's arena.
struct Slot {
    size_t buffer = 0;
    size_t offset = 0;
    size_t size = 0;
};

/// Where a temporary or a streamed weight lives. Residents, and temporaries that were fused away, have no slots.
struct Home {
    Device* device = nullptr;
    std::vector<Slot> slots;  ///< for each piece
};

struct Plan {
    std::unique_ptr<graph::Graph> graph;  ///< the caller's values, then the compiler's
    std::vector<Segment> segments;
    std::vector<Home> homes;             ///< for each value
    std::vector<StreamedPart> streamed;  ///< in the order of use
    ArenaSize arena;
    int copies = 0;
};

Plan make_plan(const graph::Graph& graph, const Options& options);

// Its passes, in order.

/// Cuts the nodes into segments, in which each operand is on the segment's device, and leaves their steps empty.
std::vector<Segment> partition(graph::Graph& graph, const Options& options);

/// In decoding, gives each segment of the CPU's a forecast, and the GPU the nodes that make it.
void add_forecasts(Plan& plan);

/// Fills the steps of a segment of the CPU's. The graph has so many `values`.
void lower_on_host(Segment& segment, size_t values, const Options& options);

/// Whether a GPU kernel can read this weight in the CPU's layout.
bool can_stream(const graph::Resident& weight);

/// Gives a copy to each launch that cannot read an operand which it overwrites. Returns how many it made.
int separate_operands(graph::Graph& graph, Segment& segment);

/// Puts the launches that bring what the segment borrows before the first use of each.
void fetch_borrowed(Plan& plan, Segment& segment);

/// Starts each upload as early as a bounded staging space allows.
void schedule_uploads(Plan& plan, const Device& gpu);

/// Moves each step up to just after the last that it depends on, so that independent ones share a barrier.
void gather_stages(std::vector<Task>& steps, size_t values);

/// Keeps a barrier only where a step conflicts with one since the last barrier.
void place_barriers(std::vector<Task>& steps);

/// Replaces the barriers between small stages by counters, where the device allows it.
void chain_stages(graph::Graph& graph, Segment& segment, const Options& options);

/// Fills `homes` and `arena`. Values share memory only across a barrier that is there already.
void place_values(Plan& plan);

}  // namespace millrace::compiler
