#include "drivers/vulkan/core/gpu_device.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/numbers.h"
#include "device/checks.h"
#include "drivers/vulkan/core/readback_kernel.h"

namespace millrace::vulkan {
namespace {

constexpr size_t inline_bytes = 16 << 10;  // a write up to this size travels inside the command buffer
constexpr size_t staging_bytes = 4 << 20;  // of a batch; while the device copies one, the host fills the next
constexpr size_t staging_alignment = 256;  // the largest nonCoherentAtomSize allowed
constexpr size_t most_in_flight = 8;
constexpr size_t most_transfers = 256;  // in a batch

struct Transfer {
    Range source;  ///< empty if it is on the host
    Range target;

    bool conflicts(const Transfer& other) const {
        return overlap(source, other.target) || overlap(target, other.target) || overlap(target, other.source);
    }
};

/// A wait may succeed on a device that was lost, with the work undone. So the place of a read is marked first, with a
/// NaN that no arithmetic gives, and the device must have overwritten that.
class Read {
public:
    Read(VulkanBuffer& staging, size_t offset, size_t size, void* target)
        : offset_(offset), size_(size), target_(target) {
        staging.put(offset, mark.data(), marked_bytes());
    }

    void deliver(const VulkanBuffer& staging) const {
        auto found = mark;
        staging.get(offset_, found.data(), marked_bytes());
        require(found != mark, "it did not finish its work");
        staging.get(offset_, target_, size_);
    }

private:
    static constexpr std::array<uint32_t, 4> mark = {0xFFC5A3E7, 0x7FD91B4D, 0xFFE3702B, 0x7FCE6895};

    size_t marked_bytes() const { return std::min(size_, sizeof mark); }

    size_t offset_;
    size_t size_;
    void* target_;
};

}  // namespace

struct GpuDevice::Batch {
    std::vector<Transfer> transfers;
    size_t unordered = 0;       ///< how many of the last transfers have no barrier after them
    bool reading_back = false;  ///< the last was a read by the kernel, which another need not wait for
    std::shared_ptr<Recording> recording;
    std::vector<std::shared_ptr<const void>> kept;
    std::unique_ptr<VulkanBuffer> staging;
    size_t staged = 0;
    std::vector<Read> reads;
    std::unique_ptr<Submission> submission;
    std::unique_ptr<ReadbackKernel> readback;
    VkFence fence = VK_NULL_HANDLE;
};

GpuDevice::GpuDevice(const Adapter& adapter, const DeviceInfo& info) : context_(adapter, info), allocator_(context_) {
    // With one block in hand, transfers still work once the memory is full.
    spare_staging_.push_back(take_staging());
}

// Reads that were never waited for are not delivered: their targets may be gone.
GpuDevice::~GpuDevice() { vkQueueWaitIdle(context_.queue); }

std::shared_ptr<Buffer> GpuDevice::allocate(size_t bytes) {
    check_allocation(info(), bytes);
    try {
        return make_buffer(bytes);
    } catch (const OutOfMemory&) {
        synchronize();  // frees the buffers that were dropped in flight
        return make_buffer(bytes);
    }
}

std::shared_ptr<Pipeline> GpuDevice::compile(const Source& source) {
    return std::make_shared<VulkanPipeline>(context_, source);
}

// Once calls that were accepted may have been dropped, the buffers no longer hold what the caller believes. So any
// failure here is a lost device, from then on.
void GpuDevice::guarded(const std::function<void()>& step) {
    try {
        if (loss_.empty()) step();
    } catch (const std::exception& error) {
        loss_ = error.what();
    }
    require<DeviceLost>(loss_.empty(), info().name, " stopped working: ", loss_);
}

void GpuDevice::keep(std::shared_ptr<const void> object) { batch().kept.push_back(std::move(object)); }

GpuDevice::Batch& GpuDevice::batch() {
    if (open_) return *open_;
    if (in_flight_.size() >= most_in_flight) retire_oldest();
    if (spare_batches_.empty())
        spare_batches_.push_back(std::make_unique<Batch>(Batch{.submission = make_submission()}));
    open_ = std::move(spare_batches_.back());
    spare_batches_.pop_back();
    return *open_;
}

std::unique_ptr<VulkanBuffer> GpuDevice::take_staging() {
    if (spare_staging_.empty() && !in_flight_.empty()) finished(retired_ + in_flight_.size());
    while (spare_staging_.empty()) {
        try {
            return std::make_unique<VulkanBuffer>(allocator_, staging_bytes, VulkanBuffer::Heap::Staging);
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
size_t GpuDevice::stage(size_t bytes) {
    if (batch().staged + bytes > staging_bytes) flush();
    Batch& open = batch();
    if (!open.staging) open.staging = take_staging();
    return std::exchange(open.staged, open.staged + round_up(bytes, staging_alignment));
}

void GpuDevice::transfer(const Range& source, const Range& target, const Submission::Encoder& encode) {
    Batch& open = batch();
    const Transfer next{source, target};
    const auto encode_in_order = [&](VkCommandBuffer commands) {
        if (open.unordered == 0) {
            barrier(commands, compute_stage | transfer_stage, transfer_stage);
        } else if (std::ranges::any_of(std::span(open.transfers).last(open.unordered),
                                       [&](const Transfer& earlier) { return next.conflicts(earlier); })) {
            barrier(commands, transfer_stage, transfer_stage);
            open.unordered = 0;
        }
        encode(commands);
    };
    guarded([&] { open.submission->transfer(encode_in_order); });
    open.transfers.push_back(next);
    open.reading_back = false;
    ++open.unordered;
    if (open.transfers.size() >= most_transfers) flush();
}

void GpuDevice::write(const Range& target, const void* source) {
    check_range(target);
    if (target.size > 0 && target.size <= inline_bytes) {
        transfer({}, target, [&](VkCommandBuffer commands) {
            vkCmdUpdateBuffer(commands, handle_of(target), target.offset, target.size, source);
        });
        return;
    }
    for (size_t done = 0; done < target.size; done += staging_bytes) {
        const Range part{target.buffer, target.offset + done, std::min(staging_bytes, target.size - done)};
        const VkBufferCopy region{stage(part.size), part.offset, part.size};
        open_->staging->put(region.srcOffset, static_cast<const std::byte*>(source) + done, part.size);
        transfer({}, part, [&](VkCommandBuffer commands) {
            vkCmdCopyBuffer(commands, open_->staging->handle(), handle_of(part), 1, &region);
        });
    }
}

// Only after a recording: then the card is running kernels anyway.
bool GpuDevice::read_by_kernel(const Range& source, void* target) {
    if (!batch().recording) return false;
    const size_t offset = stage(source.size);
    Batch& open = batch();
    if (!read_back_) read_back_ = std::make_unique<VulkanPipeline>(context_, ReadbackKernel::source(context_.info));
    if (!open.readback) open.readback = std::make_unique<ReadbackKernel>(context_);
    if (open.readback->full()) return false;
    guarded([&] {
        open.submission->transfer([&](VkCommandBuffer commands) {
            if (!open.reading_back) barrier(commands, compute_stage | transfer_stage, compute_stage);
            open.readback->carry(commands, *read_back_, source, open.staging->handle(), offset);
        });
    });
    open.reads.emplace_back(*open.staging, offset, source.size, target);
    open.transfers.push_back({source, {}});
    open.reading_back = true;
    open.unordered = 0;
    return true;
}

void GpuDevice::read(const Range& source, void* target) {
    check_range(source);
    if (source.size > 0 && source.size <= ReadbackKernel::most_bytes && read_by_kernel(source, target)) return;
    for (size_t done = 0; done < source.size; done += staging_bytes) {
        const Range part{source.buffer, source.offset + done, std::min(staging_bytes, source.size - done)};
        const VkBufferCopy region{part.offset, stage(part.size), part.size};
        open_->reads.emplace_back(*open_->staging, region.dstOffset, part.size, static_cast<std::byte*>(target) + done);
        transfer(part, {}, [&](VkCommandBuffer commands) {
            vkCmdCopyBuffer(commands, handle_of(part), open_->staging->handle(), 1, &region);
        });
    }
}

void GpuDevice::copy(const Range& source, const Range& target) {
    check_copy(source, target);
    if (source.size == 0) return;
    const VkBufferCopy region{source.offset, target.offset, source.size};
    transfer(source, target, [&](VkCommandBuffer commands) {
        vkCmdCopyBuffer(commands, handle_of(source), handle_of(target), 1, &region);
    });
}

void GpuDevice::submit(const std::shared_ptr<Recording>& recording) {
    // A watchdog times whole batches, and recordings are cut to suit it.
    if (batch().recording) flush();
    Batch& open = batch();
    guarded([&] { open.submission->run(*recording); });
    open.recording = recording;
    open.unordered = 0;
}

void GpuDevice::flush() {
    guarded([&] {
        if (!open_->reads.empty()) {
            open_->submission->transfer(
                [](VkCommandBuffer commands) { barrier(commands, compute_stage | transfer_stage, host_stage); });
        }
        open_->fence = open_->submission->send();
    });
    in_flight_.push_back(std::move(open_));
}

void GpuDevice::retire_oldest() {
    Batch& oldest = *in_flight_.front();
    guarded([&] {
        context_.wait(oldest.fence);
        uint32_t raised = 0;
        if (alarm_) alarm_->get(0, &raised, sizeof raised);
        require(raised == 0, "a kernel waited in vain for the one before it; --disable chain avoids such waits");
        for (const Read& read : oldest.reads) read.deliver(*oldest.staging);
        oldest.submission->reset();
        if (oldest.readback) oldest.readback->reset();
    });
    if (oldest.staging) spare_staging_.push_back(std::move(oldest.staging));
    oldest = {.submission = std::move(oldest.submission), .readback = std::move(oldest.readback)};
    spare_batches_.push_back(std::move(in_flight_.front()));
    in_flight_.pop_front();
    ++retired_;
}

Event GpuDevice::signal() {
    if (open_) flush();
    return retired_ + in_flight_.size();
}

void GpuDevice::wait(Event event) {
    while (retired_ < event && !in_flight_.empty()) retire_oldest();
}

bool GpuDevice::finished(Event event) {
    while (retired_ < event && !in_flight_.empty()) {
        bool done = false;
        guarded([&] { done = context_.signalled(in_flight_.front()->fence); });
        if (!done) break;
        retire_oldest();
    }
    return retired_ >= event;
}

}  // namespace millrace::vulkan
