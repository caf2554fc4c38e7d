// The matmul that dequantises weights in registers, straight into the fragments of tensor cores, as Marlin does.
// Weights are the 16-row operand and tokens the 8-wide one. A step is four groups: lane 4g + t takes group t of rows g
// and g + 8, and its four phases each take a vec4 of halves from it. The order of columns in a fragment is thus not
// the matrix's, which does no harm, as the activations share it.
#include "kernels/gpu/matmul/schedules.h"

namespace millrace::gpu {
namespace {

constexpr int lanes = 32;

/// What becomes of the sums that a workgroup has for its part of K.
using Finish = std::function<void(Kernel&, const Block&, U32 token, U32 part, const Columns& columns)>;

struct Operands {
    std::vector<Weight> weights;
    View x;
    Argument parts;  ///< workgroups that share K
    Finish finish;
};

class Tile {
public:
    Tile(Kernel& k, const FragmentSchedule& schedule, const Operands& operands, const Decoder& decoder, Words slab,
         U32 index, const Block& block)
        : k_(k),
          schedule_(schedule),
          operands_(operands),
          decoder_(decoder),
          layout_(operands.weights[0].layout),
          slab_(slab),
          block_(block),
          streams_(static_cast<int>(operands.weights.size())),
          phases_(schedule.phases_of_a_turn(layout_)),
          steps_(divide_up(layout_.groups, 4 * schedule.split_k)),
          parts_(schedule.workgroups_k > 1 ? operands.parts.in(k) : U32(1)),
          part_(k.let("part", index % parts_)),
          first_row_(k.let("first_row", index / parts_ * (schedule.rows() / streams_))),
          g_(k.let("g", k.thread() % lanes / 4)),
          t_(k.let("t", k.thread() % 4)),
          row_part_(k.let("row_part", k.thread() / lanes % schedule.subgroups_n)),
          k_part_(schedule.split_k > 1 ? k.let("k_part", k.thread() / (lanes * schedule.subgroups_n)) : U32(0)) {}

    void run() {
        sums_ = k_.vars<UVec4>("sum", schedule_.fragments * schedule_.tokens / 8, make_vec4(0, 0, 0, 0));
        for (int row = 0; row < 2 * schedule_.fragments; ++row)
            weights_.push_back(k_.vars<U32>("fetched", static_cast<int>(decoder_.words()) * phases_ / 4, 0));
        find_sources();
        const U32 each = (parts_ + (steps_ - 1)) / parts_;
        const U32 begin = k_.let("begin", part_ * each * (4 / phases_));
        const U32 end = k_.let(
            "end", (schedule_.workgroups_k > 1 ? min(part_ * each + each, steps_) : U32(steps_)) * (4 / phases_));
        const bool is_early = k_.is_early();
        if (is_early) k_.pin([&] { fetch_weights(begin, 0, weights_[0].size()); });
        k_.await_inputs();
        k_.pin([&] {
            for (int phase = 0; phase < (staged() ? 1 : 4); ++phase) fetch_activations(begin, phase);
            if (!is_early) fetch_weights(begin, 0, weights_[0].size());
        });
        k_.barrier();
        k_.long_loop("turn", begin, end, 1, [&](U32 turn) { take(turn, min(turn + 1, end - 1)); });
        for (int first = 0; first < schedule_.tokens; first += schedule_.strip()) finish(first);
    }

private:
    /// Of eight tokens, in a phase so many after the present one.
    using Activations = std::function<UVec4(int token, int later)>;

    /// Phases whose products are added up before they meet the sums.
    int together() const { return schedule_.half_sums ? schedule_.phases : 1; }
    bool staged() const { return schedule_.phases > 0; }
    int team() const { return lanes * schedule_.subgroups_n; }
    U32 step_at(U32 turn) const { return k_part_ * steps_ + turn / (4 / phases_); }
    U32 first_phase(U32 turn) const { return turn % (4 / phases_) * phases_; }

    /// Past the last group it reads the last again, which the activations' zeros cancel.
    U32 group_at(U32 turn) const {
        const U32 group = step_at(turn) * 4 + t_;
        return layout_.groups % (4 * schedule_.split_k) == 0 ? group : min(group, layout_.groups - 1);
    }

    /// The vec4s that this thread reads of a turn: those that it multiplies, or its share of those that are staged.
    void find_sources() {
        const auto source = [&](U32 token, U32 vec4) {
            sources_.push_back(block_.padded_input_row(token) * (operands_.x.stride / 4) + vec4);
        };
        if (staged()) {
            const int width = 4 * schedule_.phases;
            for (int first = 0; first < schedule_.tokens * width; first += team()) {
                const U32 token = k_.thread() % team() / width + first / width;
                source(first + team() > schedule_.tokens * width ? min(token, schedule_.tokens - 1) : token,
                       k_.thread() % width);
            }
        } else {
            for (int first = 0; first < schedule_.tokens; first += 8) source(g_ + first, t_);
        }
        const int count = static_cast<int>(sources_.size()) * (staged() ? 1 : 4);
        activations_ = k_.vars<UVec4>("activations", count, make_vec4(0, 0, 0, 0));
    }

    /// Those of the stage that begins with `phase`, or without stages those of that phase.
    void fetch_activations(U32 turn, int phase) {
        for (size_t i = 0; i < sources_.size(); ++i) {
            activations_[staged() ? i : phase * sources_.size() + i] =
                operands_.x.words().load_vec4(sources_[i] + step_at(turn) * 16 + first_phase(turn) * 4 + 4 * phase);
        }
    }

    void fetch_weights(U32 turn, size_t first_word, size_t words) {
        const int own = 16 * schedule_.fragments / streams_;
        const U32 first = first_row_ + row_part_ * own;
        for (int row = 0; row < 2 * schedule_.fragments; ++row) {
            const Weight& weight = operands_.weights[8 * row / own];
            const int offset = 8 * row % own;
            const U32 tile =
                block_.matrix * weight.tiles + min(first / tile_rows + offset / tile_rows, weight.tiles - 1);
            const U32 line = (own < tile_rows ? first % tile_rows + g_ : g_) + offset % tile_rows;
            const std::vector<U32> fetched = decoder_.fetch(Words(weight.operand), tile, line, group_at(turn),
                                                            first_phase(turn) * (layout_.low_bits / 16));
            for (size_t word = first_word; word < first_word + words; ++word) weights_[row][word] = fetched[word];
        }
    }

    /// Where this thread's part of K has the stage of `phase`. There are two, so that one barrier serves each.
    U32 stage_at(U32 turn, int phase) const {
        const U32 parity = schedule_.phases == phases_ ? turn % 2 : U32(phase / schedule_.phases % 2);
        return (k_part_ * 2 + parity) * (schedule_.phases * schedule_.plane());
    }

    void stage(U32 at) {
        const int width = 4 * schedule_.phases;
        const U32 own = at + k_.thread() % width / 4 * schedule_.plane() + k_.thread() % team() / width * 4 + t_;
        for (int i = 0; i < std::ssize(activations_); ++i) {
            const int first = i * team() / width;
            when_below(k_, k_.thread() % team() / width + first, schedule_.tokens, first + team() / width,
                       [&] { slab_.store_vec4(own + 4 * first, activations_[i]); });
        }
    }

    /// It has no branch, since drivers copy what is loaded in one from register to register, and so wait for it. The
    /// last turn is therefore its own `next`.
    void take(U32 turn, U32 next) {
        std::vector<std::vector<U32>> weights;
        weights.reserve(weights_.size());
        for (const auto& row : weights_) {
            // The decoder takes a whole group. What stands in for the phases of another turn is never used.
            std::vector<U32>& words = weights.emplace_back();
            for (int first = 0; first < 4; first += phases_) append(words, values_of(row));
        }
        for (int phase = 0; phase < phases_; phase += together()) {
            const std::vector<UVec4> decoded = decode(weights, turn, phase);
            if (staged() && phase % schedule_.phases == 0) {
                stage(stage_at(turn, phase));
                k_.barrier();
                fetch_activations(phase + schedule_.phases < phases_ ? turn : next,
                                  (phase + schedule_.phases) % phases_);
            }
            // Floats would take too many registers twice over, so each phase's are fetched once it has used the last.
            if (layout_.scheme == nullptr && !staged()) {
                fetch_weights(next, phase * decoder_.words() / 4, decoder_.words() / 4);
            } else if (phase == (schedule_.fetches_late(layout_) ? 4 - together() : 0)) {
                fetch_weights(next, 0, weights_[0].size());
            }
            const auto activations = [&](int token, int later) {
                if (!staged()) return activations_[(phase * schedule_.tokens + token) / 8].get();
                return slab_.load_vec4(stage_at(turn, phase) + k_.thread() % lanes +
                                       ((phase % schedule_.phases + later) * schedule_.plane() + 4 * token));
            };
            schedule_.half_sums ? multiply_in_halves(decoded, activations) : multiply(decoded, activations);
            if (staged()) continue;
            // With two turns, `next` is the same in both.
            const auto fetch = [&] { fetch_activations(next, phase); };
            steps_ > 2 ? k_.cached(fetch) : fetch();
        }
    }

    /// For each 16 rows, two fragments for each phase from this one that are taken together.
    std::vector<UVec4> decode(const std::vector<std::vector<U32>>& weights, U32 turn, int phase) const {
        std::vector<UVec4> fragments;
        for (size_t row = 0; row < weights.size(); row += 2) {
            const std::vector<U32> upper = decoder_.halves(weights[row], group_at(turn), 0);
            const std::vector<U32> lower = decoder_.halves(weights[row + 1], group_at(turn), 0);
            for (int word = 4 * phase; word < 4 * (phase + together()); word += 2)
                fragments.push_back(make_vec4(upper[word], lower[word], upper[word + 1], lower[word + 1]));
        }
        return fragments;
    }

    /// A sum waits for its last product, so a few others come between its two.
    void multiply(const std::vector<UVec4>& decoded, const Activations& activations) {
        const int at_once = 64 / schedule_.fragments;
        for (int first = 0; first < schedule_.tokens; first += at_once) {
            std::vector<UVec4> x;
            for (int token = first; token < std::min(first + at_once, schedule_.tokens); token += 8)
                x.push_back(activations(token, 0));
            for (int half = 0; half < 2; ++half) {
                for (int i = 0; i < std::ssize(x) * schedule_.fragments; ++i) {
                    const UVec4& words = x[i / schedule_.fragments];
                    Var<UVec4>& sum = sums_[first / 8 * schedule_.fragments + i];
                    sum = k_.multiply_fragments(decoded[i % schedule_.fragments * 2 + half], words[2 * half],
                                                words[2 * half + 1], sum);
                }
            }
        }
    }

    void multiply_in_halves(std::span<const UVec4> decoded, const Activations& activations) {
        for (int token = 0; token < schedule_.tokens; token += 8) {
            std::vector<U32> words;
            for (int later = 0; later < together(); ++later) {
                const UVec4 x = activations(token, later);
                append(words, std::array{x[0], x[1], x[2], x[3]});
            }
            for (int i = 0; i < schedule_.fragments; ++i) {
                Var<UVec4>& sum = sums_[token / 8 * schedule_.fragments + i];
                sum = k_.multiply_fragments_in_halves(decoded.subspan(2 * together() * i, 2 * together()), words, sum);
            }
        }
    }

    /// Passes a strip of tokens through workgroup memory, where the streams and the parts of K meet.
    void finish(int first) {
        const int strip = std::min(schedule_.strip(), schedule_.tokens - first);
        const int line = schedule_.strip_line();
        const int own = 16 * schedule_.fragments / streams_;
        const int width = schedule_.rows() / streams_ / 4;
        k_.barrier();
        const U32 at = (k_part_ * strip + t_ * 2) * line + row_part_ * own + g_;
        for (int i = 0; i < strip / 8 * schedule_.fragments; ++i) {
            const int row = i % schedule_.fragments * 16;
            const int place = i / schedule_.fragments * 8 * line + row / own * 4 * width + row % own;
            const UVec4 sum = sums_[first / 8 * schedule_.fragments + i];
            for (int e = 0; e < 4; ++e) slab_.store(at + (place + e % 2 * line + e / 2 * 8), sum[e]);
        }
        k_.barrier();
        const int each = std::clamp(power_below(std::max(1, strip * width / k_.threads())), 1, std::min(4, width / 4));
        const int sharing = width / each;
        k_.long_loop("item", k_.thread(), strip * sharing, k_.threads(), [&](U32 item) {
            const U32 token = item / sharing;
            Columns columns{.reach = round_up(operands_.weights[0].rows, 4 * width) / 4};
            for (int i = 0; i < each; ++i) columns.vec4s.push_back(first_row_ / 4 + item % sharing + i * sharing);
            columns.sum = [&](int index, int stream) {
                return sum_of(schedule_.split_k, [&](int k_part) {
                    return floats_of(slab_.load_vec4(token * (line / 4) + item % sharing +
                                                     (k_part * strip * line / 4 + stream * width + index * sharing)));
                });
            };
            k_.when(block_.holds(token + first), [&] { operands_.finish(k_, block_, token + first, part_, columns); });
        });
    }

    Kernel& k_;
    const FragmentSchedule& schedule_;
    const Operands& operands_;
    const Decoder& decoder_;
    const WeightLayout& layout_;
    Words slab_;
    const Block& block_;
    int streams_;
    int phases_;  ///< of a turn of the loop
    int steps_;   ///< of each part of K in a workgroup
    U32 parts_;
    U32 part_;
    U32 first_row_;  ///< of the workgroup, in each stream
    U32 g_;
    U32 t_;
    U32 row_part_;
    U32 k_part_;
    std::vector<U32> sources_;
    std::vector<std::vector<Var<U32>>> weights_;
    std::vector<Var<UVec4>> activations_;
    std::vector<Var<UVec4>> sums_;  ///< for each 8 tokens, for each 16 rows
};

/// Adds up the sums of the workgroups that shared K. Row token * parts + part holds a part's, stream after stream.
Launch merge(const Target& target, const Piece& piece, const Tensor& partials, int parts,
             const ActivationLayout& format, const Tensor& activations) {
    LaunchBuilder builder(cat("merge_", describe(piece)));
    const View sums = builder.read("partials", partials);
    const View x = builder.update("activations", activations, false);
    const Epilogue epilogue(builder, piece);
    builder.fix(parts, format.factor);
    const int width = divide_up(piece.rows(), 4);
    const int threads = target.threads(128);
    const int blocks = divide_up(width, threads);
    return builder.finish(int64_t{activations.rows} * blocks, threads, [=](Kernel& k) {
        const U32 token = k.let("token", k.group_id() / blocks);
        const U32 vec4 = k.let("vec4", k.group_id() % blocks * threads + k.thread());
        const auto sum = [&](int /*index*/, int stream) {
            return sum_of(
                parts, [&](int part) { return sums[token * parts + part].part(stream, 4 * width).load4(vec4, width); });
        };
        when_below(k, vec4, width, blocks * threads,
                   [&] { epilogue.store(k, 0, token, x[token].load(format.factor), {{vec4}, width, sum}); });
    });
}

}  // namespace

void fragment_matmul(Target& target, const FragmentSchedule& schedule, const Work& work, const Piece& piece,
                     const ActivationLayout& format, const Tensor& activations) {
    LaunchBuilder builder(
        cat(work.kind == Work::Kind::Dense ? "" : "expert_", "fragments_", describe(piece), "_by_", schedule.tokens));
    const int parts = schedule.workgroups_k;
    builder.fix(schedule.fragments, schedule.subgroups_n, schedule.split_k, schedule.phases, schedule.half_sums,
                parts > 1, format.factor);
    Operands operands{weights_of(builder, piece), builder.read("activations", activations), builder.argument(parts)};
    const TileMap tile_map(builder, work, piece, schedule.tokens);
    const int width = round_up(piece.rows(), 4);
    const Tensor partials = parts > 1 ? target.scratch(work.rows * parts, width * piece.streams()) : Tensor{};
    if (partials) {
        operands.finish = [width, count = operands.parts, y = builder.write("partials", partials)](
                              Kernel& k, const Block& block, U32 token, U32 part, const Columns& columns) {
            const Row row = y[block.output_row(token) * count.in(k) + part];
            for (int stream = 0; stream < y.columns / width; ++stream) {
                for (int i = 0; i < std::ssize(columns.vec4s); ++i)
                    row.part(stream, width).store4(k, columns.vec4s[i], columns.reach, columns.sum(i, stream));
            }
        };
    } else {
        operands.finish = [format, x = operands.x, epilogue = Epilogue(builder, piece)](
                              Kernel& k, const Block& block, U32 token, U32 /*part*/, const Columns& columns) {
            epilogue.store(k, block.expert, block.output_row(token), x[block.input_row(token)].load(format.factor),
                           columns);
        };
    }
    count_costs(builder, work, piece);
    for (const Weight& weight : operands.weights)
        if (work.kind == Work::Kind::Dense) builder.read_early({weight.operand});
    const int64_t tiles = divide_up(piece.rows(), schedule.rows() / piece.streams());
    // With so many tokens the tensor cores set the pace, so it matters that each unit gets an equal share.
    if (schedule.tokens > 16 && (schedule.phases > 0 || tiles > target.compute_units())) builder.start_on_idle_device();
    target.launches.push_back(builder.finish(tiles * parts * tile_map.count(), schedule.threads(), [=](Kernel& k) {
        const Words slab = k.shared("slab", schedule.shared_bytes() / 4);
        const Decoder decoder(k, operands.weights[0].layout, 1);
        const U32 index = k.let("tile", tile_map.tile(k));
        const Block block = tile_map.block(k);
        Tile(k, schedule, operands, decoder, slab, index, block).run();
    }));
    if (partials)
        target.launches.push_back(merge(target, piece, partials, parts, format, activations.slice_rows(0, work.rows)));
}

}  // namespace millrace::gpu
