// Chooses among the schedules of a matmul.
#include <map>

#include "kernels/gpu/matmul/schedules.h"

namespace millrace::gpu {
namespace {

/// The matmul of a piece of whole rows gives a slice of the columns. One of whole experts gives some of the rows.
std::vector<Piece> pieces_of(const FusedMatmul& matmul) {
    const graph::Resident& resident = *matmul.weights[0].resident();
    std::vector<Piece> pieces;
    for (const graph::Resident::Piece& held : resident.pieces) {
        Piece& piece = pieces.emplace_back(matmul, static_cast<int>(pieces.size()));
        if (resident.matrices > 1) continue;
        const auto narrow = [&](Tensor& tensor) {
            if (tensor && tensor.columns == resident.rows) tensor = tensor.slice_columns(held.first_row, held.rows);
        };
        narrow(piece.matmul.output.tensor);
        for (Tensor& bias : piece.matmul.biases) narrow(bias);
        for (Formula::Term& term : piece.matmul.output.formula.terms) {
            if (auto* tensor = std::get_if<Tensor>(&term.what)) narrow(*tensor);
        }
    }
    return pieces;
}

/// Grouping costs a stage, and pays once experts are chosen more than once.
bool is_grouped(const Tensor& weights, const Tensor& ids) {
    const int experts = weights.resident()->matrices;
    return experts > 1 && ids.rows * ids.columns > 2 * experts;
}

Work work_of(const Target& target, const MatmulInput& x, const FusedMatmul& matmul, const Experts& chosen) {
    const int rows = matmul.output.tensor.rows;
    if (!chosen.ids) return {.rows = rows};
    Work work{.kind = Work::Kind::Chosen,
              .rows = rows,
              .repeats = rows / x.input.rows,
              .table = chosen.ids,
              .experts = matmul.weights[0].resident()->matrices,
              .used = chosen.ids.columns,
              .shares = chosen.shares};
    if (is_grouped(matmul.weights[0], chosen.ids) || (target.policy.deterministic && work.experts > 1)) {
        work.kind = Work::Kind::Grouped;
    } else if (chosen.logits && rows <= 16) {
        work.routes = true;
        work.table = chosen.logits;
    }
    return work;
}

int operands_of(const Formula& formula) {
    return static_cast<int>(std::ranges::count_if(
        formula.terms, [](const Formula::Term& term) { return std::holds_alternative<Tensor>(term.what); }));
}

int operands_of(const Piece& piece) {
    return piece.streams() + static_cast<int>(piece.matmul.biases.size()) + operands_of(piece.matmul.output.formula) +
           1;
}

/// Which kernel a piece takes. GEMV shapes itself later, to all the pieces that share its launch.
struct Gemv {};
using Schedule = std::variant<Gemv, GemmSchedule, FragmentSchedule>;

std::string name_of(Gemv /*gemv*/) { return "gemv"; }

Schedule schedule_of(const Target& target, Work work, const Piece& piece) {
    // A router's floats take several times as long as its neighbours' weights, so it must fill the device alone. In a
    // prompt, so must a thin matrix such as a LoRA's, whose few workgroups would end last. That changes the parts of K.
    const bool is_prompt = work.rows > 32 && !target.policy.deterministic;
    const bool is_thin = work.kind == Work::Kind::Dense && piece.rows() < 128 && is_prompt;
    if (piece.weight().type == Type::F32 || is_thin) work.weight_rows = piece.streams() * piece.rows();
    Schedule preferred;
    if (const auto fragments = schedule_fragments(target, work, piece)) {
        preferred = *fragments;
    } else if (const auto gemm = schedule_gemm(target, work, piece); gemm && !target.policy.deterministic) {
        preferred = *gemm;
    }
    if (work.kind == Work::Kind::Chosen) return preferred;
    const MatmulProblem problem{piece.weight().type,
                                work.rows / work.used,
                                divide_up(work.weight_rows, piece.streams()),
                                piece.weight().columns,
                                piece.streams(),
                                work.experts,
                                work.used};
    return target.choose(problem, preferred, [&] {
        std::vector<Schedule> all(1);
        all.append_range(gemm_schedules(target, work, piece));
        all.append_range(fragment_schedules(target, work, piece));
        return all;
    });
}

class Chooser {
public:
    Chooser(Target& target, const MatmulInput& x, const Work& work)
        : target_(target), x_(x), work_(work), most_operands_(std::min(target.capabilities.max_bindings, 20)) {}

    void launch(const std::vector<Piece>& pieces) {
        std::map<ActivationFormat, std::vector<Piece>> gemv_pieces;
        for (const Piece& piece : pieces) {
            const bool quantized = is_quantized(piece.weight().type);
            const ActivationFormat halves = quantized ? ActivationFormat::MixedHalves : ActivationFormat::Halves;
            const Schedule schedule = schedule_of(target_, work_, piece);
            if (const auto* tiling = std::get_if<FragmentSchedule>(&schedule)) {
                const ActivationLayout format(halves, round_up(layout_of(halves).groups, 4 * tiling->split_k), true,
                                              tiling->half_sums ? HalfRange::ForHalfSums : HalfRange::Full);
                fragment_matmul(target_, *tiling, in_tiles(tiling->tokens), piece, format, activations(format));
            } else if (const auto* slabs = std::get_if<GemmSchedule>(&schedule)) {
                const Tensor rows = activations(layout_of(halves));
                target_.launches.push_back(
                    gemm(target_, *slabs, in_tiles(slabs->tokens), piece, layout_of(halves), rows));
            } else {
                gemv_pieces[quantized ? ActivationFormat::Bytes : ActivationFormat::Floats].push_back(piece);
            }
        }
        for (const auto& [format, alike] : gemv_pieces) launch_gemv(layout_of(format), alike);
    }

private:
    ActivationLayout layout_of(ActivationFormat format) const {
        return {format, divide_up(x_.input.columns, group_size)};
    }

    Work in_tiles(int tokens) {
        Work work = work_;
        if (work.kind != Work::Kind::Grouped) return work;
        Tensor& table = tables_[tokens];
        if (!table) table = group_by_expert(target_, work.table, work.experts, tokens);
        work.table = table;
        return work;
    }

    Tensor activations(const ActivationLayout& format) {
        Tensor& rows = quantized_[format];
        // The last tile of fragments is read whole.
        const int padding = format.interleaved && work_.kind == Work::Kind::Dense
                                ? std::min(round_up(work_.rows, 8), FragmentSchedule::most_tokens) - 1
                                : 0;
        if (!rows) rows = quantize_activations(target_, x_, format, padding);
        return rows;
    }

    /// One dispatch takes as many pieces as it can bind: not every API overlaps independent dispatches.
    void launch_gemv(const ActivationLayout& format, std::span<const Piece> pieces) {
        const int table = (work_.table ? 1 : 0) + (work_.shares ? 1 : 0);
        // Each piece is a branch with barriers in it, which PoCL miscompiles. It has no subgroups, and few others lack
        // them.
        const bool merges = work_.kind == Work::Kind::Dense && work_.rows <= 32 && target_.capabilities.subgroup > 0;
        const int inputs = operands_of(x_.input.formula) + (x_.norm_weight ? 1 : 0);
        while (!pieces.empty()) {
            size_t count = 1;
            int operands = table + inputs + operands_of(pieces[0]);
            while (merges && count < pieces.size() && pieces[count].streams() == pieces[0].streams() &&
                   operands + operands_of(pieces[count]) <= most_operands_) {
                operands += operands_of(pieces[count++]);
            }
            const std::span<const Piece> taken = pieces.first(count);
            const bool may_quantize =
                operands <= most_operands_ && count == pieces.size() && !quantized_.contains(format);
            const GemvSchedule schedule = schedule_gemv(target_, work_, taken, format, may_quantize);
            const Tensor rows = schedule.reading == GemvSchedule::Reading::Whole ? Tensor{} : activations(format);
            target_.launches.push_back(gemv(schedule, in_tiles(schedule.tokens), taken, x_, format, rows));
            pieces = pieces.subspan(count);
        }
    }

    Target& target_;
    const MatmulInput& x_;
    const Work& work_;
    int most_operands_;
    std::map<ActivationLayout, Tensor> quantized_;
    std::map<int, Tensor> tables_;  ///< by the tokens of a tile
};

}  // namespace

bool can_combine(const Capabilities& capabilities, const Tensor& weights, const Tensor& x, const Tensor& ids) {
    return !is_grouped(weights, ids) && weights.resident()->pieces.size() == 1 && x.rows == ids.rows * ids.columns &&
           x.contiguous() && x.columns % (2 * group_size) == 0 && ids.columns <= 8 &&
           ids.columns * std::max(tile_rows, capabilities.subgroup) <= capabilities.max_threads;
}

void multiply(Target& target, const MatmulInput& x, const std::vector<FusedMatmul>& matmuls, const Experts& experts) {
    Work work = work_of(target, x, matmuls[0], experts);
    std::vector<Piece> pieces;
    for (const FusedMatmul& matmul : matmuls) {
        pieces.append_range(pieces_of(matmul));
        work.weight_rows += static_cast<int>(matmul.weights.size()) * matmul.output.tensor.columns;
    }
    Chooser(target, x, work).launch(pieces);
}

}  // namespace millrace::gpu
