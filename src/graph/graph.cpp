#include "graph/graph.h"

#include "base/error.h"
#include "graph/signature.h"

namespace millrace::graph {
namespace {

/// A tensor's fields are public, so a view may have been made by hand.
void require_within(const Graph& graph, const Tensor& tensor, std::string_view name) {
    if (!tensor) return;
    require(tensor.graph == &graph, name, ": an operand belongs to another graph");
    const Graph::Value& value = graph.values().at(tensor.value);
    const int64_t end = tensor.offset + (tensor.rows - 1) * tensor.stride + tensor.columns;
    require(tensor.rows > 0 && tensor.columns > 0 && tensor.offset >= 0 && tensor.stride >= 0 &&
                end <= int64_t{value.rows} * value.columns,
            name, ": a view of ", tensor.rows, " x ", tensor.columns, " at ", tensor.offset, " with a stride of ",
            tensor.stride, " does not lie within ", value.rows, " x ", value.columns);
}

Tensor whole(Graph& graph, size_t index) {
    const Graph::Value& value = graph.values()[index];
    return {&graph, static_cast<int>(index), value.type, value.rows, value.columns, value.columns, 0};
}

}  // namespace

Graph::Graph(const Graph& other) : device_(other.device_), nodes_(other.nodes_), values_(other.values_) {
    for (Node& node : nodes_) {
        for (std::vector<Tensor>* operands : {&node.inputs, &node.outputs}) {
            for (Tensor& tensor : *operands) {
                if (tensor) tensor.graph = this;
            }
        }
    }
}

Tensor Graph::use(const std::shared_ptr<Resident>& resident) {
    require(resident != nullptr, "use: the resident is null");
    for (size_t i = 0; i < values_.size(); ++i) {
        if (values_[i].resident == resident) return whole(*this, i);
    }
    values_.push_back({resident->type, resident->rows, resident->columns, resident});
    return whole(*this, values_.size() - 1);
}

Tensor Graph::temporary(Type type, int rows, int columns) {
    require(rows > 0 && columns > 0, "a temporary cannot be ", rows, " x ", columns);
    values_.push_back({type, rows, columns, nullptr});
    return whole(*this, values_.size() - 1);
}

std::vector<Tensor> Graph::add(const Operator& op, std::vector<Tensor> inputs, std::vector<Tensor> outputs) {
    for (const Tensor& input : inputs) require_within(*this, input, name_of(op));
    for (const Tensor& output : outputs) {
        require_within(*this, output, name_of(op));
        require(output.rows <= 1 || output.stride >= output.columns, name_of(op), ": the output's rows of ",
                output.columns, " overlap, as they are ", output.stride, " apart");
    }
    const Signature signature = signature_of(op, inputs, outputs);

    inputs.resize(signature.inputs);
    outputs.resize(signature.outputs.size());
    if (signature.state >= 0) outputs[1] = inputs[signature.state];
    for (size_t i = 0; i < outputs.size(); ++i) {
        const Shape& shape = signature.outputs[i];
        if (!outputs[i]) outputs[i] = temporary(shape.type, shape.rows, shape.columns);
    }
    const Resident* anchor = signature.anchor.resident();
    nodes_.push_back({op, std::move(inputs), outputs, anchor && anchor->device ? anchor->device : device_});
    return outputs;
}

}  // namespace millrace::graph
