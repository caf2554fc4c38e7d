#pragma once

#include <optional>

#include "engine/devices.h"
#include "engine/workspace.h"

namespace millrace::engine {

/// Lays a model out as the options ask, and moves more of it to the CPU step by step. What a token reads least of for
/// each byte goes first: the look-up tables; the experts of each layer; then each layer's feed-forward weights, which
/// leaves attention and the KV cache on the GPU; then each whole layer. The last step stops streaming prompts.
class Placer {
public:
    Placer(const Survey& survey, const Devices& devices, const Options& options);

    int most_spill() const { return static_cast<int>(spills_.size() + survey_.layers.size()) + 1; }

    /// 1 if there are look-up tables, which are the first step, and else 0.
    int table_steps() const { return table_steps_; }
    /// Their share of all the weights.
    double table_share() const;

    /// For a KV cache of `context` slots, after `spill` steps.
    Placement place(int context, int spill) const;

private:
    using Names = std::vector<std::string>;

    void add_spill_for_each_layer(Survey::Role role);
    void gather_experts(Placement& placement) const;

    const Survey& survey_;
    const Devices& devices_;
    const Options& options_;
    std::map<std::string, Device*> overridden_;
    std::vector<Names> spills_;
    int table_steps_ = 0;
    mutable std::optional<compiler::BreakEven> stream_rows_;  ///< found out when it is first needed
};

}  // namespace millrace::engine
