#pragma once

#include <vulkan/vulkan_core.h>

#include <utility>
#include <vector>

namespace millrace::vulkan {

/// Throws OutOfMemory, DeviceLost or Error for a failure. `doing` completes "Vulkan could not".
void check(VkResult result, const char* doing);

/// Owns an object of a device.
template <class Handle, void (*Destroy)(VkDevice, Handle, const VkAllocationCallbacks*)>
class Owned {
public:
    Owned() = default;
    Owned(VkDevice device, Handle handle) : device_(device), handle_(handle) {}

    template <class Info>
    Owned(VkDevice device, VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
          const Info& info)
        : device_(device) {
        check(create(device, &info, nullptr, &handle_), "create an object");
    }

    Owned(Owned&& other) noexcept { *this = std::move(other); }

    Owned& operator=(Owned&& other) noexcept {
        std::swap(device_, other.device_);
        std::swap(handle_, other.handle_);
        return *this;
    }

    ~Owned() {
        if (handle_ != VK_NULL_HANDLE) Destroy(device_, handle_, nullptr);
    }

    const Handle& operator*() const { return handle_; }

private:
    VkDevice device_ = VK_NULL_HANDLE;
    Handle handle_ = VK_NULL_HANDLE;
};

/// Calls `list(&count, items)` twice, first for the count. Each item starts as `blank`.
template <class Item, class List>
std::vector<Item> enumerate(const List& list, const Item& blank = {}) {
    uint32_t count = 0;
    list(&count, nullptr);
    std::vector<Item> items(count, blank);
    if (count > 0) list(&count, items.data());
    items.resize(count);
    return items;
}

/// Puts `link` into the chain of extensions that starts at `head`.
template <class Head, class Link>
void chain(Head& head, Link& link) {
    link.pNext = const_cast<void*>(head.pNext);
    head.pNext = &link;
}

/// Makes what `from` did available and visible to `to`, in all memory.
void barrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkPipelineStageFlags to);

constexpr VkPipelineStageFlags compute_stage = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags transfer_stage = VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkPipelineStageFlags host_stage = VK_PIPELINE_STAGE_HOST_BIT;

}  // namespace millrace::vulkan
