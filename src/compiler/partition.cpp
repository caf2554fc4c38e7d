#include <algorithm>
#include <map>

#include "base/numbers.h"
#include "compiler/footprint.h"
#include "compiler/plan.h"
#include "compiler/uploader.h"

namespace millrace::compiler {
namespace {

using graph::Node;
using graph::Tensor;

/// Repacking and sending a weight costs the CPU about what multiplying it with this many rows does.
constexpr int rows_worth_streaming = 32;

bool worth_streaming(const Node& node) {
    if (!node.as<graph::Matmul>() && !node.as<graph::ExpertMatmul>()) return false;
    const graph::Resident& weight = *node.inputs[0].resident();
    return !weight.original.empty() && node.outputs[0].rows >= int64_t{rows_worth_streaming} * weight.matrices;
}

/// Sending such an operator's input back to the CPU would cost more than the operator.
bool is_light(const Node& node) {
    return node.as<graph::Unary>() || node.as<graph::Binary>() || node.as<graph::Norm>() || node.as<graph::Combine>();
}

class Partition {
public:
    Partition(graph::Graph& graph, Device* stream_through) : graph_(graph), stream_through_(stream_through) {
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
        return std::move(segments_);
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

    Device* device_for(const Node& node) const {
        if (stream_through_ == nullptr || !is_host(*node.device)) return node.device;
        const bool follows = is_light(node) && std::ranges::any_of(node.inputs, [&](const Tensor& input) {
                                 return input && !input.resident() && is_current(input.value, stream_through_) &&
                                        !is_current(input.value, node.device);
                             });
        return follows || worth_streaming(node) ? stream_through_ : node.device;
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

    Tensor stream(const graph::Resident& weight) {
        Segment& segment = segments_.back();
        const Tensor tensor =
            graph_.use(declare_packed(*segment.device, {weight.name, weight.type, weight.rows, weight.columns,
                                                        weight.matrices, weight.original}));
        segment.streamed = tensor.value;
        return tensor;
    }

    void add(Node node) {
        Device* device = device_for(node);
        // A segment for each streamed weight keeps only one of them on the GPU at a time.
        const bool streams = device != node.device && is_packed(node.inputs[0]);
        if (segments_.empty() || segments_.back().device != device || streams) segments_.push_back({device});
        node.device = device;
        for (Tensor& input : node.inputs) {
            if (!input) continue;
            if (is_packed(input)) {
                if (streams) input = stream(*input.resident());
                continue;
            }
            fetch(input.value);
            input.value = stand_in(input.value);
        }
        for (Tensor& output : node.outputs) {
            Copies& copies = values_[output.value];
            const Footprint area = within_value(output);
            if (area.rows > 1 || area.begin > copies.begin || area.end() < copies.end) fetch(output.value);
            copies.current = {device};
            output.value = stand_in(output.value);
        }
        segments_.back().nodes.push_back(std::move(node));
    }

    graph::Graph& graph_;
    Device* stream_through_;
    std::vector<Copies> values_;
    std::vector<Segment> segments_;
};

}  // namespace

std::vector<Segment> partition(graph::Graph& graph, Device* stream_through) {
    return Partition(graph, stream_through).run();
}

}  // namespace millrace::compiler
