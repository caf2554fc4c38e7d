#pragma once

#include <memory>

#include "kernels/gpu/attention/schedules.h"

/// How a tile of keys and values gets from the KV cache into the fragments of flash attention.
namespace millrace::gpu {

/// Sizes, and places in workgroup memory in vec4s. A chunk is 32 columns of a head.
struct FragmentGeometry {
    static constexpr int lanes = 32;

    FragmentGeometry(const FragmentAttentionSchedule& schedule, const graph::Attention& op);

    /// Of the keys or the values.
    struct Side {
        int span;    ///< columns that a thread loads at once
        int chunks;  ///< of a slice
        int vec4s;   ///< of a head, with padding
        int loads;   ///< of each thread, for a tile
        /// The spans of a latent cache's keys that are staged from the values' loads.
        int first_shared = 0;
        int shared = 0;

        int spans() const { return 8 * vec4s / span; }
        int loaded_spans() const { return spans() - shared; }
    };

    /// The four columns of the queries that lane 4g + t multiplies in this half of a chunk.
    U32 query_vec4(U32 slice, U32 t, int half) const;
    /// Those of the output that it has in the even or the odd words of a chunk's four sums.
    U32 output_vec4(U32 slice, U32 t, int chunk, int odd) const;

    /// Where a KV slot's keys start. Lanes that stage shared spans have every other slot, so each pair is padded too.
    template <class Slot>
    Slot keys_before(Slot slot) const {
        return keys.shared > 0 ? slot * key_line + slot / 2 * 2 : slot * key_line;
    }

    bool direct;
    int threads;
    Side keys;
    Side values;
    int key_line;    ///< a KV slot. Both lines are padded so that the lanes' loads fall in different banks.
    int value_line;  ///< four KV slots, transposed
    int score_fragments;
    int first_value;  ///< the keys are at 0
    int first_score;
    int vec4s;
};

/// A tile is fetched into registers, staged, and then read. Once it is staged, the next may be fetched.
class FragmentTiles {
public:
    /// What the workgroup reads of a sequence.
    struct Span {
        U32 begin;
        U32 end;
    };

    /// Where a tile lies in the context and in the cache.
    struct Place {
        U32 position;
        U32 page;
    };

    /// A workgroup's work on one sequence.
    struct Setting {
        Kernel& k;
        const FragmentAttentionSchedule& schedule;
        const FragmentGeometry& geometry;
        const Context& context;
        Words memory;
        U32 kv_head;
        U32 slice;
        Span span;
    };

    static std::unique_ptr<FragmentTiles> make(const Setting& setting);
    virtual ~FragmentTiles() = default;

    virtual void fetch_keys(const Place& place) = 0;
    virtual void fetch_values(const Place& place) = 0;
    virtual void stage_keys() = 0;
    virtual void stage_values() = 0;
    /// Two fragments: the halves of a chunk of the slice, for KV slots 8n to 8n + 7.
    virtual UVec4 keys(int n, int chunk) const = 0;
    /// Two fragments: those for sums n and n + 1 of the slice, for a block of 16 KV slots.
    virtual UVec4 values(int block, int n) const = 0;
};

}  // namespace millrace::gpu
