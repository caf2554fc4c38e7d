#pragma once

#include <memory>
#include <string>

#include "graph/tensor.h"

/// Plain residents: caches, states, a step's parameters and its results.
namespace millrace::compiler {

using SharedResident = std::shared_ptr<graph::Resident>;

/// A row-major F32, F16 or I32 matrix that has no memory yet. That is enough to build a graph and ask for its arena.
SharedResident declare_resident(Device& device, std::string name, Type type, int rows, int columns);

/// What `allocate` takes from the device.
size_t allocated_bytes(const graph::Resident& resident);

/// Gives it a buffer of its own, of unspecified content, in place of any that it had.
void allocate(graph::Resident& resident);

/// Declares and allocates.
SharedResident make_resident(Device& device, std::string name, Type type, int rows, int columns);

/// For Device::write, read and copy.
Range rows_of(const graph::Resident& resident, int first, int count);
inline Range whole(const graph::Resident& resident) { return rows_of(resident, 0, resident.rows); }

}  // namespace millrace::compiler
