#include "kernels/gpu/matmul/activations.h"

#include <cmath>

#include "kernels/gpu/decoder.h"

namespace millrace::gpu {
namespace {

F32 largest_magnitude(std::span<const F32> values) {
    if (values.size() == 1) return abs(values[0]);
    const F32 left = largest_magnitude(values.first(values.size() / 2));
    return max(left, largest_magnitude(values.subspan(values.size() / 2)));
}

F32 total_magnitude(std::span<const F32> values) {
    return values.size() == 1 ? abs(values[0]) : total_magnitude(values.subspan(1)) + abs(values[0]);
}

Bool is_finite(F32 x) { return (bits_of(x) & 0x7f800000U) != 0x7f800000U; }

/// Rounds four values of at most 127 and packs them. Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
U32 pack_bytes(std::span<const F32> values, F32 scale) {
    const auto byte = [&](int i) { return (bits_of(fma(values[i], scale, 12582912.0F)) & 255) << 8 * i; };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

}  // namespace

ActivationLayout::ActivationLayout(ActivationFormat format, int groups, bool interleaved, HalfRange range)
    : format(format), groups(groups), interleaved(interleaved), range(range), scales(8 * groups) {
    factor = groups * (format == ActivationFormat::Bytes ? 10 : format == ActivationFormat::Floats ? 32 : 16);
    words = round_up(factor + 1, format == ActivationFormat::Bytes ? 4 : 16);
}

ActivationQuantizer::ActivationQuantizer(LaunchBuilder& builder, const MatmulInput& x,
                                         const ActivationLayout& activations)
    : source_(builder, x.input, false),
      weight_(builder.read("norm", x.norm_weight)),
      epsilon_(x.epsilon),
      hadamard_(x.hadamard),
      columns_(x.input.columns),
      layout_(activations) {
    builder.fix(static_cast<int>(activations.format), activations.groups, activations.interleaved,
                static_cast<int>(activations.range), x.epsilon.has_value(),
                std::bit_cast<uint32_t>(x.epsilon.value_or(0)), x.hadamard);
}

/// The columns that a thread takes in a turn. Shuffles find the rest of a group of bytes.
int ActivationQuantizer::span(const Kernel& k) const {
    if (layout_.format != ActivationFormat::Bytes) return layout_.format == ActivationFormat::Floats ? 4 : 8;
    const int fewest = std::max(4, group_size / std::max(1, k.capabilities().subgroup));
    return std::max(fewest, std::min(power_above(divide_up(layout_.groups * group_size, k.threads())), 8));
}

int ActivationQuantizer::turns(const Kernel& k) const {
    return divide_up(layout_.groups * group_size / span(k), k.threads());
}

/// For each vec4, the formula's tensors and then the norm's weight.
std::vector<Four> ActivationQuantizer::fetch_span(const Kernel& k, U32 row, U32 index, int reach) const {
    std::vector<Four> fetched;
    const int vec4s = span(k) / 4;
    for (int q = 0; q < vec4s; ++q) {
        append(fetched, source_.fetch4(row, index * vec4s + q, reach * vec4s));
        if (weight_) fetched.push_back(weight_[0].load4(index * vec4s + q, reach * vec4s));
    }
    return fetched;
}

ActivationQuantizer::Early ActivationQuantizer::variables(Kernel& k) const {
    constexpr int most_registers = 64;
    const int floats = span(k) * (source_.tensors() + (weight_ ? 1 : 0));
    Early early;
    for (int turn = 0;
         turn < turns(k) && turns(k) * floats <= most_registers * std::min(k.threads(), 512) / k.threads(); ++turn) {
        early.push_back(k.vars<F32>("early", floats, 0.0F));
    }
    return early;
}

void ActivationQuantizer::fetch(Kernel& k, U32 row, Early& early, Fetching what) const {
    const int spans = layout_.groups * group_size / span(k);
    for (int turn = 0; turn < std::ssize(early); ++turn) {
        const U32 index = k.thread() + turn * k.threads();
        when_below(k, index, spans, (turn + 1) * k.threads(), [&] {
            // A load whose value is not used is not printed.
            const std::vector<Four> fetched = fetch_span(k, row, index, spans);
            for (int i = 0; i < std::ssize(fetched); ++i) {
                const bool is_weight = weight_ && i % (source_.tensors() + 1) == source_.tensors();
                if (what == (is_weight ? Fetching::Row : Fetching::NormWeight)) continue;
                for (int column = 0; column < 4; ++column) early[turn][4 * i + column] = fetched[i][column];
            }
        });
    }
}

/// Shares out the row's spans, and returns this thread's squares. A subgroup takes a turn as a whole or not at all,
/// so some threads get an index past the end.
F32 ActivationQuantizer::each_span(Kernel& k, U32 row, const Early& early, const SpanBody& body) const {
    const int vec4s = span(k) / 4;
    const int reach = round_up(layout_.groups * group_size / span(k), std::max(1, k.capabilities().subgroup));
    Var<F32> squares("squares", 0.0F);
    const auto turn = [&](U32 index, std::span<const Four> fetched) {
        Values values;
        for (int q = 0; q < vec4s; ++q) {
            const auto own = fetched.subspan(q * fetched.size() / vec4s, fetched.size() / vec4s);
            const Four x = source_.evaluate4(own, index * vec4s + q, reach * vec4s);
            if (epsilon_) squares += x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
            for (int i = 0; i < 4; ++i) values.push_back(weight_ ? x[i] * own.back()[i] : x[i]);
        }
        if (hadamard_ == 1) return body(index, reach, values);
        Values scaled;
        for (const F32& value : values) scaled.push_back(value * (1 / std::sqrt(static_cast<float>(hadamard_))));
        body(index, reach, hadamard(k, scaled, hadamard_));
    };
    if (early.empty())
        k.loop("span", k.thread(), reach, k.threads(),
               [&](U32 index) { turn(index, fetch_span(k, row, index, reach)); });
    for (int t = 0; t < std::ssize(early); ++t) {
        const U32 index = k.thread() + t * k.threads();
        when_below(k, index, reach, (t + 1) * k.threads(), [&] {
            std::vector<Four> fetched;
            for (size_t first = 0; first < early[t].size(); first += 4) {
                fetched.push_back(make_four([&](int i) { return early[t][first + i].get(); }));
            }
            turn(index, fetched);
        });
    }
    return squares;
}

void ActivationQuantizer::store_bytes(Kernel& k, U32 index, int reach, const Values& values, Words into,
                                      U32 start) const {
    const int words = span(k) / 4;
    const int lanes = 8 / words;
    const F32 largest = k.let("largest", k.lane_max(largest_magnitude(values), lanes));
    const F32 inverse = 127.0F / max(largest, 1e-30F);
    std::vector<U32> codes;
    Var<I32> sum("sum", 0);
    Var<F32> poison("poison", 0.0F);
    for (size_t first = 0; first < values.size(); first += 4) {
        codes.push_back(pack_bytes(std::span(values).subspan(first), inverse));
        sum = dot4(codes.back(), 0x01010101U, sum);
        poison += values[first] + values[first + 1] + values[first + 2] + values[first + 3];
    }
    // Rounding would turn NaN into a number. Passing it on in the scale lets the fault be seen.
    const F32 total = k.lane_sum(select(is_finite(poison), to_float(sum.get()), poison), lanes);
    const F32 scale = select(is_finite(total), largest / 127.0F, total);
    when_below(k, index, layout_.groups * lanes, reach, [&] {
        for (int w = 0; w < words; ++w) into.store(start + index * words + w, codes[w]);
        k.when(index % lanes == 0, [&] {
            into.store(start + layout_.scales + index / lanes * 2, scale);
            into.store(start + layout_.scales + index / lanes * 2 + 1, scale * total);
        });
    });
}

F32 ActivationQuantizer::quantize(Kernel& k, U32 row, const Early& early, Words into, U32 start) const {
    return each_span(k, row, early, [&](U32 index, int reach, const Values& v) {
        if (layout_.format == ActivationFormat::Bytes) return store_bytes(k, index, reach, v, into, start);
        when_below(k, index, layout_.groups * 8, reach,
                   [&] { into.store_vec4(start / 4 + index, vec4_of({v[0], v[1], v[2], v[3]})); });
    });
}

std::array<F32, 2> ActivationQuantizer::quantize_halves(Kernel& k, U32 row, const Early& early, Words into,
                                                        U32 start) const {
    const bool is_full = layout_.range == HalfRange::Full;
    const float top = is_full ? 16384 : 0.99F;
    Var<F32> largest("largest", 1e-30F);
    const F32 squares = each_span(k, row, early, [&](U32 /*index*/, int /*reach*/, const Values& v) {
        largest =
            max(largest, is_full ? largest_magnitude(v) : k.lane_sum(total_magnitude(v), 4 * group_size / span(k)));
    });
    const F32 factor = k.let("factor", k.workgroup_max(largest) / top);
    const F32 inverse = 1.0F / factor;
    const auto order = Decoder::half_order(layout_.format == ActivationFormat::MixedHalves);
    each_span(k, row, early, [&](U32 index, int reach, const Values& v) {
        const auto pair = [&](int w) {
            return pack_halves(v[w / 2 * 4 + order[w % 2 * 2]] * inverse,
                               v[w / 2 * 4 + order[w % 2 * 2 + 1]] * inverse);
        };
        const U32 place = layout_.interleaved ? index / 16 * 16 + index % 4 * 4 + index / 4 % 4 : index;
        when_below(k, index, layout_.groups * 4, reach,
                   [&] { into.store_vec4(start / 4 + place, make_vec4(pair(0), pair(1), pair(2), pair(3))); });
    });
    return {squares, factor};
}

// A thread holds at least four columns, and only a subgroup is sure to take its turn together.
bool can_transform(const Capabilities& capabilities, int width) {
    return width <= 4 * std::max(1, capabilities.subgroup);
}

Tensor quantize_activations(Target& target, const MatmulInput& x, const ActivationLayout& activations, int padding) {
    constexpr std::array names = {"bytes", "floats", "halves", "halves"};
    LaunchBuilder builder(cat("quantize_", names[static_cast<int>(activations.format)], '_', x.input.columns));
    const Tensor padded = target.scratch(x.input.rows + padding, activations.words);
    const Tensor rows = padded.slice_rows(0, x.input.rows);
    const ActivationQuantizer quantizer(builder, x, activations);
    const View y = builder.write("activations", rows);
    // Only a norm's sum of squares shows how many threads took a row.
    const int usual = x.input.rows > target.compute_units() ? 2 : 8;
    const int wanted = power_above(activations.groups * (target.policy.deterministic && x.epsilon ? 4 : usual));
    target.launches.push_back(builder.finish(rows.rows, target.threads(std::clamp(wanted, 64, 1024)), [=](Kernel& k) {
        const U32 row = k.group_id();
        ActivationQuantizer::Early early = quantizer.variables(k);
        quantizer.fetch(k, row, early);
        const auto [squares, scale] =
            activations.format >= ActivationFormat::Halves
                ? quantizer.quantize_halves(k, row, early, y.words(), row * y.stride)
                : std::array{quantizer.quantize(k, row, early, y.words(), row * y.stride), F32(1.0F)};
        const F32 factor = quantizer.normalized() ? scale * quantizer.norm_factor(k.workgroup_sum(squares)) : scale;
        k.when(k.thread() == 0, [&] { y[row].store(activations.factor, factor); });
    }));
    return padded;
}

}  // namespace millrace::gpu
