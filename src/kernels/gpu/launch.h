#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graph/tensor.h"

namespace millrace::lang {
class Kernel;
}

namespace millrace::gpu {

struct Operand {
    enum class Access {
        Read,
        /// Read, and the kernel is still right if an output is this very view.
        ReadInPlace,
        Write,
        /// Read and written, or written in part: a cache or a state.
        Update,
    };

    /// Its offset and stride are whole words. A packed weight is the whole tensor, and `piece` says what is bound.
    graph::Tensor tensor;
    Access access = Access::Read;
    int piece = 0;
    bool settled = false;  ///< no other launch of the segment writes its value; known only in a chain

    bool written() const { return access == Access::Write || access == Access::Update; }
};

/// One dispatch, before it has memory. The kernel sees operand i as words from the tensor's first element on, and
/// takes values (temporaries, residents and pieces) to start at a multiple of 16 bytes.
struct Launch {
    std::string name;  ///< of the kernel, for profiles and dumps
    /// Launches with equal keys, whose operands share bindings in the same way, have the same source.
    std::string key;
    std::vector<Operand> operands;
    std::vector<uint32_t> arguments;
    uint32_t groups = 1;
    int threads = 0;
    std::function<void(lang::Kernel&)> build;
    /// Operands that it reads before Kernel::await_inputs, if it starts early. With none, it does not call that.
    std::vector<int> read_early;
    /// Its workgroups are small and long. If they started early, they would crowd onto the first units to come free.
    bool needs_idle_device = false;
    bool precise = false;  ///< as in lang::Signature
    /// The least that it must move and compute.
    double bytes = 0;
    double flops = 0;
    double worst_case = 1;  ///< times those, where they depend on data
};

}  // namespace millrace::gpu
