// Shapes the matmul by dot products to a device.
#include <numeric>

#include "kernels/gpu/matmul/schedules.h"

namespace millrace::gpu {
namespace {

using Reading = GemvSchedule::Reading;

/// Threads that a compute unit is taken to hold at 64 registers each.
constexpr int resident_threads = 1024;
constexpr int most_split_k = 64;
/// Workgroups that quantise their own rows all repeat that work. Past this many columns on each unit, a stage of its
/// own costs less.
constexpr int most_repeated_columns = 20000;
constexpr int most_self_quantized_tokens = 4;

int tokens_at_a_time(const Work& work, bool quantized) {
    const int most = quantized ? 16 : 8;
    if (work.kind == Work::Kind::Chosen) return 1;
    const int wanted = work.kind == Work::Kind::Grouped ? power_above(work.rows / work.experts) : work.rows;
    return wanted > 2 * most ? most : divide_up(wanted, divide_up(wanted, most));
}

class Scheduler {
public:
    Scheduler(const Target& target, const Work& work, std::span<const Piece> pieces, const ActivationLayout& format)
        : target_(target),
          work_(work),
          pieces_(pieces),
          format_(format),
          streams_(pieces[0].streams()),
          groups_(format.groups / work.summed_experts()),
          quantized_(format.format == ActivationFormat::Bytes),
          tokens_(tokens_at_a_time(work, quantized_)),
          m_tiles_(work.kind == Work::Kind::Grouped ? work.experts : divide_up(work.rows, tokens_)) {}

    GemvSchedule schedule(bool may_quantize) const { return with_codebook(tiling(may_quantize)); }

private:
    GemvSchedule tiling(bool may_quantize) const {
        if (may_quantize && !target_.policy.deterministic && work_.kind != Work::Kind::Grouped &&
            tokens_ <= most_self_quantized_tokens) {
            // Two streams leave no registers to fetch ahead. Several smaller workgroups on a unit make up for that,
            // as one computes while another waits. Types that are slow to decode gain more from equal shares.
            const bool small_first = streams_ > 1 && tokens_ == 1 && work_.kind == Work::Kind::Dense && !looks_up();
            for (int threads = small_first ? 256 : resident_threads; threads <= resident_threads; threads *= 2) {
                GemvSchedule whole = shape(threads);
                whole.reading = Reading::Whole;
                const int64_t each = divide_up<int64_t>(workgroups(whole), target_.compute_units());
                if (each * tokens_ * format_.groups * group_size <= most_repeated_columns && fits(whole)) return whole;
            }
        }
        const GemvSchedule direct = shape(resident_threads);
        GemvSchedule window = direct;
        window.reading = Reading::Window;
        while (!fits(window) && window.batch > 1) window.batch /= 2;
        return tokens_ > 1 && window.split_k * window.batch % 2 == 0 && fits(window) ? window : direct;
    }

    bool looks_up() const {
        const quant::Scheme* scheme = layout_of(pieces_[0]).scheme;
        return scheme != nullptr && scheme->table != nullptr;
    }

    /// A copy pays if a workgroup reads each entry a few times. Most entries stand for eight weights.
    GemvSchedule with_codebook(const GemvSchedule& schedule) const {
        GemvSchedule staged = schedule;
        for (const Piece& piece : pieces_)
            staged.codebook_words = std::max(staged.codebook_words, Decoder::codebook_words(layout_of(piece)));
        const int look_ups = schedule.lanes * schedule.rows_per_thread * streams_ * format_.groups * (group_size / 8);
        return look_ups >= 4 * staged.codebook_words && fits(staged) ? staged : schedule;
    }

    GemvSchedule shape(int threads) const {
        if (target_.policy.deterministic) return same_sums();
        const std::optional<GemvSchedule> even = one_wave(threads);
        return even ? *even : work_.summed_experts() > 1 ? summing_experts() : many_waves();
    }

    /// Only the split of K and the batch show in the rounding.
    GemvSchedule same_sums() const {
        GemvSchedule schedule = with_lanes(tile_rows);
        schedule.split_k = target_.threads(256) / tile_rows;
        return schedule;
    }

    GemvSchedule with_lanes(int lanes) const {
        return {.tokens = tokens_, .lanes = lanes, .summed_experts = work_.summed_experts()};
    }

    int64_t workgroups(const GemvSchedule& schedule) const {
        int64_t count = 0;
        for (const Piece& piece : pieces_) count += static_cast<int64_t>(schedule.workgroups(piece)) * m_tiles_;
        return count;
    }

    bool fits(const GemvSchedule& schedule) const {
        const Capabilities& capabilities = target_.capabilities;
        const int squares = round_up(schedule.threads() / std::max(1, capabilities.subgroup), 4);
        const int row = schedule.reading == Reading::Whole
                            ? format_.words + squares
                            : 2 * ActivationLayout(format_.format, schedule.split_k * schedule.batch).words;
        const int words = schedule.codebook_words + row * tokens_ +
                          schedule.reduced_at_once(capabilities, streams_) * streams_ * schedule.threads();
        const int ranking = work_.routes ? ranking_bytes(work_.experts, work_.used) : 0;
        return 4 * words + ranking + Decoder::shared_bytes * std::ssize(pieces_) <= capabilities.shared_bytes;
    }

    /// As many groups at a time as there are registers for.
    int batch_for(int rows_per_thread) const {
        const int lines = tokens_ == 1 ? rows_per_thread : rows_per_thread * streams_;
        return quantized_ && lines == 1 && groups_ % 2 == 0 ? 2 : 1;
    }

    /// Workgroups that just fill the device, with equal shares of the rows: all start at once and end together.
    std::optional<GemvSchedule> one_wave(int wanted_threads) const {
        const int resident = tokens_ > 4 || !quantized_ ? resident_threads / 2 : resident_threads;
        const int threads = target_.threads(std::min(resident, wanted_threads));
        GemvSchedule schedule = with_lanes(8);
        while (workgroups(schedule) > static_cast<int64_t>(target_.compute_units()) * (resident / threads)) {
            schedule.lanes += 8;
            if (schedule.lanes > (tokens_ == 1 && wanted_threads == resident_threads ? threads : threads / 2))
                return std::nullopt;
        }
        if (schedule.lanes > threads / 4) schedule.lanes = round_up(schedule.lanes, tile_rows);
        if (!split(schedule, threads)) return std::nullopt;
        // For a few rows a batch is one group, which leaves room too.
        schedule.spare_registers = tokens_ == 1 ? threads == resident_threads && 4 * schedule.threads() <= 3 * threads
                                                : tokens_ <= 4 && quantized_;
        return schedule;
    }

    /// Gives the plan the fewest parts of K that take as few turns as `threads` allow, in whole subgroups.
    bool split(GemvSchedule& schedule, int threads) const {
        const int width = schedule.lanes * schedule.summed_experts;
        const int subgroup = std::max(8, target_.capabilities.subgroup);
        const int step = subgroup / std::gcd(subgroup, width);
        schedule.batch = batch_for(schedule.rows_per_thread);
        const int batches = groups_ / schedule.batch;
        const int most =
            std::min({threads / width, most_split_k / schedule.summed_experts, round_up(batches, step)}) / step * step;
        if (most == 0) return false;
        schedule.split_k = schedule.summed_experts * round_up(divide_up(batches, divide_up(batches, most)), step);
        return true;
    }

    GemvSchedule summing_experts() const {
        GemvSchedule schedule = with_lanes(tile_rows);
        if (split(schedule, target_.threads(256))) return schedule;
        // Only subgroups wider than a tile get here.
        schedule.lanes = target_.capabilities.subgroup;
        schedule.split_k = schedule.summed_experts;
        return schedule;
    }

    GemvSchedule many_waves() const {
        GemvSchedule schedule = with_lanes(tile_rows);
        const int units = target_.compute_units();
        // With many tokens, each load of an activation should serve several rows.
        const int lines = tokens_ < 8 ? 1 : m_tiles_ > 2 && quantized_ ? 4 : 2;
        while (schedule.rows_per_thread * streams_ < lines && workgroups(schedule) * 10 >= units * int64_t{18})
            schedule.rows_per_thread *= 2;
        const int sums = tokens_ * schedule.rows_per_thread * streams_;
        const int resident = sums >= 32 ? resident_threads / 2 : resident_threads;
        const int64_t share =
            std::clamp<int64_t>(int64_t{11} * units * resident / 10 / workgroups(schedule), 128, resident);
        const int threads = power_below(static_cast<int>(share));
        schedule.batch = batch_for(schedule.rows_per_thread);
        const int useful = std::max(64, schedule.lanes * power_above(groups_ / schedule.batch));
        schedule.split_k = target_.threads(std::min(threads, useful)) / schedule.lanes;
        return schedule;
    }

    const Target& target_;
    const Work& work_;
    std::span<const Piece> pieces_;
    const ActivationLayout& format_;
    int streams_;
    int groups_;  ///< of a row of weights
    bool quantized_;
    int tokens_;
    int m_tiles_;
};

}  // namespace

GemvSchedule schedule_gemv(const Target& target, const Work& work, std::span<const Piece> pieces,
                           const ActivationLayout& format, bool may_quantize) {
    return Scheduler(target, work, pieces, format).schedule(may_quantize);
}

}  // namespace millrace::gpu
