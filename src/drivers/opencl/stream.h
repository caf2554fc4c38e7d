#pragma once

#include <deque>
#include <vector>

#include "base/error.h"
#include "drivers/opencl/context.h"

namespace millrace::opencl {

/// Transfers and events on a context's queue. Transfers pass through pinned memory: OpenCL reads a write's source at
/// any later time, and a driver may block on a transfer to or from ordinary memory until the queue is empty.
class Stream {
public:
    explicit Stream(const Context& context);
    Stream(const Stream&) = delete;
    Stream& operator=(const Stream&) = delete;
    ~Stream();

    void write(const Range& target, const std::byte* source);
    void read(const Range& source, std::byte* target);
    void copy(const Range& source, const Range& target);

    /// Calls `command` with where its event goes, which may be null, and checks the status that it returns.
    template <class Enqueue>
    void enqueue(std::string_view action, const Enqueue& command) {
        cl_event event = nullptr;
        guarded(action, [&] { return command(watches_commands_ ? &event : nullptr); });
        if (event != nullptr) unmarked_.emplace_back(event);
    }

    /// Makes a call that returns a status. After a failure the buffers may not hold what the caller believes, and
    /// OpenCL promises nothing of the context, so any failure is a lost device, from then on.
    template <class Call>
    void guarded(std::string_view action, const Call& call) {
        try {
            if (loss_.empty()) check(call(), action);
        } catch (const Error& error) {
            loss_ = error.what();
        }
        require<DeviceLost>(loss_.empty(), loss_);
    }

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

    struct Marker {
        EventHandle event;
        std::vector<EventHandle> commands;  ///< since the marker before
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
    bool watches_commands_;
    std::vector<EventHandle> unmarked_;
    std::deque<Marker> markers_;  ///< of the events after `completed_`
    Event completed_ = 0;
    std::string loss_;
};

}  // namespace millrace::opencl
