#include "base/cat.h"
#include "check/cases.h"
#include "graph/ops.h"

namespace millrace::check {
namespace {

/// A state carries each row's rounding on to the rows after it.
constexpr double recurrent_tolerance = 10 * tolerance::f32;

Tensor convolved(Fixture& f, const Batch& batch, int channels, bool bias) {
    return convolve(f.input(batch.rows, channels + 5).slice_columns(5, channels), f.input(channels, 4),
                    bias ? f.input(1, channels) : Tensor{}, batch.state(3 * channels), batch.runs);
}

/// Rows of bias, A and, for the scan, D. A is negative, so that the state decays.
Tensor constants(Fixture& f, int rows, int heads) {
    std::vector<float> values = f.uniform(static_cast<size_t>(rows) * heads, -1, 1);
    for (int head = 0; head < heads; ++head) values[heads + head] = f.uniform(-0.5F, -0.02F);
    return f.resident(Type::F32, rows, heads, values);
}

void mamba(Fixture& f, const BatchShape& shape, int heads, int head, int groups, int size) {
    const Batch batch(f, shape);
    const int inner = heads * head;
    const int states = groups * size;
    const Tensor mixed = convolved(f, batch, inner + 2 * states, true);
    const Tensor y = scan(mixed.slice_columns(0, inner), mixed.slice_columns(inner, states),
                          mixed.slice_columns(inner + states, states), f.input(batch.rows, heads, -3, 3),
                          constants(f, 3, heads), batch.state(inner * size), batch.runs, groups);
    f.keep(graph::Norm{inner / groups, 1e-5F}, {y * silu(f.input(batch.rows, inner)), f.input(1, inner)});
}

void delta_net(Fixture& f, const BatchShape& shape, int heads, int head, int key_heads, int size,
               bool grouped = false) {
    const Batch batch(f, shape);
    const int keys = key_heads * size;
    const Tensor mixed = convolved(f, batch, 2 * keys + heads * head, false);
    f.keep(graph::DeltaRule{key_heads, 1e-6F, grouped},
           {mixed.slice_columns(0, keys), mixed.slice_columns(keys, keys), mixed.slice_columns(2 * keys, heads * head),
            f.input(batch.rows, heads, -3, 3), f.input(batch.rows, heads, -3, 3), constants(f, 2, heads),
            batch.state(heads * head * size), batch.runs});
}

}  // namespace

void add_recurrent_cases(Cases& cases) {
    const BatchShape decoding{{{9, 1}, {0, 1}}, 1};
    const BatchShape prompts{{{0, 70}, {5, 2}, {40, 1}, {0, 2}, {7, 17}}, 4};
    const BatchShape drafts{{{5, 8, 7}, {9, 1}, {3, 1, 1}, {0, 3, 1}, {2, 10, 3}}, 2};
    const BatchShape one_draft{{{5, 2, 1}}};
    cases.emplace_back("scan and delta_rule with drafted rows", recurrent_tolerance, [=](Fixture& f) {
        mamba(f, drafts, 6, 10, 2, 22);
        delta_net(f, drafts, 4, 12, 2, 18);
        delta_net(f, one_draft, 4, 12, 2, 18);
    });
    cases.emplace_back("convolve with 2 and 5 taps", tolerance::f32, [=](Fixture& f) {
        const Batch batch(f, prompts);
        for (const int taps : {2, 5}) {
            f.keep(graph::Convolve{.activated = taps == 5},
                   {f.input(batch.rows, 37), f.input(37, taps), {}, batch.state((taps - 1) * 37), batch.runs});
        }
    });
    cases.emplace_back("scan in a Mamba-2 layer, decoding", recurrent_tolerance,
                       [=](Fixture& f) { mamba(f, decoding, 4, 64, 1, 128); });
    cases.emplace_back("scan in a Mamba-2 layer, several prompts", recurrent_tolerance,
                       [=](Fixture& f) { mamba(f, prompts, 6, 10, 2, 22); });
    cases.emplace_back("delta_rule in its layer, decoding", recurrent_tolerance,
                       [=](Fixture& f) { delta_net(f, decoding, 2, 128, 1, 128); });
    cases.emplace_back("delta_rule in its layer, several prompts", recurrent_tolerance,
                       [=](Fixture& f) { delta_net(f, prompts, 4, 12, 2, 18); });
    cases.emplace_back("delta_rule with adjacent heads sharing keys", recurrent_tolerance,
                       [=](Fixture& f) { delta_net(f, decoding, 6, 8, 2, 16, true); });
}

}  // namespace millrace::check
