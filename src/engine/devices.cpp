#include "engine/devices.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "check/first_use.h"
#include "drivers/drivers.h"

namespace millrace::engine {
namespace {

/// Counts what is allocated on the device that it stands for.
class MeteredDevice final : public Device {
public:
    explicit MeteredDevice(std::shared_ptr<Device> device) : device_(std::move(device)) {}

    size_t peak() const { return peak_; }

    std::shared_ptr<Buffer> allocate(size_t bytes) override {
        std::shared_ptr<Buffer> buffer = device_->allocate(bytes);
        peak_ = std::max(peak_, allocated_ += bytes);
        Buffer* address = buffer.get();
        return {address, [this, bytes, buffer = std::move(buffer)](Buffer*) mutable {
                    allocated_ -= bytes;
                    buffer.reset();
                }};
    }

    const DeviceInfo& info() const override { return device_->info(); }
    std::shared_ptr<Pipeline> compile(const Source& source) override { return device_->compile(source); }
    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override {
        return device_->record(std::move(commands), timed);
    }
    void write(const Range& target, const void* source) override { device_->write(target, source); }
    void read(const Range& source, void* target) override { device_->read(source, target); }
    void copy(const Range& source, const Range& target) override { device_->copy(source, target); }
    void submit(const std::shared_ptr<Recording>& recording) override { device_->submit(recording); }
    Event signal() override { return device_->signal(); }
    void wait(Event event) override { device_->wait(event); }
    bool finished(Event event) override { return device_->finished(event); }

private:
    // Before the device, which drops the last buffers when it closes.
    std::atomic<size_t> allocated_ = 0;
    size_t peak_ = 0;
    std::shared_ptr<Device> device_;
};

}  // namespace

Devices::Devices(const Options& options)
    : registry_(options.backends ? options.backends() : all_backends(options.threads)),
      disabled_(parse_disabled(options.disable)),
      checks_(!options.backends) {
    require<UsageError>(options.shares.empty() || options.shares.size() == options.devices.size(),
                        "--tensor-split has ", options.shares.size(), " numbers, but --device names ",
                        options.devices.size(), " devices");
    open_.push_back(registry_.open("cpu"));
    for (const std::string& name : options.devices) choose(name);
    if (chosen_.empty()) choose(options.gpu_layers == 0 ? "cpu" : registry_.best().name);
}

void Devices::choose(const std::string& name) {
    require<UsageError>(std::ranges::none_of(chosen_, [&](Device* device) { return device->info().name == name; }),
                        "--device names ", name, " twice");
    if (name == cpu().info().name) {
        chosen_.push_back(&cpu());
        return;
    }
    open_.push_back(std::make_shared<MeteredDevice>(checks_ ? check::open_checked(registry_, name, disabled_)
                                                            : registry_.open(name, disabled_)));
    chosen_.push_back(open_.back().get());
}

Device* Devices::first_gpu() const {
    const auto found = std::ranges::find_if(chosen_, [](Device* device) { return !is_cpu(*device); });
    return found == chosen_.end() ? nullptr : *found;
}

bool Devices::add_peers() {
    const DeviceInfo& first = chosen_.front()->info();
    for (const DeviceInfo& other : registry_.preferred())
        if (other.kind == first.kind && other.name != first.name) choose(other.name);
    return chosen_.size() > 1;
}

size_t Devices::peak_allocated(const Device& gpu) const { return dynamic_cast<const MeteredDevice&>(gpu).peak(); }

size_t Devices::memory_taken(const Device& gpu) {
    const size_t before = gpu.info().free_memory;
    return before - std::min(before, registry_.find(gpu.info().name).free_memory);
}

}  // namespace millrace::engine
