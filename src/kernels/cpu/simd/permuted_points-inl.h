// A codebook's points by AVX-512's permutes of bytes, each of which looks up 64 indices in 128 entries. Even for the
// largest codebook that takes less time than gathers do.

/// Byte i of each word is the eight bits of that word from bit `first + i * step`. Bits past the word's end are junk.
HWY_INLINE Bytes bits_from(Words from, int first, int step) {
    const hn::Repartition<uint64_t, decltype(floats)> pairs;
    const uint64_t starts =
        first * uint64_t{0x0101010101010101} + step * uint64_t{0x0302010003020100} + 0x2020202000000000;
    return hn::BitCast(bytes,
                       hn::MultiRotateRight(hn::BitCast(pairs, from), hn::BitCast(bytes, hn::Set(pairs, starts))));
}

/// The entries of a table of 128 << `Bits` bytes. `choices` are the indices' bits above their low seven.
template <int Bits>
HWY_INLINE Bytes permute(const uint8_t* table, Bytes low, const hn::Mask<decltype(bytes)>* choices) {
    if constexpr (Bits == 0) {
        return hn::TwoTablesLookupLanes(bytes, hn::Load(bytes, table), hn::Load(bytes, table + 64),
                                        hn::IndicesFromVec(bytes, low));
    } else {
        return hn::IfThenElse(choices[Bits - 1], permute<Bits - 1>(table + (64 << Bits), low, choices),
                              permute<Bits - 1>(table, low, choices));
    }
}

/// As GatheredPoints. A point is 16 bits, which hold the low bits of its weights' codes in turn.
template <Form F>
class PermutedPoints {
public:
    HWY_INLINE explicit PermutedPoints(const PanelLayout& layout) : layout_(layout), tables_(tables_of(layout)) {}

    /// Looks up all points, into lines of points 0 and 2 and lines of points 1 and 3.
    HWY_INLINE void open(const std::byte* record) {
        for (int word = 0; word < grid_slices * F.index_lines(); ++word) {
            const Bytes low = hn::BitCast(bytes, read_field(index_line<F>(layout_, record, word), 0, 0));
            hn::Mask<decltype(bytes)> choices[1 + high_index_bits] = {hn::TestBit(low, hn::Set(bytes, 128))};
            UNROLLED for (int bit = 0; bit < high_index_bits; ++bit) {
                const Words high = read_field(record + layout_.highs_at, 0, 4 * F.high_bits * word);
                choices[1 + bit] = hn::TestBit(bits_from(high, 0, F.high_bits), hn::Set(bytes, 1 << bit));
            }
            const Bytes place = low & hn::Set(bytes, 127);
            const Words first = hn::BitCast(words, permute<1 + high_index_bits>(tables_.halves[0], place, choices));
            const Words second = hn::BitCast(words, permute<1 + high_index_bits>(tables_.halves[1], place, choices));
            const Words even = hn::Set(words, 0x00FF00FF);
            hn::Store(hn::BitwiseIfThenElse(even, first, hn::ShiftLeft<8>(second)), words, points_[2 * word]);
            hn::Store(hn::BitwiseIfThenElse(even, hn::ShiftRight<8>(first), second), words, points_[2 * word + 1]);
        }
    }

    HWY_INLINE std::array<Bytes, 2> read_pair(const std::byte* record, int /*row*/, int slice, int pair) const {
        return {read_quad(record, slice, 2 * pair), read_quad(record, slice, 2 * pair + 1)};
    }

private:
    static constexpr int high_index_bits = F.signs ? F.high_bits : F.high_bits - 1;
    static constexpr int digit_bits = 16 / F.grid_width;
    static constexpr int digit_mask = std::min(7, (1 << digit_bits) - 1);

    struct Tables {
        HWY_ALIGN uint8_t halves[2][256 << high_index_bits];  ///< of each point
        HWY_ALIGN uint8_t values[64];                         ///< of the codes, whatever their other bits
    };

    static Tables make_tables(const PanelLayout& layout) {
        Tables tables{};
        const quant::Grid& grid = *layout.scheme.grid;
        for (size_t index = 0; index < grid.points.size(); ++index) {
            for (int i = 0; i < F.grid_width; ++i)
                tables.halves[i * digit_bits / 8][index] |= grid.digit(index, i) << (i * digit_bits % 8);
        }
        for (int code = 0; code < 64; ++code)
            tables.values[code] = layout.scheme.table[code & (8 | digit_mask)] + F.offset();
        return tables;
    }

    /// A form has one codebook.
    static const Tables& tables_of(const PanelLayout& layout) {
        static const Tables tables = make_tables(layout);
        return tables;
    }

    HWY_INLINE Bytes read_quad(const std::byte* record, int slice, int quad) const {
        const int point = 4 * quad / F.grid_width;
        const Words two = hn::Load(words, points_[2 * (slice * F.index_lines() + point / 4) + point % 2]);
        const Bytes digits = bits_from(two, point % 4 / 2 * 16 + 4 * quad % F.grid_width * digit_bits, digit_bits);
        const Bytes codes =
            hn::BitwiseIfThenElse(hn::Set(bytes, digit_mask), digits, marks(record, slice, quad, point));
        return Bytes{_mm512_permutexvar_epi8(codes.raw, hn::Load(bytes, tables_.values).raw)};
    }

    /// In bit 3 of each byte: the weight's sign, or else the top bit of its point's index.
    HWY_INLINE Bytes marks(const std::byte* record, int slice, int quad, int point) const {
        if (!F.signs) return bits_from(read_field(record + layout_.highs_at, 0, 16 * slice), 4 * point, 0);
        const Words signs =
            read_field(record + layout_.planes_at + slice * F.lines() * line_bytes, 0, 32 * F.index_lines());
        const int bit = quant::GridGroup::sign_bit(quad);
        return hn::BitCast(bytes, bit < 3 ? hn::ShiftLeftSame(signs, 3 - bit) : hn::ShiftRightSame(signs, bit - 3));
    }

    const PanelLayout& layout_;
    const Tables& tables_;
    HWY_ALIGN uint32_t points_[2 * grid_slices * F.index_lines()][tile_rows];
};
