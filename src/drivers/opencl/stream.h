#pragma once

#include <deque>

#include "drivers/opencl/context.h"

namespace millrace::opencl {

/// Transfers and events on a context's queue. Transfers pass through pinned memory: OpenCL reads a write's source at
/// any later time, and a driver may block on a transfer to or from ordinary memory until the queue is empty.
class Stream {
public:
    explicit Stream(const Context& context) : context_(context), queue_(context.queue.get()) {}
    Stream(const Stream&) = delete;
    Stream& operator=(const Stream&) = delete;
    ~Stream();

    void write(const Range& target, const std::byte* source);
    void read(const Range& source, std::byte* target);
    void copy(const Range& source, const Range& target);

    Event signal();
    void wait(Event event);
    bool finished(Event event);

private:
    struct Block {
        MemoryHandle memory;
        std::byte* bytes = nullptr;
        size_t used = 0;
        Event last_use = 0;
    };

    struct PendingRead {
        Event ready;
        std::span<const std::byte> staged;
        std::byte* target;
    };

    /// Between 1 and `bytes` of pinned memory, for a transfer that is enqueued next.
    std::span<std::byte> stage(size_t bytes);
    void start_block();
    Block make_block() const;
    void retire_oldest();

    const Context& context_;
    cl_command_queue queue_;
    std::deque<Block> blocks_;  ///< the one being filled is last
    std::deque<PendingRead> reads_;
    std::deque<EventHandle> markers_;  ///< of the events after `completed_`
    Event completed_ = 0;
    cl_int failure_ = CL_SUCCESS;  ///< kept, since a later event may succeed although work before it was lost
};

}  // namespace millrace::opencl
