// The product by cooperative matrices. Each step, the workgroup decodes a slab of weights and copies one of
// activations into workgroup memory, while the loads of the next step are in flight. A second slab would save a
// barrier, but the 48 KiB that Vulkan offers are better spent on a deeper one.
#include "kernels/gpu/product/parts.h"

namespace millrace::gpu {
namespace {

using lang::MatrixA;
using lang::MatrixB;
using lang::MatrixSum;
using lang::Order;

/// Sizes that follow from a plan, in quads where they are of memory.
struct Geometry {
    Geometry(const MatrixPlan& plan, const Capabilities& capabilities)
        : shape(*capabilities.matrix),
          threads(plan.across_tokens * plan.across_rows * plan.across_depth * capabilities.subgroup),
          line(4 * plan.groups + 1),

          strip_line(plan.rows / 4 + 1),
          strip(shape.m * strip_line),
          quads(std::max((plan.tokens + plan.rows) * line, plan.across_tokens * plan.across_depth * strip)),
          token_fragments(plan.tokens / plan.across_tokens / shape.m),
          row_fragments(plan.rows / plan.across_rows / shape.n),
          depth_fragments(plan.groups * group_size / plan.across_depth / shape.k) {}

    MatrixShape shape;
    int threads;
    int line;  ///< odd, so that a fragment's rows lie in different banks

    int strip_line;
    int strip;  ///< the sums of one fragment of tokens, on their way out
    int quads;
    int token_fragments;  ///< of a subgroup
    int row_fragments;
    int depth_fragments;
};

class Tile {
public:
    Tile(Kernel& k, const MatrixPlan& plan, const Part& part, const View& x, const Staged& form, Words slab, U32 tile,
         const Block& block)
        : k_(k),
          plan_(plan),
          geometry_(plan, k.capabilities()),
          part_(part),
          x_(x),
          form_(form),
          slab_(slab),
          block_(block),
          own_rows_(plan.rows / part.streams()),
          batch_(std::max(1, plan.rows * plan.groups / k.threads())),
          decoder_(k, part.layout(), batch_),
          first_row_(k.let("first_row", tile * own_rows_)),
          subgroup_(k.thread() / k.capabilities().subgroup),
          depth_part_(k.let("depth_part", subgroup_ / (plan.across_rows * plan.across_tokens))),
          token_part_(k.let("token_part", subgroup_ / plan.across_rows % plan.across_tokens)),
          row_part_(k.let("row_part", subgroup_ % plan.across_rows)) {
        const int quads = plan.tokens * plan.groups * 4;
        for (int first = 0; first < quads; first += k.threads()) {
            const U32 item = k.thread() + first;
            sources_.push_back(
                k.let("source", block.input_row(item / (4 * plan.groups)) * (x.stride / 4) + item % (4 * plan.groups)));
        }
    }

    void run() {
        const int steps = part_.layout().groups / plan_.groups;
        auto sums = k_.vars<MatrixSum>("sum", geometry_.token_fragments * geometry_.row_fragments, 0.0F);
        weights_ = k_.vars<U32>("fetched", static_cast<int>(decoder_.words()), 0);
        activations_ = k_.vars<Quad>("activations", static_cast<int>(sources_.size()), make_quad(0, 0, 0, 0));
        fetch(0);
        k_.barrier();
        k_.long_loop("step", 0, steps, 1, [&](U32 step) {
            stage(step);
            k_.barrier();
            k_.when(step + 1 < steps, [&] { fetch(step + 1); });
            multiply(sums);
            k_.barrier();
        });
        for (int fragment = 0; fragment < geometry_.token_fragments; ++fragment) finish(sums, fragment);
    }

private:
    U32 weight_row() const { return k_.thread() % plan_.rows; }
    U32 weight_batch() const { return k_.thread() / plan_.rows; }
    U32 batch_at(U32 step) const { return step * (plan_.groups / batch_) + weight_batch(); }
    void when_decoding(const Kernel::Body& body) {
        when_below(k_, k_.thread(), plan_.rows * plan_.groups / batch_, k_.threads(), body);
    }

    void fetch(U32 step) {
        for (size_t i = 0; i < sources_.size(); ++i) {
            activations_[i] = x_.words().load_quad(sources_[i] + step * (4 * plan_.groups));
        }
        when_decoding([&] {
            const U32 row = first_row_ + weight_row() % own_rows_;
            const U32 tile = block_.matrix * part_.tiles() + min(row / tile_rows, part_.tiles() - 1);
            const auto from = [&](int stream) {
                assign(weights_,
                       decoder_.fetch(Words(part_.weights[stream].operand), tile, row % tile_rows, batch_at(step)));
            };
            if (part_.streams() == 1) return from(0);
            k_.when(weight_row() < own_rows_, [&] { from(0); }, [&] { from(1); });
        });
    }

    void stage(U32 step) {
        const int width = 4 * plan_.groups;
        for (int i = 0; i < std::ssize(sources_); ++i) {
            const U32 item = k_.thread() + i * k_.threads();
            when_below(k_, item, plan_.tokens * width, (i + 1) * k_.threads(),
                       [&] { slab_.store_quad(item / width * geometry_.line + item % width, activations_[i]); });
        }
        when_decoding([&] {
            const std::vector<U32> fetched = values_of(weights_);
            const U32 at = (weight_row() + plan_.tokens) * geometry_.line + weight_batch() * (4 * batch_);
            for (int index = 0; index < batch_; ++index) {
                const std::vector<U32> w = decoder_.halves(fetched, batch_at(step), index);
                for (size_t q = 0; q < 4; ++q) {
                    slab_.store_quad(at + (4 * index + q),
                                     make_quad(w[4 * q], w[4 * q + 1], w[4 * q + 2], w[4 * q + 3]));
                }
            }
        });
    }

    void multiply(std::vector<Var<MatrixSum>>& sums) {
        const Geometry& g = geometry_;
        const U32 first = depth_part_ * (g.depth_fragments * g.shape.k / 8);
        const U32 tokens = first + token_part_ * (g.token_fragments * g.shape.m * g.line);
        const U32 rows = first + (row_part_ * (g.row_fragments * g.shape.n) + plan_.tokens) * g.line;

        for (int depth = 0; depth < g.depth_fragments; ++depth) {
            const int column = depth * g.shape.k / 8;
            std::vector<MatrixA> a;
            std::vector<MatrixB> b;
            a.reserve(g.token_fragments);
            b.reserve(g.row_fragments);
            for (int i = 0; i < g.token_fragments; ++i) {
                a.push_back(
                    slab_.load_matrix<MatrixA>(tokens + (i * g.shape.m * g.line + column), g.line, Order::Rows));
            }
            for (int j = 0; j < g.row_fragments; ++j) {
                b.push_back(
                    slab_.load_matrix<MatrixB>(rows + (j * g.shape.n * g.line + column), g.line, Order::Columns));
            }

            for (size_t i = 0; i < sums.size(); ++i) sums[i] = multiply_add(a[i / b.size()], b[i % b.size()], sums[i]);
        }
    }

    /// Passes one fragment of each subgroup's tokens through workgroup memory, where the streams and depths meet.
    void finish(const std::vector<Var<MatrixSum>>& sums, int fragment) {
        const Geometry& g = geometry_;
        if (fragment > 0) k_.barrier();
        const U32 at =
            (depth_part_ * plan_.across_tokens + token_part_) * g.strip + row_part_ * (g.row_fragments * g.shape.n / 4);
        for (int j = 0; j < g.row_fragments; ++j) {
            slab_.store_matrix(at + j * g.shape.n / 4, g.strip_line, Order::Rows, sums[fragment * g.row_fragments + j]);
        }
        k_.barrier();
        const int width = own_rows_ / 4;
        const int reach = round_up(part_.rows(), own_rows_) / 4;
        k_.spread(plan_.across_tokens * g.shape.m * width, [&](U32 item) {
            const U32 line = item / width;
            const U32 token =
                line / g.shape.m * (g.token_fragments * g.shape.m) + line % g.shape.m + fragment * g.shape.m;
            const U32 quad = first_row_ / 4 + item % width;
            k_.when(block_.holds(token), [&] {
                const F32 factor = x_[block_.input_row(token)].load(form_.factor);
                std::vector<Four> results;
                for (int stream = 0; stream < part_.streams(); ++stream) {
                    const Four sum = total(line * g.strip_line + item % width + stream * width, plan_.across_depth);
                    const View& bias = part_.biases[stream];
                    const Four shift = bias ? bias[block_.expert].load4(quad, reach) : sum;
                    results.push_back(
                        make_four([&](int i) { return bias ? fma(sum[i], factor, shift[i]) : sum[i] * factor; }));
                }
                part_.sink.store4(k_, block_.output_row(token), quad, reach, results);
            });
        });
    }

    Four total(U32 quad, int depths) const {
        const Four last = floats_of(slab_.load_quad(quad + (depths - 1) * plan_.across_tokens * geometry_.strip));
        if (depths == 1) return last;
        const Four others = total(quad, depths - 1);
        return make_four([&](int i) { return others[i] + last[i]; });
    }

    Kernel& k_;
    const MatrixPlan& plan_;
    Geometry geometry_;
    const Part& part_;
    const View& x_;
    const Staged& form_;
    Words slab_;
    const Block& block_;
    int own_rows_;  ///< of each stream
    int batch_;     ///< groups that a thread decodes in a step
    Decoder decoder_;
    U32 first_row_;
    U32 subgroup_;
    U32 depth_part_;
    U32 token_part_;
    U32 row_part_;
    std::vector<U32> sources_;
    std::vector<Var<U32>> weights_;
    std::vector<Var<Quad>> activations_;
};

bool fits(const MatrixPlan& plan, const Capabilities& capabilities, const Piece& piece) {
    const Geometry g(plan, capabilities);
    const int groups = divide_up(piece.weight().columns, group_size);
    return g.token_fragments > 0 && g.row_fragments > 0 && g.depth_fragments > 0 && groups % plan.groups == 0 &&
           g.token_fragments * g.row_fragments <= 32 && g.threads >= plan.rows &&
           g.threads <= capabilities.max_threads && 16 * g.quads + Decoder::shared_bytes <= capabilities.shared_bytes;
}

}  // namespace

std::optional<MatrixPlan> plan_matrices(const Target& target, const Work& work, const Piece& piece) {
    const Capabilities& capabilities = target.capabilities;
    const int tokens = work.rows / work.experts;
    if (!capabilities.matrix || capabilities.matrix->k % 8 != 0 || work.kind == Work::Kind::Chosen) return std::nullopt;
    // Up to 16 rows keep the arithmetic of one, so that a sequence decodes the same in company as alone.
    if (tokens < (work.kind == Work::Kind::Dense ? 17 : 8)) return std::nullopt;
    // Several small workgroups on a unit hide each other's barriers. With too few tiles for that, a tile is smaller
    // and its depth is shared among more subgroups. The later plans also serve smaller devices and odd widths.
    const int64_t tiles = 1L * divide_up(tokens, 64) * divide_up(piece.rows() * piece.streams(), 128) * work.experts;
    const bool many_tiles = tiles >= 3L * target.compute_units();
    const bool wide = tokens > (work.kind == Work::Kind::Dense ? 32 : 56);
    std::vector<MatrixPlan> plans;
    if (wide && many_tiles) plans.push_back({64, 128, 2, 1, 4, 1});
    if (wide && 2 * tiles >= 3L * target.compute_units()) plans.push_back({64, 128, 2, 1, 2, 2});
    if (wide) plans.insert(plans.end(), {{64, 64, 4, 2, 2, 2}, {64, 64, 2, 2, 2, 1}, {64, 64, 1, 2, 2, 1}});
    if (many_tiles) plans.push_back({32, 128, 2, 1, 4, 1});
    plans.insert(plans.end(), {{32, 32, 8, 1, 1, 8}, {32, 64, 2, 1, 2, 2}, {32, 32, 1, 2, 2, 1}});
    const auto chosen =
        std::ranges::find_if(plans, [&](const MatrixPlan& plan) { return fits(plan, capabilities, piece); });
    return chosen == plans.end() ? std::nullopt : std::optional(*chosen);
}

Launch matrix_product(const Target& target, const MatrixPlan& plan, const Work& work, const Piece& piece,
                      const Staged& form, const Tensor& staged) {
    Draft draft(
        cat(work.kind == Work::Kind::Dense ? "" : "expert_", "matrices_", describe(piece), "_by_", plan.tokens));
    draft.fix(plan.rows, plan.groups, plan.across_tokens, plan.across_rows, plan.across_depth);
    const View x = draft.read("staged", staged);
    const Lots lots(draft, work, piece, plan.tokens);
    const Part part(draft, piece);
    count_costs(draft, work, piece);
    const Geometry geometry(plan, target.capabilities);
    const int64_t tiles = divide_up(piece.rows(), plan.rows / piece.streams());
    return draft.finish(tiles * lots.count(), geometry.threads, [=](Kernel& k) {
        const Words slab = k.shared("slab", 4 * geometry.quads);
        const U32 tile = k.let("tile", lots.tile(k));
        lots.each_block(k, [&](const Block& block) { Tile(k, plan, part, x, form, slab, tile, block).run(); });
    });
}

}  // namespace millrace::gpu
