#include "device/checks.h"
#include "device/module.h"
#include "drivers/vulkan/command_pool.h"
#include "drivers/vulkan/core/gpu_device.h"
#include "drivers/vulkan/core/recording.h"
#include "drivers/vulkan/core/shader.h"
#include "drivers/vulkan/pinned_buffer.h"
#include "drivers/vulkan/transfer_queue.h"

namespace millrace::vulkan {
namespace {

/// One command buffer, which may be queued any number of times at once.
class VulkanRecording final : public GpuRecording {
public:
    VulkanRecording(const Context& context, std::vector<Command> commands, bool timed)
        : GpuRecording(context, std::move(commands), timed),
          pool_(context, context.adapter.queue_family),
          handle_(pool_.begin(VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)) {
        size_t bindings = 0;
        for (const Command& command : commands_) bindings += command.bindings.size();
        descriptors_ = descriptor_pool(context, commands_.size(), bindings);
        encode(handle_, [&](size_t index) { dispatch(commands_[index]); });
        check(vkEndCommandBuffer(handle_), "record commands");
    }

    VkCommandBuffer handle() const { return handle_; }

private:
    void dispatch(const Command& command) const {
        std::vector<VkDescriptorBufferInfo> ranges;
        ranges.reserve(command.bindings.size());
        for (const Range& range : command.bindings) ranges.push_back({handle_of(range), range.offset, range.size});
        pipeline_of(command).bind(context_, handle_, *descriptors_, ranges);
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
          pool_(context, context.adapter.queue_family),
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
    static constexpr bool has_alarm = true;

    VulkanDevice(const Adapter& adapter, const DeviceInfo& info) : GpuDevice(adapter, info) {
        constexpr std::array<uint32_t, 4> silent{};
        alarm_ = std::make_shared<VulkanBuffer>(allocator_, sizeof silent, VulkanBuffer::Heap::Staging);
        alarm_->put(0, silent.data(), sizeof silent);
    }

    std::shared_ptr<Buffer> alarm() override { return alarm_; }

    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override {
        return std::make_shared<VulkanRecording>(context_, std::move(commands), timed);
    }

    std::shared_ptr<Buffer> allocate_pinned(size_t bytes) override { return make_pinned_buffer(context_, bytes); }

    Upload upload(std::span<const RangeCopy> copies) override {
        for (const auto& [source, target] : copies) check_copy(source, target);
        signal();
        Upload started = 0;
        guarded([&] { started = transfers_.start(copies); });
        return started;
    }

    void join(Upload upload) override {
        signal();
        std::vector<RangeCopy> copies;
        guarded([&] { copies = transfers_.join(upload); });
        keep(std::make_shared<std::vector<RangeCopy>>(std::move(copies)));
    }

protected:
    std::shared_ptr<GpuBuffer> make_buffer(size_t bytes) override {
        return std::make_shared<VulkanBuffer>(allocator_, bytes, VulkanBuffer::Heap::Device);
    }

    std::unique_ptr<Submission> make_submission() override { return std::make_unique<VulkanSubmission>(context_); }

private:
    TransferQueue transfers_{context_};
};

}  // namespace
}  // namespace millrace::vulkan

MILLRACE_DRIVER(millrace::vulkan::GpuBackend<millrace::vulkan::VulkanDevice>);
