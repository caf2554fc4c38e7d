#pragma once

#include "device/device.h"

/// The rules of device.h and the limits in Capabilities. Drivers check them first, since an API's own answer to a
/// breach is undefined.
namespace millrace {

/// Past `max_buffer` it is OutOfMemory.
void check_allocation(const DeviceInfo& device, size_t bytes);
void check_range(const Range& range);
void check_copy(const Range& source, const Range& target);
void check_source(const DeviceInfo& device, const Source& source);
/// `source` is that of the command's pipeline. Its text is not used.
void check_dispatch(const DeviceInfo& device, const Source& source, const Command& command);

bool overlap(const Range& a, const Range& b);

}  // namespace millrace
