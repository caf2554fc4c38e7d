#include "drivers/vulkan/core/shader.h"

#include <functional>

#include "base/error.h"
#include "base/log.h"
#include "device/checks.h"
#include "device/kernel_cache.h"
#include "drivers/vulkan/core/describe.h"
#include "drivers/vulkan/core/module.h"

namespace millrace::vulkan {
namespace {

std::string text_of(const VkPipelineExecutableStatisticKHR& statistic) {
    switch (statistic.format) {
        case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_BOOL32_KHR: return cat(statistic.value.b32);
        case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR: return cat(statistic.value.i64);
        case VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR: return cat(statistic.value.u64);
        default: return cat(statistic.value.f64);
    }
}

void report_statistics(const Context& context, const Source& source, VkPipeline pipeline) {
    const VkPipelineExecutableInfoKHR executable{VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, nullptr, pipeline, 0};
    const auto list = MILLRACE_VULKAN_FUNCTION(context.adapter.instance, vkGetPipelineExecutableStatisticsKHR);
    std::string line = cat("kernel ", source.name);
    for (const auto& statistic :
         enumerate<VkPipelineExecutableStatisticKHR>(std::bind_front(list, context.device, &executable),
                                                     {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR})) {
        line += cat("; ", statistic.name, ' ', text_of(statistic));
    }
    notice(line);
}

void store_cache(const Context& context, VkPipelineCache cache, const CachedKernel& entry) {
    size_t size = 0;
    vkGetPipelineCacheData(context.device, cache, &size, nullptr);
    if (size <= sizeof(VkPipelineCacheHeaderVersionOne)) return;
    std::string bytes(size, '\0');
    if (vkGetPipelineCacheData(context.device, cache, &size, bytes.data()) != VK_SUCCESS) return;
    entry.store({bytes.data(), size});
}

// One small cache a kernel, so that a start reads only what it uses and processes never overwrite each other's.
VkPipeline create_cached(const Context& context, const Source& source, const VkComputePipelineCreateInfo& info) {
    const auto& uuid = context.adapter.properties.core.pipelineCacheUUID;
    const CachedKernel entry(context.info,
                             cat("pipeline ", info.flags, ' ', info.stage.flags, ' ',
                                 std::string_view(reinterpret_cast<const char*>(uuid), sizeof uuid)),
                             source);
    const std::string saved = entry.load().value_or("");
    const Owned<VkPipelineCache, vkDestroyPipelineCache> cache(context.device, vkCreatePipelineCache,
                                                               {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                                                .initialDataSize = saved.size(),
                                                                .pInitialData = saved.data()});
    VkPipeline pipeline = VK_NULL_HANDLE;
    check(vkCreateComputePipelines(context.device, *cache, 1, &info, nullptr, &pipeline),
          cat("build kernel ", source.name).c_str());
    if (saved.empty()) store_cache(context, *cache, entry);
    return pipeline;
}

VkPipeline create_pipeline(const Context& context, const Source& source, VkComputePipelineCreateInfo info) {
    const Adapter& adapter = context.adapter;
    const uint32_t subgroup = context.info.capabilities.subgroup;
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size{
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr, subgroup};
    if (source.uses_subgroups && subgroup > 0) {
        if (subgroup_varies(adapter.properties)) chain(info.stage, size);
        if (source.threads % subgroup == 0) {
            info.stage.flags |= VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
        }
    }
    // NVIDIA's driver checks the bounds of every load unless it is told not to, which costs three instructions each.
    VkPipelineRobustnessCreateInfoEXT unchecked{.sType = VK_STRUCTURE_TYPE_PIPELINE_ROBUSTNESS_CREATE_INFO_EXT,
                                                .storageBuffers = VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DISABLED_EXT};
    if (adapter.features.robustness.pipelineRobustness == VK_TRUE) chain(info, unchecked);
    const bool with_statistics = adapter.features.statistics.pipelineExecutableInfo == VK_TRUE;
    if (with_statistics) info.flags |= VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
    VkPipeline pipeline = create_cached(context, source, info);
    if (with_statistics) report_statistics(context, source, pipeline);
    return pipeline;
}

VkDescriptorSetLayout create_set_layout(VkDevice device, size_t buffers) {
    std::vector<VkDescriptorSetLayoutBinding> bindings(buffers);
    for (uint32_t i = 0; i < buffers; ++i) {
        bindings[i] = {i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
    }
    const VkDescriptorSetLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                               .bindingCount = static_cast<uint32_t>(buffers),
                                               .pBindings = bindings.data()};
    VkDescriptorSetLayout layout = VK_NULL_HANDLE;
    check(vkCreateDescriptorSetLayout(device, &info, nullptr, &layout), "lay out a kernel's bindings");
    return layout;
}

}  // namespace

VulkanPipeline::VulkanPipeline(const Context& context, Source compiled)
    : source(std::move(compiled)),
      arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, static_cast<uint32_t>(source.arguments) * 4} {
    check_source(context.info, source);
    spirv = module_of(context, source);
    const Owned<VkShaderModule, vkDestroyShaderModule> module(
        context.device, vkCreateShaderModule,
        {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = spirv.size() * 4, .pCode = spirv.data()});
    set_layout = {context.device, create_set_layout(context.device, source.writable.size())};
    layout = {context.device,
              vkCreatePipelineLayout,
              {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
               .setLayoutCount = 1,
               .pSetLayouts = &*set_layout,
               .pushConstantRangeCount = 1,
               .pPushConstantRanges = &arguments}};
    const VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                           .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                     .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                     .module = *module,
                                                     .pName = "main"},
                                           .layout = *layout};
    handle = {context.device, create_pipeline(context, source, info)};
    std::string().swap(source.text);
}

void VulkanPipeline::bind(const Context& context, VkCommandBuffer commands, VkDescriptorPool pool,
                          std::span<const VkDescriptorBufferInfo> ranges) const {
    const VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                           .descriptorPool = pool,
                                           .descriptorSetCount = 1,
                                           .pSetLayouts = &*set_layout};
    VkDescriptorSet set = VK_NULL_HANDLE;
    check(vkAllocateDescriptorSets(context.device, &info, &set), "allocate descriptors");
    // A write runs on from one binding into the next.
    const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                     .dstSet = set,
                                     .descriptorCount = static_cast<uint32_t>(ranges.size()),
                                     .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                     .pBufferInfo = ranges.data()};
    if (!ranges.empty()) vkUpdateDescriptorSets(context.device, 1, &write, 0, nullptr);
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, *handle);
    vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, *layout, 0, 1, &set, 0, nullptr);
}

// A pool may not be empty.
Owned<VkDescriptorPool, vkDestroyDescriptorPool> descriptor_pool(const Context& context, size_t sets, size_t bindings) {
    const VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, static_cast<uint32_t>(bindings + 1)};
    return {context.device,
            vkCreateDescriptorPool,
            {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
             .maxSets = static_cast<uint32_t>(sets + 1),
             .poolSizeCount = 1,
             .pPoolSizes = &size}};
}

const VulkanPipeline& pipeline_of(const Command& command) {
    require(command.pipeline != nullptr, "a command for a GPU has no kernel");
    return static_cast<const VulkanPipeline&>(*command.pipeline);
}

}  // namespace millrace::vulkan
