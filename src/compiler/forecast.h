#pragma once

#include "compiler/memory.h"

namespace millrace::compiler {

/// The matrices that the CPU is likely to read in its next segment, the likeliest first. This segment's arrivals must
/// have been delivered, and its steps must not have run yet.
std::vector<std::span<const std::byte>> likely_weights(const Plan& plan, const Arena& arena, const Segment& segment);

}  // namespace millrace::compiler
