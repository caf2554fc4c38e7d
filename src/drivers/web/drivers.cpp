#include "drivers/drivers.h"

#include "drivers/cpu/cpu.h"
#include "drivers/mpi/mpi.h"
#include "drivers/webgpu/core/backend.h"

namespace millrace {

bool mpi::is_remote(const DeviceInfo& /*device*/) { return false; }

Registry all_backends(int cpu_threads) {
    // No browser tells a GPU's memory, and its own has no room for what is left over. So all is asked of the GPU.
    static constexpr size_t any_model = size_t{1} << 40;
    Registry registry;
    registry.add("webgpu", [] { return std::make_unique<webgpu::StandardBackend>(any_model); });
    registry.add("cpu", [cpu_threads] { return cpu::make_backend(cpu_threads); });
    return registry;
}

}  // namespace millrace
