#pragma once

#include <atomic>

#include "device/device.h"
#include "drivers/webgpu/api.h"

namespace millrace::webgpu {

/// An open device. It asks WebGPU for no limit or feature beyond the capabilities in `info`, so wgpu refuses a kernel
/// that oversteps them.
class Context {
public:
    Context(WGPUAdapter adapter, DeviceInfo info);
    Context(const Context&) = delete;
    Context& operator=(const Context&) = delete;
    ~Context();

    const DeviceInfo& info() const { return info_; }
    WGPUDevice device() const { return device_.get(); }
    WGPUQueue queue() const { return queue_.get(); }
    bool has_timestamps() const { return timestamps_; }

    /// Throws the first error of this thread's calls since the last check. wgpu aborts the process when given an
    /// invalid object to submit or a lost device to wait for, so a check comes before each of those.
    /// `action` completes "WebGPU could not ...".
    void check(std::string_view action) const;

    BufferHandle make_buffer(size_t bytes, WGPUBufferUsage usage) const;

private:
    DeviceInfo info_;
    bool timestamps_;
    std::atomic<bool> lost_ = false;
    DeviceHandle device_;
    QueueHandle queue_;
};

class WebGpuBuffer final : public Buffer {
public:
    WebGpuBuffer(const Context& context, size_t bytes);

    size_t size() const override { return bytes_; }

    static WGPUBuffer of(const Range& range) { return static_cast<WebGpuBuffer&>(*range.buffer).handle_.get(); }

private:
    size_t bytes_;
    BufferHandle handle_;
};

}  // namespace millrace::webgpu
