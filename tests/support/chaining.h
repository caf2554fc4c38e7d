#pragma once

#include "device/registry.h"
#include "support/faulty_device.h"

namespace millrace::test {

/// The validation layer knows nothing of counters.
inline void add_barriers(std::vector<Command>& commands) {
    for (Command& command : commands) command.barrier = true;
}

/// Makes a software Vulkan driver, which runs dispatches one after another, stand in for a card that chains them. It
/// needs Vulkan's memory model, which a driver with matrices has.
inline Faults chaining(const Device& software) {
    Capabilities capabilities = without(software.info().capabilities, {.matrix = true});
    capabilities.chains = true;
    capabilities.compute_units = 16;
    return {.capabilities = capabilities, .edit_commands = add_barriers};
}

}  // namespace millrace::test
