#include "drivers/cpu/cpu.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>

#include "base/error.h"
#include "base/host.h"
#include "device/checks.h"

namespace millrace::cpu {
namespace {

/// More than any machine has, and small enough to round up and add to.
constexpr size_t no_limit = size_t{1} << 46;

class HostBuffer final : public Buffer {
public:
    HostBuffer(std::span<std::byte> bytes, std::shared_ptr<const void> owner)
        : bytes_(bytes), owner_(std::move(owner)) {}

    size_t size() const override { return bytes_.size(); }
    std::byte* host() override { return bytes_.data(); }

private:
    std::span<std::byte> bytes_;
    std::shared_ptr<const void> owner_;
};

class HostRecording final : public Recording {
public:
    HostRecording(std::vector<Command> commands, bool timed) : commands_(std::move(commands)), timed_(timed) {
        for (const Command& command : commands_) {
            for (const std::span<const std::byte> bytes : command.host_state) {
                for (size_t at = 0; at < bytes.size(); at += cache_line) lines_.push_back(&bytes[at]);
                if (!bytes.empty()) lines_.push_back(&bytes.back());
            }
            ends_.push_back(lines_.size());
        }
    }

    std::vector<double> seconds() override { return seconds_; }

    void run() {
        using Clock = std::chrono::steady_clock;
        seconds_.clear();
        constexpr size_t ahead = 4;
        size_t fetched = 0;
        for (size_t index = 0; index < commands_.size(); ++index) {
            const size_t coming = std::min(index + ahead, commands_.size() - 1);
            __builtin_prefetch(&commands_[coming].host);
            for (; fetched < ends_[coming]; ++fetched) __builtin_prefetch(lines_[fetched]);
            const Clock::time_point start = timed_ ? Clock::now() : Clock::time_point();
            commands_[index].host();
            if (timed_) seconds_.push_back(std::chrono::duration<double>(Clock::now() - start).count());
        }
    }

private:
    std::vector<Command> commands_;
    std::vector<const std::byte*> lines_;  ///< of the commands' states
    std::vector<size_t> ends_;             ///< of each command's among them
    bool timed_;
    std::vector<double> seconds_;
};

std::byte* address_of(const Range& range) {
    check_range(range);
    require(range.buffer->host() != nullptr, "cpu: the buffer belongs to another device");
    return range.buffer->host() + range.offset;
}

void move_bytes(void* target, const void* source, size_t size) {
    if (size > 0) std::memcpy(target, source, size);
}

class Host final : public Device {
public:
    explicit Host(int threads) : pool_(threads) { info_.capabilities.compute_units = pool_.size(); }

    ThreadPool& pool() { return pool_; }
    const DeviceInfo& info() const override { return info_; }

    std::shared_ptr<Buffer> allocate(size_t bytes) override {
        check_allocation(info_, bytes);
        auto pages = std::make_shared<os::Pages>(bytes);
        return std::make_shared<HostBuffer>(std::span(pages->data(), bytes), pages);
    }

    std::shared_ptr<Pipeline> compile(const Source& source) override {
        fail("cpu: ", source.name, " is a GPU kernel, but the CPU runs host functions");
    }

    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override {
        for (const Command& command : commands) require(command.host != nullptr, "cpu: a command has no host function");
        return std::make_shared<HostRecording>(std::move(commands), timed);
    }

    void write(const Range& target, const void* source) override {
        move_bytes(address_of(target), source, target.size);
    }

    void read(const Range& source, void* target) override { move_bytes(target, address_of(source), source.size); }

    void copy(const Range& source, const Range& target) override {
        check_copy(source, target);
        write(target, address_of(source));
    }

    void submit(const std::shared_ptr<Recording>& recording) override {
        const std::scoped_lock turn(running_);
        dynamic_cast<HostRecording&>(*recording).run();
    }

    Event signal() override { return ++events_; }
    void wait(Event) override {}
    bool finished(Event) override { return true; }

private:
    DeviceInfo info_ = describe();
    ThreadPool pool_;
    std::mutex running_;  ///< models that share the CPU take turns with all its threads
    std::atomic<Event> events_ = 0;
};

}  // namespace

DeviceInfo describe() {
    const os::MemoryStatus memory = os::memory_status();
    return {.name = "cpu",
            .description = os::processor_name(),
            .driver = "built in",
            .identity = "cpu",
            .kind = DeviceKind::Cpu,
            .total_memory = memory.total,
            .free_memory = memory.available,
            .dialect = Dialect::Host,
            .capabilities = {.max_binding = no_limit,
                             .max_buffer = no_limit,
                             .binding_alignment = 64,
                             .compute_units = default_threads()}};
}

std::unique_ptr<Device> open(int threads) { return std::make_unique<Host>(threads); }

std::unique_ptr<Backend> make_backend(int threads) {
    struct OneDevice final : Backend {
        explicit OneDevice(int count) : threads(count) {}
        std::vector<DeviceInfo> devices() override { return {describe()}; }
        std::unique_ptr<Device> open(size_t /*index*/, const DeviceInfo& /*info*/) override {
            return cpu::open(threads);
        }

        int threads;
    };
    return std::make_unique<OneDevice>(threads);
}

std::shared_ptr<Buffer> wrap(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
    return std::make_shared<HostBuffer>(std::span(const_cast<std::byte*>(bytes.data()), bytes.size()),
                                        std::move(owner));
}

ThreadPool& pool_of(Device& device) {
    auto* host = dynamic_cast<Host*>(&device);
    require(host != nullptr, device.info().name, " is not the CPU");
    return host->pool();
}

}  // namespace millrace::cpu
