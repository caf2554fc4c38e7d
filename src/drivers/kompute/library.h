#pragma once

// Kompute's headers, set up the same way for its sources and for ours.

#include <cstdint>

#include "drivers/kompute/hooks.h"

namespace millrace::kompute {
struct Dispatcher;
const Dispatcher& dispatcher();
}  // namespace millrace::kompute

#define KOMPUTE_OPT_LOG_LEVEL_DISABLED 1  // its logging does not compile with a current fmt
#define VULKAN_HPP_DEFAULT_DISPATCHER_TYPE ::millrace::kompute::Dispatcher
#define VULKAN_HPP_DEFAULT_DISPATCHER ::millrace::kompute::dispatcher()
#define VULKAN_HPP_NO_SMART_HANDLE
#define VULKAN_HPP_NO_SPACESHIP_OPERATOR
#define VULKAN_HPP_NO_TO_STRING
#include <vulkan/vulkan.hpp>

namespace millrace::kompute {

struct Dispatcher : vk::detail::DispatchLoaderStatic {
    static constexpr auto vkCreateBuffer = hooks::create_buffer;
    static constexpr auto vkGetBufferMemoryRequirements = hooks::get_memory_requirements;
    static constexpr auto vkCreateCommandPool = hooks::create_command_pool;
    static constexpr auto vkQueueSubmit = hooks::queue_submit;
    static constexpr auto vkWaitForFences = hooks::wait_for_fence;
    static constexpr auto vkUpdateDescriptorSets = hooks::update_descriptor_sets;
    static constexpr auto vkCreatePipelineLayout = hooks::create_pipeline_layout;
    static constexpr auto vkCreateComputePipelines = hooks::lend_pipeline;
    static constexpr auto vkDestroyPipeline = hooks::nothing;
    static constexpr auto vkFreeCommandBuffers = hooks::nothing;

    static constexpr auto vkAllocateCommandBuffers = hooks::checked<::vkAllocateCommandBuffers>;
    static constexpr auto vkAllocateDescriptorSets = hooks::checked<::vkAllocateDescriptorSets>;
    static constexpr auto vkAllocateMemory = hooks::checked<::vkAllocateMemory>;
    static constexpr auto vkBeginCommandBuffer = hooks::checked<::vkBeginCommandBuffer>;
    static constexpr auto vkCreateDescriptorPool = hooks::checked<::vkCreateDescriptorPool>;
    static constexpr auto vkCreateDescriptorSetLayout = hooks::checked<::vkCreateDescriptorSetLayout>;
    static constexpr auto vkCreatePipelineCache = hooks::checked<::vkCreatePipelineCache>;
    static constexpr auto vkCreateShaderModule = hooks::checked<::vkCreateShaderModule>;
    static constexpr auto vkEndCommandBuffer = hooks::checked<::vkEndCommandBuffer>;
    static constexpr auto vkBindBufferMemory = hooks::checked_quietly<::vkBindBufferMemory>;
    static constexpr auto vkCreateFence = hooks::checked_quietly<::vkCreateFence>;
};

}  // namespace millrace::kompute

#include <kompute/Sequence.hpp>
