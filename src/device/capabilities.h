#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

namespace millrace {

/// A cooperative-matrix matmul of m x k by k x n, at subgroup scope.
struct MatrixShape {
    int m = 0;
    int n = 0;
    int k = 0;

    bool operator==(const MatrixShape&) const = default;
};

/// A shape and the types that the device's tensor cores offer it in.
struct MatrixUnit {
    enum class Types { F16IntoF32, F16IntoF16, Int8IntoInt32 };

    MatrixShape shape;
    Types types = Types::F16IntoF32;

    bool operator==(const MatrixUnit&) const = default;
};

/// The shape whose fragments kernels make and read in registers: see lang::Kernel::multiply_fragments.
constexpr MatrixShape fragment_shape{16, 8, 16};

/// For each word of a fragment as kernels number them, where the driver keeps it.
struct FragmentLayout {
    std::array<int, 4> a = {0, 1, 2, 3};
    std::array<int, 4> sums = {0, 1, 2, 3};

    bool operator==(const FragmentLayout&) const = default;
};

/// All that a kernel may know of a device. The defaults are WebGPU's default limits with no optional feature.
struct Capabilities {
    int max_threads = 256;           ///< in a one-dimensional workgroup
    int shared_bytes = 16384;        ///< of workgroup memory
    int max_bindings = 8;            ///< buffers in a dispatch
    unsigned max_groups = 65535;     ///< along each of the grid's two axes
    size_t max_binding = 128 << 20;  ///< bytes in a binding
    size_t max_buffer = 256 << 20;   ///< bytes in an allocation
    size_t binding_alignment = 256;  ///< of a binding's offset, at least 16
    /// A dispatch may not bind one buffer both read-only and writable, nor have writable bindings that overlap.
    bool exclusive_writes = false;
    /// Every binding must start at its buffer's first byte.
    bool whole_bindings = false;

    int compute_units = 0;  ///< multiprocessors or cores; 0 if the API does not say
    double flops = 0;       ///< in f32, as measured at first use; 0 if they were not

    /// Threads i * subgroup to (i + 1) * subgroup - 1 of a workgroup, whose size is a multiple of this, are sure to
    /// share a subgroup, in order, and can shuffle. 0 without subgroup operations. Where the size varies and
    /// cannot be fixed, this is the smallest.
    int subgroup = 0;
    bool f16 = false;  ///< arithmetic on pairs of halves
    /// Subnormal halves may be read as zero, so a weight's scales, which are often that small, are read as integers.
    bool flushes_halves = false;
    bool dot = false;  ///< packed 8-bit dot products
    /// Workgroups start in the order of their dispatches, and each runs on while later ones wait for it. So a kernel
    /// may wait for an earlier one on a counter, in place of a barrier. Only for SPIR-V, with Device::alarm.
    bool chains = false;
    /// The last three are set only with f16 and a subgroup size that is exact.
    std::vector<MatrixUnit> matrix_units;
    /// The unit, from f16 into f32, whose matrices kernels load from and store to memory.
    std::optional<MatrixShape> matrix;
    /// Found by a probe, not by the driver.
    std::optional<FragmentLayout> fragments;
    /// Fragments can be summed in halves too, in the same layout.
    bool half_sums = false;
    /// That was measured to be faster, as on GeForce cards, whose tensor cores sum floats at half the rate.
    bool half_sums_are_faster = false;
    /// How many lanes hold each element of `matrix`'s first operand: 2 on RDNA3. Found by a probe too.
    int operand_copies = 1;
};

/// The language that a driver compiles.
enum class Dialect {
    Host,   ///< none: the CPU runs host functions
    SpirV,  ///< version 1.5, as bytes
    Wgsl,
    OpenCl,
    OpenClPtx,  ///< OpenCL C with inline PTX for shuffles, packed dot products, halves and tensor cores
};

}  // namespace millrace
