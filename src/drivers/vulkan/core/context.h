#pragma once

#include "drivers/vulkan/core/adapter.h"

namespace millrace::vulkan {

/// An open device and its one queue.
class Context {
public:
    Context(const Adapter& opened, DeviceInfo described);
    Context(const Context&) = delete;
    Context& operator=(const Context&) = delete;
    ~Context();

    /// Returns once `fence` has signalled.
    void wait(VkFence fence) const;
    bool signalled(VkFence fence) const;

    const Adapter& adapter;
    const DeviceInfo info;
    VkDevice device = VK_NULL_HANDLE;
    VkQueue queue = VK_NULL_HANDLE;
};

}  // namespace millrace::vulkan
