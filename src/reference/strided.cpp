#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/half.h"
#include "quant/pack.h"
#include "reference/operands.h"

namespace millrace::reference {
namespace {

using graph::Strided;
using graph::StridedLayout;
using Axes = StridedLayout::Axes;

Axes coordinates(const StridedLayout& layout, int64_t index) {
    Axes at{};
    for (size_t axis = 0; axis < 4; ++axis) {
        at[axis] = static_cast<int32_t>(index % layout.extents[axis]);
        index /= layout.extents[axis];
    }
    return at;
}

int64_t place(const StridedLayout& layout, const Axes& at) {
    int64_t element = 0;
    for (size_t axis = 0; axis < 4; ++axis) element += int64_t{at[axis] % layout.extents[axis]} * layout.strides[axis];
    return element;
}

class Computation {
public:
    Computation(const Strided& op, Inputs in, Output& out) : op_(op), in_(in), out_(out) {}

    void run() {
        const StridedLayout& domain = op_.kind == Strided::Kind::Scatter ? op_.inputs[0] : op_.output;
        const bool by_row = op_.kind > Strided::Kind::Contract;
        for (int64_t index = 0; index < domain.count(); index += by_row ? domain.extents[0] : 1) {
            Axes at = coordinates(domain, index);
            if (by_row) {
                for (const double value : row(at)) store(at, value), ++at[0];
                continue;
            }
            const double value = element(index, at);
            if (op_.kind == Strided::Kind::Scatter) at[1] = id(at, op_.output);
            store(at, value);
        }
    }

private:
    /// Repeated along each axis; 0 if the operand is absent.
    double load(int input, const Axes& at, int64_t beyond = 0) const {
        if (!in_[input]) return 0;
        const StridedLayout& layout = op_.inputs[input];
        const int64_t element = place(layout, at) + beyond;
        if (layout.type == Type::F16) return from_f16(in_[input].as<uint32_t>(0, element / 2) >> (element % 2 * 16));
        if (layout.type == Type::I32) return in_[input].as<int32_t>(0, element);
        return in_[input].as<float>(0, element);
    }

    void store(const Axes& at, double value) {
        const int64_t element = place(op_.output, at);
        if (op_.output.type == Type::F16) return out_.set_half(element, to_f16(static_cast<float>(value)));
        const bool whole = op_.output.type == Type::I32;
        out_.set_bits(0, element,
                      whole ? static_cast<int32_t>(value) : std::bit_cast<int32_t>(static_cast<float>(value)));
    }

    int32_t id(const Axes& at, const StridedLayout& table) const {
        const auto row = static_cast<uint32_t>(static_cast<int32_t>(load(1, {at[1], at[2], at[3], 0})));
        return static_cast<int32_t>(std::min<uint32_t>(row, table.extents[1] - 1));
    }

    double element(int64_t index, const Axes& at) const {
        using enum Strided::Kind;
        switch (op_.kind) {
            case Reshape: return load(0, coordinates(op_.inputs[0], index));
            case Add: return load(0, at) + load(1, at);
            case Multiply: return load(0, at) * load(1, at);
            case Subtract: return load(0, at) - load(1, at);
            case Divide: return load(0, at) / load(1, at);
            case Gather: return load(0, {at[0], id(at, op_.inputs[0]), at[2], at[3]});
            case Contract: return contracted(at);
            default: return load(0, at);
        }
    }

    double contracted(const Axes& at) const {
        Axes shared = at;
        for (const int axis : {2, 3}) shared[axis] /= op_.output.extents[axis] / op_.inputs[0].extents[axis];
        double sum = 0;
        for (int64_t j = 0; j < op_.depth; ++j) {
            sum += load(0, shared, j * op_.depth_strides[0]) * load(1, at, j * op_.depth_strides[1]);
        }
        return sum;
    }

    std::vector<double> line(int input, Axes at) const {
        std::vector<double> values(op_.inputs[input].extents[0]);
        for (double& value : values) value = load(input, at), ++at[0];
        return values;
    }

    /// All zeros if every score is masked.
    std::vector<double> probabilities(std::vector<double> scores, Axes at) const {
        const size_t count = scores.size();
        for (double& score : scores) {
            const double bias = load(1, at);
            score = std::isinf(bias) ? bias : score + bias;
            ++at[0];
        }
        if (in_[2]) scores.push_back(load(2, {at[2], 0, 0, 0}));
        if (std::isinf(std::ranges::max(scores))) return std::vector<double>(count);
        scores = softmax(std::move(scores));
        scores.resize(count);
        return scores;
    }

    std::vector<double> row(const Axes& at) const {
        if (op_.kind == Strided::Kind::Unmasked) return unmasked(line(0, at), at[3]);
        if (op_.kind == Strided::Kind::Quantize) return quantized(line(0, at));
        std::vector<double> scaled = line(0, at);
        for (double& value : scaled) value *= op_.scale;
        if (op_.kind == Strided::Kind::Softmax) return probabilities(scaled, at);
        std::vector<double> order(scaled.size());
        std::iota(order.begin(), order.end(), 0.0);
        std::ranges::stable_sort(order, {}, [&](double index) { return scaled[static_cast<size_t>(index)]; });
        return order;
    }

    static std::vector<double> unmasked(const std::vector<double>& mask, double run) {
        std::vector<double> seen;
        for (size_t position = 0; position < mask.size(); ++position)
            if (!std::isinf(mask[position])) seen.push_back(static_cast<double>(position));
        if (seen.empty()) return {0, -1, 0, 0};
        const bool is_even = static_cast<double>(std::ranges::count(mask, 0.0)) == seen.back() - seen.front() + 1;
        return {seen.front(), run, seen.back(), is_even ? 0.0 : 1.0};
    }

    std::vector<double> quantized(const std::vector<double>& values) const {
        const int zero = quant::scheme(op_.quantized).zero;
        std::vector<int32_t> words(op_.output.extents[0]);
        auto* block = reinterpret_cast<std::byte*>(words.data());
        for (size_t first = 0; first < values.size(); first += 32, block += info(op_.quantized).bytes) {
            const std::span own = std::span(values).subspan(first, 32);
            const double extreme = std::ranges::max(own, {}, [](double value) { return std::abs(value); });
            const double scale = op_.quantized == Type::Q8_0 ? std::abs(extreme) / 127 : extreme / -8;
            quant::Codes codes{.factor = {static_cast<float>(scale)}};
            for (size_t i = 0; i < own.size(); ++i)
                codes.codes[i] = zero + std::min<int64_t>(scale == 0 ? 0 : std::lround(own[i] / scale), zero - 1);
            quant::pack(op_.quantized, codes, 32, block);
        }
        return {words.begin(), words.end()};
    }

    const Strided& op_;
    Inputs in_;
    Output& out_;
};

}  // namespace

void compute(const Strided& op, Inputs in, Outputs out) { Computation(op, in, out[0]).run(); }

}  // namespace millrace::reference
