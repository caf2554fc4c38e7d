#pragma once

#include "drivers/vulkan/core/context.h"

namespace millrace::vulkan {

/// A compiled kernel. Making one uses the cache on disk, and is safe from any thread.
struct VulkanPipeline final : Pipeline {
    VulkanPipeline(const Context& context, Source compiled);

    /// Binds it, and `ranges` through a new set from `pool`.
    void bind(const Context& context, VkCommandBuffer commands, VkDescriptorPool pool,
              std::span<const VkDescriptorBufferInfo> ranges) const;

    Source source;  ///< without its text
    std::vector<uint32_t> spirv;
    VkPushConstantRange arguments;
    Owned<VkDescriptorSetLayout, vkDestroyDescriptorSetLayout> set_layout;
    Owned<VkPipelineLayout, vkDestroyPipelineLayout> layout;
    Owned<VkPipeline, vkDestroyPipeline> handle;
};

Owned<VkDescriptorPool, vkDestroyDescriptorPool> descriptor_pool(const Context& context, size_t sets, size_t bindings);

const VulkanPipeline& pipeline_of(const Command& command);

}  // namespace millrace::vulkan
