// Attention, a page of the cache at a time, with a running softmax in each segment, and the segments merged in order.
// Both schedules do the same arithmetic in the same order, so a row's bits do not depend on the rows beside it.

using graph::page_size;

thread_local Scratch attention_scratch;

/// A matrix of which single elements are read.
struct Scalars {
    const float* data;
    int row_step;
    int column_step;
};

/// c[Rows][Vectors] += a[Rows][depth] b[depth][Vectors], of which `count` lanes of each vector of b are read.
template <int Rows, int Vectors, class Element, class Count = Whole>
HWY_NOINLINE void add_gemm(Scalars a, const Element* b, int64_t b_stride, int depth, float* c, int c_stride,
                           Count count = {}) {
    Floats sums[Rows * Vectors];
    UNROLLED for (int i = 0; i < Rows * Vectors; ++i) sums[i] =
        load(c + i / Vectors * c_stride + i % Vectors * lanes, count);
    for (int k = 0; k < depth; ++k, a.data += a.column_step, b += b_stride) {
        UNROLLED for (int i = 0; i < Rows * Vectors; ++i) {
            const Floats scalar = splat(a.data[static_cast<ptrdiff_t>(i / Vectors) * a.row_step]);
            sums[i] = hn::MulAdd(scalar, load(b + i % Vectors * lanes, count), sums[i]);
        }
    }
    UNROLLED for (int i = 0; i < Rows * Vectors; ++i)
        store(sums[i], c + i / Vectors * c_stride + i % Vectors * lanes, count);
}

HWY_INLINE Floats score_of(const graph::Attention& op, Floats product) {
    const Floats score = product * splat(op.scale);
    return op.softcap > 0 ? softcap(score, op.softcap) : score;
}

/// Turns a block's codes into halves.
template <int Bits>
HWY_INLINE void dequantize_block(const uint32_t* codes, float scale, Half* halves) {
    constexpr int per_word = 32 / Bits;
    const hn::Rebind<Half, decltype(floats)> narrow_halves;
    UNROLLED for (int first = 0; first < quant::CacheLayout::block; first += lanes) {
        const Words column = hn::Iota(words, first % per_word);
        const Words place = hn::And(column, hn::Set(words, per_word - 1));
        const Words shift =
            hn::ShiftRight<1>(place) * hn::Set(words, Bits) + hn::ShiftLeft<4>(hn::And(place, hn::Set(words, 1)));
        const Words loaded = hn::LoadN(words, codes + first / per_word, std::max(1, lanes / per_word));
        const Words spread =
            hn::TableLookupLanes(loaded, hn::IndicesFromVec(words, hn::ShiftRight<Bits == 8 ? 2 : 3>(column)));
        const Ints code = hn::BitCast(ints, hn::And(spread >> shift, hn::Set(words, (1 << Bits) - 1)));
        const Floats value = hn::ConvertTo(floats, code - hn::Set(ints, 1 << (Bits - 1))) * splat(scale);
        hn::StoreU(hn::DemoteTo(narrow_halves, value), narrow_halves, halves + first);
    }
}

/// Some KV slots of the keys or the values, as halves: where they lie, or dequantised into scratch space.
class CacheRows {
public:
    /// Of the heads from `first_head` to before `end_head`.
    CacheRows(const quant::CacheLayout& layout, const uint16_t* first, int64_t stride, int count, int first_head,
              int end_head, Scratch& scratch)
        : stride(layout.quantized() ? int64_t{layout.heads} * layout.padded() : stride), head_size_(layout.padded()) {
        if (!layout.quantized()) {
            data_ = reinterpret_cast<const Half*>(first) + layout.skipped;
            return;
        }
        Half* halves = scratch.get<Half>(page_size * this->stride);
        data_ = halves + layout.skipped;
        const int block_words = layout.bits();
        for (int kv_slot = 0; kv_slot < count; ++kv_slot, first += stride, halves += this->stride) {
            for (int head = first_head; head < end_head; ++head) {
                const auto* codes = reinterpret_cast<const uint32_t*>(first) + head * layout.head_words();
                const auto* scales =
                    reinterpret_cast<const Half*>(first) + 2 * (layout.first_scale() + head * layout.scale_words());
                prefetch(codes, 8 * stride, 4 * layout.head_words());
                for (int block = 0; block < head_size_ / layout.block; ++block, codes += block_words) {
                    const float scale = hn::GetLane(load(scales + block, 1));
                    Half* to = halves + head * head_size_ + block * layout.block;
                    block_words == 8 ? dequantize_block<8>(codes, scale, to) : dequantize_block<4>(codes, scale, to);
                }
            }
        }
    }

    const Half* at(int kv_slot, int head) const { return data_ + kv_slot * stride + head * head_size_; }

    int64_t stride;

private:
    const Half* data_;
    int head_size_;
};

thread_local Scratch key_scratch;
thread_local Scratch value_scratch;

/// The positions from `first` that lie in its page, up to `last`. A thread has one at a time.
struct Page {
    Page(const History& history, int first, int last, int first_head, int end_head)
        : first(first),
          count(std::min(last - first + 1, page_size - first % page_size)),
          keys(history.op->key_layout(), history.keys + history.kv_slot(first) * history.key_stride, history.key_stride,
               count, first_head, end_head, key_scratch),
          values(history.op->value_layout(), history.values + history.kv_slot(first) * history.value_stride,
                 history.value_stride, count, first_head, end_head, value_scratch) {}

    int first;
    int count;
    CacheRows keys;
    CacheRows values;
};

/// c[Rows][Vectors] = a[Rows][depth] b[depth][Vectors], rounded as by `dot_four`: that has a sum for each of its lanes,
/// which here are taken one by one, and `sum_each` adds them up in pairs.
template <int Rows, int Vectors>
HWY_NOINLINE void multiply_as_dots(const float* a, int a_stride, const float* b, int depth, float* c) {
    constexpr int count = Rows * Vectors;
    constexpr int levels = std::bit_width(unsigned{lanes});
    Floats waiting[levels][count];
    for (int leaf = 0; leaf < lanes; ++leaf) {
        const int block = lanes == 16 ? (leaf >> 3) | (leaf >> 1 & 2) : leaf >> 2;
        Floats sums[count];
        UNROLLED for (int i = 0; i < count; ++i) sums[i] = splat(0);
        for (int k = 4 * block + ((leaf >> 1 & 1) | (leaf << 1 & 2)); k < depth; k += lanes) {
            UNROLLED for (int i = 0; i < count; ++i) {
                const Floats scalar = splat(a[i / Vectors * a_stride + k]);
                sums[i] = hn::MulAdd(scalar, load(b + k * max_queries + i % Vectors * lanes), sums[i]);
            }
        }
        int level = 0;
        for (; (leaf >> level & 1) != 0; ++level) {
            UNROLLED for (int i = 0; i < count; ++i) sums[i] = waiting[level][i] + sums[i];
        }
        UNROLLED for (int i = 0; i < count; ++i) waiting[level][i] = sums[i];
    }
    UNROLLED for (int i = 0; i < count; ++i)
        store(waiting[levels - 1][i], c + i / Vectors * max_queries + i % Vectors * lanes);
}

/// Brings what the earlier segments gave and what the next one gives to the larger of their largest scores.
struct Merge {
    Merge(Floats before, Floats next)
        : largest(hn::Max(before, next)),
          old_factor(exponential(before - largest)),
          new_factor(exponential(next - largest)) {}

    Floats operator()(Floats before, Floats next) const { return hn::MulAdd(next, new_factor, before * old_factor); }

    Floats largest;
    Floats old_factor;
    Floats new_factor;
};

/// The schedule for prompts: each lane serves one query, so that the softmax needs nothing across lanes.
class QueryTile {
public:
    QueryTile(const History& history, int kv_head, std::span<const Query> queries)
        : history_(history),
          op_(*history.op),
          kv_head_(kv_head),
          queries_(queries),
          width_(round_up<int>(queries.size(), group)),
          key_size_(graph::padded_head(op_.key_head)),
          value_size_(graph::padded_head(op_.value_head)) {
        const int cache_size = std::max(key_size_, value_size_) * page_size;
        q_ = attention_scratch.get<float>((key_size_ + 2 * value_size_) * max_queries + cache_size);
        sums_ = q_ + key_size_ * max_queries;
        merged_sums_ = sums_ + value_size_ * max_queries;
        cache_ = merged_sums_ + value_size_ * max_queries;
        std::fill_n(sums_, 2 * value_size_ * max_queries, 0.0F);
        for (int i = 0; i < width_; ++i) {
            const Query& query = queries[std::min<size_t>(i, queries.size() - 1)];
            for (int k = 0; k < op_.key_head; ++k) q_[k * max_queries + i] = query.q[k];
            first_[i] = query.first;
            last_[i] = query.last;
            largest_[i] = lowest;
            total_[i] = 0;
            merged_largest_[i] = query.sink;
            merged_total_[i] = 1;
        }
    }

    void run() {
        const int last = queries_.back().last;
        for (int position = queries_.front().first; position <= last;) {
            const Page page(history_, position, last, kv_head_, kv_head_ + 1);
            position += page.count;
            add_page(page, history_.keys + history_.kv_slot(std::min(position, last)) * history_.key_stride);
            if (position > last || position == segment_end(page.first)) merge_segment();
        }
        for (size_t i = 0; i < queries_.size(); ++i) {
            const float inverse = 1 / merged_total_[i];
            for (int k = 0; k < op_.value_head; ++k) queries_[i].out[k] = merged_sums_[k * max_queries + i] * inverse;
        }
    }

private:
    static constexpr int vectors = 2;
    static constexpr int group = vectors * lanes;
    static constexpr int rows = many_registers ? 8 : 4;

    void widen(const CacheRows& kv_slots, int count, int size) {
        for (int kv_slot = 0; kv_slot < count; ++kv_slot) {
            const Half* from = kv_slots.at(kv_slot, kv_head_);
            float* to = cache_ + kv_slot * size;
            each(size, [&](int i, auto n) HWY_ATTR { store(load(from + i, n), to + i, n); });
        }
    }

    void add_page(const Page& page, const uint16_t* next_keys) {
        const int key_bytes = 4 * op_.key_layout().head_words();
        widen(page.keys, page.count, key_size_);
        std::fill(cache_ + page.count * key_size_, cache_ + round_up(page.count, rows) * key_size_, 0.0F);
        for (int kv_slot = 0; kv_slot < page.count; kv_slot += rows) {
            for (int i = kv_slot; i < kv_slot + rows; ++i) {
                prefetch(page.values.at(0, kv_head_), 2 * i * page.values.stride, 2 * value_size_);
                prefetch(next_keys, 2 * i * history_.key_stride + kv_head_ * key_bytes, key_bytes);
            }
            for (int i = 0; i < width_; i += group) {
                multiply_as_dots<rows, vectors>(cache_ + kv_slot * key_size_, key_size_, q_ + i, op_.key_head,
                                                scores_ + kv_slot * max_queries + i);
            }
        }
        for (int i = 0; i < width_; i += lanes) weigh(page, i);
        widen(page.values, page.count, value_size_);
        for (int i = 0; i < width_; i += group) {
            for (int k = 0; k < value_size_; k += rows) {
                add_gemm<rows, vectors>({cache_ + k, 1, value_size_}, scores_ + i, max_queries, page.count,
                                        sums_ + k * max_queries + i, max_queries);
            }
        }
    }

    /// Leaves the segment's own sums ready for the next.
    void merge_segment() {
        for (int query = 0; query < width_; query += lanes) {
            const Merge merge(load(merged_largest_ + query), load(largest_ + query));
            const auto move = [&](float* from, float* to) HWY_ATTR {
                store(merge(load(to + query), load(from + query)), to + query);
                store(splat(0), from + query);
            };
            store(merge.largest, merged_largest_ + query);
            store(splat(lowest), largest_ + query);
            move(total_, merged_total_);
            for (int k = 0; k < value_size_; ++k) move(sums_ + k * max_queries, merged_sums_ + k * max_queries);
        }
    }

    /// Turns the dot products of one vector of queries into weights, and rescales their sums to match.
    void weigh(const Page& page, int query) {
        const graph::Attention op = op_;
        const Ints first = hn::LoadU(ints, first_ + query), last = hn::LoadU(ints, last_ + query);
        const Floats before = load(largest_ + query);
        Floats most = before;
        for (int kv_slot = 0; kv_slot < page.count; ++kv_slot) {
            float* at = scores_ + kv_slot * max_queries + query;
            const Ints position = hn::Set(ints, page.first + kv_slot);
            const auto hidden = hn::RebindMask(floats, hn::Or(position<first, position> last));
            const Floats score = hn::IfThenElse(hidden, hn::Neg(hn::Inf(floats)), score_of(op, load(at)));
            store(score, at);
            most = hn::Max(most, score);
        }
        const Floats correction = exponential(before - most);
        Floats total = load(total_ + query) * correction;
        for (int kv_slot = 0; kv_slot < page.count; ++kv_slot) {
            float* at = scores_ + kv_slot * max_queries + query;
            const Floats weight = exponential(load(at) - most);
            store(weight, at);
            total += weight;
        }
        store(most, largest_ + query);
        store(total, total_ + query);
        for (int k = 0; k < value_size_; ++k) {
            float* at = sums_ + k * max_queries + query;
            store(load(at) * correction, at);
        }
    }

    const History& history_;
    const graph::Attention& op_;
    int kv_head_;
    std::span<const Query> queries_;
    int width_;
    int key_size_;
    int value_size_;
    float* q_;     ///< [key_head][max_queries]
    float* sums_;  ///< [value_size][max_queries]
    float* merged_sums_;
    float* cache_;  ///< a page's keys, then its values
    HWY_ALIGN float scores_[page_size * max_queries];
    float largest_[max_queries];
    float total_[max_queries];
    float merged_largest_[max_queries];
    float merged_total_[max_queries];
    int32_t first_[max_queries];
    int32_t last_[max_queries];
};

void attend_many(const History& history, int kv_head, std::span<const Query> queries) {
    QueryTile(history, kv_head, queries).run();
}

// The schedule for decoding: lanes run along a head, and the cache is read in the order in which it lies.

/// Calls `body(heads at once, first head, cache head)`, with query heads that share one read of the cache.
template <class Body>
HWY_INLINE void each_head_group(const graph::Attention& op, const Body& body) {
    constexpr int most = many_registers ? 4 : 2;
    const int shared = op.heads / op.kv_heads;
    for (int kv_head = 0, head = 0; kv_head < op.kv_heads; ++kv_head) {
        const int end = head + shared;
        for (; head + most <= end; head += most) body(std::integral_constant<int, most>(), head, kv_head);
        for (; head < end; ++head) body(std::integral_constant<int, 1>(), head, kv_head);
    }
}

/// Fills `scores`, which is [heads][page_size]. Each quarter of the page's keys, and of its values, which are fetched
/// meanwhile, is one stream from memory.
void multiply_keys(const History& history, const Page& page, const float* q, float* scores) {
    const graph::Attention& op = *history.op;
    const int value_size = graph::padded_head(op.value_head);
    const int quarter = divide_up(page.count, 4);
    constexpr int stream_ahead = 1024;
    for (int kv_slot = 0; kv_slot < quarter; ++kv_slot) {
        const int count = divide_up(page.count - kv_slot, quarter);
        int fetched = 0;
        each_head_group(op, [&](auto heads, int head, int kv_head) HWY_ATTR {
            for (int i = kv_slot; i < page.count && fetched == kv_head; i += quarter) {
                prefetch<Cache::First>(page.values.at(i, kv_head), 0, 2 * value_size);
            }
            fetched = kv_head + 1;
            const float* x[heads];
            Four results[heads];
            for (int i = 0; i < heads; ++i) x[i] = q + (head + i) * op.key_head;
            dot_four<heads>(page.keys.at(kv_slot, kv_head), quarter * page.keys.stride, count, x, op.key_head,
                            along_rows<Half>(quarter * page.keys.stride, stream_ahead), results);
            for (int i = 0; i < heads; ++i) {
                float four[4];
                hn::StoreU(results[i], four_floats, four);
                for (int j = 0; j < 4; ++j) scores[(head + i) * page_size + kv_slot + j * quarter] = four[j];
            }
        });
    }
}

/// Turns one head's dot products into weights, and rescales its sums to match.
void weigh_head(const graph::Attention& op, int head, float* scores, int count, const Partial& partial) {
    const Floats before = splat(partial.largest[head]);
    Floats most = before;
    each(count, [&](int i, auto n) HWY_ATTR {
        const Floats score = first_or(score_of(op, load(scores + i, n)), n, -std::numeric_limits<float>::infinity());
        store(score, scores + i);
        most = hn::Max(most, score);
    });
    most = hn::MaxOfLanes(floats, most);
    for (int i = 0; i < count; i += lanes) store(exponential(load(scores + i) - most), scores + i);
    const Floats correction = exponential(before - most);
    partial.largest[head] = hn::GetLane(most);
    partial.total[head] *= hn::GetLane(correction);
    const int size = graph::padded_head(op.value_head);
    float* sums = partial.sums + head * size;
    each(size, [&](int i, auto n) HWY_ATTR { store(load(sums + i, n) * correction, sums + i, n); });
}

void add_values(const History& history, const Page& page, const float* weights, float* sums) {
    const int size = graph::padded_head(history.op->value_head);
    each_head_group(*history.op, [&](auto heads, int head, int kv_head) HWY_ATTR {
        const Scalars a{weights + head * page_size, page_size, 1};
        const Half* b = page.values.at(0, kv_head);
        float* c = sums + head * size;
        int i = 0;
        for (; i + 4 * lanes <= size; i += 4 * lanes) {
            add_gemm<heads, 4>(a, b + i, page.values.stride, page.count, c + i, size);
        }
        for (; i < size; i += lanes) {
            add_gemm<heads, 1>(a, b + i, page.values.stride, page.count, c + i, size, size - i);
        }
    });
}

void attend_one(const History& history, const float* q, int first, int last, const Partial& partial) {
    const graph::Attention& op = *history.op;
    auto* scores = attention_scratch.get<float>(op.heads * page_size);
    std::fill_n(partial.sums, op.heads * graph::padded_head(op.value_head), 0.0F);
    std::fill_n(partial.largest, op.heads, lowest);
    std::fill_n(partial.total, op.heads, 0.0F);
    while (first <= last) {
        const Page page(history, first, last, 0, op.kv_heads);
        multiply_keys(history, page, q, scores);
        for (int head = 0; head < op.heads; ++head)
            weigh_head(op, head, scores + head * page_size, page.count, partial);
        for (int i = 0; i < page.count; ++i) {
            for (int head = 0; head < op.heads; ++head) partial.total[head] += scores[head * page_size + i];
        }
        add_values(history, page, scores, partial.sums);
        first += page.count;
    }
}

void merge_segments(const graph::Attention& op, std::span<const Partial> segments, int head, float sink, float* y) {
    Floats largest = splat(sink), total = splat(1);
    std::fill_n(y, op.value_head, 0.0F);
    for (const Partial& segment : segments) {
        const Merge merge(largest, splat(segment.largest[head]));
        largest = merge.largest;
        total = merge(total, splat(segment.total[head]));
        const float* sums = segment.sums + head * graph::padded_head(op.value_head);
        each(op.value_head, [&](int i, auto n) HWY_ATTR { store(merge(load(y + i, n), load(sums + i, n)), y + i, n); });
    }
    const Floats inverse = splat(1 / hn::GetLane(total));
    each(op.value_head, [&](int i, auto n) HWY_ATTR { store(load(y + i, n) * inverse, y + i, n); });
}
