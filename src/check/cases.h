#pragma once

#include "check/check.h"
#include "check/fixture.h"

namespace millrace::check {

/// Bounds on the typical relative error (compiler/difference.h), each from the coarsest arithmetic that a kernel may
/// use there.
namespace tolerance {

constexpr double exact = 0;
/// Some hundred roundings to f32, or an exponential, which Vulkan lets err by 3 + 2|x| units in the last place.
constexpr double f32 = 1e-5;
/// One rounding to f16; and Vulkan's bound on sine and cosine.
constexpr double half = 0x1p-11;
/// Queries and probabilities as f16, with the scores' error enlarged by their size, about 4.
constexpr double attention = 4 * half;
/// Uniform activations in steps of 1/127 of their block's largest err by 1/254 of their root mean square. A weight's
/// codes are up to twice its size where a min offsets them.
constexpr double matmul = 2.0 / 254;

}  // namespace tolerance

struct Case {
    std::string name;  ///< starts with the operator that it is about
    double tolerance = 0;
    std::function<void(Fixture&)> build;
};

using Cases = std::vector<Case>;

/// A failure of the device to compile or run the case is an outcome too, unless it is OutOfMemory or DeviceLost.
Outcome run_case(const Case& which, Device& device, compiler::Executor& executor);

/// Of a fixture that has run once.
Outcome judge(const Fixture& fixture, double tolerance);

void add_row_cases(Cases& cases);
void add_matmul_cases(Cases& cases);
void add_attention_cases(Cases& cases);
void add_recurrent_cases(Cases& cases);
/// For GPUs only.
void add_strided_cases(Cases& cases);

/// A few cases that between them take each fast path.
Cases probe_cases();

// Builders that the cases share with the timings and the probes.

/// An overflow is reported because its NaN reaches the logits, but neither Vulkan nor WGSL promises to keep one.
Case nan_case();
Case matmul_case(Type type, int outputs, int inputs, int rows);
/// Of weights whose scales are subnormal halves.
Case small_scales_case(Type type, int rows);
/// Norm, gate and up, activation, down, residual.
Case feed_forward_case(Type type, int width, int hidden, int rows);
/// The same, routed among experts.
Case experts_case(Type type, int width, int experts, int used, int rows);
/// Many short stages, each of which needs all of the one before.
Case chain_case(int width);

struct Heads {
    int query;
    int cache;
    int size;
};

/// What a layer may have besides rope, cache write and attention.
struct AttentionExtras {
    int window = 0;
    float softcap = 0;
    bool sinks = false;
    bool head_norm = false;
    bool adjacent_pairs = false;
};

Case attention_case(const std::string& what, Heads heads, const BatchShape& shape, AttentionExtras extras = {});

Tensor rope_steps(Fixture& fixture, int pairs);
/// A row of settings for each of `rows`, taken from `settings` in turn, with a counter of its own.
Tensor sampling_rows(Fixture& fixture, int rows, const std::vector<graph::Sampling>& settings);

}  // namespace millrace::check
