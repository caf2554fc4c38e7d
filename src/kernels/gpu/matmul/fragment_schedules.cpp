// The legal tilings of the matmul on fragments, and the choice among them.
#include "kernels/gpu/matmul/schedules.h"

namespace millrace::gpu {
namespace {

constexpr int most_registers = 255;
constexpr int registers_of_a_unit = 65536;
constexpr int most_workgroups_k = 16;
/// Up to here GEMV is as fast on an H100, and it needs no stages to quantise and to merge.
constexpr int most_gemv_rows = 4;
/// Up to here, reading the activations again costs less than the barriers of sharing them.
constexpr int most_unstaged_tokens = 32;

/// An estimate, which errs on the low side by what the driver's compiler can save.
int registers_of(const FragmentSchedule& schedule, const WeightLayout& layout) {
    constexpr int others = 24;
    const int sums = schedule.fragments * schedule.tokens / 2;
    const int words = layout.low_bits + layout.high_bits;
    const int row = layout.scheme == nullptr ? words + (schedule.phases > 0 ? 0 : 2)
                                             : (schedule.fetches_late(layout) ? 3 * words / 2 : 2 * words) + 5;
    const int weights = 2 * schedule.fragments * row;
    const int activations = schedule.phases == 0
                                ? 3 * schedule.tokens
                                : 5 * divide_up(schedule.tokens * schedule.phases, 8 * schedule.subgroups_n);
    const int decoded_ahead = schedule.half_sums ? 8 * schedule.fragments * (schedule.phases - 1) + 8 : 0;
    return sums + weights + activations + decoded_ahead + others;
}

bool fits(const FragmentSchedule& schedule, const Capabilities& capabilities, const WeightLayout& layout) {
    return schedule.threads() <= capabilities.max_threads && schedule.split_k <= divide_up(layout.groups, 4) &&
           schedule.shared_bytes() + Decoder::shared_bytes <= capabilities.shared_bytes &&
           registers_of(schedule, layout) <= std::min(most_registers, registers_of_a_unit / schedule.threads());
}

/// The rows that a matrix meets. Experts are chosen unevenly, so a tile has room for more than the mean.
int tokens_of(const Work& work) {
    return work.kind == Work::Kind::Dense ? work.rows : divide_up(5 * work.rows, 4 * work.experts) + 2;
}

/// Equal tiles of at most `most` tokens.
int tile_of(int tokens, int most) { return round_up(divide_up(tokens, divide_up(tokens, most)), 8); }

int workgroups_across(const FragmentSchedule& schedule, const Work& work) {
    return divide_up(work.weight_rows, schedule.rows());
}

int turns_of(const FragmentSchedule& schedule, const WeightLayout& layout) {
    return divide_up(layout.groups, 4 * schedule.split_k);
}

/// Fitted to an H200's times for 32 to 512 rows. What carries over to other cards is the balance: a workgroup that has
/// a unit to itself cannot hide its waits, and a split of K costs a stage and its partial sums.
double estimated_microseconds(const FragmentSchedule& schedule, const Target& target, const Work& work,
                              const WeightLayout& layout) {
    const double start = 1 + 0.02 * schedule.tokens;
    const double step = (layout.scheme == nullptr ? 0.75 : 0.4) + 0.0086 * schedule.tokens;
    const double lone_step = step + 0.62;
    const int resident = schedule.tokens <= 32 ? 3 : 2;
    const int steps = divide_up(turns_of(schedule, layout), schedule.workgroups_k);
    const auto wave = [&](int64_t workgroups) {
        const auto count = static_cast<double>(workgroups);
        return workgroups == 0 ? 0 : count * start + steps * std::max(lone_step, count * step);
    };
    const int64_t workgroups =
        int64_t{divide_up(work.rows, schedule.tokens)} * workgroups_across(schedule, work) * schedule.workgroups_k;
    const auto each = divide_up<int64_t>(workgroups, target.compute_units());
    const int64_t full_waves = each / resident;
    const double partial_bytes = 8.0 * work.rows * work.weight_rows * schedule.workgroups_k;
    const double merge = schedule.workgroups_k > 1 ? 3 + partial_bytes / 4e6 : 0;
    return static_cast<double>(full_waves) * wave(resident) + wave(each % resident) + merge;
}

/// The fewest parts that take as few turns each as `parts` would, so that none is empty.
int needed_parts(int turns, int parts) { return divide_up(turns, divide_up(turns, parts)); }

/// Subgroups side by side that share the activations, with the most phases that fit.
std::optional<FragmentSchedule> staged_tiling(const Target& target, const WeightLayout& layout, int tokens,
                                              int subgroups_n, bool half_sums = false) {
    for (const int phases : {4, 2, 1}) {
        const FragmentSchedule schedule{tokens, 2, subgroups_n, 1, 1, phases, half_sums};
        if (phases <= schedule.phases_of_a_turn(layout) && fits(schedule, target.capabilities, layout)) return schedule;
    }
    return std::nullopt;
}

/// Subgroups that share K, as many as fill the device, and never wait for each other.
std::optional<FragmentSchedule> unstaged_tiling(const Target& target, const Work& work, const Piece& piece, int tokens,
                                                int most_parts) {
    const WeightLayout layout = layout_of(piece);
    const int tiles = divide_up(work.weight_rows, tile_rows);
    const int units = target.compute_units();
    const int fragments = piece.streams() == 1 && tiles <= units && (tokens == 8 || 2 * tiles <= units) ? 1 : 2;
    // A unit has registers for so many subgroups. They are one workgroup's, or two's, or well over a wave of small
    // ones.
    const int resident = tokens <= 16 ? 16 : 12;
    const int wanted = tiles <= units ? (tokens <= 16 ? resident : 8)
                                      : std::clamp(7 * resident * units / (4 * tiles), 3, resident / 2);
    for (int parts = std::min(wanted, most_parts); parts > 0; --parts) {
        const FragmentSchedule schedule{tokens, fragments, 1, needed_parts(divide_up(layout.groups, 4), parts), 1, 0};
        if (fits(schedule, target.capabilities, layout)) return schedule;
    }
    return std::nullopt;
}

/// Four subgroups side by side, for each size of tile that is worth a look, the largest first.
std::vector<FragmentSchedule> usual_tilings(const Target& target, const Work& work, const WeightLayout& layout,
                                            bool half_sums = false) {
    std::vector<FragmentSchedule> all;
    for (const int most : {FragmentSchedule::most_tokens, 104, 88, 64, 32}) {
        const int tile = tile_of(tokens_of(work), most);
        if (!all.empty() && (tile == all.back().tokens || 3 * tile < all.front().tokens)) continue;
        const std::optional<FragmentSchedule> schedule = staged_tiling(target, layout, tile, 4, half_sums);
        if (schedule && schedule->phases > 1) all.push_back(*schedule);
    }
    return all;
}

FragmentSchedule split_among(FragmentSchedule schedule, const WeightLayout& layout, int workgroups) {
    schedule.workgroups_k = needed_parts(turns_of(schedule, layout), workgroups);
    return schedule;
}

FragmentSchedule with_best_split(const FragmentSchedule& schedule, const Target& target, const Work& work,
                                 const WeightLayout& layout) {
    FragmentSchedule best = schedule;
    for (int workgroups = 2; work.kind == Work::Kind::Dense && workgroups <= most_workgroups_k; ++workgroups) {
        const FragmentSchedule split = split_among(schedule, layout, workgroups);
        if (estimated_microseconds(split, target, work, layout) < estimated_microseconds(best, target, work, layout))
            best = split;
    }
    return best;
}

/// Only the parts of K show in the rounding, whether subgroups or workgroups take them. They are those that suit a few
/// rows, but not so many that a prompt's partial sums cost more than its products.
FragmentSchedule with_same_sums(const FragmentSchedule& staged, const Target& target, const Work& work,
                                const Piece& piece) {
    const int most_parts = std::clamp(piece.weight().columns / 512, 8, most_workgroups_k);
    const auto fewest_rows = unstaged_tiling(target, work, piece, 8, most_parts);
    if (work.kind != Work::Kind::Dense || !fewest_rows) return staged;
    const auto own = unstaged_tiling(target, work, piece, staged.tokens, most_parts);
    if (work.rows <= most_unstaged_tokens && own && own->split_k == fewest_rows->split_k) return *own;
    return split_among(staged, layout_of(piece), fewest_rows->split_k);
}

std::optional<FragmentSchedule> fastest_tiling(const Target& target, const Work& work, const Piece& piece,
                                               bool half_sums) {
    const WeightLayout layout = layout_of(piece);
    std::vector<FragmentSchedule> usual = usual_tilings(target, work, layout, half_sums);
    if (usual.empty()) return std::nullopt;
    if (work.kind != Work::Kind::Dense) return usual.front();
    if (work.rows <= most_unstaged_tokens) {
        if (const auto unstaged = unstaged_tiling(target, work, piece, usual.front().tokens, INT32_MAX))
            return unstaged;
    }
    for (FragmentSchedule& schedule : usual) schedule = with_best_split(schedule, target, work, layout);
    return std::ranges::min(
        usual, {}, [&](const auto& schedule) { return estimated_microseconds(schedule, target, work, layout); });
}

/// Fewer rows wait for memory, not for the tensor cores. Activations that are scaled for it are often subnormal.
std::optional<FragmentSchedule> summing_halves(const Target& target, const Work& work, const Piece& piece) {
    const Capabilities& has = target.capabilities;
    if (!has.half_sums || has.flushes_halves || tokens_of(work) <= most_unstaged_tokens) return std::nullopt;
    return fastest_tiling(target, work, piece, true);
}

}  // namespace

std::string name_of(const FragmentSchedule& schedule) {
    return cat(schedule.half_sums ? "half-sums-m" : "fragments-m", schedule.tokens, "-n", 16 * schedule.fragments, 'x',
               schedule.subgroups_n, "-k", schedule.split_k, 'x', schedule.workgroups_k, "-p", schedule.phases);
}

std::vector<FragmentSchedule> fragment_schedules(const Target& target, const Work& work, const Piece& piece) {
    std::vector<FragmentSchedule> all;
    if (!target.capabilities.fragments || work.kind == Work::Kind::Chosen) return all;
    const WeightLayout layout = layout_of(piece);
    for (const FragmentSchedule& usual : usual_tilings(target, work, layout)) {
        for (const auto& whole : {std::optional(usual), staged_tiling(target, layout, usual.tokens, 8)}) {
            if (!whole) continue;
            const FragmentSchedule split = with_best_split(*whole, target, work, layout);
            all.insert(all.end(), {*whole, split});
            if (work.kind == Work::Kind::Dense)
                all.push_back(split_among(*whole, layout, std::min(2 * split.workgroups_k, most_workgroups_k)));
        }
        for (const int most_parts : {16, 8, 4, 2}) {
            const auto unstaged = unstaged_tiling(target, work, piece, usual.tokens, most_parts);
            if (unstaged && usual.tokens <= most_unstaged_tokens) all.push_back(*unstaged);
        }
    }
    if (const auto halves = summing_halves(target, work, piece)) all.push_back(*halves);
    return all;
}

std::optional<FragmentSchedule> schedule_fragments(const Target& target, const Work& work, const Piece& piece) {
    if (!target.capabilities.fragments || work.kind == Work::Kind::Chosen) return std::nullopt;
    if (target.policy.deterministic) {
        const std::vector<FragmentSchedule> usual = usual_tilings(target, work, layout_of(piece));
        return usual.empty() ? std::nullopt : std::optional(with_same_sums(usual.front(), target, work, piece));
    }
    if (work.rows <= most_gemv_rows) return std::nullopt;
    const auto halves = target.capabilities.half_sums_are_faster ? summing_halves(target, work, piece) : std::nullopt;
    return halves ? halves : fastest_tiling(target, work, piece, false);
}

}  // namespace millrace::gpu
