// A subgroup takes one fragment of queries of one head, and the workgroup shares tiles of keys and values. A matrix's
// elements have no known place in the lanes, so scores pass through workgroup memory for their softmax.
#include "kernels/gpu/attention/schedules.h"

namespace millrace::gpu {
namespace {

using lang::MatrixA;
using lang::MatrixB;
using lang::MatrixSum;
using lang::Order;

/// Sizes, and places in workgroup memory in vec4s. Lines are an odd number of vec4s, to spread them over the banks.
struct Geometry {
    Geometry(const Capabilities& capabilities, const graph::Attention& op, int subgroups, int kv_slots)
        : shape(*capabilities.matrix),
          threads(subgroups * capabilities.subgroup),
          rows(subgroups * shape.m),
          kv_slots(kv_slots),
          lanes(capabilities.subgroup / shape.m),
          key_vec4s(round_up(op.key_head, shape.k) / 8),
          value_vec4s(round_up(op.value_head, shape.n) / 8),
          key_line(key_vec4s | 1),
          value_line(value_vec4s | 1),
          score_line(kv_slots / 4 + 1),
          weight_line(kv_slots / 8 | 1),
          values(kv_slots * key_line),
          scores(values + kv_slots * value_line),
          weights(scores + rows * score_line),
          fades(weights + rows * weight_line),
          vec4s(std::max(fades + rows / 4, rows * key_line)) {}

    MatrixShape shape;
    int threads;
    int rows;
    int kv_slots;  ///< in a tile
    int lanes;     ///< that share a row's softmax
    int key_vec4s;
    int value_vec4s;
    int key_line;
    int value_line;
    int score_line;
    int weight_line;
    int values;  ///< the keys are at 0, and before the first tile the queries
    int scores;
    int weights;
    int fades;
    int vec4s;
};

struct Operands {
    Context context;
    View queries;
    View output;
    Argument rows;
    Argument tiles;
};

class TiledAttention {
public:
    TiledAttention(Kernel& k, const Geometry& geometry, const Operands& operands)
        : k_(k),
          geometry_(geometry),
          operands_(operands),
          context_(operands.context),
          op_(context_.op),
          memory_(k.shared("tiles", 4 * geometry.vec4s)),
          head_(k.let("head", k.group_id() % op_.heads)),
          // Later rows see more of the context, so they start first.
          first_row_(k.let("first_row", (operands.tiles.in(k)-1 - k.group_id() / op_.heads) * geometry.rows)),
          line_(k.let("line", k.thread() / geometry.lanes)),
          first_line_(k.let("first_line", k.thread() / k.capabilities().subgroup * geometry.shape.m)),
          row_(k.let("row", min(first_row_ + line_, operands.rows.in(k)-1))),
          run_(k.let("run", context_.row_info.run(row_))),
          first_(k.let("first", context_.first(context_.row_info.position(row_)))),
          last_(k.let("last", context_.row_info.last(row_))),
          mask_(context_.mask_of(k, row_)),
          top_("top", context_.sinks ? context_.sinks[0].load(head_) : F32(no_score)),
          total_("total", context_.sinks ? F32(1.0F / static_cast<float>(geometry.lanes)) : F32(0.0F)) {}

    void run() {
        load_queries();
        sums_ = k_.vars<MatrixSum>("sum", geometry_.value_vec4s * 8 / geometry_.shape.n, 0.0F);
        const auto runs = hull(k_, {{!RowInfos::padding(run_), run_, run_}});
        k_.long_loop("sequence", runs[0], runs[1], 1, [&](U32 run) {
            const auto [begin, end] = hull(k_, {{run_ == run, first_, last_}});
            const U32 start = begin / geometry_.kv_slots * geometry_.kv_slots;
            std::vector<std::vector<Var<U32>>> fetched;
            for (const Move& move : moves()) fetched.push_back(k_.vars<U32>("fetched", move.cache.words(8), 0));
            fetch(fetched, run, start, begin, end);
            k_.long_loop("tile", start, end, geometry_.kv_slots, [&](U32 tile) {
                stage(fetched, tile, begin, end);
                k_.when(tile + geometry_.kv_slots < end,
                        [&] { fetch(fetched, run, tile + geometry_.kv_slots, begin, end); });
                k_.barrier();
                score();
                k_.subgroup_barrier();
                soften(tile, run_ == run);
                k_.subgroup_barrier();
                gather();
                k_.barrier();
            });
        });
        finish();
    }

private:
    void load_queries() {
        k_.spread(geometry_.rows * geometry_.key_vec4s, [&](U32 item) {
            const U32 line = item / geometry_.key_vec4s;
            const U32 vec4 = item % geometry_.key_vec4s;
            const Row query =
                operands_.queries[min(first_row_ + line, operands_.rows.in(k_)-1)].part(head_, op_.key_head);
            const Four low = query.load4(vec4 * 2, 2 * geometry_.key_vec4s);
            const Four high = query.load4(vec4 * 2 + 1, 2 * geometry_.key_vec4s);
            const auto pair = [&](const Four& four, int i) {
                return pack_for_cache(four[i] * op_.scale, four[i + 1] * op_.scale);
            };
            memory_.store_vec4(line * geometry_.key_line + vec4,
                               make_vec4(pair(low, 0), pair(low, 2), pair(high, 0), pair(high, 2)));
        });
        k_.barrier();
        for (int vec4 = 0; vec4 < geometry_.key_vec4s; vec4 += geometry_.shape.k / 8) {
            queries_.push_back(
                memory_.load_matrix<MatrixA>(first_line_ * geometry_.key_line + vec4, geometry_.key_line, Order::Rows));
        }
        k_.barrier();
    }

    /// One vec4 of a tile that a thread moves.
    struct Move {
        const KvCache& cache;
        int vec4s;  ///< of a head in the tile
        U32 kv_slot;
        U32 vec4;
        U32 target;
        int overshoot;  ///< KV slots that the last turn may reach
    };

    std::vector<Move> moves() const {
        std::vector<Move> all;
        const auto add = [&](const KvCache& cache, int vec4s, int line, int start) {
            for (int first = 0; first < geometry_.kv_slots * vec4s; first += k_.threads()) {
                const U32 kv_slot = (k_.thread() + first) / vec4s;
                const U32 vec4 = (k_.thread() + first) % vec4s;
                all.push_back({cache, vec4s, kv_slot, vec4, kv_slot * line + vec4 + start,
                               divide_up(first + k_.threads(), vec4s)});
            }
        };
        add(context_.keys, geometry_.key_vec4s, geometry_.key_line, 0);
        add(context_.values, geometry_.value_vec4s, geometry_.value_line, geometry_.values);
        return all;
    }

    void fetch(std::vector<std::vector<Var<U32>>>& into, U32 run, U32 tile, U32 begin, U32 end) const {
        const U32 first_kv_slot = context_.pages.kv_slot(k_, run, tile);
        size_t next = 0;
        for (const Move& move : moves()) {
            const U32 kv_slot = min(move.kv_slot, geometry_.kv_slots - 1);
            const U32 safe = select(tile + kv_slot >= begin && tile + kv_slot < end, first_kv_slot + kv_slot, 0);
            assign(into[next++], move.cache.fetch(safe, head_ / context_.group(), move.vec4, 8, move.vec4s));
        }
    }

    /// KV slots that no row attends to become zeros, as they may hold NaN, which no weight would cancel.
    void stage(const std::vector<std::vector<Var<U32>>>& fetched, U32 tile, U32 begin, U32 end) {
        size_t next = 0;
        for (const Move& move : moves()) {
            const UVec4 vec4 = move.cache.halves(k_, values_of(fetched[next++]), move.vec4, 8, move.vec4s)[0];
            const Bool real =
                tile + move.kv_slot >= begin && tile + move.kv_slot < end && move.vec4 < move.cache.spans(8);
            const auto word = [&](int i) { return select(real, vec4[i], 0); };
            when_below(k_, move.kv_slot, geometry_.kv_slots, move.overshoot,
                       [&] { memory_.store_vec4(move.target, make_vec4(word(0), word(1), word(2), word(3))); });
        }
    }

    void score() {
        const MatrixShape& shape = geometry_.shape;
        auto scores = k_.vars<MatrixSum>("scores", geometry_.kv_slots / shape.n, 0.0F);
        for (int depth = 0; depth < std::ssize(queries_); ++depth) {
            for (int j = 0; j < std::ssize(scores); ++j) {
                const auto keys = memory_.load_matrix<MatrixB>(j * shape.n * geometry_.key_line + depth * shape.k / 8,
                                                               geometry_.key_line, Order::Columns);
                scores[j] = multiply_add(queries_[depth], keys, scores[j]);
            }
        }
        for (int j = 0; j < std::ssize(scores); ++j) {
            memory_.store_matrix(first_line_ * geometry_.score_line + (geometry_.scores + j * shape.n / 4),
                                 geometry_.score_line, Order::Rows, scores[j]);
        }
    }

    void soften(U32 tile, Bool own) {
        const int count = geometry_.kv_slots / geometry_.lanes;
        const U32 part = k_.thread() % geometry_.lanes;
        const U32 from = tile + part * count - first_;
        const U32 reach = select(own, last_ + 1 - first_, 0);
        std::vector<F32> scores;
        Var<F32> largest("largest", top_);
        for (int vec4 = 0; vec4 < count / 4; ++vec4) {
            const Four four = floats_of(
                memory_.load_vec4(line_ * geometry_.score_line + part * (count / 4) + (geometry_.scores + vec4)));
            for (int i = 0; i < 4; ++i) {
                const U32 distance = from + (4 * vec4 + i);
                const F32 score = mask_.apply(k_, context_.capped(four[i]), [&] { return first_ + distance; });
                scores.push_back(select(distance < reach, score, 2 * no_score));
                largest = max(largest, scores.back());
            }
        }
        const F32 top = k_.lane_max(largest, geometry_.lanes);
        const F32 fade = exp(top_ - top);
        top_ = top;
        total_ *= fade;
        for (int vec4 = 0; vec4 < count / 8; ++vec4) {
            std::vector<U32> words;
            for (int i = 8 * vec4; i < 8 * vec4 + 8; i += 2) {
                const F32 low = exp(scores[i] - top);
                const F32 high = exp(scores[i + 1] - top);
                total_ += low + high;
                words.push_back(pack_halves(low, high));
            }
            memory_.store_vec4(line_ * geometry_.weight_line + part * (count / 8) + (geometry_.weights + vec4),
                               make_vec4(words[0], words[1], words[2], words[3]));
        }
        k_.when(part == 0, [&] { memory_.store(line_ + 4 * geometry_.fades, fade); });
    }

    void gather() {
        const MatrixShape& shape = geometry_.shape;
        // With no stride, every column is the same.
        const auto fades = memory_.load_matrix<MatrixSum>(first_line_ / 4 + geometry_.fades, 0, Order::Columns);
        for (Var<MatrixSum>& sum : sums_) sum *= fades;
        for (int kv_slot = 0; kv_slot < geometry_.kv_slots; kv_slot += shape.k) {
            const auto weights =
                memory_.load_matrix<MatrixA>(first_line_ * geometry_.weight_line + (geometry_.weights + kv_slot / 8),
                                             geometry_.weight_line, Order::Rows);
            for (int j = 0; j < std::ssize(sums_); ++j) {
                const auto values =
                    memory_.load_matrix<MatrixB>(geometry_.values + kv_slot * geometry_.value_line + j * shape.n / 8,
                                                 geometry_.value_line, Order::Rows);
                sums_[j] = multiply_add(weights, values, sums_[j]);
            }
        }
    }

    void finish() {
        const F32 total = k_.lane_sum(total_, geometry_.lanes);
        const Row output = operands_.output[row_].part(head_, op_.value_head);
        const int fragments = static_cast<int>(sums_.size());
        const int at_once = geometry_.kv_slots / geometry_.shape.n;
        const U32 part = k_.thread() % geometry_.lanes;
        for (int first = 0; first < fragments; first += at_once) {
            k_.subgroup_barrier();
            for (int j = first; j < std::min(fragments, first + at_once); ++j) {
                memory_.store_matrix(
                    first_line_ * geometry_.score_line + (geometry_.scores + (j - first) * geometry_.shape.n / 4),
                    geometry_.score_line, Order::Rows, sums_[j]);
            }
            k_.subgroup_barrier();
            k_.when(first_row_ + line_ < operands_.rows.in(k_), [&] {
                for (int vec4 = 0; vec4 < geometry_.kv_slots / 4; vec4 += geometry_.lanes) {
                    const Four sum =
                        floats_of(memory_.load_vec4(line_ * geometry_.score_line + part + (geometry_.scores + vec4)));
                    const int column = first * geometry_.shape.n / 4 + vec4;
                    output.store4(k_, part + column, column + geometry_.lanes, make_four([&](int i) {
                                      return select(RowInfos::padding(run_), 0.0F, sum[i] / total);
                                  }));
                }
            });
        }
    }

    Kernel& k_;
    const Geometry& geometry_;
    const Operands& operands_;
    const Context& context_;
    const graph::Attention& op_;
    Words memory_;
    U32 head_;
    U32 first_row_;
    U32 line_;  ///< the row of the tile whose softmax this thread shares
    U32 first_line_;
    U32 row_;
    U32 run_;
    U32 first_;
    U32 last_;
    MaskRow mask_;
    Var<F32> top_;
    Var<F32> total_;
    std::vector<MatrixA> queries_;
    std::vector<Var<MatrixSum>> sums_;
};

constexpr int subgroups = 4;
constexpr int most_registers = 256;

/// A thread keeps its share of the queries and of the sums throughout, beside a tile's fragments and its addresses.
int registers_of(const Capabilities& capabilities, const graph::Attention& op) {
    constexpr int others = 64;
    const int words = capabilities.operand_copies * op.key_head / 2 + op.value_head;
    return capabilities.matrix->m * words / capabilities.subgroup + others;
}

}  // namespace

std::string name_of(const TiledAttentionSchedule& schedule) { return cat("tiled-c", schedule.kv_slots); }

std::vector<TiledAttentionSchedule> tiled_attention_schedules(const Target& target, const Attending& job) {
    const Capabilities& capabilities = target.capabilities;
    if (!capabilities.matrix || job.op.decoding != 0 || job.output.rows < 16) return {};
    if (job.op.quantized() && !capabilities.f16) return {};
    const auto [m, n, k] = *capabilities.matrix;
    if (capabilities.subgroup % m != 0 || n % 8 != 0 || k % 8 != 0 ||
        std::max(job.op.key_head, job.op.value_head) > 256)
        return {};
    if (registers_of(capabilities, job.op) > most_registers) return {};
    std::vector<TiledAttentionSchedule> legal;
    for (const int kv_slots : {32, 16}) {
        const Geometry geometry(capabilities, job.op, subgroups, kv_slots);
        if (kv_slots % std::max(n, k) == 0 && kv_slots / geometry.lanes >= 8 &&
            geometry.threads <= capabilities.max_threads && 16 * geometry.vec4s + 256 <= capabilities.shared_bytes) {
            legal.push_back({kv_slots});
        }
    }
    return legal;
}

void tiled_attention(Target& target, const TiledAttentionSchedule& schedule, const Attending& fused) {
    const Attending job = unfused(target, fused);
    const Geometry geometry(target.capabilities, job.op, subgroups, schedule.kv_slots);
    LaunchBuilder builder("attention_tiled");
    builder.fix(schedule.kv_slots);
    builder.start_on_idle_device();
    const int tiles = divide_up(job.output.rows, geometry.rows);
    const Operands operands{Context(builder, job), builder.read("queries", job.queries.x),
                            builder.write("output", job.output), builder.argument(job.output.rows),
                            builder.argument(tiles)};
    target.launches.push_back(builder.finish(static_cast<int64_t>(tiles) * job.op.heads, geometry.threads,
                                             [=](Kernel& k) { TiledAttention(k, geometry, operands).run(); }));
}

}  // namespace millrace::gpu
