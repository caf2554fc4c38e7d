#include "engine/speculation/sizing.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::engine {

void size_for_sampling(Capacity& capacity, const models::Model& model, size_t state_bytes,
                       const Speculation& speculation) {
    require<UsageError>(speculation.most_tokens >= 0 && speculation.most_tokens <= max_draft, "a draft's length is ",
                        speculation.most_tokens, ", not between 0 and ", max_draft);
    // These also serve a prompt's log-probabilities, which take a step for each so many tokens.
    capacity.outputs = std::min(capacity.outputs, std::max(capacity.sequences, max_draft + 1));
    // The head was trained on the hidden states of the model with no adapter.
    const bool wants_head = model.assistant || (speculation.mtp && !speculation.model);
    const bool has_head = wants_head && model.has_mtp() && model.adapters.rank() == 0;
    if (speculation.ngram || has_head || speculation.model)
        capacity.most_draft = std::min(speculation.most_tokens, capacity.outputs - 1);
    capacity.mtp = has_head && capacity.most_draft > 0;
    capacity.assisted = capacity.mtp && model.assistant;
    capacity.recurrent |= capacity.mtp;
    if (!capacity.recurrent) return;

    // Each drafted row needs a state of its own, which is over 100 MiB in a large model.
    constexpr size_t bytes_for_drafts = size_t{384} << 20;
    constexpr size_t least_states = 3;
    const size_t states =
        std::clamp<size_t>(bytes_for_drafts / std::max<size_t>(state_bytes, 1), least_states, graph::max_draft_slots);
    capacity.draft_states = capacity.most_draft = std::min(capacity.most_draft, static_cast<int>(states));
}

}  // namespace millrace::engine
