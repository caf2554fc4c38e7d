// Products with quantised weights. One line streams them; more lines share weights that were expanded to bytes.

constexpr int tile_strips = tile_rows / lanes;

/// How far ahead of the arithmetic the weights are asked for. The processor's own prefetcher stops at each 4 KiB.
constexpr int stream_ahead = 4096;

template <Form F>
HWY_NOINLINE void stream(const Product& product) {
    const Layout layout = *product.layout;
    const Reader<F> reader(layout);
    const Line line = product.lines[0];
    const std::byte* record = product.matrix + layout.bytes(product.first_row);
    for (int row = 0; row < product.rows; row += tile_rows) {
        Floats sums[tile_strips];
        for (Floats& sum : sums) sum = splat(0);
        const auto* x = static_cast<const Slice*>(line.x);
        for (const Slice* end = x + layout.columns / slice_columns; x < end; x += layout.slices) {
            for (int strip = 0; strip < tile_strips; ++strip) {
                Floats sum = sums[strip];
                reader.walk(record, strip * lanes, [&](int slice, int index, const Span<F>& span) HWY_ATTR {
                    constexpr int lines = divide_up(F.bits + 1, F.spans() * tile_strips);
                    prefetch(record,
                             stream_ahead + ((strip * layout.slices + slice) * F.spans() + index) * lines * line_bytes,
                             lines * line_bytes);
                    SpanSum<F> product;
                    product.start(x[slice], index);
#pragma GCC unroll 8
                    for (int quad = 0; quad < F.quads(); ++quad) {
                        product.add(quad, span.quads[quad], splat_quad(x[slice], index * F.quads() + quad));
                    }
                    sum = product.added_to(sum, x[slice], index, span.scale, span.min);
                });
                sums[strip] = sum;
            }
            record += layout.record_bytes;
        }
        for (int strip = 0, done = row; strip < tile_strips && done < product.rows; ++strip, done += lanes) {
            store(sums[strip], line.y + product.first_row + done, product.rows - done);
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
    Span<F> spans[panel_slices][F.spans()][panel_strips];
};

/// Adds to `sums`, which is [Lines][panel_rows]. Past `last`, lines repeat it.
template <Form F, int Lines>
HWY_NOINLINE void multiply_panel(const Panel<F>& panel, int first_slice, int slices, const Line* lines,
                                 const Line* last, float* sums) {
    const Slice* x[Lines];
    Floats totals[Lines][panel_strips];
#pragma GCC unroll 8
    for (int line = 0; line < Lines; ++line) {
        x[line] = static_cast<const Slice*>(lines[std::min<ptrdiff_t>(line, last - lines)].x) + first_slice;
#pragma GCC unroll 2
        for (int strip = 0; strip < panel_strips; ++strip) {
            totals[line][strip] = load(sums + line * panel_rows + strip * lanes);
        }
    }
    for (int slice = 0; slice < slices; ++slice) {
#pragma GCC unroll 2
        for (int index = 0; index < F.spans(); ++index) {
            const Span<F>* spans = panel.spans[slice][index];
            SpanSum<F> products[Lines][panel_strips];
#pragma GCC unroll 16
            for (int i = 0; i < Lines * panel_strips; ++i) {
                products[i / panel_strips][i % panel_strips].start(x[i / panel_strips][slice], index);
            }
#pragma GCC unroll 8
            for (int quad = 0; quad < F.quads(); ++quad) {
#pragma GCC unroll 16
                for (int i = 0; i < Lines * panel_strips; ++i) {
                    const int line = i / panel_strips, strip = i % panel_strips;
                    products[line][strip].add(quad, spans[strip].quads[quad],
                                              splat_quad(x[line][slice], index * F.quads() + quad));
                }
            }
#pragma GCC unroll 16
            for (int i = 0; i < Lines * panel_strips; ++i) {
                const int line = i / panel_strips, strip = i % panel_strips;
                totals[line][strip] = products[line][strip].added_to(totals[line][strip], x[line][slice], index,
                                                                     spans[strip].scale, spans[strip].min);
            }
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Lines * panel_strips; ++i) store(totals[i / panel_strips][i % panel_strips], sums + i * lanes);
}

/// Where a panel's weights lie. Rows past the product's end repeat its last tile.
struct PanelSource {
    PanelSource(const Product& product, int row, int first_slice) {
        const Layout& layout = *product.layout;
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
HWY_NOINLINE void expand(const Layout& layout, const PanelSource& source, int row, Panel<Expanded>& panel) {
    const Reader<F> reader(layout);
    for (int strip = 0; strip < panel_strips; ++strip) {
        const std::byte* record = source.records[strip];
        for (int first = 0; first < source.slices; first += layout.slices, record += layout.record_bytes) {
            reader.walk(record, (row + strip * lanes) % tile_rows,
                        [&](int slice, int index, const Span<F>& span) HWY_ATTR {
                            Span<Expanded>& target = panel.spans[first + slice][index][strip];
#pragma GCC unroll 8
                            for (int quad = 0; quad < F.quads(); ++quad) target.quads[quad] = span.quads[quad];
                            target.scale = span.scale;
                            target.min = span.min;
                        });
        }
    }
}

/// Passes all lines over a panel, and meanwhile fetches the next one's weights a little at a time.
template <Form F>
void pass_lines(const Panel<F>& panel, int first_slice, int slices, std::span<const Line> lines,
                const PanelSource& next, float* sums) {
    const int count = static_cast<int>(lines.size());
    const int share = round_up(divide_up(next.bytes, divide_up(count, panel_lines)), cache_line);
    for (int line = 0, fetched = 0; line < count; fetched += share) {
        for (int strip = 0; strip < panel_strips && fetched < next.bytes; strip += tile_strips) {
            prefetch(next.records[strip], fetched, share);
        }
        const bool full = count - line >= panel_lines - 1;
        (full ? multiply_panel<F, panel_lines> : multiply_panel<F, 2>)(panel, first_slice, slices, &lines[line],
                                                                       &lines.back(), sums + line * panel_rows);
        line += full ? panel_lines : 2;
    }
}

/// The sums are kept apart from the result, whose rows, often a power of two apart, would share a few cache sets.
thread_local Scratch sums_scratch;

template <Form F>
void multiply_panels(const Product& product, void (*expand)(const Layout&, const PanelSource&, int, Panel<F>&)) {
    const size_t lines = product.lines.size() + 1;
    const size_t size = round_up(product.rows, panel_rows) * lines;
    auto* sums = sums_scratch.get<float>(size);
    std::memset(sums, 0, size * sizeof(float));
    const int all_slices = product.layout->columns / slice_columns;
    Panel<F> panel;
    for (int first = 0; first < all_slices; first += panel_slices) {
        for (int row = 0; row < product.rows; row += panel_rows) {
            const PanelSource source(product, row, first);
            const PanelSource next = row + panel_rows < product.rows ? PanelSource(product, row + panel_rows, first)
                                                                     : PanelSource(product, 0, first + source.slices);
            expand(*product.layout, source, row, panel);
            pass_lines<F>(panel, first, source.slices, product.lines, next, sums + row * lines);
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
bool multiply_as(const Product& product) {
    if (form_of(*product.layout) != F) return false;
    if (product.lines.size() == 1) {
        stream<F>(product);
    } else {
        constexpr Form expanded = F.expanded();
        multiply_panels<expanded>(product, expand<F, expanded>);
    }
    return true;
}

template <Form... Forms>
void multiply_as_one_of(const Product& product) {
    if (!(multiply_as<Forms>(product) || ...)) fail("the CPU has no product for ", info(product.layout->type).name);
}

void multiply_codes(const Product& product) {
    multiply_as_one_of<Form{2, 16, true}, Form{3, 16}, Form{4, 32}, Form{4, 32, true}, Form{4, 32, false, true},
                       Form{5, 32}, Form{5, 32, true}, Form{6, 16}, Form{8, 32}>(product);
}
