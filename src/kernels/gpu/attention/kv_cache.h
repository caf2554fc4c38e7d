#pragma once

#include "kernels/gpu/launch_builder.h"

namespace millrace::gpu {

/// A KV cache in a kernel. It hides the format, as Decoder does for weights. Threads take a head in spans of columns.
class KvCache {
public:
    KvCache(View view, const quant::CacheLayout& layout) : view_(view), layout_(layout) {}

    /// What a thread takes so that its loads are 16 bytes wide, or as near as is useful.
    static int widest_span(const quant::CacheLayout& layout) { return layout.quantized() ? 16 : 8; }
    int operand() const { return view_.operand; }
    int widest_span() const { return widest_span(layout_); }
    /// The words that `fetch` gives.
    static int words(const quant::CacheLayout& layout, int span) {
        return span * layout.bits() / 32 + (layout.quantized() ? 1 : 0);
    }
    int words(int span) const { return words(layout_, span); }
    int spans(int span) const { return (layout_.padded() - layout_.skipped) / span; }

    /// Loads span `index` of a head, or its last if the index, which is below `reach`, lies past that. A span is 8
    /// columns or the widest.
    std::vector<U32> fetch(U32 kv_slot, U32 head, U32 index, int span, int reach) const;
    /// What was fetched with the same `index`, `span` and `reach`. Words of zero give zeros.
    std::vector<F32> floats(const std::vector<U32>& fetched, U32 index, int span, int reach) const;
    /// The same as vec4s of halves. Needs Capabilities::f16.
    std::vector<UVec4> halves(const Kernel& k, const std::vector<U32>& fetched, U32 index, int span, int reach) const;

    /// Stores a span of 8 columns as `fetch` gives it. Only for halves.
    void store(U32 kv_slot, U32 head, U32 index, UVec4 halves) const;

    /// Writes a head, of which lane i of a team has span i, where `holds`. The whole workgroup calls it. If the cache
    /// is quantised, a span is at least 8 columns, and a team at least 64.
    void write(Kernel& k, Bool holds, const std::function<U32()>& kv_slot, U32 head, U32 lane,
               const std::vector<F32>& values) const;

private:
    std::vector<U32> fetch_from_block(U32 kv_slot, U32 column, int span) const;
    U32 stored_index(U32 index, int span, int reach) const;
    U32 scale_bits(U32 word, U32 index, int span, int reach) const;

    View view_;
    quant::CacheLayout layout_;
};

/// Adding this leaves the nearest integer in a float's low bits.
constexpr float rounder = 0x1.8p23F;

/// Two values as halves in a word, clamped to their range.
U32 pack_for_cache(F32 low, F32 high);

}  // namespace millrace::gpu
