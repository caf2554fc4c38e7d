#include "engine/device_pool.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "check/first_use.h"
#include "drivers/drivers.h"

namespace millrace::engine {
namespace {

/// Serves threads in the order in which they came. With a plain mutex, a model that decodes would shut the others out.
class FairLock {
public:
    void lock() {
        const uint32_t ticket = next_++;
        for (uint32_t now = serving_; now != ticket; now = serving_) serving_.wait(now);
    }

    void unlock() {
        ++serving_;
        serving_.notify_all();
    }

private:
    std::atomic<uint32_t> next_ = 0;
    std::atomic<uint32_t> serving_ = 0;
};

/// Lets several threads use a GPU, and counts what they allocate.
class SharedGpu final : public Device {
    template <class Call>
    auto in_turn(const Call& call) try {
        const std::scoped_lock turn(lock_);
        return call();
    } catch (const DeviceLost&) {
        lost = true;
        throw;
    }

public:
    SharedGpu(std::shared_ptr<Device> device, size_t limit) : limit_(limit), device_(std::move(device)) {}

    std::shared_ptr<Buffer> allocate(size_t bytes) override {
        return in_turn([&]() -> std::shared_ptr<Buffer> {
            if (allocated + bytes > limit_) device_->synchronize();  // frees the buffers that were dropped in flight
            require<OutOfMemory>(allocated + bytes <= limit_, info().name, " would hold ", (allocated + bytes) >> 20,
                                 " MiB, but --gpu-memory allows ", limit_ >> 20);
            std::shared_ptr<Buffer> buffer = device_->allocate(bytes);
            peak = std::max(peak.load(), allocated += bytes);
            Buffer* address = buffer.get();
            return {address, [this, bytes, buffer = std::move(buffer)](Buffer*) mutable {
                        allocated -= bytes;
                        buffer.reset();
                    }};
        });
    }

    const DeviceInfo& info() const override { return device_->info(); }
    std::shared_ptr<Buffer> alarm() override { return device_->alarm(); }
    std::shared_ptr<Pipeline> compile(const Source& source) override { return device_->compile(source); }
    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override {
        return in_turn([&] { return device_->record(std::move(commands), timed); });
    }
    void write(const Range& target, const void* source) override {
        in_turn([&] { device_->write(target, source); });
    }
    void read(const Range& source, void* target) override {
        in_turn([&] { device_->read(source, target); });
    }
    void copy(const Range& source, const Range& target) override {
        in_turn([&] { device_->copy(source, target); });
    }
    void submit(const std::shared_ptr<Recording>& recording) override {
        in_turn([&] { device_->submit(recording); });
    }
    Event signal() override {
        return in_turn([&] { return device_->signal(); });
    }
    void wait(Event event) override {
        in_turn([&] { device_->wait(event); });
    }
    bool finished(Event event) override {
        return in_turn([&] { return device_->finished(event); });
    }
    std::shared_ptr<Buffer> allocate_pinned(size_t bytes) override {
        return in_turn([&] { return device_->allocate_pinned(bytes); });
    }
    Upload upload(std::span<const RangeCopy> copies) override {
        return in_turn([&] { return device_->upload(copies); });
    }
    void join(Upload upload) override {
        in_turn([&] { device_->join(upload); });
    }

    // Before the device, which drops the last buffers when it closes.
    std::atomic<size_t> allocated = 0;
    std::atomic<size_t> peak = 0;
    std::atomic<bool> lost = false;

private:
    size_t limit_;
    FairLock lock_;
    std::shared_ptr<Device> device_;
};

const SharedGpu& shared(const Device& gpu) { return dynamic_cast<const SharedGpu&>(gpu); }

size_t without_margin(size_t free) {
    constexpr size_t most_spared = size_t{512} << 20;
    return free - std::min(free / 16, most_spared);
}

}  // namespace

DevicePool::DevicePool(const Options& options)
    : registry_(options.backends ? options.backends() : all_backends(options.threads)),
      disabled_(parse_disabled(options.disable)),
      gpu_memory_(options.gpu_memory > 0 ? options.gpu_memory : SIZE_MAX),
      is_real_(!options.backends) {}

std::shared_ptr<Device> DevicePool::open(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Device> device = open_[name].lock();
    if (device && (is_cpu(*device) || !shared(*device).lost)) return device;
    device = is_real_ ? check::open_checked(registry_, name, disabled_) : registry_.open(name, disabled_);
    if (!is_cpu(*device)) device = std::make_shared<SharedGpu>(std::move(device), gpu_memory_);
    open_[name] = device;
    return device;
}

DeviceInfo DevicePool::find(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    return registry_.find(name);
}

DeviceInfo DevicePool::best() {
    const std::scoped_lock lock(mutex_);
    return registry_.best();
}

std::vector<DeviceInfo> DevicePool::preferred() {
    const std::scoped_lock lock(mutex_);
    return registry_.preferred();
}

// Not every driver keeps an account, and ours knows nothing of other programs, so the lesser figure counts.
size_t DevicePool::budget(const Device& device) {
    const size_t by_driver = without_margin(find(device.info().name).free_memory);
    if (is_cpu(device)) return by_driver;
    const size_t at_first = without_margin(std::min(device.info().free_memory, gpu_memory_));
    return std::min(by_driver, at_first - std::min(at_first, shared(device).allocated.load()));
}

size_t DevicePool::peak_allocated(const Device& gpu) const { return shared(gpu).peak; }

}  // namespace millrace::engine
