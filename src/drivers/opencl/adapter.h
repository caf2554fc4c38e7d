#pragma once

#include <atomic>
#include <vector>

#include "device/device.h"
#include "drivers/opencl/api.h"

namespace millrace::opencl {

/// A device of OpenCL 1.2 or later that can compile.
struct Adapter {
    cl_platform_id platform = nullptr;
    cl_device_id device = nullptr;
    /// Bytes in our buffers, over all the times that it is open. OpenCL does not say how much memory is in use.
    std::atomic<size_t> allocated = 0;
};

/// Best first. Fails if there is no driver.
std::vector<std::unique_ptr<Adapter>> find_adapters();

DeviceInfo describe(const Adapter& adapter);

}  // namespace millrace::opencl
