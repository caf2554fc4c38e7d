#pragma once

#include <map>
#include <string>
#include <vector>

#include "compiler/streaming/break_even.h"
#include "device/device.h"
#include "models/vision/vision.h"

namespace millrace::engine {

/// Where each part of a model runs. The embeddings go with the first layer, and the output head with the last.
struct Placement {
    std::vector<Device*> layers;
    std::vector<Device*> experts;  ///< for each layer
    /// A GPU that takes a long prompt's matmuls from the CPU, or null.
    Device* stream_through = nullptr;
    compiler::BreakEven stream_rows;
    std::map<std::string, Device*> weights;  ///< those that lie apart from their layer, by name

    /// Of a matrix or its bias, in a part of the model that runs on `usual`.
    Device& device_of(const std::string& tensor, Device& usual) const;

    Device& input() const { return *layers.front(); }
    Device& output() const { return *layers.back(); }
    /// Each device once, in the order of use.
    std::vector<Device*> devices() const;
};

/// What a loaded model has room for.
struct Capacity {
    int context = 0;         ///< KV slots that all sequences share
    int sequence_limit = 0;  ///< tokens in one sequence
    int pages = 0;
    int sequences = 1;  ///< in one step
    int slots = 1;      ///< running sequences and checkpoints, each with its rings and recurrent states
    int rows = 1;       ///< in one step
    int outputs = 1;    ///< rows of a step that may go through the output head
    int window = 0;     ///< the widest sliding window
    /// Pages that each slot has to itself in each sliding-window layer. With 0, those layers use the shared pages.
    int ring_pages = 0;
    int most_draft = 0;     ///< tokens that one sequence may verify in a step
    int draft_states = 0;   ///< recurrent states beside the slots', for drafted rows
    bool mtp = false;       ///< the model's MTP head is loaded
    bool assisted = false;  ///< that head is an assistant
    bool recurrent = false;
    bool causal = true;
    bool exact_rows = false;  ///< steps are not padded to buckets
    bool samples = true;
    models::Pooling pooling = models::Pooling::None;
    models::ImageTraits images;
    Type key_type = Type::F16;
    Type value_type = Type::F16;
    bool deterministic = false;  ///< steps of every shape have the same graph, and a GPU sums in one order

    /// Whether a sequence has memory that cannot be rewound at will.
    bool stateful() const { return recurrent || ring_pages > 0; }
};

struct ModelLayout {
    Placement placement;
    Capacity capacity;
    bool spilled = false;  ///< a part is on the CPU only because the GPUs are full
    bool paged = false;    ///< the CPU's weights lie in files
};

}  // namespace millrace::engine
