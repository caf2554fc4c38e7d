#include "drivers/vulkan/stream.h"

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"
#include "device/checks.h"

namespace millrace::vulkan {
namespace {

constexpr size_t inline_bytes = 16 << 10;  // a write up to this size travels inside the command buffer
constexpr size_t staging_bytes = 4 << 20;  // of a batch; while the device copies one, the host fills the next
constexpr size_t staging_alignment = 256;  // the largest nonCoherentAtomSize allowed
constexpr size_t most_in_flight = 8;
constexpr size_t most_transfers = 256;  // in a batch

bool overlaps_any(const Range& range, const std::vector<Range>& others) {
    return std::ranges::any_of(others, [&](const Range& other) { return overlap(range, other); });
}

}  // namespace

struct Stream::Batch {
    struct Read {
        size_t offset;
        size_t size;
        void* target;
    };

    explicit Batch(const Context& context)
        : pool(context), fence(context.device, vkCreateFence, {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}) {}

    std::vector<std::shared_ptr<Buffer>> buffers;  ///< two for each transfer
    std::shared_ptr<VulkanRecording> recording;
    std::unique_ptr<VulkanBuffer> staging;
    size_t staged = 0;
    std::vector<Read> reads;

    CommandPool pool;
    Owned<VkFence, vkDestroyFence> fence;
    std::vector<VkCommandBuffer> commands;
    VkCommandBuffer transfers = VK_NULL_HANDLE;  ///< the last of `commands`, while it is open
    std::vector<Range> sources;                  ///< of the transfers since the last barrier
    std::vector<Range> targets;
};

Stream::Stream(const Context& context, const Allocator& allocator) : context_(context), allocator_(allocator) {
    // With one block in hand, transfers still work once the memory is full.
    spare_staging_.push_back(take_staging());
}

// Reads that were never waited for are not delivered: their targets may be gone.
Stream::~Stream() { vkQueueWaitIdle(context_.queue); }

Stream::Batch& Stream::batch() {
    require<DeviceLost>(!broken_, "the Vulkan device was lost");
    if (open_) return *open_;
    if (in_flight_.size() >= most_in_flight) retire_oldest();
    if (spare_batches_.empty()) spare_batches_.push_back(std::make_unique<Batch>(context_));
    open_ = std::move(spare_batches_.back());
    spare_batches_.pop_back();
    return *open_;
}

std::unique_ptr<VulkanBuffer> Stream::take_staging() {
    while (spare_staging_.empty() && !in_flight_.empty() && context_.signalled(*in_flight_.front()->fence)) {
        retire_oldest();
    }
    while (spare_staging_.empty()) {
        try {
            return std::make_unique<VulkanBuffer>(allocator_, staging_bytes, VulkanBuffer::Place::Staging);
        } catch (const OutOfMemory&) {
            if (in_flight_.empty()) throw;
            retire_oldest();
        }
    }
    std::unique_ptr<VulkanBuffer> staging = std::move(spare_staging_.back());
    spare_staging_.pop_back();
    return staging;
}

// Returns an offset in the open batch's staging buffer.
size_t Stream::stage(size_t bytes) {
    if (batch().staged + bytes > staging_bytes || open_->buffers.size() >= 2 * most_transfers) flush();
    Batch& open = batch();
    if (!open.staging) open.staging = take_staging();
    return std::exchange(open.staged, open.staged + round_up(bytes, staging_alignment));
}

// Returns the command buffer for one more transfer, after a barrier if it needs one. A side on the host is empty.
VkCommandBuffer Stream::transfer(const Range& source, const Range& target) {
    if (batch().buffers.size() >= 2 * most_transfers) flush();
    Batch& open = batch();
    if (open.transfers == VK_NULL_HANDLE) {
        open.transfers = open.pool.begin(VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
        open.commands.push_back(open.transfers);
        barrier(open.transfers, compute_stage | transfer_stage, transfer_stage);
    } else if (overlaps_any(source, open.targets) || overlaps_any(target, open.targets) ||
               overlaps_any(target, open.sources)) {
        barrier(open.transfers, transfer_stage, transfer_stage);
        open.sources.clear();
        open.targets.clear();
    }
    open.sources.push_back(source);
    open.targets.push_back(target);
    open.buffers.insert(open.buffers.end(), {source.buffer, target.buffer});
    return open.transfers;
}

void Stream::write(const Range& target, const void* source) {
    if (target.size > 0 && target.size <= inline_bytes) {
        vkCmdUpdateBuffer(transfer({}, target), handle_of(target), target.offset, target.size, source);
        return;
    }
    for (size_t done = 0; done < target.size; done += staging_bytes) {
        const Range part{target.buffer, target.offset + done, std::min(staging_bytes, target.size - done)};
        const VkBufferCopy region{stage(part.size), part.offset, part.size};
        open_->staging->put(region.srcOffset, static_cast<const std::byte*>(source) + done, part.size);
        vkCmdCopyBuffer(transfer({}, part), open_->staging->handle(), handle_of(part), 1, &region);
    }
}

void Stream::read(const Range& source, void* target) {
    for (size_t done = 0; done < source.size; done += staging_bytes) {
        const Range part{source.buffer, source.offset + done, std::min(staging_bytes, source.size - done)};
        const VkBufferCopy region{part.offset, stage(part.size), part.size};
        vkCmdCopyBuffer(transfer(part, {}), handle_of(part), open_->staging->handle(), 1, &region);
        open_->reads.push_back({region.dstOffset, part.size, static_cast<std::byte*>(target) + done});
    }
}

void Stream::copy(const Range& source, const Range& target) {
    const VkBufferCopy region{source.offset, target.offset, source.size};
    if (source.size > 0) vkCmdCopyBuffer(transfer(source, target), handle_of(source), handle_of(target), 1, &region);
}

void Stream::submit(std::shared_ptr<VulkanRecording> recording) {
    // A watchdog times whole batches, and recordings are cut to suit it.
    if (batch().recording) flush();
    Batch& open = batch();
    end_transfers();
    open.commands.push_back(recording->handle());
    open.recording = std::move(recording);
}

void Stream::end_transfers() {
    Batch& open = *open_;
    if (open.transfers == VK_NULL_HANDLE) return;
    if (!open.reads.empty()) barrier(open.transfers, transfer_stage, host_stage);
    open.sources.clear();
    open.targets.clear();
    check_in_order(vkEndCommandBuffer(std::exchange(open.transfers, VK_NULL_HANDLE)), "record transfers");
}

void Stream::flush() {
    end_transfers();
    const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                            .commandBufferCount = static_cast<uint32_t>(open_->commands.size()),
                            .pCommandBuffers = open_->commands.data()};
    check_in_order(vkQueueSubmit(context_.queue, 1, &info, *open_->fence), "submit work");
    in_flight_.push_back(std::move(open_));
}

// Once calls that were accepted have been dropped, the buffers no longer hold what the caller believes.
void Stream::check_in_order(VkResult result, const char* doing) {
    broken_ = broken_ || result != VK_SUCCESS;
    try {
        check(result, doing);
    } catch (const Error& error) {
        throw DeviceLost(error.what());
    }
}

void Stream::retire_oldest() {
    Batch& oldest = *in_flight_.front();
    context_.wait(*oldest.fence);
    for (const Batch::Read& read : oldest.reads) oldest.staging->get(read.offset, read.target, read.size);
    oldest.pool.reset();
    check_in_order(vkResetFences(context_.device, 1, &*oldest.fence), "reset a fence");
    oldest.commands.clear();
    oldest.reads.clear();
    oldest.recording.reset();
    oldest.buffers.clear();
    oldest.staged = 0;
    if (oldest.staging) spare_staging_.push_back(std::move(oldest.staging));
    spare_batches_.push_back(std::move(in_flight_.front()));
    in_flight_.pop_front();
    ++retired_;
}

Event Stream::signal() {
    require<DeviceLost>(!broken_, "the Vulkan device was lost");
    if (open_) flush();
    return retired_ + in_flight_.size();
}

void Stream::wait(Event event) {
    require<DeviceLost>(!broken_, "the Vulkan device was lost");
    while (retired_ < event && !in_flight_.empty()) retire_oldest();
}

bool Stream::finished(Event event) {
    while (retired_ < event && !in_flight_.empty() && context_.signalled(*in_flight_.front()->fence)) retire_oldest();
    return retired_ >= event;
}

}  // namespace millrace::vulkan
