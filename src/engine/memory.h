#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "engine/options.h"

namespace millrace {
class Gguf;
}

namespace millrace::engine {

/// What a model takes of one device, in bytes.
struct Footprint {
    std::string device;
    size_t weights = 0;
    size_t cache = 0;    ///< attention caches and recurrent states
    size_t scratch = 0;  ///< temporaries, and a step's parameters and results

    size_t total() const { return weights + cache + scratch; }
};

struct Estimate {
    int context = 0;
    std::vector<Footprint> devices;  ///< those that hold anything
};

/// What loading `file` would allocate. It opens the devices but takes none of their memory, and fails as the load
/// would.
Estimate estimate_memory(const Gguf& file, const Options& options);

}  // namespace millrace::engine
