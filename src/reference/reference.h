#pragma once

#include <cstddef>
#include <span>

#include "graph/node.h"

/// Every operator in plain double precision: the oracle that kernels are tested against.
namespace millrace::reference {

/// Runs `node` on host memory. Each address is that of the first element of the operand in the same place (its offset
/// already added), with the rows `stride` elements apart. It is ignored for an absent operand, and for a packed one,
/// which is read from `Resident::original`. Operands may overlap in any way. Results are rounded once, to the output's
/// type, and only the elements that the operator defines are written.
void run(const graph::Node& node, std::span<std::byte* const> inputs, std::span<std::byte* const> outputs);

}  // namespace millrace::reference
