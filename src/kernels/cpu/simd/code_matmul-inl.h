// Matmuls with quantised weights. A few lines stream them; more lines share weights that were expanded to bytes.

constexpr int tile_strips = tile_rows / lanes;

/// The bytes by which weights are fetched ahead of the arithmetic, in all streams together.
constexpr int bytes_ahead = 8192;

template <Form F>
using ReaderFor = std::conditional_t<F.grid_width == 0, Reader<F>, GridReader<F>>;

/// `sum` plus the product of span `index` with a slice of activations.
template <Form F>
HWY_INLINE Floats plus_product(Floats sum, const Span<F>& span, int index, const Slice& x) {
    SpanSum<F> product;
    product.start(x, index);
    UNROLLED for (int quad = 0; quad < F.quads(); ++quad) {
        product.add(quad, span.quads[quad], splat_quad(x, index * F.quads() + quad));
    }
    return product.added_to(sum, x, index, span.scale, span.min);
}

/// Adds one slice of one tile to `sums`, which is [lines][tile_rows].
template <Form F>
HWY_INLINE void add_slice(const ReaderFor<F>& reader, const std::byte* record, int slice, std::span<const Line> lines,
                          int x_slice, float* sums) {
    for (int row = 0; row < tile_rows; row += lanes) {
        UNROLLED for (int index = 0; index < F.spans(); ++index) {
            const Span<F> span = reader.read(record, row, slice, index);
            float* sum = sums + row;
            for (const Line& line : lines) {
                const Slice& x = static_cast<const Slice*>(line.x)[x_slice];
                store(plus_product(load(sum), span, index, x), sum);
                sum += tile_rows;
            }
        }
    }
}

/// Each part is a stream of weights, and it takes a tile of each at a time. None has more rows than the first.
/// With a grid there is only one.
template <Form F>
HWY_NOINLINE void stream(std::span<const MatmulJob> parts) {
    const PanelLayout layout = *parts.front().layout;
    ReaderFor<F> reader(layout);
    const int slice_bytes = layout.record_bytes / layout.slices;
    for (int done = 0; done < parts.front().rows; done += tile_rows) {
        while (parts.back().rows <= done) parts = parts.first(parts.size() - 1);
        const int streams = static_cast<int>(parts.size());
        const int ahead = bytes_ahead / streams;
        HWY_ALIGN float sums[most_weight_streams][few_lines * tile_rows];
        const std::byte* records[most_weight_streams];
        for (int i = 0; i < streams; ++i) {
            std::fill_n(sums[i], parts[i].lines.size() * tile_rows, 0.0F);
            records[i] = parts[i].matrix + layout.bytes(parts[i].first_row + done);
        }
        for (int first = 0; first < layout.columns / slice_columns; first += layout.slices) {
            reader.open(records[0]);
            for (int slice = 0; slice < layout.slices; ++slice) {
                for (int i = 0; i < streams; ++i) {
                    prefetch<Cache::First>(records[i], ahead + slice * slice_bytes, (F.lines() + 1) * line_bytes);
                    add_slice<F>(reader, records[i], slice, parts[i].lines, first + slice, sums[i]);
                }
            }
            for (int i = 0; i < streams; ++i) records[i] += layout.record_bytes;
        }
        for (int i = 0; i < streams; ++i) {
            for (size_t line = 0; line < parts[i].lines.size(); ++line) {
                std::copy_n(sums[i] + line * tile_rows, std::min(tile_rows, parts[i].rows - done),
                            parts[i].lines[line].y + parts[i].first_row + done);
            }
        }
    }
}

/// Cuts the rows so that there are about `weight_streams` parts in all.
template <Form F>
void stream_in_parts(std::span<const MatmulJob> products) {
    const int all_rows = products.front().rows;
    const int rows = round_up(divide_up<int>(all_rows, weight_streams() / products.size()), tile_rows);
    std::array<MatmulJob, most_weight_streams> parts;
    size_t count = 0;
    for (int row = 0; row < all_rows; row += rows) {
        for (MatmulJob part : products) {
            part.first_row += row;
            part.rows = std::min(rows, all_rows - row);
            parts[count++] = part;
        }
    }
    stream<F>(std::span(parts).first(count));
}

/// Adds one span of a strip. A grid's points are multiplied as they are looked up, to spare registers.
template <Form F>
HWY_INLINE Floats add_span(const ReaderFor<F>& reader, const std::byte* record, int row, int slice, int index,
                           const Slice& x, Floats sum) {
    if constexpr (F.grid_width > 0) {
        SpanSum<F> product;
        product.start(x, index);
        UNROLLED for (int quad = 0; quad < F.quads(); quad += 2) {
            const int place = index * F.quads() + quad;
            const std::array<Bytes, 2> pair = reader.read_pair(record, row, slice, place / 2);
            product.add(quad, pair[0], splat_quad(x, place));
            product.add(quad + 1, pair[1], splat_quad(x, place + 1));
        }
        return product.added_to(sum, x, index, reader.scale(record, row, slice, index), splat(0));
    } else {
        return plus_product(sum, reader.read(record, row, slice, index), index, x);
    }
}

/// One line, by one tile at a time, with its sums in registers.
template <Form F>
HWY_NOINLINE void stream_one(const MatmulJob& product) {
    const PanelLayout layout = *product.layout;
    ReaderFor<F> reader(layout);
    const Line line = product.lines.front();
    const std::byte* record = product.matrix + layout.bytes(product.first_row);
    const int slice_bytes = layout.record_bytes / layout.slices;
    for (int first_row = 0; first_row < product.rows; first_row += tile_rows) {
        Floats sums[tile_strips];
        UNROLLED for (Floats& sum : sums) sum = splat(0);
        const auto* x = static_cast<const Slice*>(line.x);
        for (int column = 0; column < layout.columns; column += layout.slices * slice_columns) {
            reader.open(record);
            for (int slice = 0; slice < layout.slices; ++slice, ++x) {
                prefetch<Cache::First>(record, bytes_ahead + slice * slice_bytes, (F.lines() + 1) * line_bytes);
                UNROLLED for (int i = 0; i < tile_strips * F.spans(); ++i) {
                    const int strip = i / F.spans();
                    sums[strip] = add_span<F>(reader, record, strip * lanes, slice, i % F.spans(), *x, sums[strip]);
                }
            }
            record += layout.record_bytes;
        }
        UNROLLED for (int strip = 0; strip < tile_strips; ++strip) {
            const int row = first_row + strip * lanes;
            if (row < product.rows) store(sums[strip], line.y + product.first_row + row, product.rows - row);
        }
    }
}

constexpr int panel_strips = 2;
constexpr int panel_rows = panel_strips * lanes;
constexpr int panel_slices = 256 / std::max(lanes, 8);
constexpr int panel_lines = many_registers ? 6 : 4;

/// Expanded weights, few enough to stay in the first-level cache while all lines pass.
template <Form F>
struct Panel {
    HWY_INLINE Panel() {}

    Span<F> spans[panel_slices][F.spans()][panel_strips];
};

/// Brings the next panel's weights into the second-level cache, evenly over the steps of this one's loops. A burst of
/// prefetches would stall the arithmetic until most of them had come. A loop works on a copy, which stays in registers.
class Prefetcher {
public:
    Prefetcher(const std::byte* const (&records)[panel_strips], int bytes, int steps)
        : first_(records[0]), last_(records[panel_strips - 1]), step_(divide_up(bytes, steps)) {}

    HWY_INLINE void step() {
        const ptrdiff_t end = done_ + step_;
#pragma GCC unroll 1
        do {
            prefetch(first_, done_, 1);
            if (panel_rows > tile_rows) prefetch(last_, done_, 1);
            done_ += cache_line;
        } while (done_ < end);
        done_ = end;
    }

private:
    const std::byte* first_;
    const std::byte* last_;
    ptrdiff_t step_;
    ptrdiff_t done_ = 0;
};

/// Adds to `sums`, which is [Lines][panel_rows]. Past `last`, lines repeat it.
template <Form F, int Lines>
HWY_NOINLINE void multiply_panel(const Panel<F>& panel, int first_slice, int slices, const Line* lines,
                                 const Line* last, Prefetcher& prefetcher, float* sums) {
    Prefetcher ahead = prefetcher;
    const Slice* x[Lines];
    Floats totals[Lines][panel_strips];
    UNROLLED for (int line = 0; line < Lines; ++line) {
        x[line] = static_cast<const Slice*>(lines[std::min<ptrdiff_t>(line, last - lines)].x) + first_slice;
        UNROLLED for (int strip = 0; strip < panel_strips; ++strip) {
            totals[line][strip] = load(sums + line * panel_rows + strip * lanes);
        }
    }
    const ptrdiff_t to_next_lines = static_cast<const std::byte*>(lines[std::min<ptrdiff_t>(Lines, last - lines)].x) -
                                    static_cast<const std::byte*>(lines[0].x);
    for (int slice = 0; slice < slices; ++slice) {
        UNROLLED for (int line = 0; line < Lines; ++line) prefetch<Cache::First>(x[line] + slice, to_next_lines, 1);
        ahead.step();
        UNROLLED for (int index = 0; index < F.spans(); ++index) {
            const Span<F>* spans = panel.spans[slice][index];
            SpanSum<F> products[Lines][panel_strips];
            UNROLLED for (int i = 0; i < Lines * panel_strips; ++i) {
                products[i / panel_strips][i % panel_strips].start(x[i / panel_strips][slice], index);
            }
            if constexpr (has_i8mm) {
                UNROLLED for (int i = 0; i < Lines / 2 * panel_strips; ++i) {
                    const int line = i / panel_strips * 2, strip = i % panel_strips;
                    products[line][strip].add_two_rows(products[line + 1][strip], spans[strip], x[line][slice],
                                                       x[line + 1][slice], index);
                }
            } else {
                UNROLLED for (int quad = 0; quad < F.quads(); ++quad) {
                    UNROLLED for (int i = 0; i < Lines * panel_strips; ++i) {
                        const int line = i / panel_strips, strip = i % panel_strips;
                        products[line][strip].add(quad, spans[strip].quads[quad],
                                                  splat_quad(x[line][slice], index * F.quads() + quad));
                    }
                }
            }
            UNROLLED for (int i = 0; i < Lines * panel_strips; ++i) {
                const int line = i / panel_strips, strip = i % panel_strips;
                totals[line][strip] = products[line][strip].added_to(totals[line][strip], x[line][slice], index,
                                                                     spans[strip].scale, spans[strip].min);
            }
        }
    }
    UNROLLED for (int i = 0; i < Lines * panel_strips; ++i)
        store(totals[i / panel_strips][i % panel_strips], sums + i * lanes);
    prefetcher = ahead;
}

/// Where a panel's weights lie. Rows past the matmul's end repeat its last tile.
struct PanelSource {
    PanelSource(const MatmulJob& product, int row, int first_slice) {
        const PanelLayout& layout = *product.layout;
        slices = std::min(panel_slices, layout.columns / slice_columns - first_slice);
        bytes = slices / layout.slices * layout.record_bytes;
        for (int strip = 0; strip < panel_strips; ++strip) {
            const int tile = (product.first_row + std::min(row + strip * lanes, product.rows - 1)) / tile_rows;
            records[strip] = product.matrix + tile * layout.tile_bytes +
                             static_cast<size_t>(first_slice / layout.slices) * layout.record_bytes;
        }
    }

    const std::byte* records[panel_strips];
    int slices;
    int bytes;  ///< of each tile
};

template <Form F, Form Expanded>
HWY_NOINLINE void expand(const PanelLayout& shared, const PanelSource& source, int row, Prefetcher& prefetcher,
                         Panel<Expanded>& panel) {
    Prefetcher ahead = prefetcher;
    const PanelLayout layout = shared;
    ReaderFor<F> reader(layout);
    for (int strip = 0; strip < panel_strips; ++strip) {
        const std::byte* record = source.records[strip];
        for (int first = 0; first < source.slices; first += layout.slices, record += layout.record_bytes) {
            reader.open(record);
            for (int slice = 0; slice < layout.slices; ++slice) {
                ahead.step();
                UNROLLED for (int index = 0; index < F.spans(); ++index) {
                    const Span<F> span = reader.read(record, (row + strip * lanes) % tile_rows, slice, index);
                    Span<Expanded>& target = panel.spans[first + slice][index][strip];
                    UNROLLED for (int quad = 0; quad < F.quads(); ++quad) target.quads[quad] = span.quads[quad];
                    target.scale = span.scale;
                    target.min = span.min;
                }
            }
        }
    }
    prefetcher = ahead;
}

template <Form F>
void pass_lines(const Panel<F>& panel, int first_slice, int slices, std::span<const Line> lines, Prefetcher& ahead,
                float* sums) {
    const int count = static_cast<int>(lines.size());
    for (int line = 0; line < count;) {
        const bool full = count - line >= panel_lines - 1;
        (full ? multiply_panel<F, panel_lines> : multiply_panel<F, 2>)(panel, first_slice, slices, &lines[line],
                                                                       &lines.back(), ahead, sums + line * panel_rows);
        line += full ? panel_lines : 2;
    }
}

/// The sums are kept apart from the result, whose rows, often a power of two apart, would share a few cache sets.
thread_local Scratch sums_scratch;

template <Form F>
void multiply_panels(const MatmulJob& product,
                     void (*expand)(const PanelLayout&, const PanelSource&, int, Prefetcher&, Panel<F>&)) {
    const size_t lines = product.lines.size() + 1;
    const size_t size = round_up(product.rows, panel_rows) * lines;
    auto* sums = sums_scratch.get<float>(size);
    std::memset(sums, 0, size * sizeof(float));
    const int all_slices = product.layout->columns / slice_columns;
    // Each slice takes a step for each strip that is expanded, and for each group of lines.
    const int steps = panel_strips + divide_up<int>(product.lines.size(), panel_lines);
    Panel<F> panel;
    for (int first = 0; first < all_slices; first += panel_slices) {
        for (int row = 0; row < product.rows; row += panel_rows) {
            const PanelSource source(product, row, first);
            const PanelSource next = row + panel_rows < product.rows ? PanelSource(product, row + panel_rows, first)
                                                                     : PanelSource(product, 0, first + source.slices);
            Prefetcher ahead(next.records, next.bytes, steps * source.slices);
            expand(*product.layout, source, row, ahead, panel);
            pass_lines<F>(panel, first, source.slices, product.lines, ahead, sums + row * lines);
        }
    }
    for (const Line& line : product.lines) {
        for (int row = 0; row < product.rows; row += lanes) {
            const float* from = sums + row / panel_rows * panel_rows * lines + row % panel_rows;
            store(load(from), line.y + product.first_row + row, product.rows - row);
        }
        sums += panel_rows;
    }
}

template <Form F>
bool multiply_as(const Form& form, std::span<const MatmulJob> products) {
    if (form != F) return false;
    std::array<MatmulJob, most_weight_streams> streamed;
    size_t count = 0;
    for (const MatmulJob& product : products) {
        // A grid waits for arithmetic rather than memory, and gains nothing from several streams.
        if (product.lines.size() == 1 && (F.grid_width > 0 || weight_streams() == 1)) {
            stream_one<F>(product);
        } else if (product.lines.size() > few_lines) {
            constexpr Form expanded = F.expanded();
            multiply_panels<expanded>(product, expand<F, expanded>);
        } else if (F.grid_width > 0) {
            stream<F>({&product, 1});
        } else {
            streamed[count++] = product;
        }
    }
    if constexpr (F.grid_width == 0) {
        if (count > 0) stream_in_parts<F>(std::span(streamed).first(count));
    }
    return true;
}

template <Form... Forms>
void multiply_as_one_of(std::span<const MatmulJob> products) {
    const PanelLayout& layout = *products.front().layout;
    const Form form = form_of(layout);
    if (!(multiply_as<Forms>(form, products) || ...)) fail("the CPU has no product for ", info(layout.type).name);
}

void multiply_codes(std::span<const MatmulJob> products) {
    constexpr Form iq4{.bits = 8, .span = 32, .table = true};
    constexpr Form mxfp4{.bits = 5, .span = 32, .table = true};
    constexpr Form nvfp4{.bits = 5, .span = 16, .table = true, .float_scales = true};
    constexpr Form iq1_s{.bits = 5, .span = 32, .table = true, .grid_width = 8, .high_bits = 4};
    constexpr Form iq1_m{.bits = 5, .span = 16, .table = true, .grid_width = 8, .high_bits = 4};
    constexpr Form iq2_xxs{.bits = 7, .span = 32, .table = true, .grid_width = 8, .signs = true};
    constexpr Form iq2_xs{.bits = 7, .span = 16, .table = true, .grid_width = 8, .high_bits = 1, .signs = true};
    constexpr Form iq2_s{.bits = 7, .span = 16, .table = true, .grid_width = 8, .high_bits = 2, .signs = true};
    constexpr Form iq3_xxs{.bits = 7, .span = 32, .table = true, .grid_width = 4, .signs = true};
    constexpr Form iq3_s{.bits = 5, .span = 32, .table = true, .grid_width = 4, .high_bits = 1, .signs = true};
    multiply_as_one_of<Form{2, 16, true}, Form{3, 16}, Form{4, 32}, Form{4, 32, true}, Form{5, 32}, Form{5, 32, true},
                       Form{6, 16}, Form{8, 32}, iq4, mxfp4, nvfp4, iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs,
                       iq3_s>(products);
}
