#pragma once

#include "lang/print.h"
#include "lang/program.h"

namespace millrace::lang {

/// A module for Vulkan 1.2 that needs no shader compiler.
Source print_spirv(const Program& program, const Capabilities& capabilities, const Signature& signature);

}  // namespace millrace::lang
