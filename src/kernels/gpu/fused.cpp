#include "kernels/gpu/fused.h"

#include <bit>
#include <limits>
#include <numbers>

namespace millrace::gpu {
namespace {

using graph::Binary;
using graph::Unary;

/// Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7; no shading language has erf.
F32 normal_distribution(F32 x) {
    const F32 z = abs(x) * (1 / std::numbers::sqrt2_v<float>);
    const F32 t = 1.0F / fma(z, 0.3275911F, 1.0F);
    const F32 series =
        fma(fma(fma(fma(t, 1.061405429F, -1.453152027F), t, 1.421413741F), t, -0.284496736F), t, 0.254829592F);
    const F32 tail = series * t * exp(-(z * z)) * 0.5F;
    return select(x < 0.0F, tail, 1.0F - tail);
}

// Some drivers' exp gives a number for NaN.
Bool is_nan(F32 x) { return (bits_of(x) << 1) > 0xFF000000U; }

F32 unary(const Unary& op, F32 x) {
    switch (op.kind) {
        case Unary::Kind::Affine: return fma(x, op.a, op.b);
        case Unary::Kind::Silu: return x * sigmoid(x * op.a);
        case Unary::Kind::Sigmoid: return sigmoid(x);
        case Unary::Kind::GeluTanh: return x * sigmoid(x * fma(x * x, 0.0713548163F, 1.5957691216F));
        case Unary::Kind::GeluErf: return x * normal_distribution(x);
        case Unary::Kind::Relu: return max(x, 0.0F);
        case Unary::Kind::ReluSquared: return max(x, 0.0F) * x;
        case Unary::Kind::Softcap: return select(is_nan(x), x, softcap(x, op.a));
        case Unary::Kind::Clamp: return min(max(x, std::max(op.a, -3e38F)), std::min(op.b, 3e38F));
    }
    return x;
}

F32 binary(const Binary& op, F32 x, F32 y) {
    if (op.kind == Binary::Kind::Add) return x + y;
    return x * y;
}

/// Whether the float with these bits is above a positive limit. A comparison of floats would do, but where the API
/// promises nothing about NaN, NVIDIA's compiler turns that and its select into a minimum, which drops NaN.
Bool exceeds(U32 bits, float limit) {
    const auto least = std::bit_cast<uint32_t>(limit) + 1;
    return bits - least <= std::bit_cast<uint32_t>(std::numeric_limits<float>::infinity()) - least;
}

/// exp(x), which stays finite. NaN does not count as large.
F32 bounded_exp(F32 x) { return exp(select(exceeds(bits_of(x), 80), 80.0F, x)); }

}  // namespace

F32 clamped(F32 x, float limit) {
    constexpr uint32_t sign = 0x80000000U;
    const U32 bits = bits_of(x);
    return as_float(select(exceeds(bits & ~sign, limit), (bits & sign) | std::bit_cast<uint32_t>(limit), bits));
}

F32 sigmoid(F32 x) { return 1.0F / (bounded_exp(-x) + 1.0F); }

// Some drivers' tanh gives NaN for large arguments.
F32 softcap(F32 x, float limit) { return limit - (2 * limit) / (bounded_exp(x * (2 / limit)) + 1.0F); }

// Butterflies between a thread's own columns, and then between threads.
std::vector<F32> hadamard(Kernel& k, std::vector<F32> values, int width) {
    const int span = static_cast<int>(values.size());
    for (int distance = 1; distance < width; distance *= 2) {
        std::vector<F32> mixed;
        if (distance < span) {
            for (int i = 0; i < span; ++i)
                mixed.push_back((i & distance) == 0 ? values[i] + values[i + distance]
                                                    : values[i - distance] - values[i]);
        } else {
            const std::vector<F32> others = k.exchange(values, distance / span);
            const F32 sign = select((k.thread() & distance / span) == 0, F32(1.0F), -1.0F);
            for (int i = 0; i < span; ++i) mixed.push_back(fma(values[i], sign, others[i]));
        }
        values = std::move(mixed);
    }
    return values;
}

Fused::Fused(LaunchBuilder& builder, const Formula& formula, bool in_place) : formula_(formula) {
    for (const auto& [what, left, right] : formula.terms) {
        builder.fix(what.index(), left, right);
        if (const auto* tensor = std::get_if<Tensor>(&what)) {
            views_.push_back(in_place ? builder.read_in_place("term", *tensor) : builder.read("term", *tensor));
        } else if (const auto* result = std::get_if<Formula::Result>(&what)) {
            builder.fix(result->index);
        } else {
            builder.fix(std::holds_alternative<Unary>(what) ? key_of(std::get<Unary>(what))
                                                            : key_of(std::get<Binary>(what)));
        }
    }
}

std::vector<F32> Fused::fetch(U32 row, U32 column) const {
    std::vector<F32> fetched;
    fetched.reserve(views_.size());
    for (const View& view : views_) fetched.push_back(view[row].load(view.columns == 1 ? U32(0) : column));
    return fetched;
}

F32 Fused::evaluate(std::span<const F32> fetched, std::span<const F32> results) const {
    std::vector<F32> values;
    size_t next = 0;
    for (const auto& [what, left, right] : formula_.terms) {
        if (std::holds_alternative<Tensor>(what)) {
            values.push_back(fetched[next++]);
        } else if (const auto* result = std::get_if<Formula::Result>(&what)) {
            values.push_back(results[result->index]);
        } else if (const auto* op = std::get_if<Unary>(&what)) {
            values.push_back(unary(*op, values[left]));
        } else {
            values.push_back(binary(std::get<Binary>(what), values[left], values[right]));
        }
    }
    return values.back();
}

std::vector<Four> Fused::fetch4(U32 row, U32 vec4, int reach) const {
    std::vector<Four> fetched;
    for (const View& view : views_) {
        if (view.columns == 1) {
            const F32 value = view[row].load(0);
            fetched.push_back({value, value, value, value});
        } else {
            fetched.push_back(view[row].load4(vec4, reach));
        }
    }
    return fetched;
}

Four Fused::evaluate4(std::span<const Four> fetched, std::span<const Four> results) const {
    const auto component = [](std::span<const Four> fours, int i) {
        std::vector<F32> values;
        for (const Four& four : fours) values.push_back(four[i]);
        return values;
    };
    return make_four([&](int i) { return evaluate(component(fetched, i), component(results, i)); });
}

Four Source::evaluate4(std::span<const Four> fetched, U32 vec4, int reach) const {
    const Four values = fused_.evaluate4(fetched, {});
    if (reach * 4 <= width_) return values;
    return make_four([&](int i) { return select(vec4 * 4 + i < width_, values[i], 0.0F); });
}

}  // namespace millrace::gpu
