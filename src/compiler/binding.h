#pragma once

#include <span>

#include "kernels/gpu/launch.h"
#include "lang/print.h"

namespace millrace::compiler {

/// A launch as a device takes it: a command that lacks only its pipeline, and what to print for that.
struct Dispatch {
    Command command;
    lang::Signature signature;
};

/// `operands` holds each operand's bytes, from its first element to its last. Drivers assert the rules that
/// this follows, on every dispatch. The dispatch runs `groups` of the launch's workgroups.
Dispatch bind_launch(const gpu::Launch& launch, std::span<const Range> operands, const Capabilities& capabilities,
                     uint32_t first_group, uint32_t groups);

}  // namespace millrace::compiler
