#pragma once

#include "drivers/vulkan/core/context.h"

/// From a printed kernel to the module that the driver is given.
namespace millrace::vulkan {

/// The kernel's SPIR-V, with the execution modes that this device takes.
std::vector<uint32_t> module_of(const Context& context, const Source& source);

}  // namespace millrace::vulkan
