#pragma once

#include <array>
#include <cstdint>

#include "quant/type.h"

namespace millrace::graph {

/// Elements on four axes, of which the first varies fastest in the order of the elements.
struct StridedLayout {
    using Axes = std::array<int32_t, 4>;

    Type type = Type::F32;  ///< F32, F16 or I32
    Axes extents = {1, 1, 1, 1};
    Axes strides = {};  ///< in elements

    static StridedLayout dense(Type type, const Axes& extents) {
        return {type, extents, {1, extents[0], extents[0] * extents[1], extents[0] * extents[1] * extents[2]}};
    }

    int64_t count() const { return int64_t{extents[0]} * extents[1] * extents[2] * extents[3]; }

    /// From the first element to the last, and `beyond` elements more.
    int64_t words(int64_t beyond = 0) const {
        int64_t elements = 1 + beyond;
        for (size_t axis = 0; axis < 4; ++axis) elements += int64_t{extents[axis] - 1} * strides[axis];
        return type == Type::F16 ? (elements + 1) / 2 : elements;
    }

    bool is_dense() const {
        const Axes wanted = dense(type, extents).strides;
        for (size_t axis = 0; axis < 4; ++axis) {
            if (extents[axis] > 1 && strides[axis] != wanted[axis]) return false;
        }
        return true;
    }
};

/// What other frameworks' graphs need beyond the operators of our own models. Each operand is one row of words, read
/// through its layout; the output must be given. x[i] stands for an element, with i = (i0, i1, i2, i3), and x[i % x]
/// for that of an operand which is repeated along each axis. Numbers past f16's range become infinite there. An index
/// past its table stands for the last row. Shapes are arguments of the kernels, not constants, and only GPUs have any.
struct Strided {
    enum class Kind : int32_t {
        Reshape,   ///< (x): the same elements in the same order
        Repeat,    ///< (x): x[i % x]
        Add,       ///< (x, y): x[i] + y[i % y]
        Multiply,  ///< likewise
        Subtract,
        Divide,
        Gather,   ///< (table, ids): table[i0, ids[i1, i2, i3], i2, i3]
        Scatter,  ///< (x, ids): x[i] goes to output[i0, ids[(i1, i2, i3) % ids], i2, i3]; the rest stays
        // The outputs of the kinds below are dense.
        /// (x, y): the sum over j < depth of the matmuls of x's and y's elements j * depth_strides past [i]. Along an
        /// axis 2 or 3 that is n times shorter than the output's, x takes i / n.
        Contract,
        Softmax,  ///< (x, mask?, sinks?): along axis 0, of scale x[i] + mask[i % mask], with sinks[i2] as one more
                  ///< score
        Rank,     ///< (x): along axis 0, the indices that sort scale x, which is x or -x, rising
        /// (mask [positions, tokens, 1, runs]) -> I32 [4, tokens, 1, runs]: the RowInfo with which Attention skips the
        /// minus infinities at both ends of a row. A row of nothing else is padding.
        Unmasked,
        /// (x) -> I32: each row, a multiple of 64, as GGUF's blocks of `quantized`, which is Q8_0 or Q4_0, rounded as
        /// ggml does.
        Quantize,
    };

    Kind kind;
    std::array<StridedLayout, 3> inputs;
    StridedLayout output;
    float scale = 1;
    Type quantized = Type::Q8_0;
    int32_t depth = 1;
    std::array<int32_t, 2> depth_strides = {};

    /// How many elements past its layout an input is read.
    int64_t reach(size_t input) const { return input < 2 ? int64_t{depth - 1} * depth_strides[input] : 0; }
};

}  // namespace millrace::graph
