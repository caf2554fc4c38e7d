#include "drivers/webgpu/adapter.h"

#include <algorithm>

#include "base/error.h"
#include "drivers/vulkan/core/describe.h"
#include "drivers/webgpu/shield.h"

namespace millrace::webgpu {
namespace {

bool is_card(WGPUAdapter adapter, const vulkan::Adapter& card) {
    WGPUAdapterInfo info{};
    wgpuAdapterGetInfo(adapter, &info);
    const VkPhysicalDeviceProperties& properties = card.properties.core;
    // Two drivers of one card differ in the name.
    const bool same = info.vendorID == properties.vendorID && info.deviceID == properties.deviceID &&
                      text_of(info.device) == properties.deviceName;
    wgpuAdapterInfoFreeMembers(info);
    return same;
}

/// Ours can be no more than Vulkan's own, in `card`, which wgpu does not always respect.
Capabilities capabilities_of(WGPUAdapter adapter, const Capabilities& card, int smallest_subgroup) {
    const WGPULimits limits = limits_of(adapter);
    Capabilities result;
    result.max_threads = std::min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX);
    result.shared_bytes = limits.maxComputeWorkgroupStorageSize;
    result.max_bindings = std::min<size_t>(limits.maxStorageBuffersPerShaderStage, card.max_bindings);
    result.max_groups = std::min(limits.maxComputeWorkgroupsPerDimension, card.max_groups);
    result.binding_alignment = std::max<size_t>(16, limits.minStorageBufferOffsetAlignment);
    result.max_buffer = std::min<size_t>(limits.maxBufferSize, card.max_buffer) / 256 * 256;
    result.max_binding = std::min<size_t>(limits.maxStorageBufferBindingSize, result.max_buffer) / 256 * 256;
    result.exclusive_writes = true;
    result.compute_units = card.compute_units;
    // wgpu lets the driver choose each kernel's subgroup size.
    const bool subgroups = wgpuAdapterHasFeature(adapter, native(WGPUNativeFeature_Subgroup)) != 0;
    result.subgroup = subgroups && smallest_subgroup >= 4 ? smallest_subgroup : 0;
    // No f16: kernels compute in halves only beside cooperative matrices, which WebGPU lacks.
    result.dot = card.dot;  // without the instruction, wgpu would emulate dot4I8Packed
    return result;
}

std::vector<AdapterHandle> adapters_of(WGPUInstance instance) {
    std::vector<WGPUAdapter> adapters(wgpuInstanceEnumerateAdapters(instance, nullptr, nullptr));
    if (!adapters.empty()) wgpuInstanceEnumerateAdapters(instance, nullptr, adapters.data());
    return {adapters.begin(), adapters.end()};
}

}  // namespace

Instance::Instance() {
    Shield::install();
    // Asking for no flag would mean wgpu's defaults, which may turn on its own validation of the Vulkan calls.
    const WGPUInstanceExtras extras{.chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
                                    .backends = WGPUInstanceBackend_Vulkan,
                                    .flags = WGPUInstanceFlag_DiscardHalLabels};
    const WGPUInstanceDescriptor descriptor{.nextInChain = &extras.chain};
    handle_.reset(wgpuCreateInstance(&descriptor));
    require(handle_ != nullptr, "wgpu could not start");

    std::vector<AdapterHandle> unmatched = adapters_of(handle_.get());
    const size_t cards = vulkan_.describe().size();
    for (size_t index = 0; index < cards; ++index) {
        const vulkan::Adapter& card = vulkan_.adapter(index);
        const auto match =
            std::ranges::find_if(unmatched, [&](const AdapterHandle& adapter) { return is_card(adapter.get(), card); });
        if (match == unmatched.end()) continue;
        adapters_.push_back({std::move(*match), &card});
        unmatched.erase(match);
    }
}

std::vector<DeviceInfo> Instance::describe() const {
    std::vector<DeviceInfo> result;
    for (const auto& [handle, card] : adapters_) {
        DeviceInfo& info = result.emplace_back(vulkan::describe(*card));
        info.driver = cat("wgpu on ", info.driver);
        info.dialect = Dialect::Wgsl;
        info.capabilities =
            capabilities_of(handle.get(), info.capabilities, card->properties.subgroup_size.minSubgroupSize);
    }
    return result;
}

WGPULimits limits_of(WGPUAdapter adapter) {
    WGPULimits limits{};
    require(wgpuAdapterGetLimits(adapter, &limits) == WGPUStatus_Success, "WebGPU could not give a device's limits");
    return limits;
}

}  // namespace millrace::webgpu
