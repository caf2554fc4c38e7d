#pragma once

#include "device/device.h"

namespace millrace::check {

/// Finds out in which order the driver keeps a lane's share of its 16 x 8 x 16 matrices, and sets
/// Capabilities::fragments and half_sums. Leaves them unset if the lanes share the elements out in another way than
/// kernels assume, and then finds Capabilities::operand_copies.
void probe_fragments(Device& device);

}  // namespace millrace::check
