#include "drivers/vulkan/core/api.h"

#include "base/error.h"

namespace millrace::vulkan {

void check(VkResult result, const char* doing) {
    if (result >= VK_SUCCESS) return;
    const std::string start = cat("Vulkan could not ", doing, ": ");
    switch (result) {
        case VK_ERROR_OUT_OF_HOST_MEMORY:
        case VK_ERROR_MEMORY_MAP_FAILED: fail<OutOfMemory>(start, "the host is out of memory");
        case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        case VK_ERROR_OUT_OF_POOL_MEMORY:
        case VK_ERROR_TOO_MANY_OBJECTS: fail<OutOfMemory>(start, "the device is out of memory");
        case VK_ERROR_DEVICE_LOST: fail<DeviceLost>(start, "the device was lost");
        case VK_ERROR_INCOMPATIBLE_DRIVER: fail(start, "its loader finds no driver; install your GPU's");
        case VK_ERROR_INITIALIZATION_FAILED: fail(start, "the driver failed to initialise");
        default: fail(start, "VkResult ", static_cast<int>(result));
    }
}

void barrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkPipelineStageFlags to) {
    VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER};
    if ((from & compute_stage) != 0) memory.srcAccessMask |= VK_ACCESS_SHADER_WRITE_BIT;
    if ((from & transfer_stage) != 0) memory.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
    if ((to & compute_stage) != 0) memory.dstAccessMask |= VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    if ((to & transfer_stage) != 0) memory.dstAccessMask |= VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    if ((to & host_stage) != 0) memory.dstAccessMask |= VK_ACCESS_HOST_READ_BIT;
    vkCmdPipelineBarrier(commands, from, to, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

}  // namespace millrace::vulkan
