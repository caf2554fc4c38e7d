#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/capabilities.h"

namespace millrace {

/// In order of preference.
enum class DeviceKind { Discrete, Integrated, Cpu, Software };

struct DeviceInfo {
    std::string name;         ///< what --device takes: "vulkan0"
    std::string description;  ///< the card
    std::string driver;       ///< its name and version, which key the caches
    /// Equal for one card seen through several APIs. They share nothing finer than the PCI vendor number, so it is
    /// that, in decimal, and all the cards of one vendor are taken from one API.
    std::string identity;
    DeviceKind kind = DeviceKind::Software;
    size_t total_memory = 0;
    size_t free_memory = 0;
    Dialect dialect = Dialect::Host;
    Capabilities capabilities;
    /// Equal for one card under two drivers of one API. Empty if the API does not say.
    std::string uuid;
    /// Of an integrated GPU's memory, what the firmware set aside for it and the host does not count as its own.
    size_t carved_out_memory = 0;
};

/// Device memory, of unspecified content at first. It may be dropped at any time: the driver keeps it until the
/// work that uses it is done.
class Buffer {
public:
    virtual ~Buffer() = default;
    virtual size_t size() const = 0;
    /// The bytes themselves, of the CPU's buffers and of pinned ones.
    virtual std::byte* host() { return nullptr; }
};

/// Offsets and sizes are multiples of 4 everywhere.
struct Range {
    std::shared_ptr<Buffer> buffer;
    size_t offset = 0;
    size_t size = 0;
};

/// A printed kernel. Its entry point is `entry` in OpenCL C and `main` in the others. Buffers are bindings
/// 0 to n - 1 of set 0, or the first n parameters. The 32-bit arguments are push constants in Vulkan, a uniform
/// `array<vec4<u32>, (arguments + 3) / 4>` at binding n in WGSL, and `uint` parameters after the buffers in OpenCL C.
struct Source {
    static constexpr int most_arguments = 32;

    std::string name;
    std::string text;
    int threads = 0;
    std::vector<bool> writable;  ///< for each binding
    int arguments = 0;           ///< 1 to 32
    bool uses_subgroups = false;
};

class Pipeline {
public:
    virtual ~Pipeline() = default;
};

/// One dispatch, or on the CPU one host function.
struct Command {
    /// Waits for all earlier commands and sees their writes. Without it, the command may overlap with them.
    bool barrier = true;
    std::shared_ptr<Pipeline> pipeline;
    std::vector<Range> bindings;
    std::vector<uint32_t> arguments;
    uint32_t groups_x = 1;
    uint32_t groups_y = 1;
    std::function<void()> host;
    /// What the host function keeps about its operands. Weights push that out of every cache between two runs.
    std::vector<std::span<const std::byte>> host_state;
};

/// Commands with nothing left to decide. It keeps their buffers and pipelines alive, starts with a barrier, and may
/// be submitted again, or dropped, while in flight.
class Recording {
public:
    virtual ~Recording() = default;
    /// Of a timed recording whose last submission has finished: how long each command took, with its barrier.
    virtual std::vector<double> seconds() = 0;
};

/// A point on a device's stream.
using Event = uint64_t;

/// Ranges of equal size.
struct RangeCopy {
    Range source;
    Range target;
};

/// Copies that run beside a device's stream.
using Upload = uint64_t;

/// A device with its one stream: writes, reads, copies and submissions take effect in the order of the calls, and
/// none has to wait for the device. One thread uses it at a time, but any number may be in `compile` meanwhile.
/// It outlives its buffers, pipelines and recordings. Failures are OutOfMemory, DeviceLost or Error.
class Device {
public:
    virtual ~Device() = default;
    virtual const DeviceInfo& info() const = 0;
    /// Adds to `info` what only running kernels can tell. It comes before any graph is compiled for the device.
    void refine(const Capabilities& measured) { const_cast<DeviceInfo&>(info()).capabilities = measured; }

    virtual std::shared_ptr<Buffer> allocate(size_t bytes) = 0;
    virtual std::shared_ptr<Pipeline> compile(const Source& source) = 0;
    /// Timing may keep commands from overlapping.
    virtual std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) = 0;

    /// `source` may be reused as soon as the call returns.
    virtual void write(const Range& target, const void* source) = 0;
    /// `target` is filled, and must live, until a wait for a later event returns.
    virtual void read(const Range& source, void* target) = 0;
    /// The ranges are of equal size and do not overlap; they may be in one buffer.
    virtual void copy(const Range& source, const Range& target) = 0;
    virtual void submit(const std::shared_ptr<Recording>& recording) = 0;

    /// Marks the stream's end, and makes sure that the device starts on all before it.
    virtual Event signal() = 0;
    /// Returns once all before `event` has finished, without waiting for what came after.
    virtual void wait(Event event) = 0;
    virtual bool finished(Event event) = 0;

    /// Memory of the host that the device reads and writes across the bus, in kernels and copies. It sees what the
    /// host wrote before a call, and the host sees what a recording wrote once that has finished. Null if the driver
    /// has no such memory, or no more.
    virtual std::shared_ptr<Buffer> allocate_pinned(size_t /*bytes*/) { return nullptr; }
    /// Starts copies from pinned memory once all earlier calls have taken effect. Later calls may overtake them, and so
    /// must leave their ranges alone until `join`.
    virtual Upload upload(std::span<const RangeCopy> copies) {
        for (const auto& [source, target] : copies) copy(source, target);
        return 0;
    }
    /// Later calls take effect after this upload and those before it. The host does not wait.
    virtual void join(Upload /*upload*/) {}

    /// A word that a kernel raises when it gives up waiting for another. The device is then lost, and delivers no more
    /// reads. Null if the driver has none.
    virtual std::shared_ptr<Buffer> alarm() { return nullptr; }

    void synchronize() { wait(signal()); }
};

}  // namespace millrace
