#pragma once

#include "kernels/gpu/fused.h"
#include "kernels/gpu/operators.h"

namespace millrace::gpu {

/// The form in which a schedule wants the rows that it multiplies.
enum class Form {
    Bytes,  ///< signed, with a scale and a scaled sum for each group of 32
    Floats,
    Halves,       ///< scaled so that the row's largest fits
    MixedHalves,  ///< the same, in the order of quantised weights (Decoder::half_order)
};

/// Where the parts of a staged row lie, in words. It is padded with zeros to whole groups. A norm's weight is applied
/// to the values, but its scale, like that of halves, is a factor by which the finished sums are multiplied.
struct Staged {
    Staged(Form form, int groups);

    Form form;
    int groups;
    int scales;  ///< of Bytes
    int factor;
    int words;  ///< a multiple of 4
};

/// Brings a multiplicand into staged form, in a launch of its own or at the start of a product.
class Stager {
public:
    Stager(Draft& draft, const Multiplicand& x, const Staged& staged);

    /// The whole workgroup stages `row` at word `start` of `into`. It ends with no barrier.
    void stage(Kernel& k, U32 row, Words into, U32 start) const;

private:
    using Values = std::vector<F32>;
    void each_span(Kernel& k, int span, const std::function<void(U32 index, int reach)>& body) const;
    Values load(U32 row, U32 index, int span, int reach, Var<F32>& squares) const;
    void stage_bytes(Kernel& k, U32 row, Words into, U32 start, Var<F32>& squares) const;
    void stage_floats(Kernel& k, U32 row, Words into, U32 start, Var<F32>& squares) const;
    F32 stage_halves(Kernel& k, U32 row, Words into, U32 start, Var<F32>& squares) const;

    Source source_;
    View weight_;
    std::optional<float> epsilon_;
    int columns_;
    Staged staged_;
};

/// Appends a launch that stages every row, and returns them.
Tensor stage_rows(Target& target, const Multiplicand& x, const Staged& staged);

}  // namespace millrace::gpu
