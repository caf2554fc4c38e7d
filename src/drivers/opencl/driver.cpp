#include "base/error.h"
#include "device/checks.h"
#include "device/module.h"
#include "drivers/opencl/pipeline.h"
#include "drivers/opencl/recording.h"
#include "drivers/opencl/stream.h"

namespace millrace::opencl {
namespace {

class OpenClDevice final : public Device {
public:
    OpenClDevice(Adapter& adapter, const DeviceInfo& info) : context_(adapter, info), stream_(context_) {}

    const DeviceInfo& info() const override { return context_.info; }

    std::shared_ptr<Buffer> allocate(size_t bytes) override {
        try {
            return std::make_shared<OpenClBuffer>(context_, bytes);
        } catch (const OutOfMemory&) {
            synchronize();  // frees the buffers that were dropped in flight
            return std::make_shared<OpenClBuffer>(context_, bytes);
        }
    }

    std::shared_ptr<Pipeline> compile(const Source& source) override {
        return std::make_shared<OpenClPipeline>(context_, source);
    }

    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override {
        return std::make_shared<OpenClRecording>(context_, std::move(commands), timed);
    }

    void write(const Range& target, const void* source) override {
        check_range(target);
        stream_.write(target, static_cast<const std::byte*>(source));
    }

    void read(const Range& source, void* target) override {
        check_range(source);
        stream_.read(source, static_cast<std::byte*>(target));
    }

    void copy(const Range& source, const Range& target) override {
        check_copy(source, target);
        stream_.copy(source, target);
    }

    void submit(const std::shared_ptr<Recording>& recording) override {
        static_cast<OpenClRecording&>(*recording).enqueue(stream_);
    }

    Event signal() override { return stream_.signal(); }
    void wait(Event event) override { stream_.wait(event); }
    bool finished(Event event) override { return stream_.finished(event); }

private:
    Context context_;
    Stream stream_;
};

class OpenClBackend final : public Backend {
public:
    std::vector<DeviceInfo> devices() override {
        std::vector<DeviceInfo> result;
        result.reserve(adapters_.size());
        for (const auto& adapter : adapters_) result.push_back(describe(*adapter));
        return result;
    }

    std::unique_ptr<Device> open(size_t index, const DeviceInfo& info) override {
        return std::make_unique<OpenClDevice>(*adapters_.at(index), info);
    }

private:
    std::vector<std::unique_ptr<Adapter>> adapters_ = find_adapters();
};

}  // namespace
}  // namespace millrace::opencl

MILLRACE_DRIVER(millrace::opencl::OpenClBackend);
