#pragma once

#include "drivers/vulkan/core/context.h"

namespace millrace::vulkan {

struct VulkanPipeline final : Pipeline {
    VulkanPipeline(const Context& context, const Source& compiled);

    Source source;  ///< without its text
    Owned<VkDescriptorSetLayout, vkDestroyDescriptorSetLayout> set_layout;
    Owned<VkPipelineLayout, vkDestroyPipelineLayout> layout;
    Owned<VkPipeline, vkDestroyPipeline> handle;
};

/// Command buffers that are freed together. Each recording has its own, so that it can be dropped from any thread.
class CommandPool {
public:
    explicit CommandPool(const Context& context);

    /// Starts a command buffer, reusing those that `reset` freed.
    VkCommandBuffer begin(VkCommandBufferUsageFlags usage);
    void reset();

private:
    VkDevice device_;
    Owned<VkCommandPool, vkDestroyCommandPool> pool_;
    std::vector<VkCommandBuffer> buffers_;
    size_t used_ = 0;
};

class VulkanRecording final : public Recording {
public:
    VulkanRecording(const Context& context, std::vector<Command> commands, bool timed);

    std::vector<double> seconds() override;
    VkCommandBuffer handle() const { return handle_; }

private:
    void make_descriptor_pool();
    VkDescriptorSet bind(const Command& command);
    void dispatch(const Command& command);
    void start_timing();
    void stamp(uint32_t index);

    const Context& context_;
    std::vector<Command> commands_;
    Owned<VkDescriptorPool, vkDestroyDescriptorPool> descriptors_;
    Owned<VkQueryPool, vkDestroyQueryPool> timestamps_;
    CommandPool pool_;
    VkCommandBuffer handle_;
};

}  // namespace millrace::vulkan
