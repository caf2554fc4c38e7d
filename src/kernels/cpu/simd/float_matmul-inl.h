// Matmuls with F32, F16 and BF16 weights, in the file's layout and in f32 throughout.

constexpr hn::FixedTag<float, 4> four_floats;
using Four = hn::Vec<decltype(four_floats)>;

template <class Tag>
HWY_INLINE Four fold(Tag, hn::Vec<Tag> v) {
    if constexpr (hn::MaxLanes(Tag()) == 4) {
        return v;
    } else {
        const hn::Half<Tag> half;
        return fold(half, hn::LowerHalf(half, v) + hn::UpperHalf(half, v));
    }
}

/// The sums of the lanes of four vectors, at half the cost of four reductions.
HWY_INLINE Four sum_each(const Floats (&v)[4]) {
    const hn::Repartition<uint64_t, decltype(floats)> pairs;
    const auto ab =
        hn::BitCast(pairs, hn::InterleaveLower(floats, v[0], v[1]) + hn::InterleaveUpper(floats, v[0], v[1]));
    const auto cd =
        hn::BitCast(pairs, hn::InterleaveLower(floats, v[2], v[3]) + hn::InterleaveUpper(floats, v[2], v[3]));
    return fold(floats, hn::BitCast(floats, hn::InterleaveLower(pairs, ab, cd)) +
                            hn::BitCast(floats, hn::InterleaveUpper(pairs, ab, cd)));
}

/// Four places that are prefetched beside a loop over columns. In bytes, they start `ahead` of its first row, lie `gap`
/// apart, and move on by `pace` for each column.
struct Streams {
    ptrdiff_t ahead;
    ptrdiff_t gap;
    ptrdiff_t pace;
};

/// The loop's own rows, so many bytes ahead.
template <class Element>
constexpr Streams along_rows(int64_t stride, ptrdiff_t ahead) {
    return {ahead, stride * ptrdiff_t{sizeof(Element)}, sizeof(Element)};
}

/// The dot products of four rows with each of `Lines`. Past `row_count`, rows repeat the last.
template <int Lines, class Element>
HWY_INLINE void dot_four(const Element* first, int64_t stride, int row_count, const float* const* x, int count,
                         const Streams streams, Four* results) {
    const Element* rows[4];
    Floats sums[Lines][4];
    UNROLLED for (int row = 0; row < 4; ++row) rows[row] = first + std::min(row, row_count - 1) * stride;
    UNROLLED for (int i = 0; i < Lines * 4; ++i) sums[i / 4][i % 4] = splat(0);
    each(count, [&](int column, auto n) HWY_ATTR __attribute__((always_inline)) {
        UNROLLED for (int i = 0; i < Lines * 4; ++i) {
            if (i < 4) prefetch<Cache::First>(first, streams.ahead + i * streams.gap + column * streams.pace, 1);
            // The fewer operands stay in registers: the four rows, or else the lines. AVX2 has none to spare.
            const int line = Lines > 4 ? i / 4 : i % Lines, row = Lines > 4 ? i % 4 : i / Lines;
            sums[line][row] = hn::MulAdd(load(rows[row] + column, n), load(x[line] + column, n), sums[line][row]);
        }
    });
    UNROLLED for (int line = 0; line < Lines; ++line) results[line] = sum_each(sums[line]);
}

/// The lines of one pass over the weights.
constexpr int float_lines = many_registers ? 6 : 3;

/// That many lines of this width stay in the first-level cache.
constexpr int float_columns = 1024;

/// Adds the products over some columns to some rows of the results, or stores them for the first columns.
template <int Lines, class Element>
HWY_NOINLINE void multiply_block(const MatmulJob& product, std::span<const Line> lines, int first_row, int end_row,
                                 int column, const Streams streams) {
    const int64_t stride = product.layout->columns;
    const int count = std::min<int>(float_columns, stride - column);
    const int used = std::min<int>(Lines, lines.size());
    const float* x[Lines];
    for (int line = 0; line < Lines; ++line) {
        x[line] = static_cast<const float*>(lines[std::min(line, used - 1)].x) + column;
    }
    for (int row = first_row; row < end_row; row += 4) {
        Four results[Lines];
        const int rows = std::min(4, end_row - row);
        dot_four<Lines>(reinterpret_cast<const Element*>(product.matrix) + row * stride + column, stride, rows, x,
                        count, streams, results);
        UNROLLED for (int line = 0; line < Lines; ++line) {
            if (line == used) break;
            float* y = lines[line].y + row;
            const Four sum = column == 0 ? results[line] : results[line] + hn::LoadN(four_floats, y, rows);
            hn::StoreN(sum, four_floats, y, rows);
        }
    }
}

/// The next four rows as one stream, of which each pass over a block fetches its share.
template <class Element>
Streams in_one_stream(int64_t stride, int column, int pass, int passes) {
    constexpr ptrdiff_t size = sizeof(Element);
    const int64_t due = column + pass * std::min<int64_t>(float_columns, stride - column) / passes;
    constexpr ptrdiff_t least_ahead = 2048;  // bytes, which are many rows of a LoRA
    return {std::max<ptrdiff_t>(4 * stride * size, least_ahead) + (4 * due - column) * size, lanes * size,
            divide_up(4 * size, passes)};
}

template <class Element>
void multiply_elements(const MatmulJob& product) {
    const int columns = product.layout->columns, lines = static_cast<int>(product.lines.size());
    const int passes = divide_up(lines, float_lines);
    // While memory is the limit, the weights are read in the order in which they lie. Measured on Zen 5.
    const bool in_order = passes <= (std::is_same_v<Element, float> ? 6 : 1);
    const bool one_stream = in_order && weight_streams() == 1;
    // One call reads short rows in that order by itself. A LoRA's are so short that a call for each four would show.
    const bool one_call = columns <= float_columns && (lines == 1 || (lines > 2 && passes == 1));
    const int rows = in_order && !one_call ? 4 : product.rows;
    const int end = product.first_row + product.rows;
    for (int row = product.first_row; row < end; row += rows) {
        for (int column = 0; column < columns; column += float_columns) {
            for (int line = 0; line < lines;) {
                const Streams streams = one_stream ? in_one_stream<Element>(columns, column, line / float_lines, passes)
                                                   : along_rows<Element>(columns, 4 * product.layout->row_bytes);
                const bool full = lines - line > 2;
                const auto multiply = full ? multiply_block<float_lines, Element> : multiply_block<1, Element>;
                multiply(product, product.lines.subspan(line), row, std::min(row + rows, end), column, streams);
                line += full ? float_lines : 1;
            }
        }
    }
}

void multiply_floats(const MatmulJob& product) {
    switch (product.layout->type) {
        case Type::F32: return multiply_elements<float>(product);
        case Type::F16: return multiply_elements<Half>(product);
        case Type::BF16: return multiply_elements<hwy::bfloat16_t>(product);
        default: fail("the CPU has no product for ", info(product.layout->type).name);
    }
}
