// The matmul by dot products. A thread takes one row of weights, so a subgroup reads adjacent memory and shares each
// activation, and no sum crosses threads until the parts of a split K of a row meet at the end.
#include <numeric>

#include "kernels/gpu/matmul/gemv_sums.h"

namespace millrace::gpu {
namespace {

using Fetching = ActivationQuantizer::Fetching;
using Reading = GemvSchedule::Reading;

/// What the parts of a launch share.
struct Common {
    GemvSchedule schedule;
    ActivationLayout format;
    std::optional<ActivationQuantizer> quantizer;
    View activations;
};

/// One workgroup's work on one block of rows. Only the loop over the weights differs from part to part.
class Gemv {
public:
    Gemv(Kernel& k, const Common& common, std::span<const Part> parts, std::span<const int> ends, const Block& block,
         U32 tile)
        : k_(k),
          common_(common),
          schedule_(common.schedule),
          parts_(parts),
          ends_(ends),
          block_(block),
          tile_(tile),
          streams_(parts[0].streams()),
          lines_(schedule_.rows_per_thread * streams_),
          batches_(parts[0].layout().groups / schedule_.batch),
          split_k_(schedule_.split_k / schedule_.summed_experts),
          k_part_(k.let("k_part", schedule_.summed_experts == 1 ? k.thread() / schedule_.lanes
                                                                : k.thread() / schedule_.lanes % split_k_)),
          window_(common.format.format, schedule_.split_k * schedule_.batch) {
        size_t words = 0;
        for (const Part& part : parts)
            words = std::max(words, decoders_.emplace_back(k, part.layout(), schedule_.batch).words());
        for (int line = 0; line < lines_; ++line)
            fetched_.push_back(k.vars<U32>("fetched", static_cast<int>(words), 0));
    }

    void run() {
        if (schedule_.codebook_words > 0) stage_codebook();
        std::vector<ActivationQuantizer::Early> early;
        for (int token = 0; token < schedule_.tokens && common_.quantizer; ++token) {
            early.push_back(token < 2 ? common_.quantizer->variables(k_) : ActivationQuantizer::Early());
        }
        // The rows to quantise are needed first, so they must not queue behind the weights, unless they are not ready.
        const bool is_early = k_.is_early();
        const auto fetch_rows = [&](Fetching what) {
            k_.pin([&] {
                for (size_t token = 0; token < early.size(); ++token)
                    common_.quantizer->fetch(k_, block_.input_row(token), early[token], what);
            });
        };
        if (is_early) {
            fetch_rows(Fetching::NormWeight);
            fetch_first();
        }
        k_.await_inputs();
        fetch_rows(is_early ? Fetching::Row : Fetching::Both);
        if (!is_early) fetch_first();
        const Activations x = quantize(early);
        const int reduced_at_once = schedule_.reduced_at_once(k_.capabilities(), streams_);
        const Words partial = k_.shared("partial", reduced_at_once * streams_ * k_.threads());
        in_own_part([&](size_t part) {
            const Part& own = parts_[part];
            const bool single = schedule_.tokens * schedule_.rows_per_thread == 1;
            auto terms = k_.vars<F32>("term", single ? own.sink.fused.tensors() : 0, 0.0F);
            Var<F32> early_factor("factor", 1.0F);
            // What the last step needs is fetched while the weights are still on their way.
            k_.when(k_.thread() < (single ? schedule_.lanes : 0), [&] {
                early_factor = factor(0);
                const std::vector<F32> loaded =
                    own.sink.fused.fetch(block_.output_row(0), min(first_row(part), own.rows() - 1));
                for (size_t i = 0; i < terms.size(); ++i) terms[i] = loaded[i];
            });
            const std::optional<F32> bias = summed_bias(part);
            GemvSums sums(k_, decoders_[part], own.layout().scheme != nullptr, schedule_.tokens, lines_,
                          schedule_.batch);
            schedule_.reading == Reading::Window ? add_through_window(part, sums, x) : add_in_place(part, sums, x);
            for (int first = 0; first < schedule_.tokens * schedule_.rows_per_thread; first += reduced_at_once) {
                finish(part, sums, partial, first,
                       std::min(reduced_at_once, schedule_.tokens * schedule_.rows_per_thread - first), terms,
                       early_factor, bias);
            }
        });
    }

private:
    void in_own_part(const std::function<void(size_t)>& body, size_t part = 0) {
        if (part + 1 == parts_.size()) return body(part);
        k_.when(tile_ < ends_[part], [&] { body(part); }, [&] { in_own_part(body, part + 1); });
    }

    void stage_codebook() {
        const Words memory = k_.shared("codebook", schedule_.codebook_words);
        in_own_part(
            [&](size_t part) { decoders_[part].stage_codebook(k_, Words(parts_[part].weights[0].operand), memory); });
    }

    U32 first_row(size_t part) const {
        return (tile_ - (part == 0 ? 0 : ends_[part - 1])) * (schedule_.lanes * schedule_.rows_per_thread) +
               k_.thread() % schedule_.lanes;
    }

    void fetch(size_t part, U32 batch) {
        const Part& own = parts_[part];
        const U32 first = first_row(part);
        for (int set = 0; set < schedule_.rows_per_thread; ++set) {
            const U32 row = min(first + set * schedule_.lanes, own.rows() - 1);
            const U32 tile = block_.matrix * own.tiles() + row / tile_rows;
            for (int stream = 0; stream < streams_; ++stream) {
                assign(fetched_[set * streams_ + stream],
                       decoders_[part].fetch(Words(own.weights[stream].operand), tile, row % tile_rows, batch));
            }
        }
    }

    void fetch_first() {
        k_.when(k_part_ < k_.opaque(batches_), [&] { in_own_part([&](size_t part) { fetch(part, k_part_); }); });
    }

    /// If the old words outlived a branch that fetches new ones, those would need other registers, and be copied back.
    void forget() {
        for (auto& line : fetched_) {
            for (Var<U32>& word : line) word = 0;
        }
    }

    std::vector<std::vector<U32>> fetched() const {
        std::vector<std::vector<U32>> words;
        words.reserve(fetched_.size());
        for (const auto& line : fetched_) words.push_back(values_of(line));
        return words;
    }

    int square_lanes() const { return std::max(1, k_.capabilities().subgroup); }

    Activations quantize(const std::vector<ActivationQuantizer::Early>& early) {
        const ActivationLayout& format = schedule_.reading == Reading::Window ? window_ : common_.format;
        const bool direct = schedule_.reading == Reading::Direct;
        const int copies = schedule_.reading == Reading::Window ? 2 : 1;
        Activations x{
            direct ? common_.activations.words() : k_.shared("activations", copies * format.words * schedule_.tokens),
            {},
            format.scales};
        const int shares = k_.threads() / square_lanes();
        if (common_.quantizer && common_.quantizer->normalized())
            squares_ = k_.shared("squares", round_up(shares, 4) * schedule_.tokens);
        for (int token = 0; token < schedule_.tokens; ++token) {
            x.starts.push_back(direct ? block_.input_row(token) * (common_.activations.stride / 4)
                                      : U32(token * format.words / 4));
            if (!common_.quantizer) continue;
            const F32 squares =
                common_.quantizer->quantize(k_, block_.input_row(token), early[token], x.words, token * format.words);
            if (!squares_) continue;
            const F32 share = k_.lane_sum(squares, square_lanes());
            k_.when(k_.thread() % square_lanes() == 0,
                    [&] { squares_->store(k_.thread() / square_lanes() + token * round_up(shares, 4), share); });
        }
        k_.barrier();
        return x;
    }

    void add_in_place(size_t part, GemvSums& sums, const Activations& x) {
        const U32 summed_expert =
            schedule_.summed_experts == 1 ? U32(0) : k_.thread() / (schedule_.lanes * split_k_) * batches_;
        if (batches_ <= split_k_) {
            return when_below(k_, k_part_, batches_, split_k_,
                              [&] { sums.add(fetched(), k_part_, x, summed_expert + k_part_); });
        }
        k_.long_loop("batch", k_part_, batches_, split_k_, [&](U32 batch) {
            const auto words = fetched();
            // Fetching ahead takes a second set of registers.
            const bool ahead = streams_ == 1 || schedule_.spare_registers;
            const auto add = [&] { sums.add(words, batch, x, summed_expert + batch); };
            if (!ahead) k_.cached(add);
            k_.when(batch + split_k_ < batches_, [&] { fetch(part, batch + split_k_); }, [&] { forget(); });
            if (ahead) k_.cached(add);
        });
    }

    /// Each turn, the workgroup copies the groups that its parts of K take into one of two windows.
    void add_through_window(size_t part, GemvSums& sums, const Activations& x) {
        const ActivationLayout& format = common_.format;
        const int vec4s = window_.factor / 4;
        const int code_vec4s = format.format == ActivationFormat::Bytes ? window_.scales / 4 : vec4s;
        const int moves = divide_up(vec4s * schedule_.tokens, k_.threads());
        auto moving = k_.vars<UVec4>("moving", moves, make_vec4(0, 0, 0, 0));
        const auto fetch_window = [&](U32 turn) {
            for (int i = 0; i < moves; ++i) {
                const U32 item = k_.thread() + i * k_.threads();
                const U32 vec4 = item % vec4s;
                const U32 source = select(vec4 < code_vec4s, turn * code_vec4s + vec4,
                                          turn * (vec4s - code_vec4s) + vec4 + (format.scales / 4 - code_vec4s));
                when_below(k_, item, vec4s * schedule_.tokens, (i + 1) * k_.threads(), [&] {
                    moving[i] = common_.activations.words().load_vec4(block_.input_row(item / vec4s) *
                                                                          (common_.activations.stride / 4) +
                                                                      min(source, format.words / 4 - 1));
                });
            }
        };
        fetch_window(0);
        const int turns = divide_up(batches_, schedule_.split_k);
        k_.long_loop("turn", 0, turns, 1, [&](U32 turn) {
            const U32 start = turn % 2 * (window_.words / 4 * schedule_.tokens);
            for (int i = 0; i < moves; ++i) {
                const U32 item = k_.thread() + i * k_.threads();
                when_below(k_, item, vec4s * schedule_.tokens, (i + 1) * k_.threads(), [&] {
                    x.words.store_vec4(start + item / vec4s * (window_.words / 4) + item % vec4s, moving[i]);
                });
            }
            const auto words = fetched();
            const U32 batch = turn * schedule_.split_k + k_part_;
            k_.when(turn + 1 < turns, [&] { fetch_window(turn + 1); });
            k_.when(batch + schedule_.split_k < batches_, [&] { fetch(part, batch + schedule_.split_k); });
            k_.barrier();
            Activations window{x.words, {}, x.scales};
            for (const U32& row : x.starts) window.starts.push_back(start + row);
            when_below(k_, batch, batches_, turns * schedule_.split_k,
                       [&] { sums.add(words, batch, window, k_part_); });
        });
    }

    static F32 total(Words words, U32 at, int stride, int count) {
        if (count == 1) return words.load_float(at);
        const F32 left = total(words, at, stride, count / 2);
        return left + total(words, at + count / 2 * stride, stride, count - count / 2);
    }

    F32 factor(U32 token) const {
        if (!common_.quantizer) return common_.activations[block_.input_row(token)].load(common_.format.factor);
        if (!squares_) return 1.0F;
        const int shares = k_.threads() / square_lanes();
        const int run = shares <= 32 ? shares : std::gcd(shares, 16);
        Var<F32> sum("squares", 0.0F);
        k_.loop("share", 0, shares, run,
                [&](U32 first) { sum += total(*squares_, token * round_up(shares, 4) + first, 1, run); });
        return common_.quantizer->norm_factor(sum);
    }

    /// Where experts are summed, one thread of each brings its bias to the sum.
    std::optional<F32> summed_bias(size_t part) {
        const Part& own = parts_[part];
        if (!block_.share || !own.biases[0]) return std::nullopt;
        Var<F32> bias("bias", 0.0F);
        k_.when(k_part_ == 0, [&] { bias = own.biases[0][block_.expert].load(min(first_row(part), own.rows() - 1)); });
        return bias.get();
    }

    /// The parts of K meet for `count` items, each a token and a set. A team of lanes finishes each item.
    void finish(size_t part, const GemvSums& sums, Words partial, int first, int count,
                const std::vector<Var<F32>>& terms, F32 early_factor, const std::optional<F32>& summed_bias) {
        const Part& own = parts_[part];
        if (first > 0) k_.barrier();
        for (int i = 0; i < count * streams_; ++i) {
            const F32 plain = sums[first * streams_ + i];
            const F32 sum = summed_bias ? fma(plain, factor(0), *summed_bias) : plain;
            partial.store(k_.thread() + i * k_.threads(), block_.share ? sum * *block_.share : sum);
        }
        k_.barrier();
        k_.spread(count * schedule_.lanes, [&](U32 i) {
            const U32 item = count == 1 ? U32(0) : i / schedule_.lanes;
            const U32 token = (item + first) / schedule_.rows_per_thread;
            const U32 row = first_row(part) + (item + first) % schedule_.rows_per_thread * schedule_.lanes;
            k_.when(row < own.rows() && block_.holds(token), [&] {
                const F32 scale = schedule_.tokens * schedule_.rows_per_thread == 1 ? early_factor : factor(token);
                const U32 at = item * (streams_ * k_.threads()) + k_.thread() % schedule_.lanes;
                std::vector<F32> results;
                for (int stream = 0; stream < streams_; ++stream) {
                    const F32 sum = total(partial, at + stream * k_.threads(), schedule_.lanes, schedule_.split_k);
                    const View& bias = own.biases[stream];
                    results.push_back(summed_bias ? sum
                                      : bias      ? sum * scale + bias[block_.expert].load(row)
                                                  : sum * scale);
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
    const GemvSchedule& schedule_;
    std::span<const Part> parts_;
    std::span<const int> ends_;
    const Block& block_;
    U32 tile_;
    int streams_;
    int lines_;  ///< rows that a thread takes, over all streams
    int batches_;
    int split_k_;  ///< of a matrix
    U32 k_part_;
    ActivationLayout window_;
    std::vector<Decoder> decoders_;
    std::vector<std::vector<Var<U32>>> fetched_;
    std::optional<Words> squares_;
};

}  // namespace

Launch gemv(const GemvSchedule& schedule, const Work& work, std::span<const Piece> pieces, const MatmulInput& x,
            const ActivationLayout& format, const Tensor& activations) {
    std::string name = work.kind == Work::Kind::Dense ? "gemv" : "expert_gemv";
    for (const Piece& piece : pieces) name += '_' + describe(piece);
    LaunchBuilder builder(schedule.tokens > 1 ? cat(name, "_by_", schedule.tokens) : name);
    builder.fix(schedule.lanes, schedule.rows_per_thread, schedule.split_k, schedule.batch, schedule.summed_experts,
                static_cast<int>(schedule.reading), schedule.spare_registers, schedule.codebook_words);
    const Common common{schedule, format,
                        activations ? std::nullopt : std::optional(ActivationQuantizer(builder, x, format)),
                        builder.read("activations", activations)};
    const TileMap tile_map(builder, work, pieces[0], schedule.tokens);
    std::vector<Part> parts;
    std::vector<int> ends;
    for (const Piece& piece : pieces) {
        parts.emplace_back(builder, piece);
        ends.push_back((ends.empty() ? 0 : ends.back()) + schedule.workgroups(piece));
        count_costs(builder, work, piece);
        for (const Weight& weight : parts.back().weights)
            if (work.kind == Work::Kind::Dense)
                builder.read_early({weight.operand, common.quantizer ? common.quantizer->norm_operand() : -1});
    }
    return builder.finish(static_cast<int64_t>(ends.back()) * tile_map.count(), schedule.threads(), [=](Kernel& k) {
        const U32 tile = k.let("tile", tile_map.tile(k));
        const Block block = tile_map.block(k);
        Gemv(k, common, parts, ends, block, tile).run();
    });
}

}  // namespace millrace::gpu
