#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "compiler/executor.h"
#include "compiler/weights.h"
#include "engine/device_memory.h"
#include "engine/memory.h"
#include "engine/shape.h"

namespace millrace::engine {

using compiler::SharedResident;

/// Throws OutOfMemory if it exceeds the device's binding limit.
SharedResident declare_bindable(Device& device, const std::string& name, Type type, int64_t rows, int columns);
/// Writes as much of it as `bytes` holds.
void write_start(const graph::Resident& resident, std::span<const std::byte> bytes);

/// What building a model's graph shows of it, whatever its layout. Sizes are those in the file.
struct Survey {
    /// The later of two roles counts for a weight that has both.
    enum class Role { Table, Expert, FeedForward, Other };

    struct Weight {
        int layer = 0;  ///< the first for the embeddings, and the last for the head
        Role role = Role::Table;
        size_t bytes = 0;
    };

    struct Layer {
        size_t kv_slot_bytes = 0;  ///< of its cache, unless that has a sliding window
    };

    std::map<std::string, Weight> weights;  ///< the matrices
    std::vector<Layer> layers;
    int window = 0;
    size_t state_bytes = 0;  ///< of one sequence's recurrent states
};

/// All that a model keeps on its devices under one layout. It is declared first, which costs no memory and is enough
/// to know the exact need, and then loaded.
class Workspace {
public:
    /// Throws OutOfMemory if a cache or a temporary exceeds its device's binding limit.
    Workspace(const models::Model& model, ModelLayout layout);

    compiler::Program build(const Shape& shape);

    const ModelLayout& layout() const { return layout_; }
    const Survey& survey() const { return survey_; }
    const compiler::ArenaSize& arena() const { return arena_; }
    Footprint footprint(Device& device) const;

    /// Before `load`: see ModelLayout::paged.
    void page_weights() { layout_.paged = true; }
    /// Allocates all but the arena, and uploads the weights.
    void load(const Progress& progress);
    /// Fills the caches and states with NaN.
    void poison();

    Scattered page(int index) const;
    /// A sequence's recurrent states and sliding-window caches.
    Scattered slot(Slot slot) const;
    /// Gives the MTP head's row the hidden state of a sequence's last token.
    void recall_hidden_state(Slot slot, int row);

    void write_parameters(const std::vector<int32_t>& words);
    void write_adapter_scales(std::span<const float> table);
    void write_sampler_parameters(const std::vector<int32_t>& words);
    void write_image_rows(const Batch& batch, const Shape& shape);

    /// A row for each of a step's outputs, on the output's device. Each is null if no step uses it.
    struct Outputs {
        SharedResident tokens;
        SharedResident values;  ///< logits, or an embedder's hidden states
        SharedResident hidden;  ///< what the MTP head reads, and then replaces with its own
    };
    const Outputs& outputs() const { return outputs_; }

private:
    class Builder;

    struct Memory {
        enum class Unit { Page, Ring, State };

        SharedResident resident;
        Unit unit = Unit::Page;
    };

    void declare_outputs();
    /// Those that are neither weights nor memories.
    std::vector<SharedResident> step_residents() const;

    const models::Model* model_;
    ModelLayout layout_;
    Survey survey_;
    compiler::ArenaSize arena_;
    std::map<Device*, compiler::Weights> weights_;
    std::map<Device*, size_t> weight_bytes_;
    std::map<std::pair<Device*, std::string>, SharedResident> named_weights_;
    std::map<std::string, Memory> memories_;
    std::map<Device*, SharedResident> parameters_;
    std::map<Device*, SharedResident> adapter_scales_;
    int parameter_words_ = 0;
    SharedResident sampler_parameters_;
    std::map<Device*, SharedResident> image_rows_;
    std::vector<float> staged_image_rows_;  ///< kept, as fresh memory costs more than filling it
    Outputs outputs_;
};

}  // namespace millrace::engine
