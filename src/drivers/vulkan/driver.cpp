#include "device/module.h"
#include "drivers/vulkan/core/gpu_device.h"
#include "drivers/vulkan/core/recording.h"
#include "drivers/vulkan/core/shader.h"

namespace millrace::vulkan {
namespace {

/// Command buffers that are freed together.
class CommandPool {
public:
    explicit CommandPool(const Context& context)
        : device_(context.device),
          pool_(
              device_, vkCreateCommandPool,
              {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = context.adapter.queue_family}) {
    }

    /// Starts a command buffer, reusing those that `reset` freed.
    VkCommandBuffer begin(VkCommandBufferUsageFlags usage) {
        if (used_ == buffers_.size()) {
            const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                                   .commandPool = *pool_,
                                                   .commandBufferCount = 1};
            VkCommandBuffer buffer = VK_NULL_HANDLE;
            check(vkAllocateCommandBuffers(device_, &info, &buffer), "allocate a command buffer");
            buffers_.push_back(buffer);
        }
        const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, .flags = usage};
        check(vkBeginCommandBuffer(buffers_[used_], &info), "begin a command buffer");
        return buffers_[used_++];
    }

    void reset() {
        if (used_ > 0) check(vkResetCommandPool(device_, *pool_, 0), "reset its command buffers");
        used_ = 0;
    }

private:
    VkDevice device_;
    Owned<VkCommandPool, vkDestroyCommandPool> pool_;
    std::vector<VkCommandBuffer> buffers_;
    size_t used_ = 0;
};

/// One command buffer, which may be queued any number of times at once.
class VulkanRecording final : public GpuRecording {
public:
    VulkanRecording(const Context& context, std::vector<Command> commands, bool timed)
        : GpuRecording(context, std::move(commands), timed),
          pool_(context),
          handle_(pool_.begin(VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)) {
        VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1};  // a pool may not be empty
        for (const Command& command : commands_) size.descriptorCount += command.bindings.size();
        descriptors_ = {context.device,
                        vkCreateDescriptorPool,
                        {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                         .maxSets = static_cast<uint32_t>(commands_.size() + 1),
                         .poolSizeCount = 1,
                         .pPoolSizes = &size}};
        encode(handle_, [&](size_t index) { dispatch(commands_[index]); });
        check(vkEndCommandBuffer(handle_), "record commands");
    }

    VkCommandBuffer handle() const { return handle_; }

private:
    VkDescriptorSet describe_bindings(const Command& command) const {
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

    void dispatch(const Command& command) const {
        const VulkanPipeline& pipeline = pipeline_of(command);
        VkDescriptorSet set = describe_bindings(command);
        vkCmdBindPipeline(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.handle);
        vkCmdBindDescriptorSets(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.layout, 0, 1, &set, 0, nullptr);
        vkCmdDispatch(handle_, command.groups_x, command.groups_y, 1);
    }

    Owned<VkDescriptorPool, vkDestroyDescriptorPool> descriptors_;
    CommandPool pool_;  ///< its own, so that it can be dropped from any thread
    VkCommandBuffer handle_;
};

/// A whole batch is one vkQueueSubmit.
class VulkanSubmission final : public Submission {
public:
    explicit VulkanSubmission(const Context& context)
        : context_(context),
          pool_(context),
          fence_(context.device, vkCreateFence, {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}) {}

    void transfer(const Encoder& encode) override {
        if (!transferring_) commands_.push_back(pool_.begin(VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT));
        transferring_ = true;
        encode(commands_.back());
    }

    void run(Recording& recording) override {
        end_transfers();
        commands_.push_back(static_cast<VulkanRecording&>(recording).handle());
    }

    VkFence send() override {
        end_transfers();
        const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                                .commandBufferCount = static_cast<uint32_t>(commands_.size()),
                                .pCommandBuffers = commands_.data()};
        check(vkQueueSubmit(context_.queue, 1, &info, *fence_), "submit work");
        return *fence_;
    }

    void reset() override {
        commands_.clear();
        pool_.reset();
        check(vkResetFences(context_.device, 1, &*fence_), "reset a fence");
    }

private:
    void end_transfers() {
        if (std::exchange(transferring_, false)) check(vkEndCommandBuffer(commands_.back()), "record transfers");
    }

    const Context& context_;
    CommandPool pool_;
    Owned<VkFence, vkDestroyFence> fence_;
    std::vector<VkCommandBuffer> commands_;
    bool transferring_ = false;  ///< the last of `commands_` is open
};

class VulkanDevice final : public GpuDevice {
public:
    using GpuDevice::GpuDevice;

    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override {
        return std::make_shared<VulkanRecording>(context_, std::move(commands), timed);
    }

protected:
    std::shared_ptr<GpuBuffer> make_buffer(size_t bytes) override {
        return std::make_shared<VulkanBuffer>(allocator_, bytes, VulkanBuffer::Place::Device);
    }

    std::unique_ptr<Submission> make_submission() override { return std::make_unique<VulkanSubmission>(context_); }
};

}  // namespace
}  // namespace millrace::vulkan

MILLRACE_DRIVER(millrace::vulkan::GpuBackend<millrace::vulkan::VulkanDevice>);
