// Panels on Intel's Advanced Matrix Extensions. The tile unit gives a span's integer sums for 16 lines and 16 rows, and
// the vector unit scales them as every other schedule does, so the results have the same bits.

constexpr int amx_lines = 16;

/// With fewer lines, most of a tile would be wasted.
constexpr int least_amx_lines = 8;

/// One slice of the lines that a tile holds.
struct SliceBlock {
    Slice lines[amx_lines];
};

struct alignas(cache_line) SpanProducts {
    int32_t lines[amx_lines][lanes];
};

/// Tile registers are not renamed, so work takes turns among them: 0 to 3 hold sums, 4 and 5 activations, and 6 and 7
/// weights.
class TileUnit {
public:
    static constexpr int turns = 4;

    explicit TileUnit(int span) {
        struct alignas(cache_line) {
            uint8_t palette = 1;
            uint8_t reserved[15]{};
            uint16_t row_bytes[16]{};
            uint8_t rows[16]{};
        } shapes;
        for (int tile = 0; tile < 8; ++tile) {
            shapes.row_bytes[tile] = tile / 2 == 2 ? span : line_bytes;
            shapes.rows[tile] = tile / 2 == 3 ? span / 4 : amx_lines;
        }
        asm volatile("ldtilecfg %0" : : "m"(shapes));
    }

    TileUnit(const TileUnit&) = delete;
    TileUnit& operator=(const TileUnit&) = delete;
    ~TileUnit() { asm volatile("tilerelease"); }

    /// Starts a product, and stores the one of two turns before.
    template <int Turn>
    static HWY_INLINE void multiply(const int8_t* x, const Bytes* quads, SpanProducts& earlier) {
        asm volatile(
            "tileloadd (%[x],%[x_stride]), %%tmm%c[left]\n"
            "tileloadd (%[quads],%[stride]), %%tmm%c[right]\n"
            "tilezero %%tmm%c[sums]\n"
            "tdpbsud %%tmm%c[right], %%tmm%c[left], %%tmm%c[sums]\n"
            "tilestored %%tmm%c[done], (%[earlier],%[stride])"
            :
            : [x] "r"(x), [x_stride] "r"(sizeof(Slice)), [quads] "r"(quads), [stride] "r"(size_t{line_bytes}),
              [earlier] "r"(&earlier), [sums] "i"(Turn), [done] "i"((Turn + 2) % turns), [left] "i"(4 + Turn % 2),
              [right] "i"(6 + Turn % 2)
            : "memory");
    }
};

/// Gives the products of a panel for each block of lines, each strip and each span in turn. It works some spans ahead,
/// since a stored tile takes long to arrive.
template <Form F>
class ProductQueue {
public:
    HWY_INLINE ProductQueue(const Panel<F>& panel, int slices, std::span<const SliceBlock> blocks)
        : panel_(panel), spans_(slices * F.spans()), block_(blocks.data()), last_(&blocks[blocks.size() - slices]) {
        for (int i = 0; i < lead; ++i) start_one();
    }

    HWY_INLINE const SpanProducts& next() {
        start_one();
        return ring_[(started_ - lead - 1) % ring_size];
    }

private:
    static constexpr int lead = 5;
    static constexpr unsigned ring_size = 4;

    /// Past the end, the last block is repeated.
    HWY_INLINE void start_one() {
        const int slice = span_ / F.spans(), index = span_ % F.spans();
        const int8_t* x = block_[slice].lines[0].values + index * F.span;
        const Bytes* quads = panel_.spans[slice][index][strip_].quads;
        SpanProducts& earlier = ring_[(started_ - 2) % ring_size];
        switch (started_++ % TileUnit::turns) {
            case 0: TileUnit::multiply<0>(x, quads, earlier); break;
            case 1: TileUnit::multiply<1>(x, quads, earlier); break;
            case 2: TileUnit::multiply<2>(x, quads, earlier); break;
            default: TileUnit::multiply<3>(x, quads, earlier); break;
        }
        if (++span_ < spans_) return;
        span_ = 0;
        strip_ = (strip_ + 1) % panel_strips;
        if (strip_ == 0 && block_ != last_) block_ += spans_ / F.spans();
    }

    SpanProducts ring_[ring_size];
    const Panel<F>& panel_;
    unsigned spans_;
    const SliceBlock* block_;
    const SliceBlock* last_;
    unsigned span_ = 0;
    unsigned strip_ = 0;
    unsigned started_ = 0;
};

thread_local Scratch blocks_scratch;

/// Passes lines over panels as `VectorPass` does.
template <Form F>
class AmxPass {
public:
    static constexpr int lines_at_once = amx_lines;

    explicit AmxPass(std::span<const Line> lines) : lines_(lines) {}

    /// A tile's rows must be evenly spaced, so the lines are gathered. Past the last, they repeat it.
    void take_slices(int first, int slices) {
        const size_t count = divide_up(lines_.size(), amx_lines) * slices;
        blocks_ = {blocks_scratch.get<SliceBlock>(count), count};
        for (size_t line = 0; line < round_up(lines_.size(), amx_lines); ++line) {
            const Slice* x = static_cast<const Slice*>(lines_[std::min(line, lines_.size() - 1)].x) + first;
            SliceBlock* block = &blocks_[line / amx_lines * slices];
            for (int slice = 0; slice < slices; ++slice) block[slice].lines[line % amx_lines] = x[slice];
        }
    }

    HWY_NOINLINE void multiply(const Panel<F>& panel, int slices, const PanelSource& next, float* sums) const {
        ProductQueue<F> queue(panel, slices, blocks_);
        const int share = round_up(divide_up<int>(next.bytes, blocks_.size()), cache_line);
        for (size_t first = 0; first < blocks_.size(); first += slices, sums += amx_lines * panel_rows) {
            for (int strip = 0; strip < panel_strips; ++strip) {
                float* own = sums + strip * lanes;
                Floats totals[amx_lines];
                UNROLLED for (int line = 0; line < amx_lines; ++line) totals[line] = load(own + line * panel_rows);
                for (int slice = 0; slice < slices; ++slice) {
                    const SliceBlock& x = blocks_[first + slice];
                    const auto fetched = static_cast<int>(first + slice) * share;
                    if (fetched < next.bytes) prefetch(next.records[strip], fetched, share);
                    UNROLLED for (int index = 0; index < F.spans(); ++index)
                        add_products(queue.next(), x, index, panel.spans[slice][index][strip], totals);
                }
                UNROLLED for (int line = 0; line < amx_lines; ++line) store(totals[line], own + line * panel_rows);
            }
        }
    }

private:
    static HWY_INLINE void add_products(const SpanProducts& products, const SliceBlock& x, int index,
                                        const Span<F>& span, Floats (&totals)[amx_lines]) {
        const Floats scale = span.scale, min = span.min;
        UNROLLED for (int line = 0; line < amx_lines; ++line) {
            SpanSum<F> sum;
            sum.start(x.lines[line], index);
            sum.add_all(hn::Load(ints, products.lines[line]));
            totals[line] = sum.added_to(totals[line], x.lines[line], index, scale, min);
        }
    }

    TileUnit unit_{F.span};
    std::span<const Line> lines_;
    std::span<SliceBlock> blocks_;
};

void multiply_codes_with_amx(const MatmulJob& product) {
    (product.lines.size() >= least_amx_lines ? multiply_codes<AmxPass> : multiply_codes<VectorPass>)(product);
}

constexpr Simd amx_table = [] {
    Simd changed = table;
    changed.multiply_codes = multiply_codes_with_amx;
    return changed;
}();
