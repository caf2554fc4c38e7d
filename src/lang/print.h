#pragma once

#include <functional>
#include <string>
#include <vector>

#include "device/device.h"

namespace millrace::lang {

class Kernel;

/// How a kernel meets its dispatch. The dispatch's arguments are, in order: for each operand, its offset in words
/// from the start of its binding; the kernel's own; and, if `folded`, the first group, the width of the grid and the
/// group past the last.
struct Signature {
    std::string name;
    int threads = 0;
    std::vector<int> binding_of;  ///< for each operand
    std::vector<bool> writable;   ///< for each binding
    int arguments = 0;            ///< the kernel's own
    /// The grid has two axes and may hold spare groups, which do nothing, or only some of the kernel's.
    /// The kernel still sees one index.
    bool folded = false;
    /// For each operand of a kernel in a chain: whether none of the others that may run meanwhile writes it.
    std::vector<bool> settled;
    /// The driver may neither fuse nor reorder operations on floats. Only SPIR-V is marked so.
    bool precise = false;
};

/// Runs `build` and prints what it made. Safe from any thread.
Source print(Dialect dialect, const Capabilities& capabilities, const Signature& signature,
             const std::function<void(Kernel&)>& build);

}  // namespace millrace::lang
