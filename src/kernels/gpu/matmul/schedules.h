#pragma once

#include "kernels/gpu/matmul/parts.h"

/// The three ways to compute a matmul of M rows of activations by N rows of weights, each K long.
namespace millrace::gpu {

/// GEMV: dot products in each thread. It takes a few rows at memory's speed, and is the portable schedule for many.
struct GemvSchedule {
    /// Whole: each workgroup quantises the rows itself. Otherwise they come from a launch of their own, and are read
    /// where they lie or pass through a window in workgroup memory.
    enum class Reading { Whole, Direct, Window };

    int tokens = 1;           ///< at a time
    int lanes = 8;            ///< adjacent rows of weights that adjacent threads take, a multiple of 8
    int rows_per_thread = 1;  ///< such blocks of rows in a workgroup; a thread takes a row of each
    int split_k = 1;          ///< threads that share a row
    int batch = 1;            ///< groups fetched at a time
    int summed_experts = 1;   ///< experts that share out the parts of a split K
    Reading reading = Reading::Direct;
    bool spare_registers = false;  ///< enough to fetch two streams ahead
    int codebook_words = 0;        ///< of workgroup memory, if the weights' codebook is staged there

    int threads() const { return lanes * split_k; }
    int workgroups(const Piece& piece) const { return divide_up(piece.rows(), lanes * rows_per_thread); }
    /// Sums that each thread shares at a time when the parts of a split K meet, for each stream.
    int reduced_at_once(const Capabilities& capabilities, int streams) const {
        return std::clamp(power_below(capabilities.shared_bytes / 12 / threads() / streams), 1,
                          tokens * rows_per_thread);
    }
};
GemvSchedule schedule_gemv(const Target& target, const Work& work, std::span<const Piece> pieces,
                           const ActivationLayout& format, bool may_quantize);
Launch gemv(const GemvSchedule& schedule, const Work& work, std::span<const Piece> pieces, const MatmulInput& x,
            const ActivationLayout& format, const Tensor& activations);

/// GEMM on cooperative matrices of any shape, with weights that are dequantised into workgroup memory.
struct GemmSchedule {
    int tokens;  ///< of a workgroup's tile
    int rows;    ///< of weights in it, over all streams
    int groups;  ///< in a step

    int subgroups_m;  ///< subgroups along each axis
    int subgroups_n;
    int split_k;
};
std::string name_of(const GemmSchedule& schedule);
/// All that are legal.
std::vector<GemmSchedule> gemm_schedules(const Target& target, const Work& work, const Piece& piece);
/// Absent where GEMV is better.
std::optional<GemmSchedule> schedule_gemm(const Target& target, const Work& work, const Piece& piece);
Launch gemm(const Target& target, const GemmSchedule& schedule, const Work& work, const Piece& piece,
            const ActivationLayout& format, const Tensor& activations);

/// GEMM with weights that are dequantised into fragments, in registers. Needs Capabilities::fragments.
struct FragmentSchedule {
    int tokens;        ///< of a workgroup, a multiple of 8; each subgroup takes them all
    int fragments;     ///< of 16 rows of weights that a subgroup takes, over all streams
    int subgroups_n;   ///< that take different rows
    int split_k;       ///< subgroups that share K
    int workgroups_k;  ///< that share K; if several, another launch adds their sums
    int phases;        ///< quarters of a step's activations that pass through workgroup memory at a time; 0 for none
    bool half_sums = false;  ///< those phases' products are added in halves, and only their sum in floats

    static constexpr int most_tokens = 128;

    int rows() const { return 16 * fragments * subgroups_n; }
    int threads() const { return 32 * subgroups_n * split_k; }
    /// A large tile has registers for the next step's weights only once it has decoded this one's.
    bool fetches_late(const WeightLayout& layout) const { return tokens > 96 && layout.scheme != nullptr; }
    /// A turn of the loop takes a step, or half of one where floats would not fit in the registers twice over.
    int phases_of_a_turn(const WeightLayout& layout) const { return layout.scheme == nullptr && phases > 0 ? 2 : 4; }
    /// A phase's activations in workgroup memory, in vec4s. The padding spreads the phases over the banks.
    int plane() const { return 4 * tokens + 4; }
    /// A token's sums on their way out, in words, padded likewise.
    int strip_line() const { return rows() + 4; }
    /// The tokens whose sums go out at a time.
    int strip() const { return std::clamp(20000 / (4 * split_k * strip_line()) / 8 * 8, 8, tokens); }
    int shared_bytes() const { return split_k * std::max(32 * phases * plane(), 4 * strip() * strip_line()); }
};
std::string name_of(const FragmentSchedule& schedule);
/// Those that are legal and might be the fastest.
std::vector<FragmentSchedule> fragment_schedules(const Target& target, const Work& work, const Piece& piece);
/// Absent where GEMV is better.
std::optional<FragmentSchedule> schedule_fragments(const Target& target, const Work& work, const Piece& piece);
void fragment_matmul(Target& target, const FragmentSchedule& schedule, const Work& work, const Piece& piece,
                     const ActivationLayout& format, const Tensor& activations);

}  // namespace millrace::gpu
