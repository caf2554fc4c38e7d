#pragma once

#include "arithmetic.h"
#include "device/device.h"

namespace millrace::simulator {

/// A GPU of any capabilities, which interprets kernels and is as unforgiving as the APIs allow.
std::shared_ptr<Device> open_card(const Capabilities& capabilities, Liberties liberties = {});

}  // namespace millrace::simulator
