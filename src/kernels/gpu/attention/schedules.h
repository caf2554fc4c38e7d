#pragma once

#include "kernels/gpu/attention/heads.h"

namespace millrace::gpu {

/// The score of a position that is not attended to. It is finite so that differences of scores are.
constexpr float no_score = -1e30F;

/// One row of a mask, or nothing where there is none.
class MaskRow {
public:
    MaskRow() = default;
    MaskRow(Words words, U32 start, U32 last, Bool is_uneven) : row_{{words, start, last, is_uneven}} {}

    /// The end of the positions whose scores it leaves as they are, given that of those it attends to.
    U32 even_end(U32 end) const { return row_ ? select(row_->is_uneven, 0, end) : end; }
    F32 apply(Kernel& k, F32 score, const std::function<U32()>& position) const;

private:
    struct Present {
        Words words;
        U32 start;
        U32 last;
        Bool is_uneven;
    };
    std::optional<Present> row_;
};

/// Whether the first position that a row attends to may be other than 0.
inline bool starts_late(const graph::Attention& op, bool has_mask) { return op.window > 0 || has_mask; }

/// What all schedules of attention bind alike.
struct Context {
    Context(LaunchBuilder& builder, const Attending& job);

    /// The first position that a row attends to.
    U32 first(U32 position) const {
        return mask >= 0 ? position : op.window > 0 ? max(position + 1, op.window) - op.window : U32(0);
    }
    bool starts_late() const { return gpu::starts_late(op, mask >= 0); }
    MaskRow mask_of(const Kernel& k, U32 row) const;
    F32 capped(F32 score) const;
    int group() const { return op.heads / op.kv_heads; }

    graph::Attention op;
    KvCache keys;
    KvCache values;
    RowInfos row_info;
    Pages pages;
    View sinks;
    int mask = -1;  ///< its operand. It grows with the depth, so its stride is an argument.
    Argument mask_stride;
};

/// The numbers from `low` to `high`, if `holds`.
struct Interval {
    Bool holds;
    U32 low;
    U32 high;
};

/// From the least to past the greatest number in all the workgroup's intervals, which are below 2^23.
std::array<U32, 2> hull(Kernel& k, const std::vector<Interval>& intervals);

/// Appends the launches that prepare the queries and write the cache, and returns the job that is left.
Attending unfused(Target& target, const Attending& job);

/// A row for each row, head and split: its weighted values, then its top score and its sum of weights.
Tensor partials_of(const Target& target, const Attending& job, int splits);
void merge_splits(Target& target, const Attending& job, const Tensor& partials, int splits);

/// A workgroup for each row and some of its heads, and for a deep context each part of that. It is the schedule for
/// decoding, and the portable one for prefill.
void vector_attention(Target& target, const Attending& job);

/// Flash attention on cooperative matrices of any shape, with scores that pass through workgroup memory.
struct TiledAttentionSchedule {
    int kv_slots;  ///< in a tile
};
std::string name_of(const TiledAttentionSchedule& schedule);
/// Those that are legal, the best first.
std::vector<TiledAttentionSchedule> tiled_attention_schedules(const Target& target, const Attending& job);
void tiled_attention(Target& target, const TiledAttentionSchedule& schedule, const Attending& job);

/// Flash attention on fragments. Needs Capabilities::fragments.
struct FragmentAttentionSchedule {
    int fragments;        ///< of 16 lines that a subgroup takes; a line is a query head of a row
    int subgroups_m;      ///< that take different lines
    int slices;           ///< subgroups that share a head's columns
    int kv_slots;         ///< in a tile
    bool direct = false;  ///< keys and values do not pass through workgroup memory; for a workgroup of one subgroup
    int splits = 1;       ///< workgroups that share the context

    int lines() const { return 16 * fragments * subgroups_m; }
    int threads() const { return 32 * subgroups_m * slices; }
    /// A slice, or a few lines, is too little work to hide a load, so keys and values are both fetched a whole tile
    /// ahead.
    bool fetches_both() const { return direct || slices > 1; }
    /// When decoding, each row has a context of its own, so it is padded to whole workgroups.
    int lines_of_a_row(const graph::Attention& op) const {
        return round_up(op.heads / op.kv_heads, op.decoding != 0 ? lines() : 1);
    }
};
std::string name_of(const FragmentAttentionSchedule& schedule);

/// What a workgroup takes of a compute unit.
struct Footprint {
    int threads;
    int shared_bytes;
    int registers;  ///< of each thread, estimated
};
Footprint footprint_of(const FragmentAttentionSchedule& schedule, const graph::Attention& op);

/// Those that are legal and might be the fastest.
std::vector<FragmentAttentionSchedule> fragment_attention_schedules(const Target& target, const Attending& job);
/// Absent where the vector kernel is better.
std::optional<FragmentAttentionSchedule> schedule_fragment_attention(const Target& target, const Attending& job);
void fragment_attention(Target& target, const FragmentAttentionSchedule& schedule, const Attending& job);

/// How many workgroups share a context where the result may not depend on the step.
constexpr int deterministic_splits = 8;

/// A bound on the positions that a row attends to.
int depth_of(const Attending& job);

}  // namespace millrace::gpu
