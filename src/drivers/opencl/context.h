#pragma once

#include "drivers/opencl/adapter.h"

namespace millrace::opencl {

/// An open device.
struct Context {
    Context(Adapter& owner, DeviceInfo description);

    Adapter& adapter;
    DeviceInfo info;
    ContextHandle handle;
    QueueHandle queue;  ///< in order: each command sees the writes of those before it
    /// For timed recordings, so that the others do not pay for timestamps.
    QueueHandle timed_queue;
};

class OpenClBuffer final : public Buffer {
public:
    OpenClBuffer(const Context& context, size_t bytes);
    OpenClBuffer(const OpenClBuffer&) = delete;
    OpenClBuffer& operator=(const OpenClBuffer&) = delete;
    ~OpenClBuffer() override { adapter_.allocated -= bytes_; }

    size_t size() const override { return bytes_; }

    static cl_mem of(const Range& range) { return static_cast<OpenClBuffer&>(*range.buffer).memory_.get(); }

private:
    Adapter& adapter_;
    size_t bytes_;
    MemoryHandle memory_;
};

}  // namespace millrace::opencl
