#pragma once

#include <vector>

#include "device/device.h"
#include "drivers/vulkan/core/adapter.h"
#include "drivers/webgpu/api.h"

namespace millrace::webgpu {

/// wgpu's adapters on Vulkan. WebGPU says nothing of a card's memory, multiprocessors or subgroup sizes, so those
/// come from Vulkan itself. Nothing else does.
class Instance {
public:
    Instance();

    /// In the order of `describe`.
    WGPUAdapter adapter(size_t index) const { return adapters_.at(index).handle.get(); }
    std::vector<DeviceInfo> describe() const;

private:
    struct Adapter {
        AdapterHandle handle;
        const vulkan::Adapter* card;
    };

    vulkan::Instance vulkan_;
    InstanceHandle handle_;
    std::vector<Adapter> adapters_;
};

WGPULimits limits_of(WGPUAdapter adapter);

constexpr WGPUFeatureName native(WGPUNativeFeature feature) { return static_cast<WGPUFeatureName>(feature); }

}  // namespace millrace::webgpu
