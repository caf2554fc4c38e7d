#include "drivers/webgpu/core/backend.h"

#include <algorithm>
#include <optional>

#include "base/error.h"

namespace millrace::webgpu {
namespace {

void on_adapter(WGPURequestAdapterStatus /*status*/, WGPUAdapter adapter, WGPUStringView /*message*/, void* answer,
                void* /*second*/) {
    *static_cast<std::optional<WGPUAdapter>*>(answer) = adapter;
}

DeviceKind kind_of(WGPUAdapterType type) {
    if (type == WGPUAdapterType_DiscreteGPU) return DeviceKind::Discrete;
    return type == WGPUAdapterType_CPU ? DeviceKind::Software : DeviceKind::Integrated;
}

}  // namespace

Capabilities capabilities_of(WGPUAdapter adapter) {
    WGPULimits limits{};
    require(wgpuAdapterGetLimits(adapter, &limits) == WGPUStatus_Success, "WebGPU could not give a device's limits");
    constexpr uint32_t most_bindings = 32;
    Capabilities result;
    result.max_threads = std::min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX);
    result.shared_bytes = limits.maxComputeWorkgroupStorageSize;
    result.max_bindings = std::min(limits.maxStorageBuffersPerShaderStage, most_bindings);
    result.max_groups = limits.maxComputeWorkgroupsPerDimension;
    result.binding_alignment = std::max<size_t>(16, limits.minStorageBufferOffsetAlignment);
    result.max_buffer = limits.maxBufferSize / 256 * 256;
    result.max_binding = std::min<size_t>(limits.maxStorageBufferBindingSize, result.max_buffer) / 256 * 256;
    result.exclusive_writes = true;
    return result;
}

StandardBackend::StandardBackend(size_t memory) : memory_(memory), instance_(wgpuCreateInstance(nullptr)) {
    require(instance_ != nullptr, "WebGPU could not start");
    const WGPURequestAdapterOptions options{.featureLevel = WGPUFeatureLevel_Core,
                                            .powerPreference = WGPUPowerPreference_HighPerformance};
    std::optional<WGPUAdapter> answer;
    wgpuInstanceRequestAdapter(
        instance_.get(), &options,
        {.mode = WGPUCallbackMode_AllowProcessEvents, .callback = on_adapter, .userdata1 = &answer});
    while (!answer) wgpuInstanceProcessEvents(instance_.get());
    adapter_.reset(*answer);
}

std::vector<DeviceInfo> StandardBackend::devices() {
    if (!adapter_) return {};
    WGPUAdapterInfo about{};
    wgpuAdapterGetInfo(adapter_.get(), &about);
    const Capabilities capabilities = capabilities_of(adapter_.get());
    const size_t memory = memory_ > 0 ? memory_ : 2 * std::min(capabilities.max_buffer, size_t{2} << 30);
    DeviceInfo info{.description = std::string(text_of(about.device)),
                    .driver = cat("WebGPU ", text_of(about.description)),
                    .identity = cat(about.vendorID),
                    .kind = kind_of(about.adapterType),
                    .total_memory = memory,
                    .free_memory = memory,
                    .dialect = Dialect::Wgsl,
                    .capabilities = capabilities};
    wgpuAdapterInfoFreeMembers(about);
    return {std::move(info)};
}

std::unique_ptr<Device> StandardBackend::open(size_t /*index*/, const DeviceInfo& info) {
    return open_device(adapter_.get(), info, std::make_unique<Platform>(instance_.get()));
}

}  // namespace millrace::webgpu
