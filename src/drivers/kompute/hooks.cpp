#include "drivers/kompute/hooks.h"

namespace millrace::kompute::hooks {
namespace {

thread_local const Command* next_command = nullptr;
thread_local VkResult first_failure = VK_SUCCESS;
thread_local VkFence newest_fence = VK_NULL_HANDLE;

}  // namespace

VkResult& failure() { return first_failure; }

void prepare_algorithm(const Command& command) { next_command = &command; }

VkFence last_fence() { return newest_fence; }

VkResult create_buffer(VkDevice device, const VkBufferCreateInfo* info, const VkAllocationCallbacks* callbacks,
                       VkBuffer* buffer) {
    VkBufferCreateInfo wider = *info;
    wider.usage |= VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    return checked<vkCreateBuffer>(device, &wider, callbacks, buffer);
}

void get_memory_requirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* requirements) {
    if (first_failure == VK_SUCCESS) vkGetBufferMemoryRequirements(device, buffer, requirements);
}

VkResult create_command_pool(VkDevice device, const VkCommandPoolCreateInfo* info,
                             const VkAllocationCallbacks* callbacks, VkCommandPool* pool) {
    VkCommandPoolCreateInfo reusable = *info;
    reusable.flags |= VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT;
    return checked<vkCreateCommandPool>(device, &reusable, callbacks, pool);
}

VkResult queue_submit(VkQueue queue, uint32_t count, const VkSubmitInfo* submissions, VkFence fence) {
    newest_fence = fence;
    return checked<vkQueueSubmit>(queue, count, submissions, fence);
}

VkResult wait_for_fence(VkDevice device, uint32_t count, const VkFence* fence, VkBool32 all, uint64_t nanoseconds) {
    return *fence == VK_NULL_HANDLE ? VK_SUCCESS : vkWaitForFences(device, count, fence, all, nanoseconds);
}

void update_descriptor_sets(VkDevice device, uint32_t count, const VkWriteDescriptorSet* writes,
                            uint32_t /*copy_count*/, const VkCopyDescriptorSet* /*copies*/) {
    if (first_failure != VK_SUCCESS) return;
    for (VkWriteDescriptorSet write : std::span(writes, count)) {
        const Range& range = next_command->bindings.at(write.dstBinding);
        const VkDescriptorBufferInfo part{write.pBufferInfo->buffer, range.offset, range.size};
        write.pBufferInfo = &part;
        vkUpdateDescriptorSets(device, 1, &write, 0, nullptr);
    }
}

VkResult create_pipeline_layout(VkDevice device, const VkPipelineLayoutCreateInfo* info,
                                const VkAllocationCallbacks* callbacks, VkPipelineLayout* layout) {
    VkPipelineLayoutCreateInfo with_arguments = *info;
    with_arguments.pushConstantRangeCount = 1;
    with_arguments.pPushConstantRanges = &vulkan::pipeline_of(*next_command).arguments;
    return checked<vkCreatePipelineLayout>(device, &with_arguments, callbacks, layout);
}

VkResult lend_pipeline(VkDevice /*device*/, VkPipelineCache /*cache*/, uint32_t /*count*/,
                       const VkComputePipelineCreateInfo* /*info*/, const VkAllocationCallbacks* /*callbacks*/,
                       VkPipeline* pipeline) {
    *pipeline = *vulkan::pipeline_of(*next_command).handle;
    return VK_SUCCESS;
}

}  // namespace millrace::kompute::hooks
