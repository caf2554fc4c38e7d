#include "base/error.h"
#include "kernels/cpu/call.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/scratch.h"

namespace millrace::cpu {
namespace {

void run(const graph::Strided& /*op*/, const Call& /*call*/) { fail("strided operators run only on GPUs"); }

std::vector<View> views_of(const std::vector<graph::Tensor>& tensors, std::span<std::byte* const> addresses) {
    require(tensors.size() == addresses.size(), "cpu: ", addresses.size(), " addresses were given for ", tensors.size(),
            " operands");
    std::vector<View> views(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
        const graph::Tensor& tensor = tensors[i];
        if (tensor) views[i] = {addresses[i], tensor.type, tensor.rows, tensor.columns, tensor.stride};
    }
    return views;
}

bool overlap(const View& a, const View& b) {
    const auto end = [](const View& view) {
        return view.data + bytes_of(view.type, (view.rows - 1) * view.stride + view.columns);
    };
    return std::less()(a.data, end(b)) && std::less()(b.data, end(a));
}

/// The inputs that an output would spoil before they are read.
std::vector<size_t> endangered_inputs(const graph::Node& node, const Call& call) {
    using namespace graph;
    const bool by_element = node.as<Copy>() || node.as<Unary>() || node.as<Binary>() || node.as<Norm>() ||
                            node.as<Rope>() || node.as<Hadamard>();
    const bool recurrent = node.as<Convolve>() || node.as<Scan>() || node.as<DeltaRule>();
    std::vector<size_t> endangered;
    for (size_t i = call.layout ? 1 : 0; i < call.in.size(); ++i) {
        const View& input = call.in[i];
        if (!input || (recurrent && i == call.in.size() - 2)) continue;
        const auto spoils = [&](const View& output) {
            return overlap(input, output) && !(by_element && input == output);
        };
        if (std::ranges::any_of(call.out, spoils)) endangered.push_back(i);
    }
    return endangered;
}

Call with_copies(Call call, const std::vector<size_t>& inputs) {
    thread_local Scratch scratch;
    const auto size_of = [](const View& view) {
        return round_up(bytes_of(view.type, int64_t{view.rows} * view.columns), cache_line);
    };
    size_t total = 0;
    for (const size_t i : inputs) total += size_of(call.in[i]);
    auto* next = scratch.get<std::byte>(total);
    for (const size_t i : inputs) {
        View& view = call.in[i];
        const size_t row_bytes = bytes_of(view.type, view.columns), stride_bytes = bytes_of(view.type, view.stride);
        call.for_rows(view.rows, view.columns,
                      [&](int row) { std::memcpy(next + row * row_bytes, view.data + row * stride_bytes, row_bytes); });
        view.data = next;
        view.stride = view.columns;
        next += size_of(view);
    }
    return call;
}

void run_op(const graph::Operator& op, std::span<const Call> calls) {
    std::visit(
        [&](const auto& fields) {
            if constexpr (requires { run(fields, calls[0]); }) {
                run(fields, calls[0]);
            } else {
                run(fields, calls);
            }
        },
        op);
}

struct Bound {
    graph::Operator op;
    std::vector<Call> calls;
    std::vector<size_t> endangered;  ///< only a call that shares no loop has any

    void run_calls() const {
        endangered.empty() ? run_op(op, calls) : run_op(op, std::array{with_copies(calls[0], endangered)});
    }
};

}  // namespace

bool can_share_loop(const graph::Node& a, const graph::Node& b) {
    const auto overwrites_input = [](const graph::Node& node) {
        return std::ranges::contains(node.inputs, node.outputs[0].value, &graph::Tensor::value);
    };
    if (a.op.index() != b.op.index() || overwrites_input(a) || overwrites_input(b)) return false;
    if (a.as<graph::ExpertMatmul>() == nullptr) return a.as<graph::Matmul>() != nullptr;
    // Experts are read side by side, in stripes.
    return a.inputs[0].type == b.inputs[0].type && a.inputs[1] == b.inputs[1] && a.inputs[2] == b.inputs[2] &&
           a.outputs[0].columns == b.outputs[0].columns;
}

HostFunction bind(std::span<const PlacedNode> nodes, ThreadPool& pool, std::string_view instruction_set) {
    const auto bound = std::make_shared<Bound>(nodes[0].node->op);
    std::vector<Call>& calls = bound->calls;
    for (const auto& [node, inputs, outputs] : nodes) {
        Call& call = calls.emplace_back(views_of(node->inputs, inputs), views_of(node->outputs, outputs), &pool,
                                        &simd_for(instruction_set));
        if (const graph::Resident* weight = node->inputs[0].resident(); weight && weight->packed) {
            call.layout.emplace(weight->type, weight->columns);
            call.matrices = weight->matrices;
        }
    }
    bound->endangered = endangered_inputs(*nodes[0].node, calls[0]);
    HostFunction function{[bound] { bound->run_calls(); },
                          {std::as_bytes(std::span(bound.get(), 1)), std::as_bytes(std::span(calls))}};
    for (const Call& call : calls)
        function.state.insert(function.state.end(),
                              {std::as_bytes(std::span(call.in)), std::as_bytes(std::span(call.out))});
    return function;
}

}  // namespace millrace::cpu
