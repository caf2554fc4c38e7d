// Flash attention with scores and weights in registers, as the fragments of tensor cores. A line is one query head of
// one row, and a workgroup takes adjacent lines of one KV head, so that any group size fills the fragments. Its
// subgroups share out the lines and, for a large head or few lines, slices of the head.
#include <numbers>

#include "kernels/gpu/attention/fragment_tiles.h"

namespace millrace::gpu {
namespace {

constexpr int lanes = FragmentGeometry::lanes;
/// Workgroups that read the same KV slots take each so many tiles in different orders. In step, all would wait for each
/// tile to come from memory; so, each waits for a few, and finds the rest in the cache.
constexpr int rotation = 16;
constexpr float log2_e = std::numbers::log2e_v<float>;
/// A line's top may lag behind its largest score, since large weights are as exact in halves as those below 1. A weight
/// of e^lag is more than `most_weight`, so whether a top rises never depends on the other lines.
constexpr float lag = 9.1F;
constexpr float most_weight = 8192;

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
        sums_ = k_.vars<UVec4>("sum", schedule_.fragments * 4 * geometry_.values.chunks, make_vec4(0, 0, 0, 0));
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

    using Span = FragmentTiles::Span;
    using Place = FragmentTiles::Place;

    /// One tile of a sequence.
    struct Turn {
        Place tile;
        Place next;
        U32 run;
        Span unmasked;  ///< what all of this lane's lines attend to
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

    /// A lane has the columns that its loads give it of the keys.
    void load_queries() {
        for (size_t first = 0; first < lines_.size(); first += 2) {
            for (int half = 0; half < 2 * geometry_.keys.chunks; ++half) {
                const U32 vec4 = geometry_.query_vec4(slice_, t_, half);
                const auto load = [&](const Line& line) {
                    return operands_.queries[line.row]
                        .part(line.head, op_.key_head)
                        .load4(vec4, 2 * geometry_.keys.vec4s);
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

    /// The next keys or values are on their way while these are multiplied. Pages are looked up a tile earlier still.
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
        const auto tiles = FragmentTiles::make({k_, schedule_, geometry_, context_, memory_, kv_head_, slice_, span});
        Var<U32> page("page", page_of(0));
        Var<U32> next_page("next_page", page_of(1));
        k_.when(count > 0, [&] {
            tiles->fetch_keys({position_of(0), page});
            if (schedule_.fetches_both()) tiles->fetch_values({position_of(0), page});
        });
        k_.long_loop("index", 0, count, 1, [&](U32 index) {
            const Turn turn{.tile = {k_.let("tile", position_of(index)), page},
                            .next = {k_.let("next", position_of(index + 1)), next_page},
                            .run = run,
                            .unmasked = unmasked};
            tiles->stage_keys();
            if (!schedule_.direct) k_.barrier();
            page = turn.next.page;
            next_page = page_of(index + 2);
            schedule_.direct ? take_direct(*tiles, turn) : take_staged(*tiles, turn);
        });
    }

    void take_staged(FragmentTiles& tiles, const Turn& turn) {
        const bool eager = schedule_.fetches_both();
        eager ? tiles.fetch_keys(turn.next) : tiles.fetch_values(turn.tile);
        std::vector<Var<UVec4>> scores = score(tiles);
        std::vector<Var<UVec4>> weights;
        if (schedule_.slices == 1) weights = soften(scores, turn);
        if (schedule_.slices > 1) share(scores);
        tiles.stage_values();
        k_.barrier();
        eager ? tiles.fetch_values(turn.next) : tiles.fetch_keys(turn.next);
        if (schedule_.slices > 1) {
            add_slices(scores);
            weights = soften(scores, turn);
        }
        gather(tiles, weights);
    }

    void take_direct(FragmentTiles& tiles, const Turn& turn) {
        std::vector<Var<UVec4>> scores = score(tiles);
        tiles.fetch_keys(turn.next);
        tiles.stage_values();
        tiles.fetch_values(turn.next);
        gather(tiles, soften(scores, turn));
    }

    Span common_span(U32 run) const {
        Var<U32> begin("begin", 0);
        Var<U32> end("end", UINT32_MAX);
        for (const Line& line : lines_) {
            begin = max(begin.get(), line.first);
            end = min(end.get(), line.mask.even_end(select(line.run == run, line.last + 1, 0)));
        }
        return {begin, end};
    }

    /// For each 16 lines, a fragment for each 8 KV slots.
    std::vector<Var<UVec4>> score(const FragmentTiles& tiles) {
        const int columns = schedule_.kv_slots / 8;
        auto scores = k_.vars<UVec4>("scores", geometry_.score_fragments, make_vec4(0, 0, 0, 0));
        for (int chunk = 0; chunk < geometry_.keys.chunks; ++chunk) {
            std::vector<UVec4> keys;
            keys.reserve(columns);
            for (int n = 0; n < columns; ++n) keys.push_back(tiles.keys(n, chunk));
            for (int half = 0; half < 2; ++half) {
                for (int i = 0; i < geometry_.score_fragments; ++i) {
                    const UVec4& key = keys[i % columns];
                    scores[i] =
                        k_.multiply_fragments(queries_[(i / columns * geometry_.keys.chunks + chunk) * 2 + half],
                                              key[2 * half], key[2 * half + 1], scores[i]);
                }
            }
        }
        return scores;
    }

    void share(const std::vector<Var<UVec4>>& scores) {
        for (int i = 0; i < geometry_.score_fragments; ++i)
            memory_.store_vec4(k_.thread() + (geometry_.first_score + i * k_.threads()), scores[i]);
    }

    /// All slices add in one order, and so get the same weights.
    void add_slices(std::vector<Var<UVec4>>& scores) {
        const U32 first = k_.thread() - slice_ * lanes;
        for (int i = 0; i < geometry_.score_fragments; ++i) {
            scores[i] = vec4_of(sum_of(schedule_.slices, [&](int slice) {
                return floats_of(memory_.load_vec4(first + (geometry_.first_score + i * k_.threads() + slice * lanes)));
            }));
        }
    }

    /// Turns scores into weights. Few tiles need a mask or raise a line's top, so the weights are first taken as if
    /// this one did not: their sums show a top that is too low.
    std::vector<Var<UVec4>> soften(std::vector<Var<UVec4>>& scores, const Turn& turn) {
        const U32 tile = turn.tile.position;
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
            sum.get() < most_weight && tile >= turn.unmasked.begin && tile + schedule_.kv_slots <= turn.unmasked.end;
        k_.when(k_.any_lane(!is_plain), [&] {
            mask(scores, tile, turn.run);
            fade(raise_tops(scores));
            weigh(scores, weights);
        });
        for (size_t i = 0; i < lines_.size(); ++i) totals_[i] += weights.sums[i];
        return std::move(weights.fragments);
    }

    void fade(const std::vector<F32>& factors) {
        const int count = 4 * geometry_.values.chunks;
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

    void gather(const FragmentTiles& tiles, const std::vector<Var<UVec4>>& weights) {
        const int count = 4 * geometry_.values.chunks;
        const int blocks = schedule_.kv_slots / 16;
        for (int block = 0; block < blocks; ++block) {
            for (int n = 0; n < count; n += 2) {
                const UVec4 values = tiles.values(block, n);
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
            for (int i = 0; i < 2 * geometry_.values.chunks; ++i) {
                const U32 vec4 = geometry_.output_vec4(slice_, t_, i / 2, i % 2);
                output.store4(k_, vec4, 2 * geometry_.values.vec4s, make_four([&](int n) {
                                  const UVec4 sum = sums_[(index / 2 * geometry_.values.chunks + i / 2) * 4 + n];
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
    FragmentGeometry geometry_;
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
    const FragmentGeometry g(schedule, op);
    const int keys = g.keys.loads * KvCache::words(op.key_layout(), g.keys.span);
    const int values = g.values.loads * KvCache::words(op.value_layout(), g.values.span);
    const int moved = schedule.fetches_both() ? keys + values : std::max(keys, values);
    const int held = schedule.fragments * (8 * g.keys.chunks + 16 * g.values.chunks) + 4 * g.score_fragments;
    return {.threads = g.threads, .shared_bytes = 16 * g.vec4s + reduction_bytes, .registers = held + moved + others};
}

void fragment_attention(Target& target, const FragmentAttentionSchedule& schedule, const Attending& fused) {
    const Attending job = unfused(target, fused);
    const Tensor result = schedule.splits > 1 ? partials_of(target, job, schedule.splits) : job.output;
    LaunchBuilder builder("attention_fragments");
    builder.fix(schedule.subgroups_m, schedule.fragments, schedule.slices, schedule.kv_slots, schedule.direct,
                schedule.splits > 1);
    const int tiles = divide_up(job.output.rows * schedule.lines_of_a_row(job.op), schedule.lines());
    const Operands operands{Context(builder, job),
                            builder.read("queries", job.queries.x),
                            builder.write("output", result),
                            builder.argument(job.output.rows),
                            builder.argument(tiles),
                            builder.argument(schedule.splits),
                            target.policy.deterministic ? 1 : rotation};
    builder.fix(operands.rotation);
    constexpr int short_context = 512;
    if (depth_of(job) > short_context) builder.start_on_idle_device();
    target.launches.push_back(builder.finish(int64_t{tiles} * job.op.kv_heads * schedule.splits, schedule.threads(),
                                             [=](Kernel& k) { FragmentAttention(k, schedule, operands).run(); }));
    if (schedule.splits > 1) merge_splits(target, job, result, schedule.splits);
}

}  // namespace millrace::gpu
