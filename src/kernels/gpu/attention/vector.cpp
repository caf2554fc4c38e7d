// A team of lanes takes a KV slot at a time, a vec4 of it each, and keeps a softmax of its own. The teams meet at the
// end.
#include "kernels/gpu/attention/schedules.h"

namespace millrace::gpu {
namespace {

struct VectorSchedule {
    int threads;
    int lanes;     ///< that share a KV slot
    int heads;     ///< query heads that share each read of the cache
    int kv_slots;  ///< that a team fetches at a time
    int splits;    ///< workgroups that share a row's context
    int fresh;     ///< rows whose keys and values a workgroup computes

    int teams() const { return threads / lanes; }
    int chunk() const { return teams() * kv_slots; }
    int shared_bytes() const {
        return 4 * (teams() * (8 * lanes + 4) + 8 * lanes * (heads + fresh)) + Kernel::reduction_bytes;
    }
};

/// Heads share reads of the cache when reading is the cost, or when there are workgroups to spare.
int sharing_heads(const Target& target, const Attending& job, int lanes, bool deep) {
    const graph::Attention& op = job.op;
    const int rows = job.output.rows;
    const int room = target.capabilities.shared_bytes / 8 / (32 * lanes) - 1;
    for (int heads = std::min(rows > 1 || target.policy.deterministic ? 4 : 2, room); heads > 1; --heads) {
        const bool enough = deep || rows * op.heads / heads >= target.compute_units() * 3 / 4;
        if (op.heads / op.kv_heads % heads == 0 && enough) return heads;
    }
    return 1;
}

VectorSchedule schedule_vector(const Target& target, const Attending& job) {
    const graph::Attention& op = job.op;
    const int units = target.compute_units();
    const int depth = depth_of(job);
    const bool deterministic = target.policy.deterministic;
    // Splitting costs a stage to merge, which a shallow context does not earn back.
    const bool deep = depth > 256 || deterministic;
    VectorSchedule schedule{.lanes = power_above(graph::padded_head(std::max(op.key_head, op.value_head)) / 8)};
    schedule.fresh = job.fresh ? job.fresh_rows() : 0;
    schedule.heads = sharing_heads(target, job, schedule.lanes, deep);
    schedule.kv_slots = deep || job.output.rows > 32 ? 4 : 2;

    const int workgroups = job.output.rows * op.heads / schedule.heads;
    const int alone = deep ? 256 : std::clamp(32 * schedule.lanes, 256, 512);
    // Several fresh rows keep more subgroups busy.
    const int most_alone = schedule.fresh > 1 ? units : units / 2;
    const int wanted = workgroups > 2 * units || deterministic ? 128 : workgroups > most_alone ? 256 : alone;
    schedule.threads = target.threads(std::max(wanted, schedule.lanes));
    while (schedule.shared_bytes() > target.capabilities.shared_bytes && schedule.threads > schedule.lanes)
        schedule.threads /= 2;

    const int filling = (depth > 2048 ? 4 : 2) * units / workgroups;
    schedule.splits = deep ? std::clamp(filling, 1, std::min(64, divide_up(depth, schedule.chunk()))) : 1;
    if (deterministic) schedule.splits = deterministic_splits;
    return schedule;
}

struct Operands {
    Operands(LaunchBuilder& builder, const Attending& job, const Tensor& result)
        : context(builder, job), queries(builder, job.queries), output(builder.write("output", result)) {
        if (job.fresh) fresh = {HeadReader(builder, (*job.fresh)[0]), HeadReader(builder, (*job.fresh)[1])};
    }

    Context context;
    HeadReader queries;
    View output;
    std::vector<HeadReader> fresh;
};

class VectorAttention {
public:
    VectorAttention(Kernel& k, const VectorSchedule& schedule, const Operands& operands)
        : k_(k),
          schedule_(schedule),
          operands_(operands),
          context_(operands.context),
          op_(context_.op),
          width_(8 * schedule.lanes),
          split_(k.let("split", k.group_id() % schedule.splits)),
          first_head_(
              k.let("first_head", k.group_id() / schedule.splits % (op_.heads / schedule.heads) * schedule.heads)),
          row_(k.let("row", k.group_id() / (schedule.splits * op_.heads / schedule.heads))),
          kv_head_(k.let("kv_head", first_head_ / context_.group())),
          lane_(k.let("lane", k.thread() % schedule.lanes)),
          team_(k.let("team", k.thread() / schedule.lanes)),
          padding_(k.let("padding", RowInfos::padding(context_.row_info.run(row_)))),
          // When decoding, the page table is read without waiting for the row's place.
          run_(op_.decoding != 0 ? row_ : select(padding_, 0, context_.row_info.run(row_))),
          position_(k.let("position", context_.row_info.position(row_))),
          first_(k.let("first", context_.first(position_))),
          end_(k.let("end", select(padding_, 0, context_.row_info.last(row_) + 1))),
          first_fresh_(k.let("first_fresh", find_first_fresh())),
          mask_(context_.mask_of(k, row_)) {}

    void run() {
        const U32 begin = (context_.starts_late() ? first_ / schedule_.kv_slots * schedule_.kv_slots : U32(0)) +
                          split_ * schedule_.chunk();
        for (int i = 0; i < 2 * schedule_.kv_slots; ++i)
            fetched_.push_back(k_.vars<U32>("fetched", cache(i % 2).words(8), 0));
        k_.pin([&] { find_kv_slots(begin); });
        const bool is_early = k_.is_early();
        if (is_early) k_.pin([&] { fetch(begin); });
        k_.await_inputs();
        const Words prepared = prepare();
        if (!is_early) k_.pin([&] { fetch(begin); });
        k_.barrier();
        start(prepared);
        const int step = schedule_.splits * schedule_.chunk();
        k_.long_loop("chunk", begin, end_, step, [&](U32 chunk) {
            if (!operands_.fresh.empty()) take_fresh(chunk, prepared);
            std::vector<std::vector<U32>> spans;
            spans.reserve(fetched_.size());
            for (const auto& words : fetched_) spans.push_back(values_of(words));
            k_.when(chunk + step < end_, [&] {
                find_kv_slots(chunk + step);
                fetch(chunk + step);
            });
            std::vector<Bool> valid;
            valid.reserve(schedule_.kv_slots);
            for (int i = 0; i < schedule_.kv_slots; ++i) valid.push_back(attended(chunk, i, end_));
            absorb(chunk, spans, valid);
        });
        const Words reduction = k_.shared("reduction", schedule_.teams() * (width_ + 4));
        for (int head = 0; head < schedule_.heads; ++head) finish(head, reduction);
    }

private:
    /// The position from which the cache does not hold the run's keys and values yet.
    U32 find_first_fresh() const {
        if (schedule_.fresh == 0) return end_;
        Var<U32> first("first", position_);
        for (int row = 0; row + 1 < schedule_.fresh; ++row)
            first = min(first, select(context_.row_info.run(row) == run_, context_.row_info.position(row), end_));
        return min(first, end_);
    }

    Bool attended(U32 chunk, int kv_slot, U32 end) const {
        const U32 position = chunk + team_ * schedule_.kv_slots + kv_slot;
        return context_.starts_late() ? position >= first_ && position < end : position < end;
    }

    const KvCache& cache(int part) const { return part == 0 ? context_.keys : context_.values; }

    void find_kv_slots(U32 chunk) {
        first_kv_slot_ = context_.pages.kv_slot(k_, run_, chunk + team_ * schedule_.kv_slots);
    }

    /// What is not attended to may hold anything, so it reads the first KV slot and is dropped later.
    void fetch(U32 chunk) {
        for (size_t i = 0; i < fetched_.size() / 2; ++i) {
            const U32 kv_slot = select(attended(chunk, static_cast<int>(i), first_fresh_), first_kv_slot_ + i, 0);
            for (int part = 0; part < 2; ++part)
                assign(fetched_[2 * i + part], cache(part).fetch(kv_slot, kv_head_, lane_, 8, schedule_.lanes));
        }
    }

    /// Computes the queries, and the fresh keys and values, once for all teams. Some lanes take each; where those
    /// are a subgroup, the others need not follow it.
    Words prepare() {
        const int subgroup = k_.capabilities().subgroup;
        const bool apart = subgroup > 0 && width_ <= 8 * subgroup;
        const int span = HeadReader::span_for(width_, apart ? subgroup : k_.threads());
        const int lanes = apart ? subgroup : width_ / span;
        const int readers = k_.threads() / lanes;
        const U32 lane = k_.thread() % lanes;
        const U32 reader_index = k_.thread() / lanes;
        const Words prepared = k_.shared("prepared", width_ * (schedule_.heads + schedule_.fresh));
        const auto compute = [&](const HeadReader& reader, U32 row, U32 head, Bool own,
                                 const std::function<void(int, F32, F32)>& store) {
            const auto body = [&] {
                const HeadReader::Slice slice = reader.read(row, head, lane, span);
                const F32 scale = reader.scale(reader.normalized() ? k_.lane_sum(slice.squares, lanes) : slice.squares);
                k_.when(own && lane < width_ / span, [&] {
                    for (int c = 0; c < span; c += 2) store(c, slice.values[c] * scale, slice.values[c + 1] * scale);
                });
            };
            apart ? k_.when(own, body) : body();
        };
        for (int first = 0; first < schedule_.heads; first += readers) {
            const U32 head = reader_index + first;
            compute(operands_.queries, row_, first_head_ + min(head, schedule_.heads - 1), head < schedule_.heads,
                    [&](int c, F32 a, F32 b) {
                        prepared.store(head * width_ + lane * span + c, a * op_.scale);
                        prepared.store(head * width_ + lane * span + (c + 1), b * op_.scale);
                    });
        }
        for (int part = 0; part < std::ssize(operands_.fresh); ++part) {
            const int busy = (schedule_.heads + part * schedule_.fresh) % readers;
            for (int first = 0; first < schedule_.fresh; first += readers) {
                const U32 index = (reader_index + (readers - busy)) % readers + first;
                const U32 line = schedule_.fresh == 1 ? U32(0) : min(index, schedule_.fresh - 1);
                const U32 start = (line + schedule_.heads) * width_ + lane * (span / 2);
                compute(operands_.fresh[part], op_.decoding != 0 ? row_ : line, kv_head_, index < schedule_.fresh,
                        [&](int c, F32 a, F32 b) {
                            prepared.store(start + (part * width_ + c) / 2, pack_for_cache(a, b));
                        });
            }
        }
        return prepared;
    }

    void start(Words prepared) {
        for (int vec4 = 0; vec4 < 2 * schedule_.heads; ++vec4) {
            append(queries_, floats_of(prepared.load_vec4(lane_ * 2 + (vec4 / 2 * width_ / 4 + vec4 % 2))));
        }
        const Bool leads = k_.let("leads", team_ == 0 && split_ == 0 && !padding_);
        sums_ = k_.vars<F32>("sum", 8 * schedule_.heads, 0.0F);
        for (int head = 0; head < schedule_.heads; ++head) {
            const View& sinks = context_.sinks;
            tops_.emplace_back("top",
                               sinks ? select(leads, sinks[0].load(first_head_ + head), no_score) : F32(no_score));
            totals_.emplace_back("total", sinks ? select(leads, F32(1.0F), 0.0F) : F32(0.0F));
        }
    }

    /// Fresh keys and values replace what was fetched for their positions. The row's own go to the cache.
    void take_fresh(U32 chunk, Words prepared) {
        const U32 first = chunk + team_ * schedule_.kv_slots;
        const auto fresh = [&](U32 at, int part) {
            const U32 line = schedule_.fresh == 1 ? U32(0) : min(row_ + at - position_, schedule_.fresh - 1);
            return prepared.load_vec4((line + schedule_.heads) * (width_ / 4) + lane_ + part * schedule_.lanes);
        };
        k_.when(first + schedule_.kv_slots > first_fresh_ && first < end_, [&] {
            const Bool writes = position_ - first < schedule_.kv_slots && first_head_ % context_.group() == 0;
            for (int part = 0; part < 2; ++part) {
                for (int i = 0; i < schedule_.kv_slots; ++i) {
                    const UVec4 words = fresh(first + i, part);
                    k_.when(first + i >= first_fresh_,
                            [&] { assign(fetched_[2 * i + part], {words[0], words[1], words[2], words[3]}); });
                }
                k_.when(writes && lane_ < cache(part).spans(8), [&] {
                    cache(part).store(first_kv_slot_ + (position_ - first), kv_head_, lane_, fresh(position_, part));
                });
            }
        });
    }

    /// `spans` is a key and a value for each KV slot.
    void absorb(U32 chunk, const std::vector<std::vector<U32>>& spans, const std::vector<Bool>& valid) {
        const size_t kv_slots = valid.size();
        std::vector<F32> dots;
        std::vector<std::vector<F32>> values;
        for (size_t kv_slot = 0; kv_slot < kv_slots; ++kv_slot) {
            const std::vector<F32> key = context_.keys.floats(spans[2 * kv_slot], lane_, 8, schedule_.lanes);
            for (size_t head = 0; head < tops_.size(); ++head) {
                Var<F32> dot("dot", queries_[8 * head] * key[0]);
                for (size_t i = 1; i < 8; ++i) dot = fma(queries_[8 * head + i], key[i], dot);
                dots.push_back(dot);
            }
            std::vector<U32> words;
            for (const U32& word : spans[2 * kv_slot + 1]) words.push_back(select(valid[kv_slot], word, 0));
            values.push_back(context_.values.floats(words, lane_, 8, schedule_.lanes));
        }
        dots = k_.reduce(dots, schedule_.lanes, Kernel::add);
        for (size_t head = 0; head < tops_.size(); ++head) {
            const F32 old_top = tops_[head];
            std::vector<F32> scores;
            for (size_t kv_slot = 0; kv_slot < kv_slots; ++kv_slot) {
                const F32 score = mask_.apply(k_, context_.capped(dots[kv_slot * tops_.size() + head]),
                                              [&] { return chunk + team_ * schedule_.kv_slots + kv_slot; });
                scores.push_back(select(valid[kv_slot], score, 2 * no_score));
                tops_[head] = max(tops_[head], scores.back());
            }
            const F32 top = tops_[head];
            const F32 fade = exp(old_top - top);
            totals_[head] *= fade;
            for (size_t i = 0; i < 8; ++i) sums_[8 * head + i] *= fade;
            for (size_t kv_slot = 0; kv_slot < kv_slots; ++kv_slot) {
                const F32 weight = exp(scores[kv_slot] - top);
                totals_[head] += weight;
                for (size_t i = 0; i < 8; ++i)
                    sums_[8 * head + i] = fma(weight, values[kv_slot][i], sums_[8 * head + i]);
            }
        }
    }

    /// A line of `reduction` is a team's sums and then its total. A few lanes add up each column.
    void finish(int head, Words reduction) {
        const int line = width_ + 4;
        if (head > 0 && k_.capabilities().subgroup >= k_.threads()) k_.barrier();
        const F32 top = k_.let("top", k_.workgroup_max(tops_[head]));
        const F32 fade = exp(tops_[head] - top);
        for (int vec4 = 0; vec4 < 2; ++vec4) {
            reduction.store_vec4(team_ * (line / 4) + lane_ * 2 + vec4,
                                 vec4_of(make_four([&](int i) { return sums_[8 * head + 4 * vec4 + i] * fade; })));
        }
        k_.when(lane_ == 0, [&] { reduction.store(team_ * line + width_, totals_[head] * fade); });
        k_.barrier();
        const int lanes = std::clamp(std::min(k_.threads() / width_, k_.capabilities().subgroup), 1, schedule_.teams());
        const U32 part = k_.thread() % lanes;
        for (int first = 0; first < op_.value_head; first += k_.threads() / lanes) {
            const U32 column = k_.thread() / lanes + first;
            auto sums = k_.vars<F32>("all", 2, 0.0F);
            for (int other = 0; other < schedule_.teams(); other += lanes) {
                sums[0] += reduction.load_float(part * line + min(column, width_ - 1) + other * line);
                sums[1] += reduction.load_float(part * line + (other * line + width_));
            }
            const std::vector<F32> all = k_.reduce({sums[0], sums[1]}, lanes, Kernel::add);
            k_.when(part == 0 && column < op_.value_head,
                    [&] { store(first_head_ + head, column, all[0], top, all[1]); });
        }
    }

    void store(U32 head, U32 column, F32 sum, F32 top, F32 total) {
        if (schedule_.splits == 1)
            return operands_.output[row_].store(head * op_.value_head + column, select(padding_, 0.0F, sum / total));
        const Row partial = operands_.output[(row_ * op_.heads + head) * schedule_.splits + split_];
        partial.store(column, sum);
        k_.when(column == 0, [&] {
            partial.store(op_.value_head, top);
            partial.store(op_.value_head + 1, total);
        });
    }

    Kernel& k_;
    const VectorSchedule& schedule_;
    const Operands& operands_;
    const Context& context_;
    const graph::Attention& op_;
    int width_;  ///< columns that a team's lanes cover
    U32 split_;
    U32 first_head_;
    U32 row_;
    U32 kv_head_;
    U32 lane_;
    U32 team_;
    Bool padding_;
    U32 run_;
    U32 position_;
    U32 first_;
    U32 end_;
    U32 first_fresh_;
    MaskRow mask_;
    Var<U32> first_kv_slot_{"first_kv_slot", 0};  ///< of those fetched
    std::vector<std::vector<Var<U32>>> fetched_;
    std::vector<F32> queries_;
    std::vector<Var<F32>> tops_;
    std::vector<Var<F32>> totals_;
    std::vector<Var<F32>> sums_;
};

}  // namespace

void vector_attention(Target& target, const Attending& fused) {
    const auto is_mixed = [](const Heads& heads) { return heads.hadamard > 1; };
    const bool fuses = !is_mixed(fused.queries) && !(fused.fresh && std::ranges::any_of(*fused.fresh, is_mixed)) &&
                       !target.policy.deterministic;
    const Attending job = fuses ? fused : unfused(target, fused);
    const VectorSchedule schedule = schedule_vector(target, job);
    const int items = job.output.rows * job.op.heads;
    const Tensor result = schedule.splits > 1 ? partials_of(target, job, schedule.splits) : job.output;
    LaunchBuilder builder(schedule.splits > 1 ? "attention_split" : "attention");
    builder.fix(schedule.heads, schedule.kv_slots, schedule.splits, schedule.fresh);
    const Operands operands(builder, job, result);
    const Context& context = operands.context;
    builder.read_early(
        {context.row_info.view.operand, context.pages.operand(), context.keys.operand(), context.values.operand()});
    target.launches.push_back(builder.finish(static_cast<int64_t>(items) / schedule.heads * schedule.splits,
                                             schedule.threads,
                                             [=](Kernel& k) { VectorAttention(k, schedule, operands).run(); }));
    if (schedule.splits > 1) merge_splits(target, job, result, schedule.splits);
}

}  // namespace millrace::gpu
