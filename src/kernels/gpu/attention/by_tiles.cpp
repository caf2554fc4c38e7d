// A subgroup takes one fragment of queries of one head, and the workgroup shares tiles of keys and values. A matrix's
// elements have no known place in the lanes, so scores pass through workgroup memory for their softmax.
#include "kernels/gpu/attention/schedules.h"

namespace millrace::gpu {
namespace {

using lang::MatrixA;
using lang::MatrixB;
using lang::MatrixSum;
using lang::Order;

/// Sizes, and places in workgroup memory in quads. Lines are an odd number of quads, to spread them over the banks.
struct Plan {
    Plan(const Capabilities& capabilities, const graph::Attention& op, int subgroups, int cells)
        : shape(*capabilities.matrix),
          threads(subgroups * capabilities.subgroup),
          rows(subgroups * shape.m),
          cells(cells),
          lanes(capabilities.subgroup / shape.m),
          key_quads(round_up(op.key_head, shape.k) / 8),
          value_quads(round_up(op.value_head, shape.n) / 8),
          key_line(key_quads | 1),
          value_line(value_quads | 1),
          score_line(cells / 4 + 1),
          weight_line(cells / 8 | 1),
          values(cells * key_line),
          scores(values + cells * value_line),
          weights(scores + rows * score_line),
          fades(weights + rows * weight_line),
          quads(std::max(fades + rows / 4, rows * key_line)) {}

    MatrixShape shape;
    int threads;
    int rows;
    int cells;  ///< in a tile
    int lanes;  ///< that share a row's softmax
    int key_quads;
    int value_quads;
    int key_line;
    int value_line;
    int score_line;
    int weight_line;
    int values;  ///< the keys are at 0, and before the first tile the queries
    int scores;
    int weights;
    int fades;
    int quads;
};

struct Operands {
    Context context;
    View queries;
    View output;
    Argument rows;
    Argument tiles;
};

class TileAttention {
public:
    TileAttention(Kernel& k, const Plan& plan, const Operands& operands)
        : k_(k),
          plan_(plan),
          operands_(operands),
          context_(operands.context),
          op_(context_.op),
          memory_(k.shared("tiles", 4 * plan.quads)),
          head_(k.let("head", k.group_id() % op_.heads)),
          // Later rows see more of the context, so they start first.
          first_row_(k.let("first_row", (operands.tiles.in(k)-1 - k.group_id() / op_.heads) * plan.rows)),
          line_(k.let("line", k.thread() / plan.lanes)),
          first_line_(k.let("first_line", k.thread() / k.capabilities().subgroup * plan.shape.m)),
          row_(k.let("row", min(first_row_ + line_, operands.rows.in(k)-1))),
          run_(k.let("run", context_.places.run(row_))),
          first_(k.let("first", context_.first(context_.places.position(row_)))),
          last_(k.let("last", context_.places.last(row_))),
          top_("top", context_.sinks ? context_.sinks[0].load(head_) : F32(no_score)),
          total_("total", context_.sinks ? F32(1.0F / static_cast<float>(plan.lanes)) : F32(0.0F)) {}

    void run() {
        load_queries();
        sums_ = k_.vars<MatrixSum>("sum", plan_.value_quads * 8 / plan_.shape.n, 0.0F);
        const auto runs = span_where(!Places::padding(run_), run_, run_);
        k_.long_loop("sequence", runs[0], runs[1], 1, [&](U32 run) {
            const auto [begin, end] = span_where(run_ == run, first_, last_);
            const U32 start = begin / plan_.cells * plan_.cells;
            std::vector<Var<Quad>> fetched;
            for (const Quad& quad : fetch(run, start, begin, end)) fetched.emplace_back("fetched", quad);
            k_.long_loop("tile", start, end, plan_.cells, [&](U32 tile) {
                stage(fetched, tile, begin, end);
                k_.when(tile + plan_.cells < end, [&] {
                    const std::vector<Quad> next = fetch(run, tile + plan_.cells, begin, end);
                    for (size_t i = 0; i < next.size(); ++i) fetched[i] = next[i];
                });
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
    /// From the least `low` to past the greatest `high` of the threads where `holds`. Floats are exact to 2^24, and
    /// adding 2^23 turns one below that back into its bits.
    std::array<U32, 2> span_where(Bool holds, U32 low, U32 high) {
        constexpr float shift = 0x1p23F;
        const std::vector<F32> both =
            k_.reduce({select(holds, -to_float(low), 1 - shift), select(holds, to_float(high + 1), 0.0F)}, k_.threads(),
                      Kernel::larger);
        return {bits_of(shift - both[0]) & 0x7fffffU, bits_of(shift + both[1]) & 0x7fffffU};
    }

    void load_queries() {
        k_.spread(plan_.rows * plan_.key_quads, [&](U32 item) {
            const U32 line = item / plan_.key_quads;
            const U32 quad = item % plan_.key_quads;
            const Row query =
                operands_.queries[min(first_row_ + line, operands_.rows.in(k_)-1)].part(head_, op_.key_head);
            const Four low = query.load4(quad * 2, 2 * plan_.key_quads);
            const Four high = query.load4(quad * 2 + 1, 2 * plan_.key_quads);
            const auto pair = [&](const Four& four, int i) {
                return pack_for_cache(four[i] * op_.scale, four[i + 1] * op_.scale);
            };
            memory_.store_quad(line * plan_.key_line + quad,
                               make_quad(pair(low, 0), pair(low, 2), pair(high, 0), pair(high, 2)));
        });
        k_.barrier();
        for (int quad = 0; quad < plan_.key_quads; quad += plan_.shape.k / 8) {
            queries_.push_back(
                memory_.load_matrix<MatrixA>(first_line_ * plan_.key_line + quad, plan_.key_line, Order::Rows));
        }
        k_.barrier();
    }

    /// One quad of a tile that a thread moves.
    struct Move {
        const View& cache;
        int stored;  ///< quads of a head in the cache
        U32 cell;
        U32 quad;
        U32 target;
        int overshoot;  ///< cells that the last turn may reach
    };

    std::vector<Move> moves() const {
        std::vector<Move> all;
        const auto add = [&](const View& cache, int stored, int quads, int line, int start) {
            for (int first = 0; first < plan_.cells * quads; first += k_.threads()) {
                const U32 cell = (k_.thread() + first) / quads;
                const U32 quad = (k_.thread() + first) % quads;
                all.push_back(
                    {cache, stored, cell, quad, cell * line + quad + start, divide_up(first + k_.threads(), quads)});
            }
        };
        add(context_.keys, context_.key_quads(), plan_.key_quads, plan_.key_line, 0);
        add(context_.values, context_.value_quads(), plan_.value_quads, plan_.value_line, plan_.values);
        return all;
    }

    std::vector<Quad> fetch(U32 run, U32 tile, U32 begin, U32 end) const {
        const U32 first_cell = context_.pages.cell(k_, run, tile);
        std::vector<Quad> quads;
        for (const Move& move : moves()) {
            const U32 cell = min(move.cell, plan_.cells - 1);
            const U32 safe = select(tile + cell >= begin && tile + cell < end, first_cell + cell, 0);
            quads.push_back(move.cache.words().load_quad(safe * (move.cache.stride / 4) +
                                                         head_ / context_.group() * move.stored +
                                                         min(move.quad, move.stored - 1)));
        }
        return quads;
    }

    /// Cells that no row attends to become zeros, as they may hold NaN, which no weight would cancel.
    void stage(const std::vector<Var<Quad>>& fetched, U32 tile, U32 begin, U32 end) {
        size_t next = 0;
        for (const Move& move : moves()) {
            const Quad quad = fetched[next++];
            const Bool real = tile + move.cell >= begin && tile + move.cell < end && move.quad < move.stored;
            const auto word = [&](int i) { return select(real, quad[i], 0); };
            when_below(k_, move.cell, plan_.cells, move.overshoot,
                       [&] { memory_.store_quad(move.target, make_quad(word(0), word(1), word(2), word(3))); });
        }
    }

    void score() {
        const MatrixShape& shape = plan_.shape;
        auto scores = k_.vars<MatrixSum>("scores", plan_.cells / shape.n, 0.0F);
        for (int depth = 0; depth < std::ssize(queries_); ++depth) {
            for (int j = 0; j < std::ssize(scores); ++j) {
                const auto keys = memory_.load_matrix<MatrixB>(j * shape.n * plan_.key_line + depth * shape.k / 8,
                                                               plan_.key_line, Order::Columns);
                scores[j] = multiply_add(queries_[depth], keys, scores[j]);
            }
        }
        for (int j = 0; j < std::ssize(scores); ++j) {
            memory_.store_matrix(first_line_ * plan_.score_line + (plan_.scores + j * shape.n / 4), plan_.score_line,
                                 Order::Rows, scores[j]);
        }
    }

    void soften(U32 tile, Bool own) {
        const int count = plan_.cells / plan_.lanes;
        const U32 part = k_.thread() % plan_.lanes;
        const U32 from = tile + part * count - first_;
        const U32 reach = select(own, last_ + 1 - first_, 0);
        std::vector<F32> scores;
        Var<F32> largest("largest", top_);
        for (int quad = 0; quad < count / 4; ++quad) {
            const Four four =
                floats_of(memory_.load_quad(line_ * plan_.score_line + part * (count / 4) + (plan_.scores + quad)));
            for (int i = 0; i < 4; ++i) {
                scores.push_back(select(from + (4 * quad + i) < reach, context_.capped(four[i]), 2 * no_score));
                largest = max(largest, scores.back());
            }
        }
        const F32 top = k_.lane_max(largest, plan_.lanes);
        const F32 fade = exp(top_ - top);
        top_ = top;
        total_ *= fade;
        for (int quad = 0; quad < count / 8; ++quad) {
            std::vector<U32> words;
            for (int i = 8 * quad; i < 8 * quad + 8; i += 2) {
                const F32 low = exp(scores[i] - top);
                const F32 high = exp(scores[i + 1] - top);
                total_ += low + high;
                words.push_back(pack_halves(low, high));
            }
            memory_.store_quad(line_ * plan_.weight_line + part * (count / 8) + (plan_.weights + quad),
                               make_quad(words[0], words[1], words[2], words[3]));
        }
        k_.when(part == 0, [&] { memory_.store(line_ + 4 * plan_.fades, fade); });
    }

    void gather() {
        const MatrixShape& shape = plan_.shape;
        // With no stride, every column is the same.
        const auto fades = memory_.load_matrix<MatrixSum>(first_line_ / 4 + plan_.fades, 0, Order::Columns);
        for (Var<MatrixSum>& sum : sums_) sum *= fades;
        for (int cell = 0; cell < plan_.cells; cell += shape.k) {
            const auto weights = memory_.load_matrix<MatrixA>(
                first_line_ * plan_.weight_line + (plan_.weights + cell / 8), plan_.weight_line, Order::Rows);
            for (int j = 0; j < std::ssize(sums_); ++j) {
                const auto values = memory_.load_matrix<MatrixB>(
                    plan_.values + cell * plan_.value_line + j * shape.n / 8, plan_.value_line, Order::Rows);
                sums_[j] = multiply_add(weights, values, sums_[j]);
            }
        }
    }

    void finish() {
        const F32 total = k_.lane_sum(total_, plan_.lanes);
        const Row output = operands_.output[row_].part(head_, op_.value_head);
        const int fragments = static_cast<int>(sums_.size());
        const int at_once = plan_.cells / plan_.shape.n;
        const U32 part = k_.thread() % plan_.lanes;
        for (int first = 0; first < fragments; first += at_once) {
            k_.subgroup_barrier();
            for (int j = first; j < std::min(fragments, first + at_once); ++j) {
                memory_.store_matrix(first_line_ * plan_.score_line + (plan_.scores + (j - first) * plan_.shape.n / 4),
                                     plan_.score_line, Order::Rows, sums_[j]);
            }
            k_.subgroup_barrier();
            k_.when(first_row_ + line_ < operands_.rows.in(k_), [&] {
                for (int quad = 0; quad < plan_.cells / 4; quad += plan_.lanes) {
                    const Four sum =
                        floats_of(memory_.load_quad(line_ * plan_.score_line + part + (plan_.scores + quad)));
                    const int column = first * plan_.shape.n / 4 + quad;
                    output.store4(k_, part + column, column + plan_.lanes, make_four([&](int i) {
                                      return select(Places::padding(run_), 0.0F, sum[i] / total);
                                  }));
                }
            });
        }
    }

    Kernel& k_;
    const Plan& plan_;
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
    Var<F32> top_;
    Var<F32> total_;
    std::vector<MatrixA> queries_;
    std::vector<Var<MatrixSum>> sums_;
};

std::optional<Plan> plan_tiles(const Capabilities& capabilities, const Attending& job) {
    if (!capabilities.matrix || job.op.decoding != 0 || job.output.rows < 16) return std::nullopt;
    const auto [m, n, k] = *capabilities.matrix;
    if (capabilities.subgroup % m != 0 || n % 8 != 0 || k % 8 != 0 ||
        std::max(job.op.key_head, job.op.value_head) > 256)
        return std::nullopt;
    for (const int cells : {32, 16}) {
        const Plan plan(capabilities, job.op, 4, cells);
        if (cells % std::max(n, k) == 0 && cells / plan.lanes >= 8 && plan.threads <= capabilities.max_threads &&
            16 * plan.quads + 256 <= capabilities.shared_bytes) {
            return plan;
        }
    }
    return std::nullopt;
}

}  // namespace

bool attend_by_tiles(Target& target, const Attending& job) {
    const std::optional<Plan> plan = plan_tiles(target.capabilities, job);
    if (!plan) return false;
    const Tensor queries =
        job.queries.plain() ? job.queries.x : target.scratch(job.queries.x.rows, job.queries.x.columns);
    if (!job.queries.plain()) write_heads(target, job.queries, queries);
    Draft draft("attention_tiles");
    draft.fix(plan->cells);
    const int tiles = divide_up(job.output.rows, plan->rows);
    const Operands operands{Context(draft, job), draft.read("queries", queries), draft.write("output", job.output),
                            draft.argument(job.output.rows), draft.argument(tiles)};
    target.launches.push_back(draft.finish(static_cast<int64_t>(tiles) * job.op.heads, plan->threads,
                                           [=](Kernel& k) { TileAttention(k, *plan, operands).run(); }));
    return true;
}

}  // namespace millrace::gpu
