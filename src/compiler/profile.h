#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "device/device.h"

namespace millrace::compiler {

/// Seconds on a steady clock.
double now();

/// Bytes read and written a second, in a copy too large for the caches; 0 if the device has no room for one.
double measure_bandwidth(Device& device);

/// The times of kernels and transfers.
class Profile {
public:
    struct Work {
        std::string name;
        double bytes = 0;
        double flops = 0;
        auto operator<=>(const Work&) const = default;
    };

    explicit Profile(bool traced) : traced_(traced) {}

    void add(Device& device, const Work& work, double start, double seconds);

    /// For each device, a line for each kernel and size, the costliest first.
    std::string table() const;
    /// In the Trace Event Format, which Perfetto opens.
    std::string trace() const;

private:
    struct Total {
        size_t count = 0;
        double seconds = 0;
    };
    using Totals = std::map<Work, Total>;

    struct Slice {
        Device* device;
        const Work* work;
        double start;
        double seconds;
    };

    static std::string table_of(Device& device, const Totals& totals);

    bool traced_;
    std::map<Device*, Totals> totals_;
    std::vector<Slice> slices_;
};

}  // namespace millrace::compiler
