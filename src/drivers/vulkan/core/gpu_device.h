#pragma once

#include <deque>

#include "device/backend.h"
#include "drivers/vulkan/core/memory.h"
#include "drivers/vulkan/core/shader.h"

namespace millrace::vulkan {

/// The command buffers of one batch: transfers, at most one recording, and more transfers. It is used again and again.
class Submission {
public:
    using Encoder = std::function<void(VkCommandBuffer)>;

    virtual ~Submission() = default;
    /// Runs `encode` at once, on a command buffer that follows all that was added before.
    virtual void transfer(const Encoder& encode) = 0;
    virtual void run(Recording& recording) = 0;
    /// The fence signals when all of it has finished, and is valid until `reset`.
    virtual VkFence send() = 0;
    virtual void reset() = 0;
};

/// The stream of both drivers. It gathers calls into batches; an event is a count of batches.
class GpuDevice : public Device {
public:
    static constexpr bool has_alarm = false;

    GpuDevice(const Adapter& adapter, const DeviceInfo& info);
    ~GpuDevice() override;

    const DeviceInfo& info() const final { return context_.info; }
    std::shared_ptr<Buffer> allocate(size_t bytes) final;
    std::shared_ptr<Pipeline> compile(const Source& source) final;
    void write(const Range& target, const void* source) final;
    void read(const Range& source, void* target) final;
    void copy(const Range& source, const Range& target) final;
    void submit(const std::shared_ptr<Recording>& recording) final;
    Event signal() final;
    void wait(Event event) final;
    bool finished(Event event) final;

protected:
    virtual std::shared_ptr<GpuBuffer> make_buffer(size_t bytes) = 0;
    virtual std::unique_ptr<Submission> make_submission() = 0;

    /// Runs a step of the stream. If that fails, the device is lost.
    void guarded(const std::function<void()>& step);
    /// Until the stream has passed its present end.
    void keep(std::shared_ptr<const void> object);

    const Context context_;
    const Allocator allocator_;
    std::shared_ptr<VulkanBuffer> alarm_;  ///< null unless the driver can bind one

private:
    struct Batch;

    Batch& batch();
    size_t stage(size_t bytes);
    std::unique_ptr<VulkanBuffer> take_staging();
    void transfer(const Range& source, const Range& target, const Submission::Encoder& encode);
    bool read_by_kernel(const Range& source, void* target);
    void flush();
    void retire_oldest();

    std::unique_ptr<VulkanPipeline> read_back_;
    std::unique_ptr<Batch> open_;
    std::deque<std::unique_ptr<Batch>> in_flight_;
    std::vector<std::unique_ptr<Batch>> spare_batches_;
    std::vector<std::unique_ptr<VulkanBuffer>> spare_staging_;
    Event retired_ = 0;
    std::string loss_;  ///< why the stream broke
};

/// The back end whose devices are of class `Kind`.
template <class Kind>
class GpuBackend : public Backend {
public:
    std::vector<DeviceInfo> devices() override {
        std::vector<DeviceInfo> all = instance_.describe();
        for (DeviceInfo& device : all) device.capabilities.chains &= Kind::has_alarm;
        return all;
    }

    std::unique_ptr<Device> open(size_t index, const DeviceInfo& info) override {
        return std::make_unique<Kind>(instance_.adapter(index), info);
    }

private:
    Instance instance_;
};

}  // namespace millrace::vulkan
