// The product by dot products. A thread takes one row of weights, so a subgroup reads adjacent memory and shares each
// activation, and no sum crosses threads until the slices of a row meet at the end.
#include "kernels/gpu/product/parts.h"

namespace millrace::gpu {
namespace {

/// The staged rows of a block.
struct Activations {
    Words words;
    Staged form;
    std::vector<U32> starts;  ///< in quads, for each token
};

int partial_words(const Target& target, const DotPlan& plan, int streams) {
    const int threads = plan.lanes * plan.slices;
    const int room = std::max(1, target.capabilities.shared_bytes / 4 / 4 / threads / streams);
    return threads * streams * std::min(plan.tokens * plan.tiles, power_below(room));
}

int tiles_of(const DotPlan& plan, const Piece& piece) {
    return plan.tiles > 1 ? divide_up(piece.rows(), tile_rows * plan.tiles) : divide_up(piece.rows(), plan.lanes);
}

/// One workgroup's work on one part.
class Dots {
public:
    Dots(Kernel& k, const DotPlan& plan, const Part& part, const Block& block, U32 tile)
        : k_(k),
          plan_(plan),
          part_(part),
          block_(block),
          decoder_(k, part.layout(), plan.batch),
          batches_(part.layout().groups / plan.batch),
          lines_(plan.tiles * part.streams()),
          first_row_(k.let("first_row", tile * (plan.lanes * plan.tiles) + k.thread() % plan.lanes)),
          slice_(k.let("slice", k.thread() / plan.lanes)) {
        for (int line = 0; line < lines_; ++line)
            fetched_.push_back(variables_of("fetched", fetch(line, min(slice_, batches_ - 1))));
        if (plan.tokens * plan.tiles == 1)
            early_ = part.sink.fused.fetch(block.output_row(0), min(first_row_, part.rows() - 1));
    }

    void accumulate(const Activations& x) {
        sums_ = k_.vars<F32>("sum", plan_.tokens * lines_, 0.0F);
        if (batches_ <= plan_.slices) {
            when_below(k_, slice_, batches_, plan_.slices, [&] { add_batch(x, current(), slice_); });
            return;
        }
        k_.loop("batch", slice_, batches_, plan_.slices, [&](U32 batch) {
            const auto words = current();
            const U32 next = batch + plan_.slices;
            k_.when(next < batches_, [&] {
                for (int line = 0; line < lines_; ++line) assign(fetched_[line], fetch(line, next));
            });
            add_batch(x, words, batch);
        });
    }

    /// Each (token, tile) is an item. As many as fit meet in `partial`, where a run of lanes finishes each.
    void finish(const Activations& x, Words partial, int words, U32 stride) {
        const int streams = part_.streams();
        const int items = plan_.tokens * plan_.tiles;
        const int at_once = words / streams / k_.threads();
        for (int first = 0; first < items; first += at_once) {
            const int count = std::min(at_once, items - first);
            if (first > 0) k_.barrier();
            for (int i = 0; i < count * streams; ++i) {
                partial.store(k_.thread() + i * k_.threads(), sums_[first * streams + i].get());
            }
            k_.barrier();
            k_.spread(count * plan_.lanes, [&](U32 i) {
                const U32 item = count == 1 ? U32(0) : i / plan_.lanes;
                const U32 token = (item + first) / plan_.tiles;
                const U32 row = first_row_ + (item + first) % plan_.tiles * tile_rows;
                const U32 staged_row = stride * (stages_itself_ ? token : block_.input_row(token));
                const F32 factor = x.words.load_float(staged_row + x.form.factor);
                k_.when(row < part_.rows() && block_.holds(token),
                        [&] { store(token, row, factor, partial, item * (streams * k_.threads()) + i % plan_.lanes); });
            });
        }
    }

    bool stages_itself_ = false;

private:
    std::vector<U32> fetch(int line, U32 batch) const {
        const U32 tile = min(first_row_ / tile_rows + line / part_.streams(), part_.tiles() - 1);
        return decoder_.fetch(Words(part_.weights[line % part_.streams()].operand),
                              block_.matrix * part_.tiles() + tile, first_row_ % tile_rows, batch);
    }

    std::vector<std::vector<U32>> current() const {
        std::vector<std::vector<U32>> words;
        words.reserve(fetched_.size());
        for (const auto& line : fetched_) words.push_back(values_of(line));
        return words;
    }

    void add_batch(const Activations& x, const std::vector<std::vector<U32>>& words, U32 batch) {
        for (int index = 0; index < plan_.batch; ++index) {
            x.form.form == Form::Bytes ? add_bytes(x, words, batch, index) : add_floats(x, words, batch, index);
        }
    }

    void add_floats(const Activations& x, const std::vector<std::vector<U32>>& words, U32 batch, int index) {
        std::vector<std::vector<F32>> weights;
        weights.reserve(words.size());
        for (const auto& line : words) weights.push_back(decoder_.floats(line, batch, index));
        for (int token = 0; token < plan_.tokens; ++token) {
            for (int quad = 0; quad < 8; ++quad) {
                const Four v =
                    floats_of(x.words.load_quad(x.starts[token] + batch * (8 * plan_.batch) + (8 * index + quad)));
                for (int line = 0; line < lines_; ++line) {
                    const F32* w = &weights[line][4 * static_cast<size_t>(quad)];
                    Var<F32>& sum = sums_[token * lines_ + line];
                    sum = fma(w[3], v[3], fma(w[2], v[2], fma(w[1], v[1], fma(w[0], v[0], sum))));
                }
            }
        }
    }

    /// A group's scale, and its scaled sum.
    std::array<F32, 2> scales_of(const Activations& x, int token, U32 batch, int index) const {
        if (plan_.batch == 1) {
            const U32 at = x.starts[token] * 4 + batch * 2 + x.form.scales;
            return {x.words.load_float(at), x.words.load_float(at + 1)};
        }
        const Quad two =
            x.words.load_quad(x.starts[token] + batch * (plan_.batch / 2) + (x.form.scales / 4 + index / 2));
        return {as_float(two[index % 2 * 2]), as_float(two[index % 2 * 2 + 1])};
    }

    static I32 dot(std::span<const U32> a, std::span<const U32> b) {
        return dot4(a.back(), b.back(), a.size() == 1 ? I32(0) : dot(a.first(a.size() - 1), b.first(b.size() - 1)));
    }

    void add_bytes(const Activations& x, const std::vector<std::vector<U32>>& words, U32 batch, int index) {
        std::vector<Group> groups;
        groups.reserve(words.size());
        for (const auto& line : words) groups.push_back(decoder_.group(line, batch, index));
        unit_ = groups[0].unit;
        const std::vector<U32> ones(4, U32(0x01010101U));
        for (int token = 0; token < plan_.tokens; ++token) {
            const U32 at = x.starts[token] + batch * (2 * plan_.batch);
            const Quad low = x.words.load_quad(at + 2 * index);
            const Quad high = x.words.load_quad(at + (2 * index + 1));
            const std::array codes = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
            const auto [scale, scaled_sum] = scales_of(x, token, batch, index);
            for (int line = 0; line < lines_; ++line) {
                const Group& w = groups[line];
                Var<F32>& sum = sums_[token * lines_ + line];
                if (w.scales.size() == 1) {
                    sum = fma(to_float(dot(w.codes, codes)), w.scales[0] * scale, sum);
                    if (!w.mins.empty()) sum = fma(-w.mins[0], scaled_sum, sum);
                    continue;
                }
                const auto half = [&](size_t h) {
                    const auto own = std::span(codes).subspan(4 * h, 4);
                    const F32 value = to_float(dot(std::span(w.codes).subspan(4 * h, 4), own)) * w.scales[h];
                    return w.mins.empty() ? value : value - w.mins[h] * to_float(dot(ones, own));
                };
                sum = fma(half(0) + half(1), scale, sum);
            }
        }
    }

    F32 total(Words partial, U32 at, int slices) const {
        if (slices == 1) return partial.load_float(at);
        const F32 left = total(partial, at, slices / 2);
        return left + total(partial, at + slices / 2 * plan_.lanes, slices / 2);
    }

    void store(U32 token, U32 row, F32 factor, Words partial, U32 at) const {
        std::vector<F32> results;
        for (int stream = 0; stream < part_.streams(); ++stream) {
            const F32 value = total(partial, at + stream * k_.threads(), plan_.slices) * (factor * unit_);
            const View& bias = part_.biases[stream];
            results.push_back(bias ? value + bias[block_.expert].load(row) : value);
        }
        const U32 output_row = block_.output_row(token);
        const Sink& sink = part_.sink;
        sink.view[output_row].store(row,
                                    sink.fused.evaluate(early_ ? *early_ : sink.fused.fetch(output_row, row), results));
    }

    Kernel& k_;
    const DotPlan& plan_;
    const Part& part_;
    const Block& block_;
    Decoder decoder_;
    int batches_;
    int lines_;  ///< rows that a thread takes, over all streams
    U32 first_row_;
    U32 slice_;
    float unit_ = 1;
    std::vector<std::vector<Var<U32>>> fetched_;
    std::optional<std::vector<F32>> early_;  ///< what the output's formula needs, asked for before the long wait
    std::vector<Var<F32>> sums_;
};

}  // namespace

DotPlan plan_dots(const Target& target, const Work& work, std::span<const Piece> pieces) {
    const bool quantized = is_quantized(pieces[0].weight().type);
    const int streams = pieces[0].streams();
    const int groups = divide_up(pieces[0].weight().columns, group_size);
    const int wanted = work.kind == Work::Kind::Chosen    ? 1
                       : work.kind == Work::Kind::Grouped ? power_above(work.rows / work.experts)
                                                          : work.rows;
    const int lots = divide_up(wanted, tunable("dot_tokens", quantized ? 16 : 8));
    DotPlan plan{.tokens = lots > 2 ? tunable("dot_tokens", quantized ? 16 : 8) : divide_up(wanted, lots),
                 .lanes = tile_rows,
                 .tiles = 1};

    int64_t tiles = 0;
    for (const Piece& piece : pieces) tiles += divide_up(piece.rows(), tile_rows);
    tiles *= work.kind == Work::Kind::Grouped ? work.experts : divide_up(work.rows, plan.tokens);
    const int units = target.compute_units();
    // With many tokens, loading activations is the cost, and each load should serve several rows.
    const int lines = plan.tokens < 8 ? 1 : tunable("dot_lines", quantized && wanted > 32 ? 4 : 2);
    while (plan.tiles * streams < lines && tiles * 10 >= units * 18) {
        plan.tiles *= 2;
        tiles /= 2;
    }
    while (plan.lanes > tunable("dot_lanes", 8) && tiles * 10 <= units * 6) {
        plan.lanes /= 2;
        tiles *= 2;
    }
    const int sums = plan.tokens * plan.tiles * streams;
    const int resident = sums >= 32  ? tunable("dot_many", 384)
                         : sums >= 8 ? tunable("dot_some", 768)
                                     : tunable("dot_few", 1024);
    const int threads = power_below(static_cast<int>(std::clamp<int64_t>(
        static_cast<int64_t>(units) * resident * 11 / 10 / tiles, tunable("dot_least", 128), resident)));
    plan.slices = std::min({target.threads(threads) / plan.lanes, 64, power_above(groups)});
    plan.slices = std::max(plan.slices, 64 / plan.lanes);
    plan.batch = !quantized || sums >= 8 ? 1 : tunable("dot_batch", 4) / streams;
    while (plan.batch > 1 && (groups % plan.batch != 0 || groups / plan.batch < plan.slices ||
                              (groups / plan.batch % plan.slices != 0 && plan.batch > 2))) {
        plan.batch /= 2;
    }
    plan.batch = std::max(plan.batch, 1);
    return plan;
}

bool stages_itself(const Target& target, const DotPlan& plan, const Work& work, std::span<const Piece> pieces,
                   const Staged& form) {
    if (work.kind == Work::Kind::Grouped || plan.tokens > 4) return false;
    const int bytes = 4 * (form.words * plan.tokens + partial_words(target, plan, pieces[0].streams())) +
                      Kernel::reduction_bytes + Decoder::shared_bytes * static_cast<int>(pieces.size());
    int64_t workgroups = 0;
    for (const Piece& piece : pieces)
        workgroups += static_cast<int64_t>(tiles_of(plan, piece)) * divide_up(work.rows, plan.tokens);
    // Every workgroup repeats the staging. Past this many columns on each unit, a stage of its own costs less.
    const int64_t columns =
        divide_up<int64_t>(workgroups, target.compute_units()) * plan.tokens * form.groups * group_size;
    return bytes <= target.capabilities.shared_bytes && columns <= tunable("dot_self", 20000);
}

Launch dot_product(const Target& target, const DotPlan& plan, const Work& work, std::span<const Piece> pieces,
                   const Multiplicand& x, const Staged& form, const Tensor& staged) {
    std::string name = work.kind == Work::Kind::Dense ? "dots" : "expert_dots";
    for (const Piece& piece : pieces) name += '_' + describe(piece);
    Draft draft(plan.tokens > 1 ? cat(name, "_by_", plan.tokens) : name);
    draft.fix(plan.lanes, plan.tiles, plan.slices, plan.batch);
    const std::optional<Stager> stager = staged ? std::nullopt : std::optional(Stager(draft, x, form));
    const View rows = draft.read("staged", staged);
    const Lots lots(draft, work, pieces[0], plan.tokens);
    std::vector<Part> parts;
    std::vector<int> ends;
    for (const Piece& piece : pieces) {
        parts.emplace_back(draft, piece);
        ends.push_back((ends.empty() ? 0 : ends.back()) + tiles_of(plan, piece));
        count_costs(draft, work, piece);
    }
    const int words = partial_words(target, plan, pieces[0].streams());

    return draft.finish(static_cast<int64_t>(ends.back()) * lots.count(), plan.lanes * plan.slices, [=](Kernel& k) {
        const Words partial = k.shared("partial", words);
        const Words memory = stager ? k.shared("staged", form.words * plan.tokens) : rows.words();
        const U32 tile = k.let("tile", lots.tile(k));
        const auto run = [&](const Block& block, size_t part) {
            Dots dots(k, plan, parts[part], block, tile - (part == 0 ? 0 : ends[part - 1]));
            dots.stages_itself_ = stager.has_value();
            Activations activations{memory, form, {}};
            for (int token = 0; token < plan.tokens; ++token) {
                if (stager) stager->stage(k, block.input_row(token), memory, token * form.words);
                activations.starts.push_back(stager ? U32(token * form.words / 4)
                                                    : block.input_row(token) * (rows.stride / 4));
            }
            k.barrier();
            dots.accumulate(activations);
            dots.finish(activations, partial, words, stager ? form.words : rows.stride);
        };
        lots.each_block(k, [&](const Block& block) {
            const std::function<void(size_t)> choose = [&](size_t part) {
                if (part + 1 == parts.size()) return run(block, part);
                k.when(tile < ends[part], [&] { run(block, part); }, [&] { choose(part + 1); });
            };
            choose(0);
        });
    });
}

}  // namespace millrace::gpu
