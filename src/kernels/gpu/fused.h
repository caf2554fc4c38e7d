#pragma once

#include "kernels/gpu/formula.h"
#include "kernels/gpu/launch_builder.h"

namespace millrace::gpu {

/// To ±limit. Unlike min and max, this keeps NaN, so that a fault shows in the logits.
F32 clamped(F32 x, float limit);
F32 sigmoid(F32 x);
F32 softcap(F32 x, float limit);
/// Transforms each `width` columns, where adjacent threads hold adjacent `values`. It leaves out the factor
/// 1 / sqrt(width), and is reached as Kernel::exchange is.
std::vector<F32> hadamard(Kernel& k, std::vector<F32> values, int width);

/// A formula whose tensors are operands of a launch.
class Fused {
public:
    Fused() = default;
    /// `in_place`: each element is read only by the thread that writes it, and before it does.
    Fused(LaunchBuilder& builder, const Formula& formula, bool in_place);

    int tensors() const { return static_cast<int>(views_.size()); }

    /// Loads the tensors' elements. It is apart from `evaluate` so that a kernel can ask for them early.
    std::vector<F32> fetch(U32 row, U32 column) const;
    F32 evaluate(std::span<const F32> fetched, std::span<const F32> results) const;

    /// The same for four columns, as Row::load4 takes them; those past the end are unspecified.
    std::vector<Four> fetch4(U32 row, U32 vec4, int reach) const;
    Four evaluate4(std::span<const Four> fetched, std::span<const Four> results) const;

private:
    Formula formula_;
    std::vector<View> views_;
};

/// The input of a kernel, with zeros past its end.
class Source {
public:
    Source() = default;
    Source(LaunchBuilder& builder, const Input& input, bool in_place)
        : fused_(builder, input.formula, in_place), width_(input.columns) {
        builder.fix(width_);
    }

    int tensors() const { return fused_.tensors(); }
    F32 load(U32 row, U32 column) const { return fused_.evaluate(fused_.fetch(row, column), {}); }
    std::vector<Four> fetch4(U32 row, U32 vec4, int reach) const { return fused_.fetch4(row, vec4, reach); }
    Four evaluate4(std::span<const Four> fetched, U32 vec4, int reach) const;

private:
    Fused fused_;
    int width_ = 0;
};

/// The output of a kernel.
struct Sink {
    Sink() = default;
    Sink(LaunchBuilder& builder, const Output& output)
        : fused(builder, output.formula, true), view(builder.write("output", output.tensor)) {}

    void store(U32 row, U32 column, std::span<const F32> results) const {
        view[row].store(column, fused.evaluate(fused.fetch(row, column), results));
    }
    void store4(Kernel& k, U32 row, U32 vec4, int reach, std::span<const Four> results) const {
        view[row].store4(k, vec4, reach, fused.evaluate4(fused.fetch4(row, vec4, reach), results));
    }

    Fused fused;
    View view;
};

}  // namespace millrace::gpu
