// Shapes the product by dot products to a device.
#include <numeric>

#include "kernels/gpu/product/parts.h"

namespace millrace::gpu {
namespace {

using Reading = DotPlan::Reading;

/// Threads that a compute unit is taken to hold at 64 registers each.
constexpr int resident_threads = 1024;
constexpr int most_slices = 64;
/// Workgroups that stage their own rows all repeat that work. Past this many columns on each unit, a stage of its
/// own costs less.
constexpr int most_repeated_columns = 20000;
constexpr int most_self_staged_tokens = 4;

int tokens_at_a_time(const Work& work, bool quantized) {
    const int most = quantized ? 16 : 8;
    if (work.kind == Work::Kind::Chosen) return 1;
    const int wanted = work.kind == Work::Kind::Grouped ? power_above(work.rows / work.experts) : work.rows;
    return wanted > 2 * most ? most : divide_up(wanted, divide_up(wanted, most));
}

class Planner {
public:
    Planner(const Target& target, const Work& work, std::span<const Piece> pieces, const Staged& form)
        : target_(target),
          work_(work),
          pieces_(pieces),
          form_(form),
          streams_(pieces[0].streams()),
          groups_(form.groups / work.folds()),
          quantized_(form.form == Form::Bytes),
          tokens_(tokens_at_a_time(work, quantized_)),
          lots_(work.kind == Work::Kind::Grouped ? work.experts : divide_up(work.rows, tokens_)) {}

    DotPlan plan(bool may_stage) const {
        if (may_stage && work_.kind != Work::Kind::Grouped && tokens_ <= most_self_staged_tokens) {
            // Two streams leave no registers to fetch ahead. Several smaller workgroups on a unit make up for that,
            // as one computes while another waits.
            const bool small_first = streams_ > 1 && work_.kind == Work::Kind::Dense;
            for (int threads = small_first ? 256 : resident_threads; threads <= resident_threads; threads *= 2) {
                DotPlan whole = shape(threads);
                whole.reading = Reading::Whole;
                const int64_t each = divide_up<int64_t>(workgroups(whole), target_.compute_units());
                if (each * tokens_ * form_.groups * group_size <= most_repeated_columns && fits(whole)) return whole;
            }
        }
        const DotPlan direct = shape(resident_threads);
        DotPlan window = direct;
        window.reading = Reading::Window;
        while (!fits(window) && window.batch > 1) window.batch /= 2;
        return tokens_ > 1 && window.slices * window.batch % 2 == 0 && fits(window) ? window : direct;
    }

private:
    DotPlan shape(int threads) const {
        const std::optional<DotPlan> even = one_wave(threads);
        return even ? *even : work_.folds() > 1 ? folded() : many_waves();
    }

    DotPlan with_lanes(int lanes) const { return {.tokens = tokens_, .lanes = lanes, .folds = work_.folds()}; }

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
        return 4 * words + Decoder::shared_bytes * (std::ssize(pieces_) + 1) <= capabilities.shared_bytes;
    }

    /// As many groups at a time as there are registers for.
    int batch_for(int sets) const {
        const int lines = tokens_ == 1 ? sets : sets * streams_;
        return quantized_ && lines == 1 && groups_ % 2 == 0 ? 2 : 1;
    }

    /// Workgroups that just fill the device, with equal shares of the rows: all start at once and end together.
    std::optional<DotPlan> one_wave(int wanted_threads) const {
        const int resident = tokens_ > 4 || !quantized_ ? resident_threads / 2 : resident_threads;
        const int threads = target_.threads(std::min(resident, wanted_threads));
        DotPlan plan = with_lanes(8);
        while (workgroups(plan) > static_cast<int64_t>(target_.compute_units()) * (resident / threads)) {
            plan.lanes += 8;
            if (plan.lanes > (tokens_ == 1 && wanted_threads == resident_threads ? threads : threads / 2))
                return std::nullopt;
        }
        if (plan.lanes > threads / 4) plan.lanes = round_up(plan.lanes, tile_rows);
        return slice(plan, threads) ? std::optional(plan) : std::nullopt;
    }

    /// Gives the plan the fewest slices that take as few turns as `threads` allow, in whole subgroups.
    bool slice(DotPlan& plan, int threads) const {
        const int width = plan.lanes * plan.folds;
        const int subgroup = std::max(8, target_.capabilities.subgroup);
        const int step = subgroup / std::gcd(subgroup, width);
        plan.batch = batch_for(plan.sets);
        const int batches = groups_ / plan.batch;
        const int most = std::min({threads / width, most_slices / plan.folds, round_up(batches, step)}) / step * step;
        if (most == 0) return false;
        plan.slices = plan.folds * round_up(divide_up(batches, divide_up(batches, most)), step);
        return true;
    }

    DotPlan folded() const {
        DotPlan plan = with_lanes(tile_rows);
        if (slice(plan, target_.threads(256))) return plan;
        // Only subgroups wider than a tile get here.
        plan.lanes = target_.capabilities.subgroup;
        plan.slices = plan.folds;
        return plan;
    }

    DotPlan many_waves() const {
        DotPlan plan = with_lanes(tile_rows);
        const int units = target_.compute_units();
        // With many tokens, each load of an activation should serve several rows.
        const int lines = tokens_ < 8 ? 1 : lots_ > 2 && quantized_ ? 4 : 2;
        while (plan.sets * streams_ < lines && workgroups(plan) * 10 >= units * 18L) plan.sets *= 2;
        const int sums = tokens_ * plan.sets * streams_;
        const int resident = sums >= 32 ? resident_threads / 2 : resident_threads;
        const int64_t share = std::clamp<int64_t>(11L * units * resident / 10 / workgroups(plan), 128, resident);
        const int threads = power_below(static_cast<int>(share));
        plan.batch = batch_for(plan.sets);
        const int useful = std::max(64, plan.lanes * power_above(groups_ / plan.batch));
        plan.slices = target_.threads(std::min(threads, useful)) / plan.lanes;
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
