// While a GPU has its turn in a layer, the RAM is idle. A forecast tells the CPU which experts to fetch meanwhile.

#include "compiler/forecast.h"

#include <algorithm>
#include <optional>

#include "compiler/footprint.h"

namespace millrace::compiler {
namespace {

using graph::Node;
using graph::Tensor;

/// With more rows, the CPU's turn is bound by arithmetic, or too long for the GPU's to matter.
constexpr int most_rows = 4;

/// The nodes from a router's matmul to its Route.
struct Router {
    Segment* segment;
    std::vector<Node> nodes;

    const Tensor& input() const { return nodes.front().inputs[1]; }
};

auto writer_of(std::vector<Node>& nodes, int value) {
    return std::ranges::find_if(nodes, [&](const Node& node) { return node.outputs[0].value == value; });
}

/// The one that chooses the experts of the last segment, if it is just a matmul, a bias and a Route on one GPU.
std::optional<Router> find_router(std::span<Segment> segments) {
    const Segment& host = segments.back();
    const auto experts = std::ranges::find_if(host.nodes, &Node::as<graph::ExpertMatmul>);
    if (experts == host.nodes.end()) return std::nullopt;
    const auto ids = std::ranges::find(host.arrivals, experts->inputs[2].value, &Transfer::to);
    if (ids == host.arrivals.end() || segments.size() < 2) return std::nullopt;
    Router router{&segments.rbegin()[segments.rbegin()[1].meanwhile ? 2 : 1]};
    const auto is_computed = [](const Tensor& input) { return input && input.resident() == nullptr; };
    for (int value = ids->from;; value = router.nodes.front().inputs[0].value) {
        const auto writer = writer_of(router.segment->nodes, value);
        if (writer == router.segment->nodes.end()) return std::nullopt;
        if (!router.nodes.empty() && router.nodes.front().inputs[0] != writer->outputs[0]) return std::nullopt;
        router.nodes.insert(router.nodes.begin(), *writer);
        if (writer->as<graph::Matmul>()) break;
        if (std::any_of(writer->inputs.begin() + 1, writer->inputs.end(), is_computed)) return std::nullopt;
    }
    return router.nodes.back().as<graph::Route>() ? std::optional(router) : std::nullopt;
}

/// A layer changes the hidden state little, so the next router's best experts for this router's input are mostly among
/// those that it will choose. It runs beside this router. Returns its ids.
Tensor run_early(graph::Graph& graph, const Router& now, const Router& next) {
    std::vector<Node>& nodes = now.segment->nodes;
    Tensor input = now.input();
    for (Node node : next.nodes) {
        const bool is_matmul = node.as<graph::Matmul>() != nullptr;
        node.inputs[is_matmul ? 1 : 0] = input;
        for (Tensor& output : node.outputs) output = graph.temporary(output.type, output.rows, output.columns);
        const int before = is_matmul ? now.nodes.front().outputs[0].value : input.value;
        input = node.outputs[0];
        nodes.insert(writer_of(nodes, before) + 1, std::move(node));
    }
    return input;
}

bool are_alike(const Router& a, const Router& b) {
    return a.segment->device == b.segment->device && a.input().rows == b.input().rows &&
           a.input().columns == b.input().columns;
}

/// Between the last segment and the one of the CPU's before it, only GPUs run.
void add_forecast(graph::Graph& graph, std::span<Segment> segments, size_t before) {
    Segment& host = segments[before];
    const std::optional<Router> now = find_router(segments.first(before + 1));
    const std::optional<Router> next = find_router(segments);
    if (!now || !next || !are_alike(*now, *next) || now->input().rows > most_rows) return;
    for (const Node& node : segments.back().nodes)
        if (node.as<graph::ExpertMatmul>()) host.forecast.stacks.push_back(node.inputs[0]);
    const Tensor ids = run_early(graph, *now, *next);
    host.forecast.ids = graph.temporary(ids.type, ids.rows, ids.columns);
    host.arrivals.push_back({ids.value, host.forecast.ids.value, 0, ids.rows * bytes_of(ids.type, ids.columns)});
}

}  // namespace

void add_forecasts(Plan& plan) {
    const size_t none = plan.segments.size();
    size_t before = none;
    for (size_t index = 0; index < plan.segments.size(); ++index) {
        const Segment& segment = plan.segments[index];
        // An integrated GPU needs the RAM's bandwidth itself.
        if (segment.device->info().kind == DeviceKind::Integrated || !segment.borrowed.empty()) before = none;
        if (!is_host(*segment.device)) continue;
        if (before != none) add_forecast(*plan.graph, std::span(plan.segments).first(index + 1), before);
        before = index;
    }
}

std::vector<std::span<const std::byte>> likely_weights(const Plan& plan, const Arena& arena, const Segment& segment) {
    const auto bytes_in = [&](const Tensor& tensor) {
        const Range range = arena.locate(plan, tensor);
        return std::span<const std::byte>(range.buffer->host() + range.offset, range.size);
    };
    const auto& [stacks, ids] = segment.forecast;
    std::vector<std::span<const std::byte>> matrices;
    if (!ids) return matrices;
    const auto* chosen = reinterpret_cast<const int32_t*>(bytes_in(ids).data());
    for (int place = 0; place < ids.rows * ids.columns; ++place) {
        const int expert = chosen[place % ids.rows * ids.columns + place / ids.rows];
        for (const Tensor& stack : stacks) {
            const std::span<const std::byte> all = bytes_in(stack);
            const int count = stack.resident()->matrices;
            if (expert < count) matrices.push_back(all.subspan(expert * (all.size() / count), all.size() / count));
        }
    }
    return matrices;
}

}  // namespace millrace::compiler
