// The loops that depend on `has_vnni`, and the table of all. With VNNI, one instruction adds four products to 32 bits.
// Without, pairs of products must fit in 16.

// clang-format off
#include "kernels/cpu/simd/codes-inl.h"
#include "kernels/cpu/simd/grids-inl.h"
#include "kernels/cpu/simd/code_matmul-inl.h"
// clang-format on

constexpr Simd table{
    quantize, multiply_codes, multiply_floats, attend_many, attend_one, merge_segments, unary, binary, norm,
    rotate,   hadamard,       add_scaled,      add_product, narrow,     largest,        dot,   scan,   delta_rule};
