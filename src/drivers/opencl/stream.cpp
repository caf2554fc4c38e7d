#include "drivers/opencl/stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"

namespace millrace::opencl {
namespace {

constexpr size_t block_bytes = 8 << 20;
constexpr size_t most_blocks = 8;
constexpr size_t most_markers = 1024;

}  // namespace

// A marker may succeed although a command before it ended in an error, which only that command's own event shows.
// NVIDIA's driver is spared the events: after a fault it fails every call on the context.
Stream::Stream(const Context& context)
    : context_(context), queue_(context.queue.get()), watches_commands_(context.info.dialect != Dialect::OpenClPtx) {}

Stream::~Stream() {
    for (const Block& block : blocks_) {
        cl().EnqueueUnmapMemObject(queue_, block.memory.get(), block.bytes, 0, nullptr, nullptr);
    }
    cl().Finish(queue_);
}

void Stream::write(const Range& target, const std::byte* source) {
    for (size_t done = 0; done < target.size;) {
        const std::span<std::byte> staged = stage(target.size - done);
        std::memcpy(staged.data(), source + done, staged.size());
        enqueue("write a buffer", [&](cl_event* event) {
            return cl().EnqueueWriteBuffer(queue_, OpenClBuffer::of(target), CL_FALSE, target.offset + done,
                                           staged.size(), staged.data(), 0, nullptr, event);
        });
        done += staged.size();
    }
}

void Stream::read(const Range& source, std::byte* target) {
    for (size_t done = 0; done < source.size;) {
        const std::span<std::byte> staged = stage(source.size - done);
        enqueue("read a buffer", [&](cl_event* event) {
            return cl().EnqueueReadBuffer(queue_, OpenClBuffer::of(source), CL_FALSE, source.offset + done,
                                          staged.size(), staged.data(), 0, nullptr, event);
        });
        reads_.push_back({completed_ + markers_.size() + 1, staged, target + done});
        done += staged.size();
    }
}

void Stream::copy(const Range& source, const Range& target) {
    if (source.size == 0) return;
    enqueue("copy a buffer", [&](cl_event* event) {
        return cl().EnqueueCopyBuffer(queue_, OpenClBuffer::of(source), OpenClBuffer::of(target), source.offset,
                                      target.offset, source.size, 0, nullptr, event);
    });
}

Event Stream::signal() {
    if (markers_.size() >= most_markers) finished(completed_ + markers_.size());  // a caller need never wait
    cl_event marker = nullptr;
    guarded("mark its queue", [&] { return cl().EnqueueMarkerWithWaitList(queue_, 0, nullptr, &marker); });
    markers_.push_back({EventHandle(marker), std::exchange(unmarked_, {})});
    guarded("start its queue", [&] { return cl().Flush(queue_); });
    return completed_ + markers_.size();
}

void Stream::wait(Event event) {
    if (event <= completed_) return;
    cl_event marker = markers_.at(event - completed_ - 1).event.get();
    guarded("finish its work", [&] { return cl().WaitForEvents(1, &marker); });
    while (completed_ < event) retire_oldest();
}

bool Stream::finished(Event event) {
    while (completed_ < event) {
        if (loss_.empty() && status_of(markers_.at(0).event) > CL_COMPLETE) return false;
        // Asking for the status is no synchronisation point in OpenCL's memory model; this is, and returns at once.
        wait(completed_ + 1);
    }
    return true;
}

void Stream::retire_oldest() {
    for (const EventHandle& command : markers_.front().commands) {
        guarded("finish its work", [&] { return std::min(status_of(command), CL_COMPLETE); });
    }
    markers_.pop_front();
    ++completed_;
    for (; !reads_.empty() && reads_.front().ready <= completed_; reads_.pop_front()) {
        std::memcpy(reads_.front().target, reads_.front().staged.data(), reads_.front().staged.size());
    }
}

std::span<std::byte> Stream::stage(size_t bytes) {
    if (blocks_.empty() || blocks_.back().used == block_bytes) start_block();
    Block& block = blocks_.back();
    const std::span<std::byte> part(block.bytes + block.used, std::min(bytes, block_bytes - block.used));
    block.used += round_up(part.size(), 64);
    return part;
}

void Stream::start_block() {
    if (!blocks_.empty()) blocks_.back().last_use = signal();
    if (blocks_.empty() || (blocks_.size() < most_blocks && !finished(blocks_.front().last_use))) {
        try {
            blocks_.push_back(make_block());
            return;
        } catch (const OutOfMemory&) {
            if (blocks_.empty()) throw;
        }
    }
    wait(blocks_.front().last_use);
    std::ranges::rotate(blocks_, blocks_.begin() + 1);
    blocks_.back().used = 0;
}

Stream::Block Stream::make_block() const {
    MemoryHandle memory(create("allocate pinned memory", cl().CreateBuffer, context_.handle.get(),
                               CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, block_bytes, nullptr));
    // On the other queue, which is idle as a rule, so as not to wait for this one's work.
    void* bytes = create("map pinned memory", cl().EnqueueMapBuffer, context_.timed_queue.get(), memory.get(), CL_TRUE,
                         CL_MAP_READ | CL_MAP_WRITE, 0, block_bytes, 0, nullptr, nullptr);
    return {std::move(memory), static_cast<std::byte*>(bytes)};
}

}  // namespace millrace::opencl
