#pragma once

#include "drivers/vulkan/core/memory.h"
#include "drivers/vulkan/core/shader.h"

namespace millrace::vulkan {

/// Copies a few rows to a staging buffer with a kernel. A copy command hands over to another engine of the card
/// and back, which costs an H100 as much as eight kernels, for every token.
class ReadbackKernel {
public:
    static constexpr size_t most_bytes = 256 << 10;

    static Source source(const DeviceInfo& device);

    /// Holds the descriptors of one batch.
    explicit ReadbackKernel(const Context& context);

    bool full() const { return trips_ == most_trips; }
    /// `to` is a multiple of the binding alignment. The caller orders it after what wrote the source.
    void carry(VkCommandBuffer commands, const VulkanPipeline& pipeline, const Range& source, VkBuffer staging,
               size_t to);
    /// Once the batch has finished.
    void reset();

private:
    static constexpr uint32_t most_trips = 4;

    const Context& context_;
    Owned<VkDescriptorPool, vkDestroyDescriptorPool> descriptors_;
    uint32_t trips_ = 0;
};

}  // namespace millrace::vulkan
