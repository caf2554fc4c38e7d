// The product by dot products. A thread takes one row of weights, so a subgroup reads adjacent memory and shares each
// activation, and no sum crosses threads until the slices of a row meet at the end.
#include <numeric>

#include "kernels/gpu/product/dot_sums.h"

namespace millrace::gpu {
namespace {

using Reading = DotPlan::Reading;

/// What the parts of a launch share.
struct Common {
    DotPlan plan;
    Staged form;
    std::optional<Stager> stager;
    View staged;
};

/// One workgroup's work on one block of rows. Only the loop over the weights differs from part to part.
class Dots {
public:
    Dots(Kernel& k, const Common& common, std::span<const Part> parts, std::span<const int> ends, const Block& block,
         U32 tile)
        : k_(k),
          common_(common),
          plan_(common.plan),
          parts_(parts),
          ends_(ends),
          block_(block),
          tile_(tile),
          streams_(parts[0].streams()),
          lines_(plan_.sets * streams_),
          batches_(parts[0].layout().groups / plan_.batch),
          slices_(plan_.slices / plan_.folds),
          slice_(k.let("slice", plan_.folds == 1 ? k.thread() / plan_.lanes : k.thread() / plan_.lanes % slices_)),
          window_(common.form.form, plan_.slices * plan_.batch) {
        size_t words = 0;
        for (const Part& part : parts)
            words = std::max(words, decoders_.emplace_back(k, part.layout(), plan_.batch).words());
        for (int line = 0; line < lines_; ++line)
            fetched_.push_back(k.vars<U32>("fetched", static_cast<int>(words), 0));
    }

    void run() {
        std::vector<Stager::Early> early;
        for (int token = 0; token < plan_.tokens && common_.stager; ++token) {
            early.push_back(token < 2 ? common_.stager->variables(k_) : Stager::Early());
        }
        // The rows to stage are needed first, so they must not queue behind the weights.
        k_.pin([&] {
            for (size_t token = 0; token < early.size(); ++token)
                common_.stager->fetch(k_, block_.input_row(token), early[token]);
        });
        k_.when(slice_ < k_.opaque(batches_), [&] { in_own_part([&](size_t part) { fetch(part, slice_); }); });
        const Activations x = stage(early);
        const int meeting = plan_.meeting(k_.capabilities(), streams_);
        const Words partial = k_.shared("partial", meeting * streams_ * k_.threads());
        in_own_part([&](size_t part) {
            const Part& own = parts_[part];
            const bool single = plan_.tokens * plan_.sets == 1;
            auto terms = k_.vars<F32>("term", single ? own.sink.fused.tensors() : 0, 0.0F);
            Var<F32> early_factor("factor", 1.0F);
            // What the last step needs is fetched while the weights are still on their way.
            k_.when(k_.thread() < (single ? plan_.lanes : 0), [&] {
                early_factor = factor(0);
                const std::vector<F32> loaded =
                    own.sink.fused.fetch(block_.output_row(0), min(first_row(part), own.rows() - 1));
                for (size_t i = 0; i < terms.size(); ++i) terms[i] = loaded[i];
            });
            DotSums sums(k_, decoders_[part], own.layout().scheme != nullptr, plan_.tokens, lines_, plan_.batch);
            plan_.reading == Reading::Window ? add_through_window(part, sums, x) : add_in_place(part, sums, x);
            for (int first = 0; first < plan_.tokens * plan_.sets; first += meeting) {
                finish(part, sums, partial, first, std::min(meeting, plan_.tokens * plan_.sets - first), terms,
                       early_factor);
            }
        });
    }

private:
    void in_own_part(const std::function<void(size_t)>& body, size_t part = 0) {
        if (part + 1 == parts_.size()) return body(part);
        k_.when(tile_ < ends_[part], [&] { body(part); }, [&] { in_own_part(body, part + 1); });
    }

    U32 first_row(size_t part) const {
        return (tile_ - (part == 0 ? 0 : ends_[part - 1])) * (plan_.lanes * plan_.sets) + k_.thread() % plan_.lanes;
    }

    void fetch(size_t part, U32 batch) {
        const Part& own = parts_[part];
        const U32 first = first_row(part);
        for (int set = 0; set < plan_.sets; ++set) {
            const U32 row = min(first + set * plan_.lanes, own.rows() - 1);
            const U32 tile = block_.matrix * own.tiles() + row / tile_rows;
            for (int stream = 0; stream < streams_; ++stream) {
                assign(fetched_[set * streams_ + stream],
                       decoders_[part].fetch(Words(own.weights[stream].operand), tile, row % tile_rows, batch));
            }
        }
    }

    std::vector<std::vector<U32>> fetched() const {
        std::vector<std::vector<U32>> words;
        words.reserve(fetched_.size());
        for (const auto& line : fetched_) words.push_back(values_of(line));
        return words;
    }

    int square_lanes() const { return std::max(1, k_.capabilities().subgroup); }

    Activations stage(const std::vector<Stager::Early>& early) {
        const Staged& form = plan_.reading == Reading::Window ? window_ : common_.form;
        const bool direct = plan_.reading == Reading::Direct;
        const int copies = plan_.reading == Reading::Window ? 2 : 1;
        Activations x{
            direct ? common_.staged.words() : k_.shared("staged", copies * form.words * plan_.tokens), {}, form.scales};
        const int shares = k_.threads() / square_lanes();
        if (common_.stager && common_.stager->normalized())
            squares_ = k_.shared("squares", round_up(shares, 4) * plan_.tokens);
        for (int token = 0; token < plan_.tokens; ++token) {
            x.starts.push_back(direct ? block_.input_row(token) * (common_.staged.stride / 4)
                                      : U32(token * form.words / 4));
            if (!common_.stager) continue;
            const F32 squares =
                common_.stager->stage(k_, block_.input_row(token), early[token], x.words, token * form.words);
            if (!squares_) continue;
            const F32 share = k_.lane_sum(squares, square_lanes());
            k_.when(k_.thread() % square_lanes() == 0,
                    [&] { squares_->store(k_.thread() / square_lanes() + token * round_up(shares, 4), share); });
        }
        k_.barrier();
        return x;
    }

    void add_in_place(size_t part, DotSums& sums, const Activations& x) {
        const U32 fold = plan_.folds == 1 ? U32(0) : k_.thread() / (plan_.lanes * slices_) * batches_;
        if (batches_ <= slices_) {
            return when_below(k_, slice_, batches_, slices_, [&] { sums.add(fetched(), slice_, x, fold + slice_); });
        }
        k_.long_loop("batch", slice_, batches_, slices_, [&](U32 batch) {
            const auto words = fetched();
            // Fetching ahead takes a second set of registers, which two streams cannot spare.
            const bool ahead = streams_ == 1;
            if (!ahead) sums.add(words, batch, x, fold + batch);
            k_.when(batch + slices_ < batches_, [&] { fetch(part, batch + slices_); });
            if (ahead) sums.add(words, batch, x, fold + batch);
        });
    }

    /// Each turn, the workgroup copies the groups that its slices take into one of two windows.
    void add_through_window(size_t part, DotSums& sums, const Activations& x) {
        const Staged& form = common_.form;
        const int quads = window_.factor / 4;
        const int code_quads = form.form == Form::Bytes ? window_.scales / 4 : quads;
        const int moves = divide_up(quads * plan_.tokens, k_.threads());
        auto moving = k_.vars<Quad>("moving", moves, make_quad(0, 0, 0, 0));
        const auto fetch_window = [&](U32 turn) {
            for (int i = 0; i < moves; ++i) {
                const U32 item = k_.thread() + i * k_.threads();
                const U32 quad = item % quads;
                const U32 source = select(quad < code_quads, turn * code_quads + quad,
                                          turn * (quads - code_quads) + quad + (form.scales / 4 - code_quads));
                when_below(k_, item, quads * plan_.tokens, (i + 1) * k_.threads(), [&] {
                    moving[i] = common_.staged.words().load_quad(
                        block_.input_row(item / quads) * (common_.staged.stride / 4) + min(source, form.words / 4 - 1));
                });
            }
        };
        fetch_window(0);
        const int turns = divide_up(batches_, plan_.slices);
        k_.long_loop("turn", 0, turns, 1, [&](U32 turn) {
            const U32 start = turn % 2 * (window_.words / 4 * plan_.tokens);
            for (int i = 0; i < moves; ++i) {
                const U32 item = k_.thread() + i * k_.threads();
                when_below(k_, item, quads * plan_.tokens, (i + 1) * k_.threads(), [&] {
                    x.words.store_quad(start + item / quads * (window_.words / 4) + item % quads, moving[i]);
                });
            }
            const auto words = fetched();
            const U32 batch = turn * plan_.slices + slice_;
            k_.when(turn + 1 < turns, [&] { fetch_window(turn + 1); });
            k_.when(batch + plan_.slices < batches_, [&] { fetch(part, batch + plan_.slices); });
            k_.barrier();
            Activations window{x.words, {}, x.scales};
            for (const U32& row : x.starts) window.starts.push_back(start + row);
            when_below(k_, batch, batches_, turns * plan_.slices, [&] { sums.add(words, batch, window, slice_); });
        });
    }

    static F32 total(Words words, U32 at, int stride, int count) {
        if (count == 1) return words.load_float(at);
        const F32 left = total(words, at, stride, count / 2);
        return left + total(words, at + count / 2 * stride, stride, count - count / 2);
    }

    F32 factor(U32 token) const {
        if (!common_.stager) return common_.staged[block_.input_row(token)].load(common_.form.factor);
        if (!squares_) return 1.0F;
        const int shares = k_.threads() / square_lanes();
        const int run = shares <= 32 ? shares : std::gcd(shares, 16);
        Var<F32> sum("squares", 0.0F);
        k_.loop("share", 0, shares, run,
                [&](U32 first) { sum += total(*squares_, token * round_up(shares, 4) + first, 1, run); });
        return common_.stager->norm_factor(sum);
    }

    /// The slices meet for `count` items, each a token and a set. A run of lanes finishes each item.
    void finish(size_t part, const DotSums& sums, Words partial, int first, int count,
                const std::vector<Var<F32>>& terms, F32 early_factor) {
        const Part& own = parts_[part];
        if (first > 0) k_.barrier();
        for (int i = 0; i < count * streams_; ++i) {
            const F32 sum = sums[first * streams_ + i];
            partial.store(k_.thread() + i * k_.threads(), block_.share ? sum * *block_.share : sum);
        }
        k_.barrier();
        k_.spread(count * plan_.lanes, [&](U32 i) {
            const U32 item = count == 1 ? U32(0) : i / plan_.lanes;
            const U32 token = (item + first) / plan_.sets;
            const U32 row = first_row(part) + (item + first) % plan_.sets * plan_.lanes;
            k_.when(row < own.rows() && block_.holds(token), [&] {
                const F32 scale = plan_.tokens * plan_.sets == 1 ? early_factor : factor(token);
                const U32 at = item * (streams_ * k_.threads()) + k_.thread() % plan_.lanes;
                std::vector<F32> results;
                for (int stream = 0; stream < streams_; ++stream) {
                    const F32 value = total(partial, at + stream * k_.threads(), plan_.lanes, plan_.slices) * scale;
                    const View& bias = own.biases[stream];
                    results.push_back(bias ? value + bias[block_.expert].load(row) : value);
                }
                const U32 output_row = block_.output_row(token);
                const std::vector<F32> loaded = terms.empty() ? own.sink.fused.fetch(output_row, row)
                                                              : std::vector<F32>(terms.begin(), terms.end());
                own.sink.view[output_row].store(row, own.sink.fused.evaluate(loaded, results));
            });
        });
    }

    Kernel& k_;
    const Common& common_;
    const DotPlan& plan_;
    std::span<const Part> parts_;
    std::span<const int> ends_;
    const Block& block_;
    U32 tile_;
    int streams_;
    int lines_;  ///< rows that a thread takes, over all streams
    int batches_;
    int slices_;  ///< of a matrix
    U32 slice_;
    Staged window_;
    std::vector<Decoder> decoders_;
    std::vector<std::vector<Var<U32>>> fetched_;
    std::optional<Words> squares_;
};

}  // namespace

Launch dot_product(const DotPlan& plan, const Work& work, std::span<const Piece> pieces, const Multiplicand& x,
                   const Staged& form, const Tensor& staged) {
    std::string name = work.kind == Work::Kind::Dense ? "dots" : "expert_dots";
    for (const Piece& piece : pieces) name += '_' + describe(piece);
    Draft draft(plan.tokens > 1 ? cat(name, "_by_", plan.tokens) : name);
    draft.fix(plan.lanes, plan.sets, plan.slices, plan.batch, plan.folds, static_cast<int>(plan.reading));
    const Common common{plan, form, staged ? std::nullopt : std::optional(Stager(draft, x, form)),
                        draft.read("staged", staged)};
    const Lots lots(draft, work, pieces[0], plan.tokens);
    std::vector<Part> parts;
    std::vector<int> ends;
    for (const Piece& piece : pieces) {
        parts.emplace_back(draft, piece);
        ends.push_back((ends.empty() ? 0 : ends.back()) + plan.workgroups(piece));
        count_costs(draft, work, piece);
    }
    return draft.finish(static_cast<int64_t>(ends.back()) * lots.count(), plan.threads(), [=](Kernel& k) {
        const U32 tile = k.let("tile", lots.tile(k));
        lots.each_block(k, [&](const Block& block) { Dots(k, common, parts, ends, block, tile).run(); });
    });
}

}  // namespace millrace::gpu
