#pragma once

#include "device/registry.h"

namespace millrace {

/// Vulkan, OpenCL, Kompute, WebGPU and the CPU, none loaded yet. With 0 `cpu_threads` the CPU chooses how many.
Registry all_backends(int cpu_threads = 0);

}  // namespace millrace
