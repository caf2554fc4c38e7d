#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "base/thread_pool.h"
#include "graph/node.h"

/// The CPU's kernels. Their results do not depend on the number of threads.
namespace millrace::cpu {

/// The instruction sets that were compiled in and that this processor has, the fastest first: "avx512", "avx2",
/// "baseline".
std::vector<std::string_view> instruction_sets();

/// Each address is that of the first element of the node's operand in the same place (its offset already added), a
/// multiple of 4. For a packed weight it is that of its one piece, and for an absent operand it is ignored.
struct PlacedNode {
    const graph::Node* node;
    std::vector<std::byte*> inputs;
    std::vector<std::byte*> outputs;
};

/// Whether two nodes, of which neither touches what the other writes, can be bound together.
bool can_share_loop(const graph::Node& a, const graph::Node& b);

/// As in Command.
struct HostFunction {
    std::function<void()> run;
    std::vector<std::span<const std::byte>> state;
};

/// Makes the host function that runs one node, or several that can share a loop. A node's operands may overlap in any
/// way: the function makes the copies that it needs. It holds no pointer to a node or its graph; the memory and `pool`
/// must outlive it. An empty `instruction_set` stands for the fastest.
HostFunction bind(std::span<const PlacedNode> nodes, ThreadPool& pool, std::string_view instruction_set = {});

/// Has the pool's threads bring these experts' matrices into their caches, in order, until it has other work. It
/// returns at once.
void prefetch_while_idle(std::vector<std::span<const std::byte>> matrices, ThreadPool& pool);

/// The shape of a weight, as in graph::Resident. On the CPU a weight is always one piece.
struct WeightShape {
    Type type = Type::F32;
    int rows = 0;  ///< of all matrices together
    int columns = 0;
    int matrices = 1;
};

/// If not, the packed form is the file's own, and the mapped file can serve as it is (see cpu::wrap).
bool needs_repacking(Type type);

/// A multiple of 4.
size_t packed_bytes(const WeightShape& shape);

/// Fills `packed`, without loss, from the file's layout; any type will do. The kernels never read `original` again,
/// so a caller that mapped it should then let go of its pages.
void pack(const WeightShape& shape, const std::byte* original, std::byte* packed, ThreadPool& pool);

}  // namespace millrace::cpu
