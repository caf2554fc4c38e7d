#include "drivers/vulkan/core/describe.h"

#include <algorithm>
#include <spirv/unified1/spirv.hpp>

#include "base/cat.h"
#include "base/os.h"
#include "base/printed.h"

namespace millrace::vulkan {
namespace {

constexpr uint32_t preferred_subgroup = 32;
// Each of Intel's threads has the same registers at any width, so 32 lanes leave each half as many, and spill.
constexpr uint32_t intel_subgroup = 16;
constexpr uint32_t intel_vendor = 0x8086;
// Some drivers state limits in the millions, or of 2^32 - 1, which no int holds.
constexpr uint32_t most_bindings = 32;
constexpr uint32_t most_groups = (1U << 31) - 1;

// Subgroups are offered only where a pipeline can be promised full ones of a single size.
uint32_t subgroup_of(const Properties& properties, const Features& features) {
    constexpr VkSubgroupFeatureFlags needed = VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_VOTE_BIT |
                                              VK_SUBGROUP_FEATURE_SHUFFLE_BIT | VK_SUBGROUP_FEATURE_ARITHMETIC_BIT;
    const auto& sizes = properties.subgroup_size;
    if ((properties.v11.subgroupSupportedOperations & needed) != needed ||
        (properties.v11.subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT) == 0 ||
        features.subgroup_size.computeFullSubgroups == VK_FALSE) {
        return 0;
    }
    const bool can_choose = features.subgroup_size.subgroupSizeControl == VK_TRUE &&
                            (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
    if (subgroup_varies(properties) && !can_choose) return 0;
    const uint32_t wanted = properties.core.vendorID == intel_vendor ? intel_subgroup : preferred_subgroup;
    const uint32_t size = std::clamp(wanted, sizes.minSubgroupSize, sizes.maxSubgroupSize);
    return size >= 4 ? size : 0;
}

std::vector<MatrixUnit> matrix_units_of(const Properties& properties, int subgroup) {
    // Lavapipe (Mesa 26.2) offers its 8 x 8 matrices with 16 lanes too, and then crashes compiling a matmul.
    if (properties.driver.driverID == VK_DRIVER_ID_MESA_LLVMPIPE && subgroup != 8) return {};
    std::vector<MatrixUnit> units;
    for (const VkCooperativeMatrixPropertiesKHR& offer : properties.matrices) {
        if (offer.scope != VK_SCOPE_SUBGROUP_KHR || offer.saturatingAccumulation == VK_TRUE) continue;
        const MatrixShape shape{static_cast<int>(offer.MSize), static_cast<int>(offer.NSize),
                                static_cast<int>(offer.KSize)};
        const auto add = [&](VkComponentTypeKHR operands, VkComponentTypeKHR sums, MatrixUnit::Types types) {
            if (offer.AType == operands && offer.BType == operands && offer.CType == sums && offer.ResultType == sums)
                units.push_back({shape, types});
        };
        add(VK_COMPONENT_TYPE_FLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT32_KHR, MatrixUnit::Types::F16IntoF32);
        add(VK_COMPONENT_TYPE_FLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT16_KHR, MatrixUnit::Types::F16IntoF16);
        add(VK_COMPONENT_TYPE_SINT8_KHR, VK_COMPONENT_TYPE_SINT32_KHR, MatrixUnit::Types::Int8IntoInt32);
    }
    return units;
}

std::optional<MatrixShape> matrix_of(const std::vector<MatrixUnit>& units) {
    constexpr MatrixShape usual{16, 16, 16};
    if (std::ranges::contains(units, MatrixUnit{usual})) return usual;
    // Drivers list their fastest first.
    const auto first = std::ranges::find(units, MatrixUnit::Types::F16IntoF32, &MatrixUnit::types);
    return first == units.end() ? std::nullopt : std::optional(first->shape);
}

uint32_t threads_of(const Properties& properties, uint32_t subgroup) {
    const VkPhysicalDeviceLimits& limits = properties.core.limits;
    const uint32_t threads = std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]);
    if (subgroup == 0 || !subgroup_varies(properties)) return threads;
    // This limit binds only the pipelines that ask for a size.
    return std::min<uint64_t>(threads, uint64_t{subgroup} * properties.subgroup_size.maxComputeWorkgroupSubgroups);
}

// A device may tie the mode of halves to that of doubles, which no kernel has. One that ties floats to it as well would
// be slowed by it, and is left to the check at first use.
std::vector<uint32_t> widths_with_halves(VkShaderFloatControlsIndependence independence, VkBool32 halves,
                                         VkBool32 doubles) {
    if (halves == VK_FALSE) return {};
    if (independence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL) return {16};
    if (independence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY && doubles == VK_TRUE) return {16, 64};
    return {};
}

}  // namespace

DeviceKind kind_of(const Properties& properties) {
    switch (properties.core.deviceType) {
        case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return DeviceKind::Discrete;
        case VK_PHYSICAL_DEVICE_TYPE_CPU: return DeviceKind::Software;
        default: return DeviceKind::Integrated;
    }
}

bool subgroup_varies(const Properties& properties) {
    return properties.subgroup_size.minSubgroupSize != properties.subgroup_size.maxSubgroupSize;
}

Capabilities capabilities_of(const Properties& properties, const Features& features) {
    const VkPhysicalDeviceLimits& limits = properties.core.limits;
    const auto& amd = properties.amd;
    Capabilities result;
    result.subgroup = subgroup_of(properties, features);
    result.max_threads = threads_of(properties, result.subgroup);
    result.shared_bytes = limits.maxComputeSharedMemorySize;
    result.max_bindings = std::min({limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers,
                                    limits.maxPerStageResources, most_bindings});
    result.max_groups = std::min({limits.maxComputeWorkGroupCount[0], limits.maxComputeWorkGroupCount[1], most_groups});
    result.binding_alignment = std::max<size_t>(16, limits.minStorageBufferOffsetAlignment);
    result.max_buffer = properties.v11.maxMemoryAllocationSize;
    if (properties.maintenance.maxBufferSize > 0) {
        result.max_buffer = std::min<size_t>(result.max_buffer, properties.maintenance.maxBufferSize);
    }
    result.max_buffer -= result.max_buffer % result.binding_alignment;
    result.max_binding = std::min<size_t>(limits.maxStorageBufferRange, result.max_buffer);
    result.max_binding -= result.max_binding % result.binding_alignment;
    result.compute_units = properties.nvidia.shaderSMCount +
                           amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray;
    result.f16 = features.small_types.shaderFloat16 == VK_TRUE;
    result.dot = features.dot.shaderIntegerDotProduct == VK_TRUE;
    // Vulkan promises no order of workgroups, so this is only for the driver on which it was tried.
    result.chains = properties.driver.driverID == VK_DRIVER_ID_NVIDIA_PROPRIETARY &&
                    features.memory_model.vulkanMemoryModel == VK_TRUE;
    if (result.f16 && result.subgroup > 0 && features.memory_model.vulkanMemoryModel == VK_TRUE) {
        result.matrix_units = matrix_units_of(properties, result.subgroup);
        result.matrix = matrix_of(result.matrix_units);
    }
    return result;
}

std::vector<ExecutionMode> execution_modes(const Properties& properties, const Features& features,
                                           bool uses_subgroups) {
    const VkPhysicalDeviceFloatControlsProperties& floats = properties.floats;
    std::vector<ExecutionMode> modes;
    for (const uint32_t bits : widths_with_halves(floats.denormBehaviorIndependence, floats.shaderDenormPreserveFloat16,
                                                  floats.shaderDenormPreserveFloat64))
        modes.push_back({spv::ExecutionModeDenormPreserve, bits, spv::CapabilityDenormPreserve});
    for (const uint32_t bits : widths_with_halves(floats.roundingModeIndependence, floats.shaderRoundingModeRTEFloat16,
                                                  floats.shaderRoundingModeRTEFloat64))
        modes.push_back({spv::ExecutionModeRoundingModeRTE, bits, spv::CapabilityRoundingModeRTE});
    const auto keep_nan = [&](VkBool32 is_offered, uint32_t bits) {
        if (is_offered == VK_TRUE)
            modes.push_back(
                {spv::ExecutionModeSignedZeroInfNanPreserve, bits, spv::CapabilitySignedZeroInfNanPreserve});
    };
    keep_nan(floats.shaderSignedZeroInfNanPreserveFloat32, 32);
    keep_nan(floats.shaderSignedZeroInfNanPreserveFloat16, 16);
    if (uses_subgroups && features.reconvergence.shaderSubgroupUniformControlFlow == VK_TRUE) {
        modes.push_back({.number = spv::ExecutionModeSubgroupUniformControlFlowKHR,
                         .extension = "SPV_KHR_subgroup_uniform_control_flow"});
    }
    return modes;
}

// A card's memory is its largest own heap: a second one is a window on the first. A GPU that shares the host's memory
// may call only a small part of it its own, and can use every heap.
Memory memory_of(DeviceKind kind, const VkPhysicalDeviceMemoryProperties& memory,
                 const VkPhysicalDeviceMemoryBudgetPropertiesEXT* budget) {
    Memory result;
    for (uint32_t i = 0; i < memory.memoryHeapCount; ++i) {
        const VkMemoryHeap& heap = memory.memoryHeaps[i];
        // Without a budget, this is the share that the allocator will take.
        size_t free = heap.size / 10 * 8;
        if (budget != nullptr) free = budget->heapBudget[i] - std::min(budget->heapBudget[i], budget->heapUsage[i]);
        if (kind != DeviceKind::Discrete) {
            result = {result.total + heap.size, result.free + free};
        } else if ((heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) != 0 && heap.size > result.total) {
            result = {heap.size, free};
        }
    }
    return result;
}

std::string uuid_of(const Properties& properties) {
    std::string text;
    for (const uint8_t byte : properties.v11.deviceUUID) text += printed("%02x", byte);
    return text.find_first_not_of('0') == std::string::npos ? "" : text;
}

size_t carved_out_memory(const Properties& properties, const std::string& pci_devices) {
    const VkPhysicalDevicePCIBusInfoPropertiesEXT& bus = properties.bus;
    const std::string path = pci_devices + printed("/%04x:%02x:%02x.%x/mem_info_vram_total", bus.pciDomain, bus.pciBus,
                                                   bus.pciDevice, bus.pciFunction);
    if (kind_of(properties) != DeviceKind::Integrated || !os::exists(path)) return 0;
    return std::strtoull(os::read_file(path).c_str(), nullptr, 10);
}

DeviceInfo describe(const Adapter& adapter) {
    const Properties& properties = adapter.properties;
    VkPhysicalDeviceMemoryProperties2 heaps{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    const bool budgeted = adapter.enables(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    if (budgeted) chain(heaps, budget);
    vkGetPhysicalDeviceMemoryProperties2(adapter.handle, &heaps);
    const Memory memory = memory_of(kind_of(properties), heaps.memoryProperties, budgeted ? &budget : nullptr);
    return {.description = properties.core.deviceName,
            .driver = cat(properties.driver.driverName, ' ', properties.driver.driverInfo),
            .identity = cat(properties.core.vendorID),
            .kind = kind_of(properties),
            .total_memory = memory.total,
            .free_memory = memory.free,
            .dialect = Dialect::SpirV,
            .capabilities = capabilities_of(properties, adapter.features),
            .uuid = uuid_of(properties),
            .carved_out_memory = carved_out_memory(properties, "/sys/bus/pci/devices")};
}

}  // namespace millrace::vulkan
