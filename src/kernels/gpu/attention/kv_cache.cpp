#include "kernels/gpu/attention/kv_cache.h"

#include "base/half.h"
#include "kernels/gpu/fused.h"

namespace millrace::gpu {
namespace {

using quant::CacheLayout;

/// A block as CacheLayout::write rounds it.
struct Rounded {
    std::vector<U32> codes;
    F32 scale;
};

Rounded round_block(Kernel& k, const CacheLayout& layout, const std::vector<F32>& given) {
    const int lanes = CacheLayout::block / static_cast<int>(given.size());
    const auto zero = static_cast<float>(layout.zero());
    std::vector<F32> values;
    auto ends = k.vars<F32>("end", 2, 1e-30F);
    for (const F32& value : given) {
        values.push_back(clamped(value, CacheLayout::largest));
        ends[0] = max(ends[0], values.back());
        ends[1] = max(ends[1], -values.back());
    }
    const std::vector<F32> both = k.reduce(values_of(ends), lanes, Kernel::larger);
    const F32 unit = 1.0F / select(both[0] > both[1], both[0], -both[1]);
    const auto code_of = [&](F32 value, F32 inverse) {
        return bits_of(min(max(value * inverse, -zero), zero - 1) + rounder) - std::bit_cast<uint32_t>(rounder);
    };
    std::vector<F32> sums;
    for (const float trial : CacheLayout::trials) {
        auto own = k.vars<F32>("sum", 2, 0.0F);
        for (const F32& value : values) {
            const F32 code = to_float(as_signed(code_of(value, unit * (trial - zero))));
            own[0] += value * code;
            own[1] += code * code;
        }
        append(sums, values_of(own));
    }
    sums = k.reduce(sums, lanes, Kernel::add);
    Var<F32> scale("scale", sums[0] / max(sums[1], 1.0F));
    Var<F32> best_fit("best_fit", scale.get() * sums[0]);
    Var<F32> inverse("inverse", unit * (CacheLayout::trials[0] - zero));
    for (size_t i = 1; i < CacheLayout::trials.size(); ++i) {
        const F32 fitted = sums[2 * i] / max(sums[2 * i + 1], 1.0F);
        const Bool better = fitted * sums[2 * i] > best_fit;
        scale = select(better, fitted, scale);
        best_fit = select(better, fitted * sums[2 * i], best_fit);
        inverse = select(better, unit * (CacheLayout::trials[i] - zero), inverse);
    }
    Rounded rounded{.scale = scale};
    for (const F32& value : values) rounded.codes.push_back(code_of(value, inverse) + layout.zero());
    return rounded;
}

}  // namespace

U32 pack_for_cache(F32 low, F32 high) { return pack_halves(clamped(low, 65504), clamped(high, 65504)); }

U32 KvCache::stored_index(U32 index, int span, int reach) const {
    return (spans(span) < reach ? min(index, spans(span) - 1) : index) + layout_.skipped / span;
}

// Every other block starts in the middle of a word. Its codes are put in the order of the cache's own layout.
std::vector<U32> KvCache::fetch_from_block(U32 kv_slot, U32 column, int span) const {
    const int bits = layout_.bits();
    const U32 block = column / CacheLayout::block * info(layout_.type).bytes;
    const U32 first = block + 2 + column % (4 * bits);
    std::vector<U32> loaded;
    for (int byte = 0; byte <= span; byte += 4)
        loaded.push_back(view_.word(kv_slot, (first + std::min(byte, span - 2)) / 4));
    std::vector<U32> bytes;
    for (int i = 0; i < span / 4; ++i) {
        const U32 four = select(first % 4 == 0, loaded[i], loaded[i] >> 16 | loaded[i + 1] << 16);
        bytes.push_back(bits == 8 ? four ^ 0x80808080U : four >> column % CacheLayout::block / 16 * 4);
    }
    std::vector<U32> fetched;
    for (int start = 0; start < span; start += 32 / bits) {
        Var<U32> word("word", 0);
        for (int i = start; i < start + 32 / bits; ++i)
            word = word.get() | (bytes[i / 4] >> i % 4 * 8 & (2 * layout_.zero() - 1)) << layout_.shift(i);
        fetched.push_back(word);
    }
    fetched.push_back((view_.word(kv_slot, block / 4) >> block % 4 * 8 & 0xffffU) * 0x10001U);
    return fetched;
}

std::vector<U32> KvCache::fetch(U32 kv_slot, U32 head, U32 index, int span, int reach) const {
    const U32 stored = stored_index(index, span, reach);
    if (layout_.quantized() && layout_.gguf_blocks)
        return fetch_from_block(kv_slot, head * layout_.head + stored * span, span);
    const int count = span * layout_.bits() / 32;
    std::vector<U32> fetched;
    if (count == 4) {
        const UVec4 vec4 =
            view_.words().load_vec4(kv_slot * (view_.stride / 4) + head * (layout_.head_words() / 4) + stored);
        for (int i = 0; i < 4; ++i) fetched.push_back(vec4[i]);
    } else {
        for (int i = 0; i < count; ++i)
            fetched.push_back(view_.word(kv_slot, head * layout_.head_words() + stored * count + i));
    }
    if (layout_.quantized()) {
        const U32 pair = stored / (2 * CacheLayout::block / span);
        fetched.push_back(view_.word(kv_slot, head * layout_.scale_words() + pair + layout_.first_scale()));
    }
    return fetched;
}

U32 KvCache::scale_bits(U32 word, U32 index, int span, int reach) const {
    return word >> stored_index(index, span, reach) / (CacheLayout::block / span) % 2 * 16 & 0xffffU;
}

std::vector<F32> KvCache::floats(const std::vector<U32>& fetched, U32 index, int span, int reach) const {
    std::vector<F32> values;
    if (!layout_.quantized()) {
        for (const U32& word : fetched) append(values, std::array{low_half(word), high_half(word)});
        return values;
    }
    const F32 scale = low_half(scale_bits(fetched.back(), index, span, reach));
    const F32 offset = scale * static_cast<float>(-layout_.zero());
    for (int column = 0; column < span; ++column) {
        const U32 code = fetched[column * layout_.bits() / 32] >> layout_.shift(column) & (2 * layout_.zero() - 1);
        values.push_back(fma(to_float(code), scale, offset));
    }
    return values;
}

// A code in the low bits of the half 1024 adds to it, so one subtraction gives a pair of signed codes.
std::vector<UVec4> KvCache::halves(const Kernel& k, const std::vector<U32>& fetched, U32 index, int span,
                                   int reach) const {
    if (!layout_.quantized()) return {make_vec4(fetched[0], fetched[1], fetched[2], fetched[3])};
    const auto twice = [](float value) { return to_f16(value) * 0x10001U; };
    const lang::Half2 scale = as_half2(scale_bits(fetched.back(), index, span, reach) * 0x10001U);
    const auto pair = [&](int column) {
        const U32 codes = fetched[column * layout_.bits() / 32] >> layout_.shift(column);
        const lang::Half2 raised = as_half2((codes & (2 * layout_.zero() - 1) * 0x10001U) | k.opaque(twice(1024)));
        const U32 lowering = twice(-1024.0F - static_cast<float>(layout_.zero()));
        return bits_of((raised + as_half2(lowering)) * scale);
    };
    std::vector<UVec4> vec4s;
    for (int first = 0; first < span; first += 8)
        vec4s.push_back(make_vec4(pair(first), pair(first + 2), pair(first + 4), pair(first + 6)));
    return vec4s;
}

void KvCache::store(U32 kv_slot, U32 head, U32 index, UVec4 halves) const {
    view_.words().store_vec4(kv_slot * (view_.stride / 4) + head * (layout_.head_words() / 4) + index, halves);
}

void KvCache::write(Kernel& k, Bool holds, const std::function<U32()>& kv_slot, U32 head, U32 lane,
                    const std::vector<F32>& values) const {
    const int span = static_cast<int>(values.size());
    const int per_word = 32 / layout_.bits();
    std::vector<U32> words;
    std::optional<U32> scales;
    if (layout_.quantized()) {
        const Rounded rounded = round_block(k, layout_, values);
        for (int first = 0; first < span; first += per_word) {
            Var<U32> word("word", 0);
            for (int i = 0; i < per_word; ++i) word = word.get() | rounded.codes[first + i] << layout_.shift(i);
            words.push_back(word);
        }
        scales.emplace(pack_for_cache(rounded.scale, k.exchange({rounded.scale}, CacheLayout::block / span)[0]));
    } else {
        for (int i = 0; i < span; i += 2) words.push_back(pack_for_cache(values[i], values[i + 1]));
    }
    k.when(holds && lane * span < layout_.padded(), [&] {
        const U32 row = kv_slot() * view_.stride;
        const int at_once = words.size() % 4 == 0 ? 4 : 1;
        for (int i = 0; i < std::ssize(words); i += at_once) {
            const U32 word = lane * (span / per_word) + i;
            when_below(k, word, layout_.head_words(), round_up(layout_.padded(), span) / per_word, [&] {
                const U32 at = row + head * layout_.head_words() + word;
                if (at_once == 1) return view_.words().store(at, words[i]);
                view_.words().store_vec4(at / 4, make_vec4(words[i], words[i + 1], words[i + 2], words[i + 3]));
            });
        }
        if (!scales) return;
        const int sharing = 2 * CacheLayout::block / span;
        k.when(lane % sharing == 0, [&] {
            view_.words().store(row + head * layout_.scale_words() + lane / sharing + layout_.first_scale(), *scales);
        });
    });
}

}  // namespace millrace::gpu
