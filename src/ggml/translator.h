#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "ggml/store.h"
#include "graph/graph.h"

namespace millrace::ggml {

/// A node of a ggml graph. The graph that we get may be a part of a larger one.
struct Node {
    const ggml_tensor* tensor;
    int uses;  ///< as a source in the whole graph
};

bool is_view(const ggml_tensor& tensor);

/// That of a quantised tensor is of its words.
graph::StridedLayout layout_of(const ggml_tensor& tensor);

/// Some of ggml's elements, in our graph.
struct View {
    graph::Tensor first;  ///< any tensor that starts at their first word
    graph::StridedLayout layout;

    /// With the first `axes` along its columns and the rest along its rows; absent if the strides do not allow that.
    graph::Tensor matrix(int axes = 1) const;
    /// Another layout, from `elements` further on, which must be whole words.
    View at(int64_t elements, const graph::StridedLayout& other) const;
};

/// Builds our graph from ggml's nodes. A result that only these nodes use becomes a temporary, which can be fused
/// away; the others are written where ggml put them.
class Translator {
public:
    Translator(Device& device, Store& store, std::span<const Node> nodes);

    /// Gives each node that computes something to `translate`, unless `absorb` took it.
    void run(void (*translate)(Translator&, const ggml_tensor&));

    View source(const ggml_tensor& tensor);
    /// The node's first `count`; absent ones are View{}.
    std::vector<View> sources(const ggml_tensor& node, size_t count);
    View target(const ggml_tensor& tensor);
    /// As View::matrix, of F32 or I32, through a copy if need be.
    graph::Tensor matrix(const ggml_tensor& tensor, int axes = 1);
    graph::Tensor matrix(const View& view, int axes = 1);
    /// A dense copy, repeated along each axis that is longer.
    View repeated(const View& view, const graph::StridedLayout::Axes& extents);
    graph::Tensor packed(const ggml_tensor& tensor);
    bool is_weight(const ggml_tensor& tensor);
    std::span<const std::byte> content(const ggml_tensor& tensor) { return store_.constant(tensor); }

    graph::Tensor constant(Type type, int rows, std::span<const std::byte> bytes);
    View temporary(Type type, const graph::StridedLayout::Axes& extents);

    /// Adds one of our operators, whose result is `node`'s with `axes` along its columns.
    void emit(const ggml_tensor& node, const graph::Operator& op, std::vector<graph::Tensor> inputs, int axes = 1);
    /// `op` needs no layouts: they are taken from the views.
    void emit(graph::Strided op, const std::vector<View>& inputs, const View& output);

    /// The next node, if it is the only user of `node`, as the first source of an `op` whose second is a row of F32.
    /// It is then the caller's to translate.
    const ggml_tensor* absorb(const ggml_tensor& node, ggml_op op);

    graph::Graph graph;
    /// The places of rope and of attention, which all layers share, by ggml's positions or mask and their repetition.
    std::map<std::pair<const ggml_tensor*, int64_t>, graph::Tensor> row_info;

private:
    View view(const ggml_tensor& tensor, bool written);
    void find_temporaries();

    Device& device_;
    Store& store_;
    std::span<const Node> nodes_;
    size_t next_ = 0;
    std::unordered_map<const ggml_tensor*, graph::Tensor> temporaries_;  ///< by the tensor that owns the memory
    std::unordered_set<const ggml_tensor*> read_plainly_;
    std::vector<std::pair<Address, Address>> written_;
    std::map<std::string, graph::Tensor> constants_;
};

}  // namespace millrace::ggml
