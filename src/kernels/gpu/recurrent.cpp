// The operators that carry a state from row to row of a sequence.
#include <cmath>

#include "kernels/gpu/fused.h"
#include "kernels/gpu/operators.h"

namespace millrace::gpu {
namespace {

constexpr int threads = 128;

/// A graph::SequenceSpan.
struct SpanFields {
    SpanFields(Kernel& k, const View& runs, U32 index)
        : first(k.let("first", runs.word(index, 0))),
          rows(k.let("rows", k.uniform(runs.word(index, 1)))),
          slot(k.let("slot", runs.word(index, 2))),
          fresh(k.let("fresh", runs.word(index, 3) == 0)),
          drafts(k.let("drafts", runs.word(index, 4))),
          runs_(runs),
          index_(index) {}

    /// Of the state after this many drafted rows.
    U32 slot_after(U32 drafted) const { return select(drafted == 0, slot, runs_.word(index_, drafted + 4)); }

    U32 first;
    U32 rows;
    U32 slot;
    Bool fresh;
    U32 drafts;

private:
    View runs_;
    U32 index_;
};

/// The rows after the last run are padding, and get zeros. One more run than there are stands for them.
struct Runs {
    Runs(LaunchBuilder& builder, const Tensor& runs, int rows)
        : view(builder.read("runs", runs)), count(builder.argument(runs.rows)), rows(builder.argument(rows)) {}

    SpanFields nearest(Kernel& k, U32 run) const { return {k, view, min(run, count.in(k)-1)}; }
    Bool has_rows(const Kernel& k, U32 run, const SpanFields& fields) const {
        return run < count.in(k) && fields.rows != 0;
    }

    /// Ends the workgroups of that extra run, which clear `width` columns from `first`.
    void clear_padding(Kernel& k, U32 run, const View& output, U32 first, int width) const {
        k.when(run == count.in(k), [&] {
            Var<U32> end("end", 0);
            k.long_loop("other", 0, count.in(k), 1, [&](U32 other) {
                end = max(end, select(view.word(other, 1) == 0, 0, view.word(other, 0) + view.word(other, 1)));
            });
            k.long_loop("row", end, rows.in(k), 1, [&](U32 row) {
                k.spread(width, [&](U32 i) {
                    k.when(first + i < output.columns, [&] { output[row].store(first + i, 0.0F); });
                });
            });
        });
        k.leave_if(run == count.in(k));
    }

    View view;
    Argument count;
    Argument rows;
};

F32 softplus(F32 x) {
    const F32 small = exp(-abs(x));
    // 1 + small would lose the digits of a small one.
    const F32 series = small * fma(small, fma(small, 1.0F / 3, -0.5F), 1.0F);
    return max(x, 0.0F) + select(small < 0.02F, series, log(small + 1.0F));
}

/// Mamba-2's scan and the delta rule: each head has a matrix of state, which every row fades, adds a matmul with
/// its key to, and multiplies by its query.
struct Recurrence {
    bool delta;
    int heads;
    int head;
    int size;
    int key_heads;
    bool grouped;  ///< adjacent heads share a key head, rather than taking turns
    float epsilon;
    View values;
    View keys;
    View queries;
    View time;
    View beta;
    View constants;
    View state;
    View output;
};

/// A team of lanes holds one line of a state in registers for a whole run of rows.
struct Shape {
    int lanes;
    int vec4s;  ///< of a lane
    int lines;  ///< of a workgroup
    int chunk;  ///< rows staged in workgroup memory at a time; 0 to read each straight from its tensors

    int width() const { return 4 * lanes * vec4s; }
};

class Recur {
public:
    Recur(Kernel& k, const Recurrence& op, const Shape& shape, U32 head, U32 first_line)
        : k_(k),
          op_(op),
          shape_(shape),
          head_(head),
          first_line_(first_line),
          lane_(k.let("lane", k.thread() % shape.lanes)),
          team_(k.let("team", k.thread() / shape.lanes)),
          line_(k.let("line", min(first_line + team_, op.head - 1))),
          skip_(op.delta ? std::nullopt : std::optional(op.constants[2].load(head))) {}

    void load_state(const SpanFields& run, Bool exists) {
        state_ = k_.vars<F32>("state", 4 * shape_.vec4s, 0.0F);
        // A spare team or lane must not read the words that another writes.
        k_.when(exists && !run.fresh && first_line_ + team_ < op_.head, [&] {
            for (int q = 0; q < shape_.vec4s; ++q) {
                when_below(k_, vec4(q), divide_up(op_.size, 4), (q + 1) * shape_.lanes, [&] {
                    const Four stored = line_in(run.slot).load4(vec4(q), (q + 1) * shape_.lanes);
                    for (int i = 0; i < 4; ++i) state_[4 * q + i] = stored[i];
                });
            }
        });
    }

    void run(const SpanFields& run) {
        if (shape_.chunk == 0) {
            k_.long_loop("row", run.first, run.first + run.rows, 1, [&](U32 row) {
                store_outputs(row, {advance(inputs(row), value(row, line_))});
                store_after(run, row);
            });
        } else {
            const Words staged = k_.shared("staged", shape_.chunk * staged_words());
            k_.long_loop("chunk", run.first, run.first + run.rows, shape_.chunk, [&](U32 chunk) {
                const U32 count = min(run.first + run.rows - chunk, shape_.chunk);
                stage(staged, chunk, count);
                // With no branch between them, a row's loads overlap with the one before.
                const U32 first_stored = run.first + run.rows - min(run.drafts + 1, run.rows);
                const U32 unstored = min(max(first_stored, chunk) - chunk, count) / together * together;
                k_.long_loop("i", 0, unstored, together, [&](U32 first) {
                    std::vector<F32> outputs;
                    outputs.reserve(together);
                    for (int i = 0; i < together; ++i) outputs.push_back(advance_from(staged, first + i));
                    store_outputs(chunk + first, outputs);
                });
                k_.long_loop("i", unstored, count, 1, [&](U32 i) {
                    store_outputs(chunk + i, {advance_from(staged, i)});
                    store_after(run, chunk + i);
                });
                k_.barrier();
            });
        }
    }

    static int staged_words(const Shape& shape) { return 2 * shape.width() + round_up(shape.lines + scalars, 4); }

private:
    static constexpr int scalars = 4;
    static constexpr int together = 4;

    struct Inputs {
        std::vector<F32> key;
        std::vector<F32> query;
        F32 fade;
        F32 gain;
        F32 overlap;  ///< of the key and the query
    };

    int staged_words() const { return staged_words(shape_); }
    U32 vec4(int q) const { return lane_ + q * shape_.lanes; }
    F32 value(U32 row, U32 line) const { return op_.values[row].load(head_ * op_.head + line); }

    Row line_in(U32 slot) const { return op_.state[slot].part(head_ * op_.head + line_, op_.size); }

    /// The state is kept after the last row that is sure, and after each drafted one.
    void store_after(const SpanFields& run, U32 row) {
        const U32 drafted = row + run.drafts + 1 - (run.first + run.rows);
        k_.when(as_signed(drafted) >= 0 && first_line_ + team_ < op_.head, [&] {
            const Row stored = line_in(run.slot_after(drafted));
            for (int q = 0; q < shape_.vec4s; ++q) {
                stored.store4(k_, vec4(q), shape_.width() / 4,
                              make_four([&](int i) { return state_[4 * q + i].get(); }));
            }
        });
    }

    std::vector<F32> slice_of(const Row& row) const {
        std::vector<F32> values;
        for (int q = 0; q < shape_.vec4s; ++q) append(values, row.load4(vec4(q), shape_.width() / 4));
        return values;
    }

    /// This lane's share.
    F32 partial_dot(std::span<const F32> a, std::span<const F32> b) const {
        auto sums = k_.vars<F32>("dot", 4, 0.0F);
        for (size_t i = 0; i < a.size(); ++i) sums[i % 4] = fma(a[i], b[i], sums[i % 4]);
        return (sums[0].get() + sums[1]) + (sums[2].get() + sums[3]);
    }

    F32 dot(std::span<const F32> a, std::span<const F32> b) const {
        return k_.lane_sum(partial_dot(a, b), shape_.lanes);
    }

    std::vector<F32> normalized(const std::vector<F32>& values, float length) const {
        if (!op_.delta) return values;
        const F32 scale = rsqrt(dot(values, values) + op_.epsilon) * length;
        std::vector<F32> scaled;
        scaled.reserve(values.size());
        for (const F32& value : values) scaled.push_back(value * scale);
        return scaled;
    }

    Inputs inputs(U32 row) const {
        const U32 key_head = op_.grouped ? head_ / (op_.heads / op_.key_heads) : head_ % op_.key_heads;
        const F32 time = softplus(op_.time[row].load(head_) + op_.constants[0].load(head_));
        const std::vector<F32> key = normalized(slice_of(op_.keys[row].part(key_head, op_.size)), 1);
        const std::vector<F32> query = normalized(slice_of(op_.queries[row].part(key_head, op_.size)),
                                                  1 / std::sqrt(static_cast<float>(op_.size)));
        return {key, query, exp(time * op_.constants[1].load(head_)),
                op_.delta ? sigmoid(op_.beta[row].load(head_)) : time, dot(key, query)};
    }

    /// Each run of lanes stages one row.
    void stage(Words staged, U32 chunk, U32 count) {
        const U32 row = chunk + min(team_, count - 1);
        std::vector<F32> values;
        for (int first = 0; first < shape_.lines; first += shape_.lanes)
            values.push_back(value(row, min(first_line_ + lane_ + first, op_.head - 1)));
        const Inputs own = inputs(row);
        const U32 start = team_ * staged_words();
        k_.when(team_ < count, [&] {
            for (int q = 0; q < shape_.vec4s; ++q) {
                const U32 at = team_ * (staged_words() / 4) + vec4(q);
                staged.store_vec4(at, vec4_of(make_four([&](int i) { return own.key[4 * q + i]; })));
                staged.store_vec4(at + shape_.width() / 4,
                                  vec4_of(make_four([&](int i) { return own.query[4 * q + i]; })));
            }
            k_.when(lane_ == 0, [&] {
                staged.store_vec4((start + 2 * shape_.width()) / 4, vec4_of({own.fade, own.gain, own.overlap, 0.0F}));
            });
            for (int i = 0; i < std::ssize(values); ++i) {
                const U32 line = lane_ + i * shape_.lanes;
                when_below(k_, line, shape_.lines, (i + 1) * shape_.lanes,
                           [&] { staged.store(start + line + (2 * shape_.width() + scalars), values[i]); });
            }
        });
        k_.barrier();
    }

    F32 advance_from(Words staged, U32 index) {
        const Row own(staged, index * staged_words(), index * (staged_words() / 4), staged_words(), true);
        const Four factors = own.load4(shape_.width() / 2, 0);
        return advance({slice_of(own.part(0, shape_.width())), slice_of(own.part(1, shape_.width())), factors[0],
                        factors[1], factors[2]},
                       own.load(team_ + (2 * shape_.width() + scalars)));
    }

    std::vector<F32> state() const { return {state_.begin(), state_.end()}; }

    /// Both dot products are with the old state, so that a row waits for its team only once.
    F32 advance(const Inputs& in, F32 value) {
        std::vector<F32> dots{partial_dot(state(), in.query)};
        if (op_.delta) dots.push_back(partial_dot(state(), in.key));
        dots = k_.reduce(dots, shape_.lanes, Kernel::add);
        const F32 news = in.gain * (op_.delta ? fma(-in.fade, dots.back(), value) : value);
        for (size_t i = 0; i < state_.size(); ++i) state_[i] = fma(news, in.key[i], state_[i] * in.fade);
        const F32 result = fma(news, in.overlap, in.fade * dots.front());
        return skip_ ? fma(*skip_, value, result) : result;
    }

    void store_outputs(U32 first_row, const std::vector<F32>& outputs) {
        k_.when(lane_ == 0 && first_line_ + team_ < op_.head, [&] {
            for (size_t i = 0; i < outputs.size(); ++i)
                op_.output[first_row + i].store(head_ * op_.head + line_, outputs[i]);
        });
    }

    Kernel& k_;
    const Recurrence& op_;
    const Shape& shape_;
    U32 head_;
    U32 first_line_;
    U32 lane_;
    U32 team_;
    U32 line_;
    std::optional<F32> skip_;  ///< the share of its input that Mamba-2 adds to the output
    std::vector<Var<F32>> state_;
};

void recur(Target& target, LaunchBuilder& builder, const Recurrence& op, const Tensor& run_table, int rows) {
    const Runs runs(builder, run_table, rows);
    const bool is_staged = rows > 2 * run_table.rows || target.policy.deterministic;
    // A draft stores its state after every row, which more lanes do faster.
    const bool is_long = rows > (graph::max_draft_slots + 1) * run_table.rows || target.policy.deterministic;
    Shape shape{.lanes = std::min(power_above(divide_up(op.size, is_long ? 32 : 16)), 32)};
    shape.vec4s = divide_up(op.size, 4 * shape.lanes);
    shape.lines = threads / shape.lanes;
    const int room = (target.capabilities.shared_bytes - Kernel::reduction_bytes) / 4 / Recur::staged_words(shape);
    shape.chunk = is_staged ? std::min(shape.lines, room) : 0;
    builder.fix(op.heads, op.size, shape.chunk);
    const double cells = 1.0 * op.heads * op.head * op.size;
    builder.costs(8 * cells * run_table.rows, (op.delta ? 7 : 5) * cells * rows);
    builder.read_early({runs.view.operand, op.state.operand, op.constants.operand});
    const int blocks = divide_up(op.head, shape.lines);
    target.launches.push_back(
        builder.finish((run_table.rows + int64_t{1}) * op.heads * blocks, threads, [=](Kernel& k) {
            const U32 index = k.let("run", k.group_id() / (op.heads * blocks));
            const U32 head = k.let("head", k.group_id() / blocks % op.heads);
            const U32 block = k.let("block", k.group_id() % blocks);
            const SpanFields run = runs.nearest(k, index);
            Recur recur(k, op, shape, head, block * shape.lines);
            recur.load_state(run, runs.has_rows(k, index, run));
            k.await_inputs();
            runs.clear_padding(k, index, op.output, select(block == 0, head * op.head, op.output.columns), op.head);
            k.leave_if(run.rows == 0);
            recur.run(run);
        }));
}

}  // namespace

// A run's rows are shared out in chunks. The first chunk alone meets the state, so it also replaces it.
void convolve(Target& target, const graph::Node& node) {
    const graph::Convolve op = *node.as<graph::Convolve>();
    LaunchBuilder builder("convolve");
    builder.fix(key_of(op));
    const View x = builder.read("input", node.inputs[0]);
    const View weight = builder.read("weight", node.inputs[1]);
    const View bias = builder.read("bias", node.inputs[2]);
    const View state = builder.update("state", node.inputs[3]);
    const View y = builder.write("output", node.outputs[0]);
    const int rows = node.inputs[0].rows;
    const Runs runs(builder, node.inputs[4], rows);
    const int past = weight.columns - 1;
    const int chunk = std::max(past, 8);
    const int together = rows > node.inputs[4].rows ? 4 : 1;
    builder.fix(together);
    const int blocks = divide_up(x.columns, threads);
    const int chunk_count = std::min(divide_up(rows, chunk), divide_up(64, node.inputs[4].rows));
    const Argument chunks = builder.argument(chunk_count);
    builder.read_early({runs.view.operand, state.operand, weight.operand, bias.operand});
    target.launches.push_back(
        builder.finish((int64_t{1} * node.inputs[4].rows * chunk_count + 1) * blocks, threads, [=](Kernel& k) {
            const U32 index = k.let("run", k.group_id() / blocks / chunks.in(k));
            const U32 own_chunk = k.let("own_chunk", k.group_id() / blocks % chunks.in(k));
            const U32 channel = k.let("channel", k.group_id() % blocks * threads + k.thread());
            const SpanFields run = runs.nearest(k, index);
            auto taps = k.vars<F32>("tap", past + 1, 0.0F);
            Var<F32> shift("shift", 0.0F);
            auto held = k.vars<F32>("held", past, 0.0F);
            k.when(runs.has_rows(k, index, run) && channel < x.columns, [&] {
                for (int tap = 0; tap <= past; ++tap) taps[tap] = weight[channel].load(tap);
                if (bias) shift = bias[0].load(channel);
                k.when(own_chunk == 0 && !run.fresh, [&] {
                    for (int i = 0; i < past; ++i) held[i] = state[run.slot].load(channel + i * x.columns);
                });
            });
            k.await_inputs();
            runs.clear_padding(k, index, y, k.group_id() % blocks * threads, threads);
            k.leave_if(channel >= x.columns || run.rows == 0);
            // Counted from the oldest row of the state. With no branch, all these loads are in flight together.
            // NVIDIA's OpenCL gave wrong sums for max(at, past) - past with the state stored before the rows.
            const auto history = [&](U32 at) {
                Var<F32> value("value", x[min(run.first + at - past, runs.rows.in(k)-1)].load(channel));
                for (int i = 0; i < past; ++i) value = select(at == i, held[i].get(), value.get());
                return value.get();
            };
            const auto histories = [&](const char* name, U32 first, int count) {
                std::vector<Var<F32>> values;
                values.reserve(count);
                for (int i = 0; i < count; ++i) values.emplace_back(name, history(first + i));
                return values;
            };
            k.long_loop("begin", own_chunk * chunk, run.rows, chunks.in(k)*chunk, [&](U32 begin) {
                const U32 sure = run.rows - run.drafts;
                const std::vector<Var<F32>> kept = histories("kept", sure, past);
                const auto store = [&](U32 slot, std::span<const Var<F32>> values) {
                    for (int i = 0; i < past; ++i) state[slot].store(channel + i * x.columns, values[i].get());
                };
                const auto emit = [&](U32 row, std::span<const Var<F32>> window) {
                    Var<F32> sum("sum", shift.get());
                    for (int i = 0; i <= past; ++i) sum = fma(window[i], taps[i].get(), sum);
                    y[run.first + row].store(channel, op.activated != 0 ? sum * sigmoid(sum) : sum.get());
                    k.when(row >= sure, [&] { store(run.slot_after(row + 1 - sure), window.subspan(1)); });
                };
                const U32 end = min(begin + chunk, run.rows);
                k.long_loop("row", begin, end, together, [&](U32 row) {
                    const std::vector<Var<F32>> window = histories("window", row, past + together);
                    for (int i = 0; i < together; ++i)
                        k.when(row + i < end, [&] { emit(row + i, std::span(window).subspan(i)); });
                });
                k.when(begin == 0 && sure > 0, [&] { store(run.slot, kept); });
            });
        }));
}

void scan(Target& target, const graph::Node& node) {
    const std::vector<Tensor>& in = node.inputs;
    const int groups = node.as<graph::Scan>()->groups;
    LaunchBuilder builder("scan");
    const Recurrence op{.delta = false,
                        .heads = in[3].columns,
                        .head = in[0].columns / in[3].columns,
                        .size = in[1].columns / groups,
                        .key_heads = groups,
                        .grouped = true,
                        .values = builder.read("x", in[0]),
                        .keys = builder.read("B", in[1]),
                        .queries = builder.read("C", in[2]),
                        .time = builder.read("dt", in[3]),
                        .constants = builder.read("constants", in[4]),
                        .state = builder.update("state", in[5]),
                        .output = builder.write("output", node.outputs[0])};
    recur(target, builder, op, in[6], in[0].rows);
}

void delta_rule(Target& target, const graph::Node& node) {
    const std::vector<Tensor>& in = node.inputs;
    const graph::DeltaRule rule = *node.as<graph::DeltaRule>();
    LaunchBuilder builder("delta_rule");
    builder.fix(key_of(rule));
    const Recurrence op{.delta = true,
                        .heads = in[3].columns,
                        .head = in[2].columns / in[3].columns,
                        .size = in[0].columns / rule.key_heads,
                        .key_heads = rule.key_heads,
                        .grouped = rule.grouped != 0,
                        .epsilon = rule.epsilon,
                        .values = builder.read("values", in[2]),
                        .keys = builder.read("keys", in[1]),
                        .queries = builder.read("queries", in[0]),
                        .time = builder.read("alpha", in[3]),
                        .beta = builder.read("beta", in[4]),
                        .constants = builder.read("constants", in[5]),
                        .state = builder.update("state", in[6]),
                        .output = builder.write("output", node.outputs[0])};
    recur(target, builder, op, in[7], in[2].rows);
}

}  // namespace millrace::gpu
