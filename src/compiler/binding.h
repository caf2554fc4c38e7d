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

/// `operands` holds each operand's bytes, from its first element to its last.
Dispatch bind_launch(const gpu::Launch& launch, std::span<const Range> operands, const Capabilities& capabilities);

/// Throws if the dispatch breaks a limit or a binding rule of the device. wgpu does not check them all.
void check_dispatch(const Dispatch& dispatch, const Capabilities& capabilities);

}  // namespace millrace::compiler
