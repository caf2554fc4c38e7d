#pragma once

#include <memory>
#include <vector>

#include "graph/node.h"

namespace millrace::graph {

/// One step's work, as operators that take effect in order. Results are what it writes to residents.
class Graph {
public:
    struct Value {
        Type type;
        int rows;
        int columns;
        std::shared_ptr<Resident> resident;  ///< null for a temporary, which lives in the plan's arena
    };

    explicit Graph(Device& device) : device_(&device) {}
    /// The copy's tensors point to the copy.
    Graph(const Graph& other);
    Graph& operator=(const Graph&) = delete;
    ~Graph() = default;

    /// Operators added from now on run on `device`, but for those with a packed weight, a cache or a state, which run
    /// where it lives.
    void run_on(Device& device) { device_ = &device; }

    /// The whole of a resident. The same resident gives the same value.
    Tensor use(const std::shared_ptr<Resident>& resident);
    Tensor temporary(Type type, int rows, int columns);

    /// Checks shapes and types, naming the operator and both values if they differ, and appends the node. Outputs
    /// that are absent or left out become new temporaries. Returns the outputs.
    std::vector<Tensor> add(const Operator& op, std::vector<Tensor> inputs, std::vector<Tensor> outputs = {});

    const std::vector<Node>& nodes() const { return nodes_; }
    const std::vector<Value>& values() const { return values_; }

private:
    Device* device_;
    std::vector<Node> nodes_;
    std::vector<Value> values_;
};

}  // namespace millrace::graph
