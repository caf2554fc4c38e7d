#include "kernels/gpu/product/staging.h"

#include "kernels/gpu/decoder.h"

namespace millrace::gpu {
namespace {

F32 largest_magnitude(std::span<const F32> values) {
    if (values.size() == 1) return abs(values[0]);
    const F32 left = largest_magnitude(values.first(values.size() / 2));
    return max(left, largest_magnitude(values.subspan(values.size() / 2)));
}

/// Rounds four values of at most 127 and packs them. Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
U32 pack_bytes(std::span<const F32> values, F32 scale) {
    const auto byte = [&](int i) { return (bits_of(fma(values[i], scale, 12582912.0F)) & 255) << 8 * i; };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

}  // namespace

Staged::Staged(Form form, int groups) : form(form), groups(groups), scales(8 * groups) {
    factor = groups * (form == Form::Bytes ? 10 : form == Form::Floats ? 32 : 16);
    words = round_up(factor + 1, form == Form::Bytes ? 4 : 16);
}

Stager::Stager(Draft& draft, const Multiplicand& x, const Staged& staged)
    : source_(draft, x.input, false),
      weight_(draft.read("norm", x.norm_weight)),
      epsilon_(x.epsilon),
      columns_(x.input.columns),
      staged_(staged) {
    draft.fix(static_cast<int>(staged.form), staged.groups, x.epsilon.has_value(),
              std::bit_cast<uint32_t>(x.epsilon.value_or(0)));
}

/// Shares out the row's spans of columns. Every thread takes every turn, so some get an index past the end.
void Stager::each_span(Kernel& k, int span, const std::function<void(U32, int)>& body) const {
    const int turns = divide_up(staged_.groups * group_size / span, k.threads());
    const int reach = turns * k.threads();
    if (turns * span > 32)
        return k.loop("first", 0, reach, k.threads(), [&](U32 first) { body(first + k.thread(), reach); });
    for (int turn = 0; turn < turns; ++turn) body(k.thread() + turn * k.threads(), (turn + 1) * k.threads());
}

Stager::Values Stager::load(U32 row, U32 index, int span, int reach, Var<F32>& squares) const {
    Values values;
    const int quads = span / 4;
    for (int q = 0; q < quads; ++q) {
        const Four x = source_.load4(row, index * quads + q, reach * quads);
        const Four gain = weight_ ? weight_[0].load4(index * quads + q, reach * quads) : x;
        if (epsilon_) squares += x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
        for (int i = 0; i < 4; ++i) values.push_back(weight_ ? x[i] * gain[i] : x[i]);
    }
    return values;
}

void Stager::stage_bytes(Kernel& k, U32 row, Words into, U32 start, Var<F32>& squares) const {
    // A thread takes as much of a group as lets the workgroup cover the row in one turn, and shuffles find the rest.
    const int fewest = std::max(4, group_size / std::max(1, k.capabilities().subgroup));
    const int wanted = power_above(divide_up(staged_.groups * group_size, k.threads()));
    const int span = std::max(fewest, std::min(wanted, tunable("span", 8)));
    const int lanes = group_size / span;
    each_span(k, span, [&](U32 index, int reach) {
        const Values values = load(row, index, span, reach, squares);
        const F32 largest = k.let("largest", k.lane_max(largest_magnitude(values), lanes));
        const F32 inverse = 127.0F / max(largest, 1e-30F);
        std::vector<U32> codes;
        Var<I32> sum("sum", 0);
        Var<F32> poison("poison", 0.0F);
        for (int first = 0; first < span; first += 4) {
            codes.push_back(pack_bytes(std::span(values).subspan(first), inverse));
            sum = dot4(codes.back(), 0x01010101U, sum);
            poison += values[first] + values[first + 1] + values[first + 2] + values[first + 3];
        }
        // Rounding would turn NaN into a number. Passing it on in the sum lets the fault be seen.
        const Bool finite = (bits_of(poison.get()) & 0x7f800000U) != 0x7f800000U;
        const F32 total = k.lane_sum(select(finite, to_float(sum.get()), poison), lanes);
        const F32 scale = select((bits_of(total) & 0x7f800000U) != 0x7f800000U, largest / 127.0F, total);
        when_below(k, index, staged_.groups * lanes, reach, [&] {
            for (int w = 0; w < span / 4; ++w) into.store(start + index * (span / 4) + w, codes[w]);
            k.when(index % lanes == 0, [&] {
                into.store(start + staged_.scales + index / lanes * 2, scale);
                into.store(start + staged_.scales + index / lanes * 2 + 1, scale * total);
            });
        });
    });
}

void Stager::stage_floats(Kernel& k, U32 row, Words into, U32 start, Var<F32>& squares) const {
    each_span(k, 4, [&](U32 index, int reach) {
        const Values v = load(row, index, 4, reach, squares);
        when_below(k, index, staged_.groups * 8, reach,
                   [&] { into.store_quad(start / 4 + index, quad_of({v[0], v[1], v[2], v[3]})); });
    });
}

F32 Stager::stage_halves(Kernel& k, U32 row, Words into, U32 start, Var<F32>& squares) const {
    constexpr float top = 16384;
    Var<F32> largest("largest", 1e-30F);
    each_span(k, 8, [&](U32 index, int reach) {
        largest = max(largest, largest_magnitude(load(row, index, 8, reach, squares)));
    });
    const F32 factor = k.let("factor", k.workgroup_max(largest) / top);
    const F32 inverse = 1.0F / factor;
    const auto order = Decoder::half_order(staged_.form == Form::MixedHalves);
    Var<F32> unused("unused", 0.0F);
    each_span(k, 8, [&](U32 index, int reach) {
        const Values v = load(row, index, 8, reach, unused);
        const auto pair = [&](int w) {
            return pack_halves(v[w / 2 * 4 + order[w % 2 * 2]] * inverse,
                               v[w / 2 * 4 + order[w % 2 * 2 + 1]] * inverse);
        };
        when_below(k, index, staged_.groups * 4, reach,
                   [&] { into.store_quad(start / 4 + index, make_quad(pair(0), pair(1), pair(2), pair(3))); });
    });
    return factor;
}

void Stager::stage(Kernel& k, U32 row, Words into, U32 start) const {
    Var<F32> squares("squares", 0.0F);
    Var<F32> factor("factor", 1.0F);
    switch (staged_.form) {
        case Form::Bytes: stage_bytes(k, row, into, start, squares); break;
        case Form::Floats: stage_floats(k, row, into, start, squares); break;
        default: factor = stage_halves(k, row, into, start, squares);
    }
    if (epsilon_) factor *= rsqrt(k.workgroup_sum(squares) / static_cast<float>(columns_) + *epsilon_);
    k.when(k.thread() == 0, [&] { into.store(start + staged_.factor, factor.get()); });
}

Tensor stage_rows(Target& target, const Multiplicand& x, const Staged& staged) {
    constexpr std::array names = {"bytes", "floats", "halves", "halves"};
    Draft draft(cat("stage_", names[static_cast<int>(staged.form)], '_', x.input.columns));
    const Tensor rows = target.scratch(x.input.rows, staged.words);
    const Stager stager(draft, x, staged);
    const View y = draft.write("staged", rows);
    const int wanted = power_above(staged.groups * (x.input.rows > target.compute_units() ? 1 : 8));
    target.launches.push_back(draft.finish(rows.rows, target.threads(std::clamp(wanted, 64, 1024)), [=](Kernel& k) {
        stager.stage(k, k.group_id(), y.words(), k.group_id() * y.stride);
    }));
    return rows;
}

}  // namespace millrace::gpu
