#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "device/device.h"

namespace millrace {

/// One API. Its constructor throws an Error that says why if the API cannot be used on this machine.
/// It outlives the devices that it opens.
class Backend {
public:
    virtual ~Backend() = default;
    /// Always in the same order, with fresh memory figures. The registry names them.
    virtual std::vector<DeviceInfo> devices() = 0;
    /// `info` is entry `index` of `devices()`, named, and perhaps with fewer capabilities; the device reports it as
    /// its own. A device may be open several times over, and opened again after it was lost.
    virtual std::unique_ptr<Device> open(size_t index, const DeviceInfo& info) = 0;
};

}  // namespace millrace
