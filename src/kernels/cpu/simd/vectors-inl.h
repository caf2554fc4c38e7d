// The vector types, and what all loops share.

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, tile_rows> floats;
constexpr hn::RebindToSigned<decltype(floats)> ints;
constexpr hn::RebindToUnsigned<decltype(floats)> words;
constexpr int lanes = hn::MaxLanes(floats);
constexpr bool many_registers = HWY_REGISTERS >= 32;

using Floats = hn::Vec<decltype(floats)>;
using Ints = hn::Vec<decltype(ints)>;
using Words = hn::Vec<decltype(words)>;
using Half = hwy::float16_t;

constexpr float lowest = std::numeric_limits<float>::lowest();

/// In place of a count of lanes: all of them.
struct Whole {};

HWY_INLINE Floats splat(float value) { return hn::Set(floats, value); }

/// Lanes past `count` are zero, and their memory is not touched.
template <class Element, class Count = Whole>
HWY_INLINE Floats load(const Element* from, Count count = {}) {
    const hn::Rebind<Element, decltype(floats)> elements;
    hn::Vec<decltype(elements)> raw;
    if constexpr (std::is_same_v<Count, Whole>) {
        raw = hn::LoadU(elements, from);
    } else {
        raw = hn::LoadN(elements, from, count);
    }
    if constexpr (std::is_same_v<Element, float>) {
        return raw;
    } else {
        return hn::PromoteTo(floats, raw);
    }
}

HWY_INLINE void store(Floats value, float* to, Whole = {}) { hn::StoreU(value, floats, to); }
HWY_INLINE void store(Floats value, float* to, int count) { hn::StoreN(value, floats, to, count); }

HWY_INLINE Floats first_or(Floats value, Whole, float) { return value; }
HWY_INLINE Floats first_or(Floats value, int count, float rest) {
    return hn::IfThenElse(hn::FirstN(floats, count), value, splat(rest));
}

/// Calls `body(index, lanes used)` for each vector of an array.
template <class Body>
HWY_INLINE void each(int count, const Body& body) {
    int i = 0;
    for (; i + lanes <= count; i += lanes) body(i, Whole{});
    if (i < count) body(i, count - i);
}

/// Never a subnormal number, since arithmetic on those is a hundred times slower.
HWY_INLINE Floats exponential(Floats x) {
    const Floats limit = splat(80);
    const Floats power = hn::Exp(floats, hn::Clamp(x, hn::Neg(limit), limit));
    return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(x < hn::Neg(limit), power));
}

/// Keeps NaN, which Min and Max need not.
HWY_INLINE Floats bounded(Floats x, float low, float high) {
    return hn::IfThenElse(x < splat(low), splat(low), hn::IfThenElse(x > splat(high), splat(high), x));
}

HWY_INLINE Floats softcap(Floats x, float cap) { return splat(cap) * hn::Tanh(floats, x * splat(1 / cap)); }

/// Numbered as the locality of __builtin_prefetch.
enum class Cache { Second = 2, First = 3 };

/// Asks for memory that will be needed soon. It may lie outside any object, so it is named by number.
template <Cache Level = Cache::Second>
HWY_INLINE void prefetch(const void* base, ptrdiff_t offset, ptrdiff_t bytes) {
#pragma GCC unroll 9
    for (ptrdiff_t i = 0; i < bytes; i += cache_line) {
        const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset + i;
        __builtin_prefetch(std::bit_cast<const void*>(address), 0, static_cast<int>(Level));
    }
}
