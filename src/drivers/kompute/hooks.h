#pragma once

#include "drivers/vulkan/core/shader.h"

/// Kompute makes its Vulkan calls through a dispatcher, and these stand in for some of them. They supply what its
/// classes have no parameter for. What they are to do, or have seen, is kept for each thread.
namespace millrace::kompute::hooks {

/// This thread's first failure since it was last cleared.
VkResult& failure();

/// Kompute ignores most results, and would go on with null handles. After a failure its calls are dropped.
template <auto Function>
constexpr auto checked = [](auto... arguments) {
    if (failure() == VK_SUCCESS) failure() = Function(arguments...);
    return failure();
};

/// For calls whose failure Kompute would throw at a bad moment: with a buffer that nothing owns yet, or with a sequence
/// marked as running on its previous fence.
template <auto Function>
constexpr auto checked_quietly = [](auto... arguments) {
    checked<Function>(arguments...);
    return VK_SUCCESS;
};

/// Sets up the next kp::Algorithm that this thread builds.
void prepare_algorithm(const Command& command);

/// Of this thread's last evalAsync. A sequence can be waited for, but not asked whether it has finished.
VkFence last_fence();

/// An eStorage tensor, the only kind without a second copy on the host, could otherwise not be copied to or from.
VkResult create_buffer(VkDevice device, const VkBufferCreateInfo* info, const VkAllocationCallbacks* callbacks,
                       VkBuffer* buffer);
void get_memory_requirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* requirements);

/// A sequence records again after `clear`, which its pool would not allow.
VkResult create_command_pool(VkDevice device, const VkCommandPoolCreateInfo* info,
                             const VkAllocationCallbacks* callbacks, VkCommandPool* pool);
VkResult queue_submit(VkQueue queue, uint32_t count, const VkSubmitInfo* submissions, VkFence fence);
/// A sequence that failed to start has a null fence.
VkResult wait_for_fence(VkDevice device, uint32_t count, const VkFence* fence, VkBool32 all, uint64_t nanoseconds);

/// Narrows each binding from the whole tensor to the command's range.
void update_descriptor_sets(VkDevice device, uint32_t count, const VkWriteDescriptorSet* writes, uint32_t copy_count,
                            const VkCopyDescriptorSet* copies);
/// Makes room for the arguments. An algorithm that is given push constants of its own leaks them.
VkResult create_pipeline_layout(VkDevice device, const VkPipelineLayoutCreateInfo* info,
                                const VkAllocationCallbacks* callbacks, VkPipelineLayout* layout);
/// Lends the kernel's pipeline. Each algorithm would compile its own, with no cache and no fixed subgroup size.
VkResult lend_pipeline(VkDevice device, VkPipelineCache cache, uint32_t count, const VkComputePipelineCreateInfo* info,
                       const VkAllocationCallbacks* callbacks, VkPipeline* pipeline);

/// In place of vkDestroyPipeline, which is the kernel's to call, and of vkFreeCommandBuffers, which would be given the
/// null pool of a sequence that failed. Destroying a pool frees its buffers.
constexpr auto nothing = [](auto... /*arguments*/) {};

}  // namespace millrace::kompute::hooks
