#include "drivers/vulkan/recording.h"

#include "base/error.h"
#include "device/checks.h"
#include "drivers/vulkan/core/shader.h"
#include "drivers/vulkan/memory.h"

namespace millrace::vulkan {
namespace {

const VulkanPipeline& pipeline_of(const Command& command) {
    require(command.pipeline != nullptr, "a command for a GPU has no kernel");
    return static_cast<const VulkanPipeline&>(*command.pipeline);
}

}  // namespace

VulkanPipeline::VulkanPipeline(const Context& context, const Source& compiled) : source(compiled) {
    check_source(context.info, source);
    const std::vector<uint32_t> spirv = compile_spirv(context, source);
    const Owned<VkShaderModule, vkDestroyShaderModule> module(
        context.device, vkCreateShaderModule,
        {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = spirv.size() * 4, .pCode = spirv.data()});

    std::vector<VkDescriptorSetLayoutBinding> bindings(source.writable.size());
    for (uint32_t i = 0; i < bindings.size(); ++i) {
        bindings[i] = {i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
    }
    set_layout = {context.device,
                  vkCreateDescriptorSetLayout,
                  {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                   .bindingCount = static_cast<uint32_t>(bindings.size()),
                   .pBindings = bindings.data()}};
    const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, static_cast<uint32_t>(source.arguments) * 4};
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

CommandPool::CommandPool(const Context& context)
    : device_(context.device),
      pool_(device_, vkCreateCommandPool,
            {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = context.adapter.queue_family}) {}

VkCommandBuffer CommandPool::begin(VkCommandBufferUsageFlags usage) {
    if (used_ == buffers_.size()) {
        const VkCommandBufferAllocateInfo info{
            .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = *pool_, .commandBufferCount = 1};
        VkCommandBuffer buffer = VK_NULL_HANDLE;
        check(vkAllocateCommandBuffers(device_, &info, &buffer), "allocate a command buffer");
        buffers_.push_back(buffer);
    }
    const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, .flags = usage};
    check(vkBeginCommandBuffer(buffers_[used_], &info), "begin a command buffer");
    return buffers_[used_++];
}

void CommandPool::reset() {
    if (used_ > 0) check(vkResetCommandPool(device_, *pool_, 0), "reset its command buffers");
    used_ = 0;
}

VulkanRecording::VulkanRecording(const Context& context, std::vector<Command> commands, bool timed)
    : context_(context),
      commands_(std::move(commands)),
      pool_(context),
      handle_(pool_.begin(VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)) {
    for (const Command& command : commands_) check_dispatch(context.info, pipeline_of(command).source, command);
    make_descriptor_pool();
    barrier(handle_, compute_stage | transfer_stage, compute_stage);
    if (timed) start_timing();
    for (uint32_t i = 0; i < commands_.size(); ++i) {
        if (i > 0 && (commands_[i].barrier || timed)) barrier(handle_, compute_stage, compute_stage);
        dispatch(commands_[i]);
        if (timed) stamp(i + 1);
    }
    check(vkEndCommandBuffer(handle_), "record commands");
}

void VulkanRecording::make_descriptor_pool() {
    VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1};  // a pool may not be empty
    for (const Command& command : commands_) size.descriptorCount += command.bindings.size();
    descriptors_ = {context_.device,
                    vkCreateDescriptorPool,
                    {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                     .maxSets = static_cast<uint32_t>(commands_.size() + 1),
                     .poolSizeCount = 1,
                     .pPoolSizes = &size}};
}

VkDescriptorSet VulkanRecording::bind(const Command& command) {
    const VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                           .descriptorPool = *descriptors_,
                                           .descriptorSetCount = 1,
                                           .pSetLayouts = &*pipeline_of(command).set_layout};
    VkDescriptorSet set = VK_NULL_HANDLE;
    check(vkAllocateDescriptorSets(context_.device, &info, &set), "allocate descriptors");
    std::vector<VkDescriptorBufferInfo> ranges;
    ranges.reserve(command.bindings.size());
    for (const Range& range : command.bindings) ranges.push_back({handle_of(range), range.offset, range.size});
    // A write runs on from one binding into the next.
    const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                     .dstSet = set,
                                     .descriptorCount = static_cast<uint32_t>(ranges.size()),
                                     .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                     .pBufferInfo = ranges.data()};
    if (!ranges.empty()) vkUpdateDescriptorSets(context_.device, 1, &write, 0, nullptr);
    return set;
}

void VulkanRecording::dispatch(const Command& command) {
    const VulkanPipeline& pipeline = pipeline_of(command);
    VkDescriptorSet set = bind(command);
    vkCmdBindPipeline(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.handle);
    vkCmdBindDescriptorSets(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.layout, 0, 1, &set, 0, nullptr);
    vkCmdPushConstants(handle_, *pipeline.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, command.arguments.size() * 4,
                       command.arguments.data());
    vkCmdDispatch(handle_, command.groups_x, command.groups_y, 1);
}

void VulkanRecording::start_timing() {
    require(context_.adapter.timestamp_bits > 0, context_.info.name, " has no timestamps, so it cannot time kernels");
    const uint32_t count = commands_.size() + 1;
    timestamps_ = {
        context_.device,
        vkCreateQueryPool,
        {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = count}};
    vkCmdResetQueryPool(handle_, *timestamps_, 0, count);
    stamp(0);
}

void VulkanRecording::stamp(uint32_t index) {
    vkCmdWriteTimestamp(handle_, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, *timestamps_, index);
}

std::vector<double> VulkanRecording::seconds() {
    require(*timestamps_ != VK_NULL_HANDLE, "this recording is not timed");
    std::vector<uint64_t> ticks(commands_.size() + 1);
    const VkResult result = vkGetQueryPoolResults(context_.device, *timestamps_, 0, ticks.size(), ticks.size() * 8,
                                                  ticks.data(), 8, VK_QUERY_RESULT_64_BIT);
    check(result, "read its timestamps");
    require(result == VK_SUCCESS, "this recording has not finished");
    return context_.intervals(ticks);
}

}  // namespace millrace::vulkan
