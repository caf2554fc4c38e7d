#include "base/error.h"
#include "device/checks.h"
#include "device/module.h"
#include "drivers/vulkan/stream.h"

namespace millrace::vulkan {
namespace {

class VulkanDevice final : public Device {
public:
    VulkanDevice(const Adapter& adapter, const DeviceInfo& info)
        : context_(adapter, info), allocator_(context_), stream_(context_, allocator_) {}

    const DeviceInfo& info() const override { return context_.info; }

    std::shared_ptr<Buffer> allocate(size_t bytes) override {
        check_allocation(info(), bytes);
        const auto make = [&] {
            return std::make_shared<VulkanBuffer>(allocator_, bytes, VulkanBuffer::Place::Device);
        };
        try {
            return make();
        } catch (const OutOfMemory&) {
            synchronize();  // frees the buffers that were dropped in flight
            return make();
        }
    }

    std::shared_ptr<Pipeline> compile(const Source& source) override {
        return std::make_shared<VulkanPipeline>(context_, source);
    }

    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override {
        return std::make_shared<VulkanRecording>(context_, std::move(commands), timed);
    }

    void write(const Range& target, const void* source) override {
        check_range(target);
        stream_.write(target, source);
    }

    void read(const Range& source, void* target) override {
        check_range(source);
        stream_.read(source, target);
    }

    void copy(const Range& source, const Range& target) override {
        check_copy(source, target);
        stream_.copy(source, target);
    }

    void submit(const std::shared_ptr<Recording>& recording) override {
        stream_.submit(std::static_pointer_cast<VulkanRecording>(recording));
    }

    Event signal() override { return stream_.signal(); }
    void wait(Event event) override { stream_.wait(event); }
    bool finished(Event event) override { return stream_.finished(event); }

private:
    Context context_;
    Allocator allocator_;
    Stream stream_;
};

class VulkanBackend final : public Backend {
public:
    std::vector<DeviceInfo> devices() override { return instance_.describe(); }

    std::unique_ptr<Device> open(size_t index, const DeviceInfo& info) override {
        return std::make_unique<VulkanDevice>(instance_.adapter(index), info);
    }

private:
    Instance instance_;
};

}  // namespace
}  // namespace millrace::vulkan

MILLRACE_DRIVER(millrace::vulkan::VulkanBackend);
