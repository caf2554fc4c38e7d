// A run of lanes takes a cell at a time, a quad of it each, and keeps a softmax of its own. The runs meet at the end.
#include "kernels/gpu/attention/schedules.h"

namespace millrace::gpu {
namespace {

struct Plan {
    int threads;
    int lanes;   ///< that share a cell
    int heads;   ///< query heads that share each read of the cache
    int cells;   ///< that a run fetches at a time
    int splits;  ///< workgroups that share a row's context

    int runs() const { return threads / lanes; }
    int chunk() const { return runs() * cells; }
    int shared_bytes() const {
        return 4 * (runs() * (8 * lanes + 4) + 8 * lanes * (heads + 1)) + Kernel::reduction_bytes;
    }
};

/// Heads share reads of the cache when reading is the cost, or when there are workgroups to spare.
int sharing_heads(const Target& target, const Attending& job, int lanes, bool deep) {
    const graph::Attention& op = job.op;
    const int rows = job.output.rows;
    const int room = target.capabilities.shared_bytes / 8 / (32 * lanes) - 1;
    for (int heads = std::min(rows > 1 ? 4 : 2, room); heads > 1; --heads) {
        const bool enough = deep || rows * op.heads / heads >= target.compute_units() * 3 / 4;
        if (op.heads / op.kv_heads % heads == 0 && enough) return heads;
    }
    return 1;
}

Plan plan_rows(const Target& target, const Attending& job) {
    const graph::Attention& op = job.op;
    const int units = target.compute_units();
    const int depth = std::min(job.pages.columns * graph::page_cells, op.window > 0 ? op.window : INT32_MAX);
    // Splitting costs a stage to merge, which a shallow context does not earn back.
    const bool deep = depth > 256;
    Plan plan{.lanes = power_above(graph::padded_head(std::max(op.key_head, op.value_head)) / 8)};
    plan.heads = sharing_heads(target, job, plan.lanes, deep);
    plan.cells = deep || job.output.rows > 32 ? 4 : 2;

    const int workgroups = job.output.rows * op.heads / plan.heads;
    const int alone = deep ? 256 : std::clamp(32 * plan.lanes, 256, 512);
    const int wanted = workgroups > 2 * units ? 128 : workgroups > units / 2 ? 256 : alone;
    plan.threads = target.threads(std::max(wanted, plan.lanes));
    while (plan.shared_bytes() > target.capabilities.shared_bytes && plan.threads > plan.lanes) plan.threads /= 2;

    const int filling = (depth > 2048 ? 4 : 2) * units / workgroups;
    plan.splits = deep ? std::clamp(filling, 1, std::min(64, divide_up(depth, plan.chunk()))) : 1;
    return plan;
}

/// A split's result is its weighted values, then its largest score and its sum of weights.
int partial_width(const graph::Attention& op) { return op.value_head + 2; }

struct Operands {
    Operands(Draft& draft, const Attending& job, const Tensor& result)
        : context(draft, job), queries(draft, job.queries), output(draft.write("output", result)) {
        if (job.fresh) fresh = {HeadReader(draft, (*job.fresh)[0]), HeadReader(draft, (*job.fresh)[1])};
    }

    Context context;
    HeadReader queries;
    View output;
    std::vector<HeadReader> fresh;
};

std::vector<F32> halves_of(Quad quad) {
    std::vector<F32> values;
    for (int i = 0; i < 4; ++i) {
        values.push_back(low_half(quad[i]));
        values.push_back(high_half(quad[i]));
    }
    return values;
}

class RowAttention {
public:
    RowAttention(Kernel& k, const Plan& plan, const Operands& operands)
        : k_(k),
          plan_(plan),
          operands_(operands),
          context_(operands.context),
          op_(context_.op),
          width_(8 * plan.lanes),
          split_(k.let("split", k.group_id() % plan.splits)),
          first_head_(k.let("first_head", k.group_id() / plan.splits % (op_.heads / plan.heads) * plan.heads)),
          row_(k.let("row", k.group_id() / (plan.splits * op_.heads / plan.heads))),
          kv_head_(k.let("kv_head", first_head_ / context_.group())),
          lane_(k.let("lane", k.thread() % plan.lanes)),
          own_run_(k.let("own_run", k.thread() / plan.lanes)),
          padding_(k.let("padding", Places::padding(context_.places.run(row_)))),
          // When decoding, the page table is read without waiting for the row's place.
          run_(op_.decoding != 0 ? row_ : select(padding_, 0, context_.places.run(row_))),
          first_(k.let("first", context_.first(context_.places.position(row_)))),
          end_(k.let("end", select(padding_, 0, context_.places.last(row_) + 1))) {}

    void run() {
        const U32 begin = (op_.window > 0 ? first_ / plan_.cells * plan_.cells : U32(0)) + split_ * plan_.chunk();
        fetched_ = k_.vars<Quad>("fetched", 2 * plan_.cells, make_quad(0, 0, 0, 0));
        k_.pin([&] { find_cells(begin); });
        const Words prepared = prepare();
        k_.pin([&] { fetch(begin); });
        k_.barrier();
        start(prepared);
        const int step = plan_.splits * plan_.chunk();
        k_.long_loop("chunk", begin, end_, step, [&](U32 chunk) {
            if (!operands_.fresh.empty()) take_fresh(chunk, prepared);
            const std::vector<Quad> quads(fetched_.begin(), fetched_.end());
            k_.when(chunk + step < end_, [&] {
                find_cells(chunk + step);
                fetch(chunk + step);
            });
            std::vector<Bool> valid;
            valid.reserve(plan_.cells);
            for (int i = 0; i < plan_.cells; ++i) valid.push_back(attended(chunk, i, end_));
            absorb(quads, valid);
        });
        const Words meeting = k_.shared("meeting", plan_.runs() * (width_ + 4));
        for (int head = 0; head < plan_.heads; ++head) finish(head, meeting);
    }

private:
    Bool attended(U32 chunk, int cell, U32 end) const {
        const U32 position = chunk + own_run_ * plan_.cells + cell;
        return op_.window > 0 ? position >= first_ && position < end : position < end;
    }

    U32 quad_in(const View& cache, int quads, U32 cell) const {
        return cell * (cache.stride / 4) + kv_head_ * quads + (quads < plan_.lanes ? min(lane_, quads - 1) : lane_);
    }

    void find_cells(U32 chunk) { first_cell_ = context_.pages.cell(k_, run_, chunk + own_run_ * plan_.cells); }

    /// What is not attended to may hold anything, so it reads the first cell and is dropped later.
    void fetch(U32 chunk) {
        for (size_t i = 0; i < fetched_.size() / 2; ++i) {
            const U32 cell =
                select(attended(chunk, static_cast<int>(i), operands_.fresh.empty() ? end_ : max(end_, 1) - 1),
                       first_cell_ + i, 0);
            fetched_[2 * i] = context_.keys.words().load_quad(quad_in(context_.keys, context_.key_quads(), cell));
            fetched_[2 * i + 1] =
                context_.values.words().load_quad(quad_in(context_.values, context_.value_quads(), cell));
        }
    }

    /// Computes the queries, and the fresh key and value, once for all runs. A team of lanes takes each; where a team
    /// is a subgroup, the others need not follow it.
    Words prepare() {
        const int subgroup = k_.capabilities().subgroup;
        const bool apart = subgroup > 0 && width_ <= 8 * subgroup;
        const int span = HeadReader::span_for(width_, apart ? subgroup : k_.threads());
        const int lanes = apart ? subgroup : width_ / span;
        const int teams = k_.threads() / lanes;
        const U32 lane = k_.thread() % lanes;
        const U32 team = k_.thread() / lanes;
        const Words prepared = k_.shared("prepared", width_ * (plan_.heads + 1));
        const auto compute = [&](const HeadReader& reader, U32 head, Bool own,
                                 const std::function<void(int, F32, F32)>& store) {
            const auto body = [&] {
                const HeadReader::Slice slice = reader.read(row_, head, lane, span);
                const F32 scale = reader.scale(reader.normalized() ? k_.lane_sum(slice.squares, lanes) : slice.squares);
                k_.when(own && lane < width_ / span, [&] {
                    for (int c = 0; c < span; c += 2) store(c, slice.values[c] * scale, slice.values[c + 1] * scale);
                });
            };
            apart ? k_.when(own, body) : body();
        };
        for (int first = 0; first < plan_.heads; first += teams) {
            const U32 head = team + first;
            compute(operands_.queries, first_head_ + min(head, plan_.heads - 1), head < plan_.heads,
                    [&](int c, F32 a, F32 b) {
                        prepared.store(head * width_ + lane * span + c, a * op_.scale);
                        prepared.store(head * width_ + lane * span + (c + 1), b * op_.scale);
                    });
        }
        for (int i = 0; i < std::ssize(operands_.fresh); ++i) {
            compute(operands_.fresh[i], kv_head_, team == (plan_.heads + i) % teams, [&](int c, F32 a, F32 b) {
                prepared.store(lane * (span / 2) + (plan_.heads * width_ + (i * width_ + c) / 2), pack_for_cache(a, b));
            });
        }
        return prepared;
    }

    void start(Words prepared) {
        for (int quad = 0; quad < 2 * plan_.heads; ++quad) {
            queries_.append_range(floats_of(prepared.load_quad(lane_ * 2 + (quad / 2 * width_ / 4 + quad % 2))));
        }
        const Bool leads = k_.let("leads", own_run_ == 0 && split_ == 0 && !padding_);
        sums_ = k_.vars<F32>("sum", 8 * plan_.heads, 0.0F);
        for (int head = 0; head < plan_.heads; ++head) {
            const View& sinks = context_.sinks;
            tops_.emplace_back("top",
                               sinks ? select(leads, sinks[0].load(first_head_ + head), no_score) : F32(no_score));
            totals_.emplace_back("total", sinks ? select(leads, F32(1.0F), 0.0F) : F32(0.0F));
        }
    }

    /// The row's own key and value replace what was fetched for its position, and go to the cache.
    void take_fresh(U32 chunk, Words prepared) {
        const U32 cell = end_ - 1 - (chunk + own_run_ * plan_.cells);
        k_.when(cell < plan_.cells, [&] {
            for (int part = 0; part < 2; ++part) {
                const Quad fresh = prepared.load_quad(lane_ + (plan_.heads * width_ / 4 + part * plan_.lanes));
                for (int i = 0; i < plan_.cells; ++i) k_.when(cell == i, [&] { fetched_[2 * i + part] = fresh; });
                const View& cache = part == 0 ? context_.keys : context_.values;
                const int quads = part == 0 ? context_.key_quads() : context_.value_quads();
                k_.when(first_head_ % context_.group() == 0 && lane_ < quads,
                        [&] { cache.words().store_quad(quad_in(cache, quads, first_cell_ + cell), fresh); });
            }
        });
    }

    /// `quads` is a key and a value for each cell.
    void absorb(const std::vector<Quad>& quads, const std::vector<Bool>& valid) {
        const size_t cells = valid.size();
        std::vector<F32> dots;
        std::vector<std::vector<F32>> values;
        for (size_t cell = 0; cell < cells; ++cell) {
            const std::vector<F32> key = halves_of(quads[2 * cell]);
            for (size_t head = 0; head < tops_.size(); ++head) {
                Var<F32> dot("dot", queries_[8 * head] * key[0]);
                for (size_t i = 1; i < 8; ++i) dot = fma(queries_[8 * head + i], key[i], dot);
                dots.push_back(dot);
            }
            const auto word = [&](int i) { return select(valid[cell], quads[2 * cell + 1][i], 0); };
            values.push_back(halves_of(make_quad(word(0), word(1), word(2), word(3))));
        }
        dots = k_.reduce(dots, plan_.lanes, Kernel::add);
        for (size_t head = 0; head < tops_.size(); ++head) {
            const F32 old_top = tops_[head];
            std::vector<F32> scores;
            for (size_t cell = 0; cell < cells; ++cell) {
                scores.push_back(select(valid[cell], context_.capped(dots[cell * tops_.size() + head]), 2 * no_score));
                tops_[head] = max(tops_[head], scores.back());
            }
            const F32 top = tops_[head];
            const F32 fade = exp(old_top - top);
            totals_[head] *= fade;
            for (size_t i = 0; i < 8; ++i) sums_[8 * head + i] *= fade;
            for (size_t cell = 0; cell < cells; ++cell) {
                const F32 weight = exp(scores[cell] - top);
                totals_[head] += weight;
                for (size_t i = 0; i < 8; ++i) sums_[8 * head + i] = fma(weight, values[cell][i], sums_[8 * head + i]);
            }
        }
    }

    /// A line of `meeting` is a run's sums and then its total. A few lanes add up each column.
    void finish(int head, Words meeting) {
        const int line = width_ + 4;
        if (head > 0 && k_.capabilities().subgroup >= k_.threads()) k_.barrier();
        const F32 top = k_.let("top", k_.workgroup_max(tops_[head]));
        const F32 fade = exp(tops_[head] - top);
        for (int quad = 0; quad < 2; ++quad) {
            meeting.store_quad(own_run_ * (line / 4) + lane_ * 2 + quad,
                               quad_of(make_four([&](int i) { return sums_[8 * head + 4 * quad + i] * fade; })));
        }
        k_.when(lane_ == 0, [&] { meeting.store(own_run_ * line + width_, totals_[head] * fade); });
        k_.barrier();
        const int lanes = std::clamp(std::min(k_.threads() / width_, k_.capabilities().subgroup), 1, plan_.runs());
        const U32 part = k_.thread() % lanes;
        for (int first = 0; first < op_.value_head; first += k_.threads() / lanes) {
            const U32 column = k_.thread() / lanes + first;
            auto sums = k_.vars<F32>("all", 2, 0.0F);
            for (int run = 0; run < plan_.runs(); run += lanes) {
                sums[0] += meeting.load_float(part * line + min(column, width_ - 1) + run * line);
                sums[1] += meeting.load_float(part * line + (run * line + width_));
            }
            const std::vector<F32> all = k_.reduce({sums[0], sums[1]}, lanes, Kernel::add);
            k_.when(part == 0 && column < op_.value_head,
                    [&] { store(first_head_ + head, column, all[0], top, all[1]); });
        }
    }

    void store(U32 head, U32 column, F32 sum, F32 top, F32 total) {
        if (plan_.splits == 1)
            return operands_.output[row_].store(head * op_.value_head + column, select(padding_, 0.0F, sum / total));
        const Row partial = operands_.output[(row_ * op_.heads + head) * plan_.splits + split_];
        partial.store(column, sum);
        k_.when(column == 0, [&] {
            partial.store(op_.value_head, top);
            partial.store(op_.value_head + 1, total);
        });
    }

    Kernel& k_;
    const Plan& plan_;
    const Operands& operands_;
    const Context& context_;
    const graph::Attention& op_;
    int width_;  ///< columns that a run's lanes cover
    U32 split_;
    U32 first_head_;
    U32 row_;
    U32 kv_head_;
    U32 lane_;
    U32 own_run_;
    Bool padding_;
    U32 run_;
    U32 first_;
    U32 end_;
    Var<U32> first_cell_{"first_cell", 0};  ///< of those fetched
    std::vector<Var<Quad>> fetched_;
    std::vector<F32> queries_;
    std::vector<Var<F32>> tops_;
    std::vector<Var<F32>> totals_;
    std::vector<Var<F32>> sums_;
};

/// A few lanes share each column's splits, so that every load is in flight at once.
Launch merge(const Target& target, const Attending& job, const Tensor& partials, int splits) {
    Draft draft("attention_merge");
    const View parts = draft.read("partials", partials);
    const View y = draft.write("output", job.output);
    const int heads = job.op.heads;
    const int size = job.op.value_head;
    draft.fix(splits, heads);
    const int lanes = std::clamp(power_above(splits / 4), 1, std::clamp(target.capabilities.subgroup, 1, 4));
    constexpr int threads = 128;
    const int blocks = divide_up(size, threads / lanes);
    return draft.finish(static_cast<int64_t>(job.output.rows) * heads * blocks, threads, [=](Kernel& k) {
        const U32 item = k.let("item", k.group_id() / blocks);
        const U32 column = k.let("column", k.group_id() % blocks * (threads / lanes) + k.thread() / lanes);
        std::vector<std::array<F32, 3>> own;
        Var<F32> largest("largest", no_score);
        for (int first = 0; first < splits; first += lanes) {
            const U32 split = k.thread() % lanes + first;
            const Row part = parts[item * splits + min(split, splits - 1)];
            own.push_back({part.load(min(column, size - 1)), select(split < splits, part.load(size), 2 * no_score),
                           part.load(size + 1)});
        }
        for (const auto& part : own) largest = max(largest, part[1]);
        const F32 top = k.lane_max(largest, lanes);
        Var<F32> sum("sum", 0.0F);
        Var<F32> total("total", 0.0F);
        for (const auto& [value, own_top, own_total] : own) {
            const F32 fade = exp(own_top - top);
            sum += value * fade;
            total += own_total * fade;
        }
        const std::vector<F32> all = k.reduce({sum, total}, lanes, Kernel::add);
        k.when(k.thread() % lanes == 0 && column < size, [&] {
            y[item / heads].store(item % heads * size + column, select(all[1] == 0.0F, 0.0F, all[0] / all[1]));
        });
    });
}

}  // namespace

void attend_by_rows(Target& target, const Attending& job) {
    const Plan plan = plan_rows(target, job);
    const int items = job.output.rows * job.op.heads;
    const Tensor result = plan.splits > 1 ? target.scratch(items * plan.splits, partial_width(job.op)) : job.output;
    Draft draft(plan.splits > 1 ? "attention_split" : "attention");
    draft.fix(plan.heads, plan.cells, plan.splits, job.fresh.has_value());
    const Operands operands(draft, job, result);
    target.launches.push_back(draft.finish(static_cast<int64_t>(items) / plan.heads * plan.splits, plan.threads,
                                           [=](Kernel& k) { RowAttention(k, plan, operands).run(); }));
    if (plan.splits > 1) target.launches.push_back(merge(target, job, result, plan.splits));
}

}  // namespace millrace::gpu
