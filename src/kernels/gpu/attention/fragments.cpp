// Flash attention with scores and weights in registers, as the fragments of tensor cores. A line is one query head of
// one row, and a workgroup takes adjacent lines of one KV head, so that any group size fills the fragments. Its
// subgroups share out the lines and, for a large head or few lines, slices of the head.
#include <numbers>

#include "kernels/gpu/attention/schedules.h"

namespace millrace::gpu {
namespace {

constexpr int lanes = 32;
/// Workgroups that read the same KV slots take each so many tiles in different orders. In step, all would wait for each
/// tile to come from memory; so, each waits for a few, and finds the rest in the cache.
constexpr int rotation = 16;
constexpr float log2_e = std::numbers::log2e_v<float>;
/// A line's top may lag behind its largest score, since large weights are as exact in halves as those below 1. A weight
/// of e^lag is more than `most_weight`, so whether a top rises never depends on the other lines.
constexpr float lag = 9.1F;
constexpr float most_weight = 8192;

/// Sizes, and places in workgroup memory in vec4s. A chunk is 32 columns of a head.
struct Geometry {
    Geometry(const FragmentAttentionSchedule& schedule, const graph::Attention& op)
        : threads(lanes * schedule.subgroups_m * schedule.slices),
          key_chunks(divide_up(op.key_head, 32 * schedule.slices)),
          value_chunks(divide_up(op.value_head, 32 * schedule.slices)),
          key_vec4s(4 * key_chunks * schedule.slices),
          value_vec4s(4 * value_chunks * schedule.slices),
          key_span(KvCache::widest_span(op.key_layout())),
          value_span(KvCache::widest_span(op.value_layout())),
          key_spans(8 * key_vec4s / key_span),
          value_spans(8 * value_vec4s / value_span),
          key_turns(divide_up(schedule.kv_slots * key_spans, threads)),
          value_turns(divide_up(schedule.kv_slots / 4 * value_spans, threads)),
          key_line(key_vec4s | 4),
          value_line(4 * value_vec4s + 2),
          score_fragments(schedule.fragments * schedule.kv_slots / 8),
          values(schedule.kv_slots * key_line),
          scores(values + schedule.kv_slots / 4 * value_line),
          vec4s(scores + (schedule.slices > 1 ? threads * score_fragments : 0)) {}

    int threads;
    int key_chunks;  ///< of a slice
    int value_chunks;
    int key_vec4s;  ///< of a head, with padding
    int value_vec4s;
    int key_span;  ///< columns that a thread moves at once
    int value_span;
    int key_spans;  ///< of a head
    int value_spans;
    int key_turns;  ///< that the threads take to move a tile
    int value_turns;
    int key_line;    ///< a KV slot. Both lines are padded so that the lanes' loads fall in different banks.
    int value_line;  ///< four KV slots, transposed
    int score_fragments;
    int values;  ///< the keys are at 0
    int scores;
    int vec4s;
};

struct Operands {
    Context context;
    View queries;
    View output;
    Argument rows;
    Argument tiles;
    Argument splits;
    int rotation;
};

class FragmentAttention {
public:
    FragmentAttention(Kernel& k, const FragmentAttentionSchedule& schedule, const Operands& operands)
        : k_(k),
          schedule_(schedule),
          operands_(operands),
          context_(operands.context),
          op_(context_.op),
          geometry_(schedule, op_),
          memory_(k.shared("tiles", 4 * geometry_.vec4s)),
          splits_(schedule.splits > 1 ? operands.splits.in(k) : U32(1)),
          split_(k.let("split", k.group_id() % splits_)),
          kv_head_(k.let("kv_head", k.group_id() / splits_ % op_.kv_heads)),
          // Later rows see more of the context, so they start first.
          m_tile_(k.let("m_tile", operands.tiles.in(k)-1 - k.group_id() / splits_ / op_.kv_heads)),
          g_(k.let("g", k.thread() % lanes / 4)),
          t_(k.let("t", k.thread() % 4)),
          slice_(k.let("slice", k.thread() / lanes % schedule.slices)) {
        const U32 first =
            m_tile_ * schedule.lines() + k.thread() / (lanes * schedule.slices) * (16 * schedule.fragments);
        for (int i = 0; i < 2 * schedule.fragments; ++i) add_line(k.let("line", first + g_ + 8 * i));
    }

    void run() {
        load_queries();
        reload_queries();
        sums_ = k_.vars<UVec4>("sum", schedule_.fragments * 4 * geometry_.value_chunks, make_vec4(0, 0, 0, 0));
        std::vector<Interval> runs;
        runs.reserve(lines_.size());
        for (const Line& line : lines_) runs.push_back({!RowInfos::padding(line.run), line.run, line.run});
        const auto [first_run, past_runs] = hull(k_, runs);
        k_.long_loop("sequence", first_run, past_runs, 1, [&](U32 run) { attend(run); });
        for (int i = 0; i < std::ssize(lines_); ++i) finish(i);
    }

private:
    /// One of the lines whose scores this lane holds.
    struct Line {
        Bool exists;
        U32 row;
        U32 head;
        U32 run;
        U32 first;
        U32 last;
        MaskRow mask;
    };

    using Fetched = std::vector<std::vector<Var<U32>>>;

    /// What the workgroup reads of one sequence.
    struct Span {
        U32 begin;
        U32 end;
    };

    /// Where a tile lies in the context and in the cache.
    struct Tile {
        U32 position;
        U32 page;
    };

    /// A tile's weights: a fragment for each 16 lines and 16 KV slots, and this lane's sum for each line.
    struct Weights {
        std::vector<Var<UVec4>> fragments;
        std::vector<Var<F32>> sums;
    };

    void add_line(U32 line) {
        const U32 rows = operands_.rows.in(k_);
        const int pitch = schedule_.lines_of_a_row(op_);
        const U32 row = k_.let("row", min(line / pitch, rows - 1));
        const U32 head = k_.let("head", kv_head_ * context_.group() + min(line % pitch, context_.group() - 1));
        lines_.push_back({line / pitch < rows && line % pitch < context_.group(), row, head, context_.row_info.run(row),
                          context_.first(context_.row_info.position(row)), context_.row_info.last(row),
                          context_.mask_of(k_, row)});
        const View& sinks = context_.sinks;
        tops_.emplace_back("top", sinks ? select(split_ == 0, sinks[0].load(head), no_score) : F32(no_score));
        totals_.emplace_back("total", sinks ? select(split_ == 0 && t_ == 0, F32(1.0F), 0.0F) : F32(0.0F));
    }

    /// Lane 4g + t has columns 8t to 8t + 7 of each chunk, as one load gives them of the keys.
    void load_queries() {
        for (size_t first = 0; first < lines_.size(); first += 2) {
            for (int half = 0; half < 2 * geometry_.key_chunks; ++half) {
                const U32 vec4 = slice_ * (8 * geometry_.key_chunks) + t_ * 2 + (half / 2 * 8 + half % 2);
                const auto load = [&](const Line& line) {
                    return operands_.queries[line.row]
                        .part(line.head, op_.key_head)
                        .load4(vec4, 2 * geometry_.key_vec4s);
                };
                const std::array both = {load(lines_[first]), load(lines_[first + 1])};
                const auto pair = [&](int line, int i) {
                    return pack_for_cache(both[line][i] * op_.scale, both[line][i + 1] * op_.scale);
                };
                queries_.emplace_back("queries", make_vec4(pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)));
            }
        }
    }

    /// Drivers keep a fragment in adjacent registers only if one instruction gave all of it, and else copy it there for
    /// each use. This and `whole` are such instructions.
    void reload_queries() {
        const int room = geometry_.vec4s / k_.threads();
        for (size_t first = 0; first < queries_.size(); first += room) {
            const auto some = std::span(queries_).subspan(first, std::min<size_t>(room, queries_.size() - first));
            for (size_t i = 0; i < some.size(); ++i) memory_.store_vec4(k_.thread() + i * k_.threads(), some[i]);
            k_.barrier();
            for (size_t i = 0; i < some.size(); ++i)
                some[i] = memory_.load_vec4(k_.thread() + k_.opaque(0) + i * k_.threads());
            k_.barrier();
        }
    }

    /// The next keys or values are on their way to workgroup memory while these are multiplied. Pages are looked up a
    /// tile earlier still.
    void attend(U32 run) {
        std::vector<Interval> attended;
        attended.reserve(lines_.size());
        for (const Line& line : lines_) attended.push_back({line.run == run, line.first, line.last});
        const auto [begin, end] = hull(k_, attended);
        const Span span{begin, end};
        const int slots = schedule_.kv_slots;
        // A tile goes to the same split wherever the span begins.
        const U32 skipped = (split_ + splits_ - begin / slots % splits_) % splits_;
        const U32 start = (begin / slots + (context_.starts_late() ? skipped : split_)) * slots;
        const U32 stride = splits_ * slots;
        const U32 count = k_.let("count", (max(end, start) - start + stride - 1) / stride);
        const auto position_of = [&](U32 unbounded) {
            const U32 index = min(unbounded, count - 1);
            return start + select(index < count / operands_.rotation * operands_.rotation,
                                  index ^ m_tile_ % operands_.rotation, index) *
                               stride;
        };
        const auto page_of = [&](U32 index) { return context_.pages.page(k_, run, position_of(index)); };
        const Span unmasked = common_span(run);
        const bool eager = schedule_.fetches_both();
        Fetched keys = variables("keys", geometry_.key_turns, context_.keys);
        Fetched values = variables("values", 4 * geometry_.value_turns, context_.values);
        Var<U32> page("page", page_of(0));
        Var<U32> next_page("next_page", page_of(1));
        k_.when(count > 0, [&] {
            fetch_keys(keys, {position_of(0), page}, span);
            if (eager) fetch_values(values, {position_of(0), page}, span);
        });
        k_.long_loop("index", 0, count, 1, [&](U32 index) {
            const Tile tile{k_.let("tile", position_of(index)), page};
            const Tile next{k_.let("next", position_of(index + 1)), next_page};
            stage_keys(keys);
            k_.barrier();
            page = next.page;
            next_page = page_of(index + 2);
            eager ? fetch_keys(keys, next, span) : fetch_values(values, tile, span);
            std::vector<Var<UVec4>> scores = score();
            std::vector<Var<UVec4>> weights;
            if (schedule_.slices == 1) weights = soften(scores, tile.position, run, unmasked);
            if (schedule_.slices > 1) share(scores);
            stage_values(values);
            k_.barrier();
            eager ? fetch_values(values, next, span) : fetch_keys(keys, next, span);
            if (schedule_.slices > 1) {
                add_slices(scores);
                weights = soften(scores, tile.position, run, unmasked);
            }
            gather(weights);
        });
    }

    /// What all of this lane's lines attend to.
    Span common_span(U32 run) const {
        Var<U32> begin("begin", 0);
        Var<U32> end("end", UINT32_MAX);
        for (const Line& line : lines_) {
            begin = max(begin.get(), line.first);
            end = min(end.get(), line.mask.even_end(select(line.run == run, line.last + 1, 0)));
        }
        return {begin, end};
    }

    Fetched variables(const char* name, int count, const KvCache& cache) {
        Fetched fetched;
        for (int i = 0; i < count; ++i) fetched.push_back(k_.vars<U32>(name, cache.words(cache.widest_span()), 0));
        return fetched;
    }

    /// Loads each of `items`, a KV slot of the tile and one of the head's `spans`. A slot that no line attends to may
    /// hold NaN, which no weight would cancel, so the nearest that one does stands in for it.
    void fetch(Fetched& into, const KvCache& cache, int spans, const Tile& where, const Span& span,
               const std::vector<std::array<U32, 2>>& items, bool overshoots) {
        const U32 tile = where.position;
        const U32 first_slot = Pages::kv_slot(where.page, tile);
        const auto load = [&](const std::function<U32(U32)>& bounded) {
            for (size_t i = 0; i < items.size(); ++i) {
                const auto [slot, index] = items[i];
                assign(into[i], cache.fetch(first_slot + bounded(slot), kv_head_, index, cache.widest_span(), spans));
            }
        };
        const int last = schedule_.kv_slots - 1;
        k_.when(
            tile >= span.begin && tile + last < span.end,
            [&] { load([&](U32 slot) { return overshoots ? min(slot, last) : slot; }); },
            [&] {
                const U32 low = max(span.begin, tile) - tile;
                const U32 high = min(span.end - 1 - tile, last);
                load([&](U32 slot) { return min(max(slot, low), high); });
            });
    }

    /// `index + turn * count`, divided by `width`, and the remainder; as a sum with a literal, where it can be.
    static std::array<U32, 2> split(U32 index, int turn, int count, int width) {
        if (count % width == 0) return {index / width + turn * count / width, index % width};
        if (width % count == 0) return {U32(turn * count / width), index + turn * count % width};
        return {(index + turn * count) / width, (index + turn * count) % width};
    }

    /// The KV slot and the span that this thread moves in a turn.
    std::array<U32, 2> key_item(int turn) const { return split(k_.thread(), turn, k_.threads(), geometry_.key_spans); }

    void fetch_keys(Fetched& into, const Tile& tile, const Span& span) {
        std::vector<std::array<U32, 2>> items;
        items.reserve(into.size());
        for (int turn = 0; turn < geometry_.key_turns; ++turn) items.push_back(key_item(turn));
        fetch(into, context_.keys, geometry_.key_spans, tile, span, items,
              geometry_.key_turns * k_.threads() > schedule_.kv_slots * geometry_.key_spans);
    }

    void stage_keys(const Fetched& fetched) {
        for (int turn = 0; turn < geometry_.key_turns; ++turn) {
            const auto [slot, index] = key_item(turn);
            when_below(k_, slot, schedule_.kv_slots, divide_up((turn + 1) * k_.threads(), geometry_.key_spans), [&] {
                const std::vector<UVec4> vec4s =
                    context_.keys.halves(k_, values_of(fetched[turn]), index, geometry_.key_span, geometry_.key_spans);
                for (size_t i = 0; i < vec4s.size(); ++i)
                    memory_.store_vec4(slot * geometry_.key_line + index * vec4s.size() + i, vec4s[i]);
            });
        }
    }

    /// The block of 16 KV slots, and the span, of which this thread moves the four slots that lane t multiplies.
    std::array<U32, 2> value_item(int turn) const {
        return split(k_.thread() / 4, turn, k_.threads() / 4, geometry_.value_spans);
    }

    void fetch_values(Fetched& into, const Tile& tile, const Span& span) {
        std::vector<std::array<U32, 2>> items;
        for (int turn = 0; turn < geometry_.value_turns; ++turn) {
            const auto [block, index] = value_item(turn);
            for (const int slot : {0, 1, 8, 9}) items.push_back({block * 16 + t_ * 2 + slot, index});
        }
        fetch(into, context_.values, geometry_.value_spans, tile, span, items,
              4 * geometry_.value_turns * k_.threads() > schedule_.kv_slots * geometry_.value_spans);
    }

    void stage_values(const Fetched& fetched) {
        for (int turn = 0; turn < geometry_.value_turns; ++turn) {
            const auto [block, index] = value_item(turn);
            const int reach = divide_up((turn + 1) * k_.threads(), 4 * geometry_.value_spans);
            when_below(k_, block, schedule_.kv_slots / 16, reach, [&] {
                std::vector<std::vector<UVec4>> slots;
                for (const auto& words : std::span(fetched).subspan(4 * turn, 4))
                    slots.push_back(context_.values.halves(k_, values_of(words), index, geometry_.value_span,
                                                           geometry_.value_spans));
                for (size_t i = 0; i < slots[0].size(); ++i)
                    transpose(block, index * slots[0].size() + i, {slots[0][i], slots[1][i], slots[2][i], slots[3][i]});
            });
        }
    }

    /// A word of the cache pairs two columns, and one of a fragment two KV slots. Word j of a chunk's vec4 v becomes
    /// its vec4 8 (j % 2) + 4 (j / 2) + v, which leaves each lane four adjacent columns of the result.
    void transpose(U32 block, U32 vec4, const std::array<UVec4, 4>& slots) {
        const U32 at = (block * 4 + t_) * geometry_.value_line + vec4 / 4 * 16 + vec4 % 4;
        for (int j = 0; j < 4; ++j) {
            const auto lows = [&](int slot) { return (slots[slot][j] & 0xffffU) | slots[slot + 1][j] << 16; };
            const auto highs = [&](int slot) { return slots[slot][j] >> 16 | (slots[slot + 1][j] & 0xffff0000U); };
            memory_.store_vec4(at + (geometry_.values + j % 2 * 8 + j / 2 * 4),
                               make_vec4(lows(0), lows(2), highs(0), highs(2)));
        }
    }

    /// For each 16 lines, a fragment for each 8 KV slots.
    std::vector<Var<UVec4>> score() {
        const int columns = schedule_.kv_slots / 8;
        auto scores = k_.vars<UVec4>("scores", geometry_.score_fragments, make_vec4(0, 0, 0, 0));
        const U32 at = g_ * geometry_.key_line + slice_ * (4 * geometry_.key_chunks) + t_;
        for (int chunk = 0; chunk < geometry_.key_chunks; ++chunk) {
            std::vector<UVec4> keys;
            keys.reserve(columns);
            for (int n = 0; n < columns; ++n)
                keys.push_back(memory_.load_vec4(at + (8 * n * geometry_.key_line + 4 * chunk)));
            for (int half = 0; half < 2; ++half) {
                for (int i = 0; i < geometry_.score_fragments; ++i) {
                    const UVec4& key = keys[i % columns];
                    scores[i] = k_.multiply_fragments(queries_[(i / columns * geometry_.key_chunks + chunk) * 2 + half],
                                                      key[2 * half], key[2 * half + 1], scores[i]);
                }
            }
        }
        return scores;
    }

    void share(const std::vector<Var<UVec4>>& scores) {
        for (int i = 0; i < geometry_.score_fragments; ++i)
            memory_.store_vec4(k_.thread() + (geometry_.scores + i * k_.threads()), scores[i]);
    }

    /// All slices add in one order, and so get the same weights.
    void add_slices(std::vector<Var<UVec4>>& scores) {
        const U32 first = k_.thread() - slice_ * lanes;
        for (int i = 0; i < geometry_.score_fragments; ++i) {
            scores[i] = vec4_of(sum_of(schedule_.slices, [&](int slice) {
                return floats_of(memory_.load_vec4(first + (geometry_.scores + i * k_.threads() + slice * lanes)));
            }));
        }
    }

    /// Turns scores into weights. Few tiles need a mask or raise a line's top, so the weights are first taken as if
    /// this one did not: their sums show a top that is too low.
    std::vector<Var<UVec4>> soften(std::vector<Var<UVec4>>& scores, U32 tile, U32 run, const Span& unmasked) {
        for (Var<UVec4>& fragment : std::span(scores).first(op_.softcap > 0 ? scores.size() : 0)) {
            const Four four = floats_of(fragment);
            fragment = vec4_of(make_four([&](int i) { return context_.capped(four[i]); }));
        }
        Weights weights{k_.vars<UVec4>("weights", geometry_.score_fragments / 2, make_vec4(0, 0, 0, 0)),
                        k_.vars<F32>("weight_sum", static_cast<int>(lines_.size()), 0.0F)};
        weigh(scores, weights);
        Var<F32> sum("all_weights", 0.0F);
        for (const Var<F32>& own : weights.sums) sum += own;
        const Bool is_plain =
            sum.get() < most_weight && tile >= unmasked.begin && tile + schedule_.kv_slots <= unmasked.end;
        k_.when(k_.any_lane(!is_plain), [&] {
            mask(scores, tile, run);
            fade(raise_tops(scores));
            weigh(scores, weights);
        });
        for (size_t i = 0; i < lines_.size(); ++i) totals_[i] += weights.sums[i];
        return std::move(weights.fragments);
    }

    void fade(const std::vector<F32>& factors) {
        const int count = 4 * geometry_.value_chunks;
        for (int i = 0; i < std::ssize(sums_); ++i) {
            const Four four = floats_of(whole(sums_[i]));
            sums_[i] = whole(vec4_of(make_four([&](int e) { return four[e] * factors[i / count * 2 + e / 2]; })));
        }
        for (size_t i = 0; i < lines_.size(); ++i) totals_[i] *= factors[i];
    }

    /// The same sums; see reload_queries.
    UVec4 whole(UVec4 sums) const {
        const U32 zero = k_.opaque(0);
        return k_.multiply_fragments(make_vec4(zero, zero, zero, zero), zero, zero, sums);
    }

    void weigh(const std::vector<Var<UVec4>>& scores, Weights& weights) {
        const int columns = schedule_.kv_slots / 8;
        for (int i = 0; i < geometry_.score_fragments; i += 2) {
            std::vector<U32> words;
            for (int word = 0; word < 4; ++word) {
                const int line = i / columns * 2 + word % 2;
                const Four four = floats_of(scores[i + word / 2]);
                const F32 offset = tops_[line].get() * -log2_e;
                const F32 low = exp2(fma(four[word % 2 * 2], log2_e, offset));
                const F32 high = exp2(fma(four[word % 2 * 2 + 1], log2_e, offset));
                weights.sums[line] = i % columns == 0 && word < 2 ? low + high : weights.sums[line] + (low + high);
                words.push_back(pack_halves(low, high));
            }
            weights.fragments[i / 2] = make_vec4(words[0], words[1], words[2], words[3]);
        }
    }

    void mask(std::vector<Var<UVec4>>& scores, U32 tile, U32 run) {
        const int columns = schedule_.kv_slots / 8;
        for (int i = 0; i < geometry_.score_fragments; ++i) {
            const Four four = floats_of(scores[i]);
            scores[i] = vec4_of(make_four([&](int e) {
                const Line& line = lines_[i / columns * 2 + e / 2];
                const U32 reach = select(line.run == run, line.last + 1 - line.first, 0);
                const int offset = i % columns * 8 + e % 2;
                const F32 score = line.mask.apply(k_, four[e], [&] { return tile + t_ * 2 + offset; });
                return select(tile + t_ * 2 - line.first + offset < reach, score, 2 * no_score);
            }));
        }
    }

    /// Returns what each line's sums must be multiplied by.
    std::vector<F32> raise_tops(const std::vector<Var<UVec4>>& scores) {
        const int columns = schedule_.kv_slots / 8;
        std::vector<F32> largest;
        for (int i = 0; i < std::ssize(lines_); ++i) {
            Var<F32> top("largest", tops_[i]);
            for (const Var<UVec4>& four : std::span(scores).subspan(i / 2 * columns, columns)) {
                const Four all = floats_of(four);
                top = max(top, max(all[i % 2 * 2], all[i % 2 * 2 + 1]));
            }
            largest.push_back(top);
        }
        largest = k_.reduce(largest, 4, Kernel::larger);
        std::vector<F32> fades;
        for (size_t i = 0; i < lines_.size(); ++i) {
            const F32 old = tops_[i];
            const Bool rises = largest[i] > old + lag;
            fades.push_back(select(rises, exp(old - largest[i]), 1.0F));
            tops_[i] = select(rises, largest[i], old);
        }
        return fades;
    }

    void gather(const std::vector<Var<UVec4>>& weights) {
        const int count = 4 * geometry_.value_chunks;
        const int blocks = schedule_.kv_slots / 16;
        const U32 at = t_ * geometry_.value_line + slice_ * (16 * geometry_.value_chunks) + g_;
        for (int block = 0; block < blocks; ++block) {
            for (int n = 0; n < count; n += 2) {
                const UVec4 values =
                    memory_.load_vec4(at + (geometry_.values + 4 * block * geometry_.value_line + 4 * n));
                for (int i = 0; i < 2 * schedule_.fragments; ++i) {
                    Var<UVec4>& sum = sums_[i / 2 * count + n + i % 2];
                    sum = k_.multiply_fragments(weights[i / 2 * blocks + block], values[i % 2 * 2],
                                                values[i % 2 * 2 + 1], sum);
                }
            }
        }
    }

    void finish(int index) {
        const Line& line = lines_[index];
        const bool partial = schedule_.splits > 1;
        const F32 total = k_.lane_sum(totals_[index], 4);
        k_.when(line.exists, [&] {
            const Row whole =
                operands_.output[partial ? (line.row * op_.heads + line.head) * splits_ + split_ : line.row];
            const Row output = whole.part(partial ? U32(0) : line.head, op_.value_head);
            const F32 scale = partial ? F32(1.0F) : 1.0F / total;
            for (int i = 0; i < 2 * geometry_.value_chunks; ++i) {
                const U32 vec4 = slice_ * (8 * geometry_.value_chunks) + t_ % 2 * 4 + t_ / 2 + (i / 2 * 8 + i % 2 * 2);
                output.store4(k_, vec4, 2 * geometry_.value_vec4s, make_four([&](int n) {
                                  const UVec4 sum = sums_[(index / 2 * geometry_.value_chunks + i / 2) * 4 + n];
                                  return select(RowInfos::padding(line.run), 0.0F,
                                                as_float(sum[index % 2 * 2 + i % 2]) * scale);
                              }));
            }
            if (!partial) return;
            k_.when(slice_ == 0 && t_ == 0, [&] {
                whole.store(op_.value_head, tops_[index]);
                whole.store(op_.value_head + 1, total);
            });
        });
    }

    Kernel& k_;
    const FragmentAttentionSchedule& schedule_;
    const Operands& operands_;
    const Context& context_;
    const graph::Attention& op_;
    Geometry geometry_;
    Words memory_;
    U32 splits_;
    U32 split_;
    U32 kv_head_;
    U32 m_tile_;
    U32 g_;
    U32 t_;
    U32 slice_;
    std::vector<Line> lines_;
    std::vector<Var<F32>> tops_;    ///< for each line
    std::vector<Var<F32>> totals_;  ///< likewise, of this lane's KV slots
    std::vector<Var<UVec4>> queries_;
    std::vector<Var<UVec4>> sums_;  ///< for each 16 lines, four for each chunk
};

}  // namespace

Footprint footprint_of(const FragmentAttentionSchedule& schedule, const graph::Attention& op) {
    constexpr int others = 24;
    constexpr int reduction_bytes = 256;
    const Geometry g(schedule, op);
    const int keys = g.key_turns * KvCache::words(op.key_layout(), g.key_span);
    const int values = 4 * g.value_turns * KvCache::words(op.value_layout(), g.value_span);
    const int moved = schedule.fetches_both() ? keys + values : std::max(keys, values);
    const int held = schedule.fragments * (8 * g.key_chunks + 16 * g.value_chunks) + 4 * g.score_fragments;
    return {.threads = g.threads, .shared_bytes = 16 * g.vec4s + reduction_bytes, .registers = held + moved + others};
}

void fragment_attention(Target& target, const FragmentAttentionSchedule& schedule, const Attending& fused) {
    const Attending job = unfused(target, fused);
    const Tensor result = schedule.splits > 1 ? partials_of(target, job, schedule.splits) : job.output;
    LaunchBuilder builder("attention_fragments");
    builder.fix(schedule.subgroups_m, schedule.fragments, schedule.slices, schedule.kv_slots, schedule.splits > 1);
    const int tiles = divide_up(job.output.rows * schedule.lines_of_a_row(job.op), schedule.lines());
    const Operands operands{Context(builder, job),
                            builder.read("queries", job.queries.x),
                            builder.write("output", result),
                            builder.argument(job.output.rows),
                            builder.argument(tiles),
                            builder.argument(schedule.splits),
                            target.policy.deterministic ? 1 : rotation};
    builder.fix(operands.rotation);
    target.launches.push_back(builder.finish(int64_t{tiles} * job.op.kv_heads * schedule.splits,
                                             Geometry(schedule, job.op).threads,
                                             [=](Kernel& k) { FragmentAttention(k, schedule, operands).run(); }));
    if (schedule.splits > 1) merge_splits(target, job, result, schedule.splits);
}

}  // namespace millrace::gpu
