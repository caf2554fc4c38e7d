#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace millrace::compiler {

/// Who writes and who reads each value in a run of nodes, and so what may be fused and moved.
class Flow {
public:
    Flow(const graph::Graph& graph, std::span<const graph::Node> nodes, const std::vector<bool>& needed_later);

    const graph::Node& operator[](int index) const { return nodes_[index]; }
    int size() const { return static_cast<int>(nodes_.size()); }

    /// The node that makes `tensor`, if that is the whole of a temporary that no other node writes and none after
    /// these needs.
    std::optional<int> maker(const graph::Tensor& tensor) const;
    /// The same, if `tensor` is read only once and its maker would see the same inputs if it ran at node `at`.
    std::optional<int> fusible(const graph::Tensor& tensor, int at) const;
    /// Whether `node` sees the same inputs at any point from `first` to just before `last`.
    bool steady(int node, int first, int last) const;
    /// Whether no node from `first` to just before `last` writes the tensor's value.
    bool unwritten(const graph::Tensor& tensor, int first, int last) const;

    /// A node stands once for each time that it reads the value.
    const std::vector<int>& readers(const graph::Tensor& tensor) const { return readers_[tensor.value]; }
    const std::vector<int>& writers(const graph::Tensor& tensor) const { return writers_[tensor.value]; }
    /// The longest chain of nodes that the tensor waits for.
    int depth(const graph::Tensor& tensor) const { return depths_[tensor.value]; }

private:
    std::span<const graph::Node> nodes_;
    std::vector<bool> kept_;
    std::vector<std::vector<int>> readers_;
    std::vector<std::vector<int>> writers_;
    std::vector<int> depths_;
};

}  // namespace millrace::compiler
