#pragma once

#include "drivers/vulkan/core/context.h"

namespace millrace::vulkan {

/// A compiled kernel. Making one uses the cache on disk, and is safe from any thread.
struct VulkanPipeline final : Pipeline {
    VulkanPipeline(const Context& context, Source compiled);

    Source source;  ///< without its text
    std::vector<uint32_t> spirv;
    VkPushConstantRange arguments;
    Owned<VkDescriptorSetLayout, vkDestroyDescriptorSetLayout> set_layout;
    Owned<VkPipelineLayout, vkDestroyPipelineLayout> layout;
    Owned<VkPipeline, vkDestroyPipeline> handle;
};

const VulkanPipeline& pipeline_of(const Command& command);

}  // namespace millrace::vulkan
