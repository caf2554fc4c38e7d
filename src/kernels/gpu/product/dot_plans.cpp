// Shapes the product by dot products to a device.
#include <numeric>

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
          groups_(form.groups / work.folds()),
          quantized_(form.form == Form::Bytes) {
        const int most = tunable("dot_tokens", quantized_ ? 16 : 8);
        const int wanted = work.kind == Work::Kind::Chosen    ? 1
                           : work.kind == Work::Kind::Grouped ? power_above(work.rows / work.experts)
                                                              : work.rows;
        tokens_ = wanted > 2 * most ? most : divide_up(wanted, divide_up(wanted, most));
        lots_ = work.kind == Work::Kind::Grouped ? work.experts : divide_up(work.rows, tokens_);
    }

    DotPlan plan(bool may_stage) const {
        std::optional<DotPlan> plan = tokens_ <= tunable("dot_even", 16) ? one_wave() : std::nullopt;
        if (!plan) plan = many_waves();
        plan->ahead = tunable(streams_ == 1 ? "ahead1" : "ahead2", streams_ == 1) != 0;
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
        const int groups = groups_;
        const auto cost = [&](int batch) { return round_up(groups, slices * batch); };
        int batch = quantized_
                        ? std::max(1, (tokens_ == 1   ? (streams_ == 1 ? tunable("batch1", 2) : tunable("batch2", 4))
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
        const int resident = tokens_ > 4  ? tunable("dot_resident16", 512)
                             : quantized_ ? tunable(streams_ == 1 ? "resident1" : "resident2", 1024)
                                          : 512;
        const int threads = target_.threads(std::min(resident, tunable(streams_ == 1 ? "threads1" : "threads2", 1024)));
        const int sets = tokens_ > 4 ? std::max(1, tunable("dot_lines", 1) / streams_) : 1;
        DotPlan plan{.tokens = tokens_, .lanes = 8, .sets = sets, .folds = work_.folds(), .reading = Reading::Direct};
        while (workgroups(plan) > static_cast<int64_t>(target_.compute_units()) * (resident / threads)) {
            plan.lanes += 8;
            if (plan.lanes > threads / tunable("dot_tall", 2)) return std::nullopt;
        }
        if (plan.lanes > threads / 4) plan.lanes = round_up(plan.lanes, 32);
        return sliced(plan, threads) ? std::optional(plan) : std::nullopt;
    }

    /// Gives the plan the fewest slices that take as few turns as `threads` allow, in whole subgroups.
    bool sliced(DotPlan& plan, int threads) const {
        const int width = plan.lanes * plan.folds;
        const int subgroup = std::max(8, target_.capabilities.subgroup);
        const int step = subgroup / std::gcd(subgroup, width);
        const int most =
            std::min({threads / width, tunable("dot_slices", 64) / plan.folds, round_up(groups_, step)}) / step * step;
        if (most == 0) return false;
        const bool even = power_below(most) * 4 >= most * 3 && groups_ % power_below(most) == 0;
        const int slices = even ? power_below(most) : round_up(divide_up(groups_, divide_up(groups_, most)), step);
        plan.slices = slices * plan.folds;
        plan.batch = batch_for(slices, plan.sets * streams_);
        return true;
    }

    DotPlan many_waves() const {
        DotPlan plan{
            .tokens = tokens_, .lanes = tile_rows, .sets = 1, .folds = work_.folds(), .reading = Reading::Direct};
        if (plan.folds > 1) {
            if (!sliced(plan, target_.threads(256)))
                plan = {.tokens = 1,
                        .lanes = 64,
                        .sets = 1,
                        .slices = plan.folds,
                        .batch = 1,
                        .folds = plan.folds,
                        .reading = Reading::Direct};
            return plan;
        }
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
    int groups_;  ///< of a row of weights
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
