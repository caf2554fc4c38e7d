#include "drivers/vulkan/core/context.h"

#include <chrono>

namespace millrace::vulkan {

Context::Context(const Adapter& opened, DeviceInfo described) : adapter(opened), info(std::move(described)) {
    const float priority = 1;
    const VkDeviceQueueCreateInfo queue_info{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                             .queueFamilyIndex = adapter.queue_family,
                                             .queueCount = 1,
                                             .pQueuePriorities = &priority};
    const VkDeviceCreateInfo device_info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                         .pNext = &adapter.features.all,
                                         .queueCreateInfoCount = 1,
                                         .pQueueCreateInfos = &queue_info,
                                         .enabledExtensionCount = static_cast<uint32_t>(adapter.extensions.size()),
                                         .ppEnabledExtensionNames = adapter.extensions.data()};
    check(vkCreateDevice(adapter.handle, &device_info, nullptr, &device), "open the device");
    vkGetDeviceQueue(device, adapter.queue_family, 0, &queue);
}

Context::~Context() { vkDestroyDevice(device, nullptr); }

bool Context::signalled(VkFence fence) const {
    const VkResult status = vkGetFenceStatus(device, fence);
    check(status, "finish its work");
    return status == VK_SUCCESS;
}

// Waking from a blocking wait can take as long as several layers on a fast card. A GPU that shares the processor's
// cores or its power is better off without the spinning.
void Context::wait(VkFence fence) const {
    if (info.kind == DeviceKind::Discrete) {
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
        while (std::chrono::steady_clock::now() < deadline) {
            if (signalled(fence)) return;
        }
    }
    VkResult result = VK_TIMEOUT;
    while (result == VK_TIMEOUT) result = vkWaitForFences(device, 1, &fence, VK_TRUE, UINT64_MAX);
    check(result, "finish its work");
}

}  // namespace millrace::vulkan
