// Integer arithmetic: rounding activations, reading packed weights, and the dot products of the two.

constexpr hn::Repartition<uint8_t, decltype(floats)> bytes;
constexpr hn::Repartition<int8_t, decltype(floats)> signed_bytes;
constexpr hn::Repartition<int16_t, decltype(floats)> shorts;

using Bytes = hn::Vec<decltype(bytes)>;
using SignedBytes = hn::Vec<decltype(signed_bytes)>;

/// ARM's: four products of signed bytes at once, and those of two rows with two others. Highway has no targets for
/// these, so two of its others stand for them.
constexpr bool has_i8mm = HWY_TARGET == HWY_NEON_BF16;
constexpr bool has_dotprod = HWY_TARGET == HWY_NEON || has_i8mm;

/// An integer under 2^22 in size, added to this float's bits, adds to its value. A sum that starts there needs no
/// conversion, and the multiply-add that scales it takes the float off again.
constexpr float float_base = 0x1.8p23F;
constexpr int32_t integer_base = std::bit_cast<int32_t>(float_base);

/// What the loops know of a type at compile time.
struct Form {
    /// Of a code, or of a table's values once they are made unsigned by adding half of this range.
    int bits;
    int span;
    bool mins = false;
    bool table = false;
    int grid_width = 0;
    int high_bits = 0;   ///< of the grid
    bool signs = false;  ///< of the grid
    bool float_scales = false;

    constexpr bool operator==(const Form&) const = default;
    constexpr int spans() const { return slice_columns / span; }
    constexpr int quads() const { return span / 4; }
    /// That the low bytes of a slice's indices in a grid take.
    constexpr int index_lines() const { return 8 / grid_width; }
    /// That a slice's codes take.
    constexpr int lines() const { return grid_width > 0 ? index_lines() + (signs ? 1 : 0) : table ? 4 : bits; }
    /// Its values fill a byte. With VNNI they are kept unsigned, by adding 128.
    constexpr bool wide() const { return bits == 8; }
    /// What makes the values of a table, or those that fill a byte, unsigned.
    constexpr int offset() const { return wide() && !has_vnni ? 0 : 1 << (bits - 1); }

    /// Without VNNI, the quads whose products can be summed in 16 bits.
    constexpr int short_quads() const { return wide() ? 1 : std::min(128 >> bits, quads()); }

    /// One form for all that are multiplied alike once their codes are bytes.
    constexpr Form expanded() const { return {has_vnni || wide() ? 8 : std::max(bits, 4), span, mins}; }
};

Form form_of(const PanelLayout& layout) {
    const quant::Scheme& scheme = layout.scheme;
    if (scheme.table == nullptr) return {scheme.code_bits, scheme.scale_span, scheme.has_mins};
    int largest = 0;
    for (int code = 0; code < 16; ++code) largest = std::max(largest, std::abs(scheme.table[code]));
    return {.bits = std::bit_width(static_cast<unsigned>(2 * largest)),
            .span = scheme.scale_span,
            .table = true,
            .grid_width = scheme.grid != nullptr ? scheme.grid->width : 0,
            .high_bits = scheme.grid != nullptr ? scheme.grid->high_bits : 0,
            .signs = scheme.grid != nullptr && scheme.grid->signs,
            .float_scales = scheme.float_scales};
}

/// The scale whose 127-fold is the largest size in the slice, or NaN if the slice has one.
HWY_INLINE float slice_scale(const float* x) {
    Ints largest_bits = hn::Zero(ints);
    UNROLLED for (int i = 0; i < slice_columns; i += lanes) {
        largest_bits = hn::Max(largest_bits, hn::BitCast(ints, hn::Abs(load(x + i))));
    }
    const float scale = std::bit_cast<float>(hn::ReduceMax(ints, largest_bits)) * (1.0F / 127);
    // Two spare bits make its product with float_base exact.
    return scale < std::numeric_limits<float>::min() ? 0 : std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & ~3U);
}

void quantize(const PanelLayout& weights, const float* x, Slice* y) {
    const Form form = form_of(weights);
    const int zero = form.wide() || form.table ? form.offset() : weights.scheme.zero;
    const hn::Rebind<int8_t, decltype(floats)> narrowed;
    const int count = weights.columns / slice_columns;
    // Scales first: a slice's own would keep its rounding waiting.
    for (int index = 0; index < count; ++index) y[index].scale = slice_scale(x + index * slice_columns);
    for (Slice* slice = y; slice < y + count; ++slice, x += slice_columns) {
        const float scale = slice->scale;
        const Floats inverse = splat(scale == 0 ? 0 : 1 / scale);
        Ints halves[2] = {hn::Zero(ints), hn::Zero(ints)};
        UNROLLED for (int i = 0; i < slice_columns; i += lanes) {
            const Ints rounded =
                hn::BitCast(ints, hn::MulAdd(load(x + i), inverse, splat(float_base))) - hn::Set(ints, integer_base);
            hn::StoreU(hn::DemoteTo(narrowed, rounded), narrowed, slice->values + i);
            halves[i / 16] += rounded;
        }
        const auto correct = [&](Slice::Correction& correction, Ints values) HWY_ATTR {
            const int32_t sum = hn::ReduceSum(ints, values);
            if (form.mins) {
                correction.minus = -scale * static_cast<float>(sum);
            } else {
                correction.start = static_cast<int32_t>(integer_base - int64_t{zero} * sum);
            }
        };
        slice->bias = -float_base * scale;
        correct(slice->corrections[0], form.span == 16 ? halves[0] : halves[0] + halves[1]);
        if (form.span == 16) correct(slice->corrections[1], halves[1]);
    }
}

/// A span of a strip, which is as many rows of a tile as a vector has lanes.
template <Form F>
struct Span {
    // An implicit constructor would be compiled for the baseline, and could not call those of NEON's vectors.
    HWY_INLINE Span() {}

    Bytes quads[F.quads()];
    Floats scale;
    Floats min;
};

template <Form F>
HWY_INLINE Bytes table_of(const PanelLayout& layout) {
    if (!F.table) return hn::Zero(bytes);
    return hn::BitCast(bytes, hn::LoadDup128(signed_bytes, layout.scheme.table)) + hn::Set(bytes, F.offset());
}

/// Reads the strips of a packed matrix.
template <Form F>
class Reader {
public:
    HWY_INLINE explicit Reader(const PanelLayout& layout) : layout_(layout), table_(table_of<F>(layout)) {}

    /// Before a record is read.
    HWY_INLINE void open(const std::byte* /*record*/) {}

    /// Span `index` of a slice of a record, for the strip from row `row` of its tile.
    HWY_INLINE Span<F> read(const std::byte* record, int row, int slice, int index) const {
        Span<F> span;
        span.scale = read_factor(record, row) * splat(layout_.unit);
        span.min = F.mins ? read_halves(record + layout_.min_factors_at, row) : splat(0);
        if (layout_.slices > 1) {
            const std::byte* small = record + (slice * F.spans() + index) * tile_rows + row;
            const Ints scales = read_bytes<int8_t>(small + layout_.scales_at);
            span.scale *= F.float_scales ? from_e4m3(scales) : hn::ConvertTo(floats, scales);
            if (F.mins) span.min *= hn::ConvertTo(floats, read_bytes<uint8_t>(small + layout_.mins_at));
        }
        const std::byte* lines = record + layout_.planes_at + slice * F.lines() * line_bytes + 4 * row;
        UNROLLED for (int quad = 0; quad < F.quads(); ++quad) span.quads[quad] =
            read_quad(lines, index * F.quads() + quad);
        return span;
    }

private:
    template <class Byte>
    static HWY_INLINE Ints read_bytes(const std::byte* from) {
        return hn::PromoteTo(ints, hn::LoadU(hn::Rebind<Byte, decltype(ints)>(), reinterpret_cast<const Byte*>(from)));
    }

    static HWY_INLINE Floats read_halves(const std::byte* from, int row) {
        return load(reinterpret_cast<const Half*>(from) + row);
    }

    HWY_INLINE Floats read_factor(const std::byte* record, int row) const {
        if (F.float_scales) return splat(1);
        if (!F.table || !layout_.exponents) return read_halves(record, row);
        return hn::BitCast(floats, hn::ShiftLeft<23>(read_bytes<uint8_t>(record + row)));
    }

    /// It takes no detour through a subnormal number, since arithmetic on those is slow.
    static HWY_INLINE Floats from_e4m3(Ints bits) {
        const Floats normal = hn::BitCast(floats, hn::ShiftLeft<20>(bits) + hn::Set(ints, 120 << 23));
        return hn::IfThenElse(normal < splat(0x1p-6F), hn::ConvertTo(floats, bits) * splat(0x1p-9F), normal);
    }

    /// The quad's part in a plane of `Bits`, moved to bit `To` of each byte.
    template <int Bits, int To>
    static HWY_INLINE Bytes read_plane(const std::byte* lines, int quad) {
        const int line = quad % Bits, from = quad - line;
        const Words all = hn::LoadU(words, reinterpret_cast<const uint32_t*>(lines + line * line_bytes));
        const Words moved = from >= To ? hn::ShiftRightSame(all, from - To) : hn::ShiftLeftSame(all, To - from);
        return hn::BitCast(bytes, hn::And(moved, hn::Set(words, (((1U << Bits) - 1) << To) * 0x01010101U)));
    }

    HWY_INLINE Bytes read_quad(const std::byte* lines, int quad) const {
        constexpr int low = F.table ? 4 : low_bits(F.bits);
        const Bytes codes = read_plane<low, 0>(lines, quad);
        if constexpr (F.table) {
            return hn::TableLookupBytes(table_, codes);
        } else if constexpr (F.bits > low) {
            return hn::Or(codes, read_plane<F.bits - low, low>(lines + low * line_bytes, quad));
        } else {
            return F.wide() && !has_vnni ? hn::Xor(codes, hn::Set(bytes, 128)) : codes;
        }
    }

    const PanelLayout& layout_;
    Bytes table_;
};

HWY_INLINE SignedBytes splat_quad(const Slice& slice, int quad) {
    int32_t values = 0;
    std::memcpy(&values, slice.values + 4 * quad, sizeof values);
    return hn::BitCast(signed_bytes, hn::Set(ints, values));
}

/// Has the value computed here. GCC would otherwise put all of a loop's products before its sums, and spill them.
template <class Vector>
HWY_INLINE void settle([[maybe_unused]] Vector& value) {
#if HWY_ARCH_X86
    asm volatile("" : "+v"(value.raw));
#endif
}

/// Adds the products of each lane's four bytes to it. Those of `b` are signed, and on ARM those of `a` too.
template <class Sums, class A, class B>
HWY_INLINE void add_dot_products(Sums& sums, A a, B b) {
#if HWY_ARCH_ARM_A64
    asm(".arch_extension dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sums.raw) : "w"(a.raw), "w"(b.raw));
#elif HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(a.raw), "x"(b.raw));
#else
    sums = hn::SumOfMulQuadAccumulate(ints, a, b, sums);
#endif
}

/// `a` and `b` are two rows of eight signed bytes each. Adds the 2 x 2 dot products, a's first row first.
template <class Sums, class A, class B>
HWY_INLINE void add_matrix_product([[maybe_unused]] Sums& sums, [[maybe_unused]] A a, [[maybe_unused]] B b) {
#if HWY_ARCH_ARM_A64
    asm(".arch_extension i8mm\nsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums.raw) : "w"(a.raw), "w"(b.raw));
#endif
}

/// The product of one span of a strip with one row of activations. It is exact, so the same on every schedule.
template <Form F>
class SpanSum {
public:
    HWY_INLINE SpanSum() {}

    HWY_INLINE void start(const Slice& x, int span) {
        total_ = hn::Set(ints, F.mins ? integer_base : x.corrections[span].start);
        recent_ = hn::Zero(shorts);
    }

    HWY_INLINE void add(int quad, Bytes codes, SignedBytes x) {
        if constexpr (has_vnni || has_dotprod) {
            add_dot_products(total_, codes, x);
        } else {
            if constexpr (F.wide()) {
                // The instruction wants one side unsigned, so the weights' signs move to the activations.
                const SignedBytes weights = hn::BitCast(signed_bytes, codes);
                x = hn::IfNegativeThenNegOrUndefIfZero(weights, x);
                codes = hn::BitCast(bytes, hn::Abs(weights));
            }
            const auto pairs = hn::SatWidenMulPairwiseAdd(shorts, codes, x);
            recent_ = quad % F.short_quads() == 0 ? pairs : recent_ + pairs;
            settle(recent_);
            if ((quad + 1) % F.short_quads() != 0) return;
            total_ += hn::WidenMulPairwiseAdd(ints, recent_, hn::Set(shorts, 1));
            settle(total_);
        }
    }

    /// All quads of span `index`, for two rows of activations: this sum's and `other`'s. Needs `has_i8mm`.
    HWY_INLINE void add_two_rows(SpanSum& other, const Span<F>& span, const Slice& x, const Slice& other_x, int index) {
        const hn::Repartition<int64_t, decltype(floats)> pairs;
        const auto both = [&](Ints a, Ints b) HWY_ATTR {
            return std::array{
                hn::BitCast(ints, hn::InterleaveLower(hn::BitCast(pairs, a), hn::BitCast(pairs, b))),
                hn::BitCast(ints, hn::InterleaveUpper(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)))};
        };
        const auto four_quads = [&](const Slice& slice, int quad) HWY_ATTR {
            return hn::BitCast(ints, hn::LoadU(signed_bytes, slice.values + 4 * (index * F.quads() + quad)));
        };
        std::array<Ints, 2> sums = both(total_, other.total_);
        UNROLLED for (int quad = 0; quad < F.quads(); quad += 2) {
            const Ints rows = both(four_quads(x, quad & ~3), four_quads(other_x, quad & ~3))[quad / 2 % 2];
            const Ints first = hn::BitCast(ints, span.quads[quad]), second = hn::BitCast(ints, span.quads[quad + 1]);
            add_matrix_product(sums[0], rows, hn::InterleaveLower(first, second));
            add_matrix_product(sums[1], rows, hn::InterleaveUpper(ints, first, second));
        }
        sums = both(sums[0], sums[1]);
        total_ = sums[0];
        other.total_ = sums[1];
    }

    HWY_INLINE Floats added_to(Floats sum, const Slice& x, int span, Floats scale, Floats min) const {
        const Floats based = hn::BitCast(floats, total_);
        const Floats product = HWY_NATIVE_FMA ? hn::MulAdd(based, splat(x.scale), splat(x.bias))
                                              : (based - splat(float_base)) * splat(x.scale);
        sum = hn::MulAdd(product, scale, sum);
        return F.mins ? hn::MulAdd(min, splat(x.corrections[span].minus), sum) : sum;
    }

private:
    Ints total_;
    hn::Vec<decltype(shorts)> recent_;
};
