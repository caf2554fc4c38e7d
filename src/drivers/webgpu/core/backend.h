#pragma once

#include "device/backend.h"
#include "drivers/webgpu/core/platform.h"

namespace millrace::webgpu {

/// From the adapter's limits, with no optional feature.
Capabilities capabilities_of(WGPUAdapter adapter);

std::unique_ptr<Device> open_device(WGPUAdapter adapter, const DeviceInfo& info, std::unique_ptr<Platform> platform);

/// The adapter that the standard's interface offers.
class StandardBackend final : public Backend {
public:
    /// The standard tells nothing of memory. With 0, an adapter is taken to hold two of its largest buffers, up to 4
    /// GiB.
    explicit StandardBackend(size_t memory = 0);

    std::vector<DeviceInfo> devices() override;
    std::unique_ptr<Device> open(size_t index, const DeviceInfo& info) override;

private:
    size_t memory_;
    InstanceHandle instance_;
    AdapterHandle adapter_;
};

}  // namespace millrace::webgpu
