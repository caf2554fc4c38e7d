#include "compiler/fusion/flow.h"

#include <algorithm>

namespace millrace::compiler {

using graph::Tensor;

Flow::Flow(const graph::Graph& graph, std::span<const graph::Node> nodes, const std::vector<bool>& needed_later)
    : nodes_(nodes), kept_(needed_later) {
    const size_t count = graph.values().size();
    kept_.resize(count);
    readers_.resize(count);
    writers_.resize(count);
    depths_.resize(count);
    for (size_t value = 0; value < count; ++value) {
        if (graph.values()[value].resident) kept_[value] = true;
    }
    for (int index = 0; index < size(); ++index) {
        int deepest = 0;
        for (const Tensor& input : nodes[index].inputs) {
            if (!input) continue;
            readers_[input.value].push_back(index);
            deepest = std::max(deepest, depth(input));
        }
        for (const Tensor& output : nodes[index].outputs) {
            writers_[output.value].push_back(index);
            depths_[output.value] = std::max(depth(output), deepest + 1);
        }
    }
}

std::optional<int> Flow::maker(const Tensor& tensor) const {
    if (kept_[tensor.value] || writers(tensor).size() != 1) return std::nullopt;
    const int index = writers(tensor)[0];
    const bool read_after = std::ranges::all_of(readers(tensor), [&](int reader) { return reader > index; });
    const std::vector<Tensor>& made = nodes_[index].outputs;
    const auto place = [](const Tensor& t) { return std::tuple(t.rows, t.columns, t.stride, t.offset); };
    return read_after && made.size() == 1 && place(made[0]) == place(tensor) ? std::optional(index) : std::nullopt;
}

std::optional<int> Flow::fusible(const Tensor& tensor, int at) const {
    const std::optional<int> index = maker(tensor);
    return index && readers(tensor).size() == 1 && steady(*index, *index, at) ? index : std::nullopt;
}

bool Flow::steady(int node, int first, int last) const {
    return std::ranges::all_of(nodes_[node].inputs,
                               [&](const Tensor& input) { return !input || unwritten(input, first, last); });
}

bool Flow::unwritten(const Tensor& tensor, int first, int last) const {
    return std::ranges::none_of(writers(tensor), [&](int writer) { return writer >= first && writer < last; });
}

}  // namespace millrace::compiler
