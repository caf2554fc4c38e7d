#pragma once

#include "kernels/gpu/launch_builder.h"

/// The kernels of graph::Strided. Extents and strides are arguments, so one kernel serves every shape.
namespace millrace::gpu {

void strided(Target& target, const graph::Node& node);
/// These two serve ggml's KV cache.
Launch find_unmasked(const graph::Node& node, const graph::Strided& op);
Launch quantize_rows(const graph::Node& node, const graph::Strided& op);

using Index = std::array<U32, 4>;

/// A number for each of `count` axes from `first`.
class AxisArguments {
public:
    AxisArguments() = default;
    AxisArguments(LaunchBuilder& builder, const graph::StridedLayout::Axes& values, int first = 0, int count = 4);

    /// 0 for an axis that was left out.
    U32 in(const Kernel& k, int axis) const { return arguments_[axis].index < 0 ? U32(0) : arguments_[axis].in(k); }

    /// As extents, of which the last is not needed: where element `number` is.
    Index split(const Kernel& k, U32 number) const;
    /// As extents: where `at` falls in an operand that is repeated.
    Index wrap(const Kernel& k, const Index& at) const;
    /// As strides.
    U32 place(const Kernel& k, const Index& at) const;

private:
    std::array<Argument, 4> arguments_;
};

/// An operand of F32, F16 or I32. An absent tensor gives an absent one.
struct Elements {
    Elements(LaunchBuilder& builder, const char* name, const Tensor& tensor, Type type,
             Operand::Access access = Operand::Access::Read);

    explicit operator bool() const { return operand >= 0; }
    Words words() const { return Words(operand); }
    /// Of the F32 or the I32.
    U32 bits(U32 element) const;
    F32 load(U32 element) const { return as_float(bits(element)); }

    int operand = -1;
    bool half = false;
};

}  // namespace millrace::gpu
