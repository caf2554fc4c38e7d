#pragma once

#include "kernels/gpu/fused.h"
#include "kernels/gpu/operators.h"

namespace millrace::gpu {

/// The form in which a schedule wants the rows that it multiplies.
enum class ActivationFormat {
    Bytes,  ///< signed, with a scale and a scaled sum for each group of 32
    Floats,
    Halves,       ///< scaled so that the row's largest fits
    MixedHalves,  ///< the same, in the order of quantised weights (Decoder::half_order)
};

/// How rows are scaled into halves.
enum class HalfRange {
    Full,
    /// The sizes of each four groups add up to less than 1, so no sum of their products with halves overflows a half.
    ForHalfSums,
};

/// Where the parts of a quantised row lie, in words. It is padded with zeros to whole groups. A norm's weight is
/// applied to the values, but its scale, like that of halves, is a factor by which the finished sums are multiplied.
struct ActivationLayout {
    ActivationLayout(ActivationFormat format, int groups, bool interleaved = false, HalfRange range = HalfRange::Full);

    auto operator<=>(const ActivationLayout&) const = default;

    ActivationFormat format;
    int groups;
    /// Of halves: each four groups are interleaved vec4 by vec4, so that four lanes with a group each read adjacent
    /// memory.
    bool interleaved;
    HalfRange range;
    int scales;  ///< of Bytes
    int factor;
    int words;  ///< a multiple of 4
};

/// Brings a matmul's input into quantised form, in a launch of its own or at the start of a matmul.
class ActivationQuantizer {
public:
    ActivationQuantizer(LaunchBuilder& builder, const MatmulInput& x, const ActivationLayout& activations);

    /// What a workgroup has loaded of a row, for each of its turns over it; nothing if the row takes too many.
    using Early = std::vector<std::vector<Var<F32>>>;
    /// Makes the variables for a row, and then loads it, so that the caller can pin these loads before others.
    Early variables(Kernel& k) const;
    enum class Fetching { Both, NormWeight, Row };
    void fetch(Kernel& k, U32 row, Early& early, Fetching what = Fetching::Both) const;

    /// The whole workgroup quantises `row` at word `start` of `into`, all but its factor, and returns this thread's
    /// share of the sum of squares. It ends with no barrier.
    F32 quantize(Kernel& k, U32 row, const Early& early, Words into, U32 start) const;
    /// The same for halves; it also gives the factor that undoes their scaling.
    std::array<F32, 2> quantize_halves(Kernel& k, U32 row, const Early& early, Words into, U32 start) const;

    int norm_operand() const { return weight_.operand; }
    bool normalized() const { return epsilon_.has_value(); }
    F32 norm_factor(F32 squares) const { return rsqrt(squares / static_cast<float>(columns_) + *epsilon_); }

private:
    using Values = std::vector<F32>;
    using SpanBody = std::function<void(U32 index, int reach, const Values& values)>;
    int span(const Kernel& k) const;
    int turns(const Kernel& k) const;
    std::vector<Four> fetch_span(const Kernel& k, U32 row, U32 index, int reach) const;
    F32 each_span(Kernel& k, U32 row, const Early& early, const SpanBody& body) const;
    void store_bytes(Kernel& k, U32 index, int reach, const Values& values, Words into, U32 start) const;

    Source source_;
    View weight_;
    std::optional<float> epsilon_;
    int hadamard_;
    int columns_;
    ActivationLayout layout_;
};

/// Appends a launch that quantises every row, and returns them with `padding` rows that are never written.
Tensor quantize_activations(Target& target, const MatmulInput& x, const ActivationLayout& activations, int padding);

}  // namespace millrace::gpu
