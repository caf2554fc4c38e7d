// Chooses among the schedules of a product.
#include <map>

#include "kernels/gpu/product/parts.h"

namespace millrace::gpu {
namespace {

/// The product of a piece of whole rows gives a slice of the columns. One of whole experts gives some of the rows.
std::vector<Piece> pieces_of(const Product& product) {
    const graph::Resident& resident = *product.weights[0].resident();
    std::vector<Piece> pieces;
    for (const graph::Resident::Piece& held : resident.pieces) {
        Piece& piece = pieces.emplace_back(product, static_cast<int>(pieces.size()));
        if (resident.matrices > 1) continue;
        const auto narrow = [&](Tensor& tensor) {
            if (tensor && tensor.columns == resident.rows) tensor = tensor.slice_columns(held.first_row, held.rows);
        };
        narrow(piece.product.output.tensor);
        for (Tensor& bias : piece.product.biases) narrow(bias);
        for (Formula::Term& term : piece.product.output.formula.terms) {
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

Work work_of(Target& target, const Multiplicand& x, const Product& product, const Experts& chosen) {
    const int rows = product.output.tensor.rows;
    if (!chosen.ids) return {.rows = rows};
    Work work{.kind = Work::Kind::Chosen,
              .rows = rows,
              .repeats = rows / x.input.rows,
              .table = chosen.ids,
              .experts = product.weights[0].resident()->matrices,
              .used = chosen.ids.columns,
              .shares = chosen.shares};
    if (is_grouped(product.weights[0], chosen.ids)) {
        work.kind = Work::Kind::Grouped;
        work.table = group_by_expert(target, chosen.ids, work.experts);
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
    return piece.streams() + static_cast<int>(piece.product.biases.size()) + operands_of(piece.product.output.formula) +
           1;
}

class Chooser {
public:
    Chooser(Target& target, const Multiplicand& x, const Work& work)
        : target_(target), x_(x), work_(work), most_operands_(std::min(target.capabilities.max_bindings, 20)) {}

    void launch(const std::vector<Piece>& pieces) {
        std::map<Form, std::vector<Piece>> dotted;
        for (const Piece& piece : pieces) {
            const bool quantized = is_quantized(piece.weight().type);
            if (const auto plan = plan_matrices(target_, work_, piece)) {
                const Staged form = form_of(quantized ? Form::MixedHalves : Form::Halves);
                const Tensor rows = staged(form);
                target_.launches.push_back(matrix_product(target_, *plan, work_, piece, form, rows));
            } else {
                dotted[quantized ? Form::Bytes : Form::Floats].push_back(piece);
            }
        }
        for (const auto& [form, alike] : dotted) launch_dots(form_of(form), alike);
    }

private:
    Staged form_of(Form form) const { return {form, divide_up(x_.input.columns, group_size)}; }

    Tensor staged(const Staged& form) {
        Tensor& rows = staged_[form.form];
        if (!rows) rows = stage_rows(target_, x_, form);
        return rows;
    }

    /// One dispatch takes as many pieces as it can bind: not every API overlaps independent dispatches.
    void launch_dots(const Staged& form, std::span<const Piece> pieces) {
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
            const bool may_stage = operands <= most_operands_ && count == pieces.size() && !staged_.contains(form.form);
            const DotPlan plan = plan_dots(target_, work_, taken, form, may_stage);
            const Tensor rows = plan.reading == DotPlan::Reading::Whole ? Tensor{} : staged(form);
            target_.launches.push_back(dot_product(plan, work_, taken, x_, form, rows));
            pieces = pieces.subspan(count);
        }
    }

    Target& target_;
    const Multiplicand& x_;
    const Work& work_;
    int most_operands_;
    std::map<Form, Tensor> staged_;
};

}  // namespace

bool can_combine(const Capabilities& capabilities, const Tensor& weights, const Tensor& x, const Tensor& ids) {
    return !is_grouped(weights, ids) && weights.resident()->pieces.size() == 1 && x.rows == ids.rows * ids.columns &&
           x.contiguous() && x.columns % (2 * group_size) == 0 && ids.columns <= 8 &&
           ids.columns * std::max(tile_rows, capabilities.subgroup) <= capabilities.max_threads;
}

void multiply(Target& target, const Multiplicand& x, const std::vector<Product>& products, const Experts& experts) {
    const Work work = work_of(target, x, products[0], experts);
    std::vector<Piece> pieces;
    for (const Product& product : products) pieces.append_range(pieces_of(product));
    Chooser(target, x, work).launch(pieces);
}

}  // namespace millrace::gpu
