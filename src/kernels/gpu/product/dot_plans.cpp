// Shapes the product by dot products to a device.
#include "kernels/gpu/product/parts.h"

namespace millrace::gpu {
namespace {

using Reading = DotPlan::Reading;

class Planner {
public:
    Planner(const Target& target, const Work& work, std::span<const Piece> pieces, const Staged& form)
        : target_(target),
          work_(work),
          pieces_(pieces),
          form_(form),
          streams_(pieces[0].streams()),
          quantized_(form.form == Form::Bytes) {
        const int most = tunable("dot_tokens", quantized_ ? 16 : 8);
        const int wanted = work.kind == Work::Kind::Chosen    ? 1
                           : work.kind == Work::Kind::Grouped ? power_above(work.rows / work.experts)
                                                              : work.rows;
        tokens_ = wanted > 2 * most ? most : divide_up(wanted, divide_up(wanted, most));
        lots_ = work.kind == Work::Kind::Grouped ? work.experts : divide_up(work.rows, tokens_);
    }

    DotPlan plan(bool may_stage) const {
        std::optional<DotPlan> plan = tokens_ <= tunable("dot_even", 4) ? one_wave() : std::nullopt;
        if (!plan) plan = many_waves();
        DotPlan whole = *plan;
        whole.reading = Reading::Whole;
        // Every workgroup repeats the staging. Past this many columns on each unit, a stage of its own costs less.
        const int64_t columns =
            divide_up<int64_t>(workgroups(whole), target_.compute_units()) * tokens_ * form_.groups * group_size;
        if (may_stage && work_.kind != Work::Kind::Grouped && tokens_ <= 4 && columns <= tunable("dot_self", 20000) &&
            fits(whole))
            return whole;
        if (tokens_ < tunable("dot_window", 2)) return *plan;
        DotPlan window = *plan;
        window.reading = Reading::Window;
        while (!fits(window) && window.batch > 1) window.batch /= 2;
        return window.slices * window.batch % 2 == 0 && fits(window) ? window : *plan;
    }

private:
    int64_t workgroups(const DotPlan& plan) const {
        int64_t count = 0;
        for (const Piece& piece : pieces_) count += static_cast<int64_t>(plan.workgroups(piece)) * lots_;
        return count;
    }

    bool fits(const DotPlan& plan) const {
        const Capabilities& capabilities = target_.capabilities;
        const int squares = round_up(plan.threads() / std::max(1, capabilities.subgroup), 4);
        const int row = plan.reading == Reading::Whole ? form_.words + squares
                                                       : 2 * Staged(form_.form, plan.slices * plan.batch).words;
        const int words = row * tokens_ + plan.meeting(capabilities, streams_) * streams_ * plan.threads();
        return 4 * words + Decoder::shared_bytes * std::ssize(pieces_) <= capabilities.shared_bytes;
    }

    /// As many groups at a time as there are registers for, as long as the slices get nearly equal shares.
    int batch_for(int slices, int lines) const {
        const int groups = form_.groups;
        const auto cost = [&](int batch) { return round_up(groups, slices * batch); };
        int batch = quantized_ ? std::max(1, (tokens_ == 1   ? tunable("dot_batch", 4)
                                              : tokens_ <= 4 ? tunable("dot_batch4", 2)
                                                             : tunable("dot_batch16", 2)) /
                                                 lines)
                               : 1;
        while (batch > 1 && (groups % batch != 0 || cost(batch) * 8 > cost(1) * 9)) batch /= 2;
        return batch;
    }

    /// One full workgroup on each compute unit, with equal shares of the rows: all start at once and end together,
    /// and each unit stages the activations once.
    std::optional<DotPlan> one_wave() const {
        const int resident = quantized_ ? tunable("dot_resident", 1024) : 512;
        const int threads = target_.threads(tunable("dot_threads", resident));
        const int subgroup = std::max(8, target_.capabilities.subgroup);
        DotPlan plan{.tokens = tokens_, .lanes = 8, .sets = 1, .reading = Reading::Direct};
        while (workgroups(plan) > static_cast<int64_t>(target_.compute_units()) * std::max(1, resident / threads)) {
            plan.lanes += 8;
            if (plan.lanes > threads / 2) return std::nullopt;
        }
        const int step = subgroup / std::min(subgroup, plan.lanes & -plan.lanes);
        const int most =
            std::min({threads / plan.lanes, tunable("dot_slices", 64), round_up(form_.groups, step)}) / step * step;
        if (most == 0) return std::nullopt;
        // The fewest slices that take no more turns than the most would.
        plan.slices = round_up(divide_up(form_.groups, divide_up(form_.groups, most)), step);
        if (power_below(most) * 4 >= most * 3 && form_.groups % power_below(most) == 0)
            plan.slices = std::max(step, power_below(most));
        plan.batch = batch_for(plan.slices, streams_);
        return plan;
    }

    DotPlan many_waves() const {
        DotPlan plan{.tokens = tokens_, .lanes = tile_rows, .sets = 1, .reading = Reading::Direct};
        const int units = target_.compute_units();
        // With many tokens, loading activations is the cost, and each load should serve several rows.
        const int lines = tokens_ < 8               ? 1
                          : lots_ > 2 && quantized_ ? tunable("dot_lines512", 4)
                                                    : tunable("dot_lines", 2);
        while (plan.sets * streams_ < lines && workgroups(plan) * 10 >= units * 18) plan.sets *= 2;
        while (plan.lanes > 8 && workgroups(plan) * 10 <= units * 6) plan.lanes /= 2;
        if (plan.sets * streams_ < lines && plan.lanes > 8) {
            plan.lanes /= 2;
            plan.sets *= 2;
        }
        const int sums = tokens_ * plan.sets * streams_;
        const int resident = sums >= 32 ? tunable("dot_many", 512) : sums >= 8 ? 768 : 1024;
        const auto share = static_cast<int>(
            std::clamp<int64_t>(units * resident * 11L / 10 / workgroups(plan), tunable("dot_least", 128), resident));
        plan.slices =
            std::max(std::min({target_.threads(power_below(share)) / plan.lanes, 64, power_above(form_.groups)}),
                     64 / plan.lanes);
        plan.batch = batch_for(plan.slices, plan.sets * streams_);
        return plan;
    }

    const Target& target_;
    const Work& work_;
    std::span<const Piece> pieces_;
    const Staged& form_;
    int streams_;
    bool quantized_;
    int tokens_;
    int lots_;
};

}  // namespace

DotPlan plan_dots(const Target& target, const Work& work, std::span<const Piece> pieces, const Staged& form,
                  bool may_stage) {
    return Planner(target, work, pieces, form).plan(may_stage);
}

}  // namespace millrace::gpu
