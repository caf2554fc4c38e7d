#pragma once

#include "device/device.h"

namespace millrace::compiler {

/// The rows at which the CPU takes as long to multiply with a matrix as a GPU does to fetch it and multiply.
struct BreakEven {
    int dense = 32;
    int expert = 32;  ///< a small matrix among many, on which the CPU is less efficient
};

/// It is measured once for each pair of devices and number of threads, and kept in `folder`.
BreakEven find_break_even(Device& cpu, Device& gpu, const std::string& folder);

}  // namespace millrace::compiler
