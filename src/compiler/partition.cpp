#include <algorithm>
#include <map>
#include <utility>

#include "base/numbers.h"
#include "compiler/footprint.h"
#include "compiler/plan.h"
#include "compiler/uploader.h"

namespace millrace::compiler {
namespace {

using graph::Node;
using graph::Tensor;

/// Whether it is cheap beside the transfers that running it elsewhere may save.
bool is_elementwise(const Node& node) {
    return node.as<graph::Unary>() || node.as<graph::Binary>() || node.as<graph::Combine>();
}

bool is_movable(const Node& node) {
    const bool stateless = is_elementwise(node) || node.as<graph::Norm>() || node.as<graph::Rope>() ||
                           node.as<graph::Hadamard>() || node.as<graph::Route>() || node.as<graph::GetRows>();
    return stateless && std::ranges::none_of(node.outputs, &Tensor::resident);
}

/// Absent unless the node uses a KV cache.
Tensor cache_of(const Node& node) {
    if (node.as<graph::CacheWrite>()) return node.outputs[0];
    return node.as<graph::Attention>() ? node.inputs[1] : Tensor{};
}

size_t bytes_in(const Tensor& tensor) { return tensor.rows * bytes_of(tensor.type, tensor.columns); }

/// Where a GPU hands over to the CPU, cuts off the work that the CPU does not wait for, such as a shared expert.
std::vector<Segment> overlap_with_host(std::vector<Segment> segments) {
    std::vector<Segment> result;
    for (Segment& next : segments) {
        if (!result.empty() && is_host(*next.device) && result.back().borrowed.empty()) {
            std::vector<Node>& nodes = result.back().nodes;
            const auto is_awaited = [&](const Node& node) {
                return std::ranges::any_of(node.outputs, [&](const Tensor& output) {
                    return std::ranges::contains(next.arrivals, output.value, &Transfer::from);
                });
            };
            const auto rest = std::find_if(nodes.rbegin(), nodes.rend(), is_awaited).base();
            if (std::any_of(rest, nodes.end(), [](const Node& node) { return is_packed(node.inputs[0]); })) {
                Segment meanwhile{.device = result.back().device, .meanwhile = true, .nodes = {rest, nodes.end()}};
                nodes.erase(rest, nodes.end());
                result.push_back(std::move(meanwhile));
            }
        }
        result.push_back(std::move(next));
    }
    return result;
}

class Partition {
public:
    Partition(graph::Graph& graph, const Options& options)
        : graph_(graph), gpu_(options.stream_through), stream_rows_(options.stream_rows) {
        streams_layers_ = std::ranges::any_of(
            graph.nodes(), [&](const Node& node) { return node.as<graph::Matmul>() && worth_streaming(node); });
        for (const graph::Graph::Value& value : graph.values()) {
            Copies& copies = values_.emplace_back();
            if (!value.resident) continue;
            copies.on[value.resident->device] = static_cast<int>(values_.size()) - 1;
            copies.current = {value.resident->device};
        }
        for (const Node& node : graph.nodes()) {
            for (const Tensor& input : node.inputs) widen(input);
            for (const Tensor& output : node.outputs) widen(output);
        }
    }

    std::vector<Segment> run() {
        for (const Node& node : graph_.nodes()) add(node);
        for (int value = 0; value < std::ssize(values_); ++value) {
            const auto resident = graph_.values()[value].resident;
            if (!resident || is_current(value, resident->device)) continue;
            if (segments_.back().device != resident->device) segments_.push_back({resident->device});
            fetch(value);
        }
        return overlap_with_host(std::move(segments_));
    }

private:
    /// One of the caller's values.
    struct Copies {
        std::map<Device*, int> on;     ///< the value that stands for it on each device
        std::vector<Device*> current;  ///< those that have its latest content
        int64_t begin = INT64_MAX;     ///< of the bytes that the graph touches
        int64_t end = 0;
    };

    void widen(const Tensor& tensor) {
        if (!tensor || is_packed(tensor)) return;
        const Footprint area = within_value(tensor);
        Copies& copies = values_[tensor.value];
        copies.begin = std::min(copies.begin, area.begin / 4 * 4);
        copies.end = std::max(copies.end, round_up(area.end(), 4));
    }

    bool is_current(int value, Device* device) const { return std::ranges::contains(values_[value].current, device); }

    bool worth_streaming(const Node& node) const {
        if (gpu_ == nullptr || !is_host(*node.device) || node.as<graph::GetRows>()) return false;
        const graph::Resident& weight = *node.inputs[0].resident();
        // Routing is uneven, and only the experts in use are sent: near the break-even point, about half of them.
        const int64_t least =
            weight.matrices == 1 ? stream_rows_.dense : int64_t{stream_rows_.expert} * divide_up(weight.matrices, 2);
        return can_stream(weight) && node.outputs[0].rows >= least;
    }

    bool can_borrow(const graph::Resident* cache) const {
        return streams_layers_ && cache != nullptr && cache->pinned_for == gpu_ &&
               allocated_bytes(*cache) <= binding_limit(gpu_->info());
    }

    size_t bytes_missing(const Node& node, Device* device) const {
        size_t bytes = 0;
        for (const Tensor& input : node.inputs)
            if (input && !is_current(input.value, device)) bytes += bytes_in(input);
        return bytes;
    }

    Device* device_for(const Node& node) const {
        if (is_packed(node.inputs[0])) return worth_streaming(node) ? gpu_ : node.device;
        if (const Tensor cache = cache_of(node)) {
            const bool has_values = !node.as<graph::Attention>() || can_borrow(node.inputs[2].resident());
            return can_borrow(cache.resident()) && has_values ? gpu_ : node.device;
        }
        if (!is_movable(node) || segments_.empty()) return node.device;
        Device* here = segments_.back().device;
        const bool follows_weights = here == gpu_ && !segments_.back().borrowed.empty() && is_elementwise(node);
        Device* own = is_host(*node.device) && (streams_layers_ || follows_weights) ? gpu_ : node.device;
        const bool stays = is_host(*here) && is_elementwise(node) &&
                           bytes_missing(node, here) + bytes_in(node.outputs[0]) <= bytes_missing(node, own);
        return stays ? here : own;
    }

    int stand_in(int value) {
        Copies& copies = values_[value];
        Device* device = segments_.back().device;
        if (copies.on.empty()) copies.on[device] = value;
        if (!copies.on.contains(device)) {
            const graph::Graph::Value shape = graph_.values()[value];
            const auto row_bytes = static_cast<int64_t>(bytes_of(shape.type, shape.columns));
            const int rows = std::min(shape.rows, static_cast<int>(divide_up(copies.end, row_bytes)));
            copies.on[device] = graph_.temporary(shape.type, rows, shape.columns).value;
        }
        return copies.on[device];
    }

    /// No other device writes during a segment, so whatever it lacks can arrive before its first step.
    void fetch(int value) {
        Copies& copies = values_[value];
        Segment& segment = segments_.back();
        if (copies.current.empty() || is_current(value, segment.device)) return;
        segment.arrivals.push_back({copies.on[copies.current.front()], stand_in(value),
                                    static_cast<size_t>(copies.begin), static_cast<size_t>(copies.end - copies.begin)});
        copies.current.push_back(segment.device);
    }

    Tensor borrow_weight(const Node& node) {
        const graph::Resident& weight = *node.inputs[0].resident();
        const Tensor stand_in = graph_.use(declare_packed(
            *gpu_, {weight.name, weight.type, weight.rows, weight.columns, weight.matrices, weight.original}));
        segments_.back().borrowed.push_back({&weight, stand_in, weight.matrices > 1 ? node.inputs[2] : Tensor{}});
        return stand_in;
    }

    /// The pages in use are copied to the GPU once for each segment.
    Tensor borrow_cache(Tensor view, const Tensor& pages) {
        const graph::Resident* cache = view.resident();
        std::vector<Borrowed>& borrowed = segments_.back().borrowed;
        auto found = std::ranges::find(borrowed, cache, &Borrowed::source);
        if (found == borrowed.end())
            found = borrowed.insert(found, {cache, graph_.temporary(cache->type, cache->rows, cache->columns), pages});
        view.value = found->stand_in.value;
        return view;
    }

    /// New rows go both to the copy and, across the bus, to the cache itself.
    void add_with_borrowed_cache(Node node) {
        if (node.as<graph::Attention>()) {
            for (const int half : {1, 2}) node.inputs[half] = borrow_cache(node.inputs[half], node.inputs[4]);
        } else {
            Node through = node;
            through.outputs[0].value = graph_.use(pinned_view(*node.outputs[0].resident())).value;
            segments_.back().nodes.push_back(std::move(through));
            node.outputs[0] = borrow_cache(node.outputs[0], node.inputs[2]);
        }
        segments_.back().nodes.push_back(std::move(node));
    }

    void add(Node node) {
        Device* device = device_for(node);
        if (segments_.empty() || segments_.back().device != device) segments_.push_back({device});
        const bool moved = std::exchange(node.device, device) != device;
        const bool borrows_cache = moved && cache_of(node);
        const bool writes_cache = node.as<graph::CacheWrite>() != nullptr;
        for (int index = 0; index < std::ssize(node.inputs); ++index) {
            Tensor& input = node.inputs[index];
            if (!input || is_packed(input) || (borrows_cache && !writes_cache && (index == 1 || index == 2))) continue;
            fetch(input.value);
            input.value = stand_in(input.value);
        }
        if (moved && is_packed(node.inputs[0])) node.inputs[0] = borrow_weight(node);
        if (!borrows_cache || !writes_cache)
            std::ranges::for_each(node.outputs, [&](Tensor& output) { write(output); });
        if (borrows_cache) return add_with_borrowed_cache(std::move(node));
        segments_.back().nodes.push_back(std::move(node));
    }

    void write(Tensor& output) {
        Copies& copies = values_[output.value];
        const Footprint area = within_value(output);
        if (area.rows > 1 || area.begin > copies.begin || area.end() < copies.end) fetch(output.value);
        copies.current = {segments_.back().device};
        output.value = stand_in(output.value);
    }

    graph::Graph& graph_;
    Device* gpu_;
    BreakEven stream_rows_;
    bool streams_layers_ = false;  ///< dense weights go to the GPU, and all the work between them follows
    std::vector<Copies> values_;
    std::vector<Segment> segments_;
};

}  // namespace

std::vector<Segment> partition(graph::Graph& graph, const Options& options) { return Partition(graph, options).run(); }

}  // namespace millrace::compiler
