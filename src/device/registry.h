#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "device/backend.h"

namespace millrace {

/// Capabilities to do without.
struct Disabled {
    bool matrix = false;
    bool dot = false;
    bool subgroup = false;
    bool f16 = false;
    bool chain = false;
    bool limits = false;  ///< all that exceeds WebGPU's default limits
};

/// Reads a list such as "matrix,dot", which may be empty. An unknown word is a UsageError.
Disabled parse_disabled(std::string_view list);

/// Also removes what depends on the disabled capabilities.
Capabilities without(Capabilities capabilities, const Disabled& disabled);

std::string_view name_of(DeviceKind kind);

struct BackendStatus {
    std::string name;
    std::vector<DeviceInfo> devices;
    std::string absence;  ///< why there are no devices
};

/// The back ends and their devices. Each back end is loaded when first needed. One thread uses it at a time.
class Registry {
public:
    using Loader = std::function<std::unique_ptr<Backend>()>;

    /// Add the fastest API first. Its devices are NAME0, NAME1 and so on, or NAME alone for one of kind Cpu.
    void add(std::string name, Loader load);

    /// Of the back ends, loading none.
    std::vector<std::string> names() const;
    /// Loads one back end.
    BackendStatus status(std::string_view backend);
    /// Loads all back ends.
    std::vector<BackendStatus> list();

    /// What is used when no device is named, best first: each real GPU once, through its fastest API, then the CPU.
    /// Loads all back ends.
    std::vector<DeviceInfo> preferred();
    /// The best of `preferred()`, loading no more back ends once one has a discrete GPU.
    DeviceInfo best();

    /// Loads one back end, unless the name is unknown: that is a UsageError which lists the devices.
    DeviceInfo find(std::string_view name);
    /// Opens the device afresh on each call. It may outlive the registry.
    std::shared_ptr<Device> open(std::string_view name, const Disabled& disabled = {});

private:
    struct Entry {
        std::string name;
        Loader load;
        std::shared_ptr<Backend> backend;
        std::string absence;
    };

    struct Found {
        std::shared_ptr<Backend> backend;
        size_t index = 0;
        DeviceInfo info;
    };

    static BackendStatus query(Entry& entry);
    std::vector<DeviceInfo> rank(bool stop_at_discrete);
    Found locate(std::string_view name);

    std::vector<Entry> entries_;
};

}  // namespace millrace
