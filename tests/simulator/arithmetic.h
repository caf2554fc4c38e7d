#pragma once

#include <span>

#include "device/capabilities.h"
#include "lang/program.h"

namespace millrace::simulator {

/// Liberties that Vulkan and WebGPU allow a card. Every simulated card also flushes subnormal floats, rounds inside
/// a fused multiply-add, and has no sine or cosine beyond pi.
struct Liberties {
    bool truncates_halves = false;
    bool flushes_halves = false;
    FragmentLayout fragments;
    /// The lanes hold the rows of the sums in another order than those of the operand, which no layout describes.
    bool reverses_rows = false;
    int operand_copies = 1;
};

float half_value(uint32_t bits, const Liberties& liberties);
uint32_t half_bits(float value, const Liberties& liberties);

/// An elementwise instruction over whole registers. `input` is the kind of its first operand.
void compute(const lang::Instruction& instruction, lang::Kind input, const Liberties& liberties,
             const std::array<const uint32_t*, 4>& operands, std::span<uint32_t> result);

}  // namespace millrace::simulator
