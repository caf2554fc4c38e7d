#pragma once

#include <atomic>
#include <chrono>
#include <optional>

#include "device/device.h"

namespace millrace::test {

/// Calls are counted from 1; 0 is never.
struct Faults {
    /// Reported in place of the device's own, and enforced.
    std::optional<Capabilities> capabilities;
    std::optional<DeviceKind> kind;
    /// If not 0, the memory that is reported; holding more is OutOfMemory.
    size_t memory = 0;
    size_t carved_out_memory = 0;
    int failing_allocation = 0;
    /// This submission, and every call after it, throws DeviceLost.
    int losing_submission = 0;
    /// Every word of a new buffer is NaN, as f32 and as two f16.
    bool poison = false;
    /// Stands in for a driver that miscompiles. It may be called from several threads.
    std::function<void(Source&)> edit_source;
    /// Sees each recording's commands, and may change them: remove a barrier, say.
    std::function<void(std::vector<Command>&)> edit_commands;
    /// `wait` returns at once.
    bool never_wait = false;
    /// Each call on the stream finishes before it returns.
    bool always_wait = false;
    bool no_pinned_memory = false;
    /// An upload spoils its targets at once, and fills them only when it is joined: the worst that a device may do.
    bool late_uploads = false;
    /// Each submission takes so much longer, as when another program keeps the GPU busy.
    std::chrono::milliseconds wait{};
};

struct Counts {
    int allocations = 0;
    std::atomic<int> compilations = 0;
    int recordings = 0;
    int submissions = 0;
    size_t peak_bytes = 0;
};

/// A real device that counts its calls and misbehaves to order. Its buffers are the real device's own.
class FaultyDevice final : public Device {
public:
    explicit FaultyDevice(std::shared_ptr<Device> real, Faults initial = {});

    const DeviceInfo& info() const override { return info_; }
    std::shared_ptr<Buffer> allocate(size_t bytes) override;
    std::shared_ptr<Pipeline> compile(const Source& source) override;
    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override;
    void write(const Range& target, const void* source) override;
    void read(const Range& source, void* target) override;
    void copy(const Range& source, const Range& target) override;
    void submit(const std::shared_ptr<Recording>& recording) override;
    Event signal() override;
    void wait(Event event) override;
    bool finished(Event event) override;
    std::shared_ptr<Buffer> allocate_pinned(size_t bytes) override;
    Upload upload(std::span<const RangeCopy> copies) override;
    void join(Upload upload) override;
    std::shared_ptr<Buffer> alarm() override { return real_->alarm(); }

    size_t held_bytes() const { return *held_; }

    Faults faults;  ///< may be changed between calls, but for what is reported in `info`
    Counts counts;

private:
    Device& alive();
    void settle();

    DeviceInfo info_;
    std::atomic<bool> lost_ = false;
    std::shared_ptr<std::atomic<size_t>> held_ = std::make_shared<std::atomic<size_t>>(0);
    std::shared_ptr<Device> real_;
    std::vector<std::vector<RangeCopy>> late_;  ///< by upload
};

}  // namespace millrace::test
