#pragma once

#include <map>

#include "arithmetic.h"
#include "listing.h"
#include "memory.h"

namespace millrace::simulator {

/// What lasts from one dispatch to the next.
struct Machine {
    Capabilities capabilities;
    Liberties liberties;
    uint32_t time = 1;
    uint32_t barrier = 1;                                     ///< the time of the last one between dispatches
    uint32_t threads = 0;                                     ///< that have run since then
    std::map<const Cell*, std::vector<uint32_t>> increments;  ///< the times of those that each counter holds
    std::vector<uint32_t> registers;
};

/// Runs one workgroup, with all its threads in step. It throws where a real card may go wrong: at an access out of
/// bounds, at a race, and at a barrier or a matrix operation that only some threads reach.
void run_workgroup(Machine& machine, const Listing& listing, std::span<const std::span<Cell>> bindings,
                   std::span<const uint32_t> arguments, uint32_t group);

}  // namespace millrace::simulator
