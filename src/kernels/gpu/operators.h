#pragma once

#include <optional>

#include "kernels/gpu/formula.h"
#include "kernels/gpu/launch_builder.h"

/// Each function chooses schedules for an operator, with what is fused into it, and appends their launches.
namespace millrace::gpu {

void get_rows(Target& target, const graph::Node& node);
Launch copy(const Tensor& from, const Tensor& to);
void elementwise(Target& target, const Output& output);
void norm(Target& target, const graph::Norm& op, const Input& x, const Tensor& weight, const Tensor& bias,
          const Output& output);

/// The rows that weights multiply: an input, perhaps after an RMS norm over the whole row.
struct MatmulInput {
    Input input;
    std::optional<float> epsilon;
    Tensor norm_weight;
    int hadamard = 1;  ///< the width of a transform in place of the norm
};

/// One weight, or two of one shape and type whose results meet in the output's formula.
struct FusedMatmul {
    std::vector<Tensor> weights;
    std::vector<Tensor> biases;  ///< of experts: one for each weight, absent or not
    Output output;
};

/// What chooses among stacked weights.
struct Experts {
    Tensor ids;
    /// What the ids were routed from, if the matmul would otherwise wait a stage for them.
    Tensor logits;
    /// If present, the output has a row for each token: the sum of its experts' results, weighted by these.
    Tensor shares;
};

/// Matmuls of the same rows. With experts, there is one matmul.
void multiply(Target& target, const MatmulInput& x, const std::vector<FusedMatmul>& matmuls, const Experts& experts);
/// Whether `multiply` can take this MatmulInput::hadamard.
bool can_transform(const Capabilities& capabilities, int width);
/// Whether `multiply` can take Experts::shares with these.
bool can_combine(const Capabilities& capabilities, const Tensor& weights, const Tensor& x, const Tensor& ids);

void route(Target& target, const graph::Node& node);
void combine(Target& target, const Tensor& results, const Tensor& weights, const Output& output);

/// Heads on their way to attention or the cache: an RMS norm of each, RoPE and a Hadamard rotation, all optional.
struct Heads {
    Tensor x;
    int size = 0;
    std::optional<float> epsilon;
    Tensor norm_weight;
    std::optional<graph::Rope> rope;
    Tensor steps;
    Tensor row_info;
    int hadamard = 1;  ///< its width

    bool plain() const { return !epsilon && !rope && hadamard == 1; }
};

void write_heads(Target& target, const Heads& heads, const Tensor& output);
void write_cache(Target& target, const Heads& heads, const Tensor& row_info, const Tensor& pages, const Tensor& cache,
                 Type type);

struct Attending {
    graph::Attention op;
    Heads queries;
    Tensor keys;
    Tensor values;
    Tensor row_info;
    Tensor pages;
    Tensor sinks;
    Tensor output;
    Tensor mask;
    /// The step's keys and values, which the kernel writes to the cache as well as attends to.
    std::optional<std::array<Heads, 2>> fresh;

    /// Of those, a workgroup must compute all that its row may attend to.
    int fresh_rows() const { return op.decoding != 0 ? 1 : output.rows; }
    /// They lie in workgroup memory.
    bool can_take_fresh() const {
        return op.decoding != 0 || (output.rows <= 8 && output.rows * std::max(op.key_head, op.value_head) <= 2048);
    }
};

void attend(Target& target, const Attending& job);

void convolve(Target& target, const graph::Node& node);
void scan(Target& target, const graph::Node& node);
void delta_rule(Target& target, const graph::Node& node);
void adjust(Target& target, const graph::Node& node);
void sample(Target& target, const graph::Node& node);

}  // namespace millrace::gpu
