#pragma once

#include <deque>

#include "drivers/vulkan/memory.h"
#include "drivers/vulkan/recording.h"

namespace millrace::vulkan {

/// Gathers calls into batches, each of which is one vkQueueSubmit. An event is a count of batches.
class Stream {
public:
    Stream(const Context& context, const Allocator& allocator);
    Stream(const Stream&) = delete;
    Stream& operator=(const Stream&) = delete;
    ~Stream();

    void write(const Range& target, const void* source);
    void read(const Range& source, void* target);
    void copy(const Range& source, const Range& target);
    void submit(std::shared_ptr<VulkanRecording> recording);

    Event signal();
    void wait(Event event);
    bool finished(Event event);

private:
    struct Batch;

    Batch& batch();
    size_t stage(size_t bytes);
    std::unique_ptr<VulkanBuffer> take_staging();
    VkCommandBuffer transfer(const Range& source, const Range& target);
    void end_transfers();
    void flush();
    void check_in_order(VkResult result, const char* doing);
    void retire_oldest();

    const Context& context_;
    const Allocator& allocator_;
    std::unique_ptr<Batch> open_;
    std::deque<std::unique_ptr<Batch>> in_flight_;
    std::vector<std::unique_ptr<Batch>> spare_batches_;
    std::vector<std::unique_ptr<VulkanBuffer>> spare_staging_;
    Event retired_ = 0;
    bool broken_ = false;
};

}  // namespace millrace::vulkan
