#pragma once

#include <map>
#include <vector>

#include "graph/graph.h"

namespace millrace::compiler {

/// Host images of a graph's plain values, on which the reference runs its nodes.
class Shadow {
public:
    bool has(int value) const { return images_.contains(value); }
    /// The whole value that `tensor` views. At first it is all NaN.
    std::vector<std::byte>& image(const graph::Tensor& tensor);

    void run(const graph::Node& node);

private:
    std::map<int, std::vector<std::byte>> images_;
};

}  // namespace millrace::compiler
