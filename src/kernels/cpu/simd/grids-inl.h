// Reading the weights of the types that index a codebook.

/// A word for each lane from `points`. A lane's index is element `place` of its word of `line`.
template <class Index, class Lanes>
HWY_INLINE hn::Vec<Lanes> look_up(Lanes tag, const uint32_t* points, const std::byte* line, int place) {
    if constexpr (hn::MaxLanes(tag) == 8) {
        // On Zen 3 a whole matmul takes two thirds as long with these loads and blends as with AVX2's gather.
        const hn::Repartition<uint64_t, Lanes> pairs;
        const auto one = [&](int lane) HWY_ATTR {
            Index index = 0;
            std::memcpy(&index, line + 4 * lane + place * sizeof index, sizeof index);
            return hn::Set(tag, points[index]);
        };
        const auto two = [&](int lane) HWY_ATTR { return hn::BitCast(pairs, hn::OddEven(one(lane + 1), one(lane))); };
        return hn::BitCast(tag, hn::OddEvenBlocks(hn::OddEven(two(6), two(4)), hn::OddEven(two(2), two(0))));
    } else {
        const auto all = hn::LoadU(tag, reinterpret_cast<const uint32_t*>(line));
        const auto indices =
            hn::ShiftRightSame(all, 8 * sizeof(Index) * place) & hn::Set(tag, std::numeric_limits<Index>::max());
        return hn::GatherIndex(tag, points, hn::BitCast(hn::RebindToSigned<Lanes>(), indices));
    }
}

constexpr int grid_slices = 8;

/// The field at `bit` of a plane of lines, with other fields above it.
HWY_INLINE Words read_field(const std::byte* plane, int row, unsigned bit) {
    const auto* line = reinterpret_cast<const uint32_t*>(plane + bit / 32 * line_bytes);
    return hn::ShiftRightSame(hn::LoadU(words, line + row), bit % 32);
}

/// One of a record's lines of indices, which are counted over all its slices.
template <Form F>
HWY_INLINE const std::byte* index_line(const PanelLayout& layout, const std::byte* record, int number) {
    return record + layout.planes_at + (number / F.index_lines() * F.lines() + number % F.index_lines()) * line_bytes;
}

/// Finds each row's point in memory. With its signs it makes a word of eight 4-bit codes, whose values are in a table.
template <Form F>
class GatheredPoints {
public:
    HWY_INLINE explicit GatheredPoints(const PanelLayout& layout)
        : layout_(layout), points_(layout.scheme.grid->points.data()), table_(table_of<F>(layout)) {}

    /// Joins the indices' low bytes with their high bits, into lines of points 0 and 2 and lines of points 1 and 3.
    HWY_INLINE void open(const std::byte* record) {
        if constexpr (F.high_bits > 0) {
            constexpr int bits = F.high_bits;
            const Words high_mask = hn::Set(words, ((1U << (F.signs ? bits : bits - 1)) - 1) * 0x01000100U);
            const Words low_mask = hn::Set(words, 0x00FF00FF);
            for (int word = 0; word < grid_slices * F.index_lines(); ++word) {
                const std::byte* lows = index_line<F>(layout_, record, word);
                UNROLLED for (int row = 0; row < tile_rows; row += lanes) {
                    const Words low = read_field(lows, row, 0);
                    const Words four = read_field(record + layout_.highs_at, row, 4 * bits * word) &
                                       hn::Set(words, (1U << 4 * bits) - 1);
                    const Words high = four | hn::ShiftLeft<16 - 2 * bits>(four);
                    hn::Store(hn::OrAnd(low & low_mask, hn::ShiftLeft<8>(high), high_mask), words,
                              indices_[2 * word] + row);
                    hn::Store(hn::OrAnd(hn::ShiftRight<8>(low) & low_mask, hn::ShiftLeft<8 - bits>(high), high_mask),
                              words, indices_[2 * word + 1] + row);
                }
            }
        }
    }

    /// Quads 2 * pair and 2 * pair + 1 of a slice.
    HWY_INLINE std::array<Bytes, 2> read_pair(const std::byte* record, int row, int slice, int pair) const {
        const std::byte* lines = record + layout_.planes_at + slice * F.lines() * line_bytes;
        const auto point = [&](int number) HWY_ATTR __attribute__((always_inline)) {
            if constexpr (F.high_bits == 0) {
                return look_up<uint8_t>(words, points_, lines + number / 4 * line_bytes + 4 * row, number % 4);
            } else {
                const uint32_t* line = indices_[2 * (slice * F.index_lines() + number / 4) + number % 2];
                return look_up<uint16_t>(words, points_, reinterpret_cast<const std::byte*>(line + row),
                                         number % 4 / 2);
            }
        };
        const Words digits = F.grid_width == 8 ? point(pair) : point(2 * pair) | hn::ShiftLeft<4>(point(2 * pair + 1));
        const Words marks = F.signs ? hn::ShiftLeftSame(read_field(lines, row, 32 * F.index_lines()), 3 - pair)
                                    : shifts(record, row, slice, pair);
        const Words codes = hn::OrAnd(digits, marks, hn::Set(words, 0x88888888));
        const Words nibble = hn::Set(words, 0x0F0F0F0F);
        return {hn::TableLookupBytes(table_, hn::BitCast(bytes, codes & nibble)),
                hn::TableLookupBytes(table_, hn::BitCast(bytes, hn::ShiftRight<4>(codes) & nibble))};
    }

private:
    /// All bits are the top bit of a point's index.
    HWY_INLINE Words shifts(const std::byte* record, int row, int slice, int point) const {
        const Words highs = read_field(record + layout_.highs_at, row, 16 * slice);
        return hn::BitCast(words, hn::BroadcastSignBit(hn::BitCast(ints, hn::ShiftLeftSame(highs, 28 - 4 * point))));
    }

    const PanelLayout& layout_;
    const uint32_t* points_;
    Bytes table_;
    HWY_ALIGN uint32_t indices_[2 * grid_slices * F.index_lines()][tile_rows];
};

#if HWY_TARGET == HWY_AVX3_DL
#include "kernels/cpu/simd/permuted_points-inl.h"
template <Form F>
using Points = PermutedPoints<F>;
#else
template <Form F>
using Points = GatheredPoints<F>;
#endif

/// As Reader.
template <Form F>
class GridReader : public Points<F> {
public:
    HWY_INLINE explicit GridReader(const PanelLayout& layout) : Points<F>(layout), layout_(layout) {}

    HWY_INLINE Floats scale(const std::byte* record, int row, int slice, int index) const {
        const Floats factor = load(reinterpret_cast<const Half*>(record) + row) * splat(layout_.unit);
        const Words halved =
            read_field(record + layout_.scales_at, row, 4 * (slice * F.spans() + index)) & hn::Set(words, 15);
        return factor * hn::MulAdd(hn::ConvertTo(floats, hn::BitCast(ints, halved)), splat(2), splat(1));
    }

    HWY_INLINE Span<F> read(const std::byte* record, int row, int slice, int index) const {
        Span<F> span;
        span.scale = scale(record, row, slice, index);
        span.min = splat(0);
        UNROLLED for (int quad = 0; quad < F.quads(); quad += 2) {
            const std::array<Bytes, 2> pair = this->read_pair(record, row, slice, (index * F.quads() + quad) / 2);
            span.quads[quad] = pair[0];
            span.quads[quad + 1] = pair[1];
        }
        return span;
    }

private:
    const PanelLayout& layout_;
};
