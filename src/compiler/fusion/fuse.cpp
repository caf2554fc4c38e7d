// Works from the last node to the first. A node that no group has taken starts one, which runs in its place and
// takes in the makers of its inputs.
#include "compiler/fusion/fuse.h"

#include <algorithm>
#include <set>

namespace millrace::compiler {
namespace {

using gpu::Formula;
using graph::Node;
using graph::Tensor;

bool is_elementwise(const Node& node) {
    return node.as<graph::Unary>() != nullptr || node.as<graph::Binary>() != nullptr;
}
bool is_matmul(const Node& node) {
    return node.as<graph::Matmul>() != nullptr || node.as<graph::ExpertMatmul>() != nullptr;
}

/// Whether its kernel can end with a formula.
bool is_heavy(const Node& node) {
    return is_matmul(node) || node.as<graph::Norm>() != nullptr || node.as<graph::Combine>() != nullptr;
}

Tensor input(const Node& node, size_t index) { return index < node.inputs.size() ? node.inputs[index] : Tensor{}; }

const graph::Norm* rms_norm_of_width(const Node& node, int width) {
    const auto* norm = node.as<graph::Norm>();
    return norm != nullptr && norm->centered == 0 && norm->width == width && !input(node, 2) ? norm : nullptr;
}

/// Whether two matmuls can be the streams of one kernel.
bool are_twins(const Node& a, const Node& b) {
    if (!is_matmul(a) || a.op.index() != b.op.index() || a.inputs[1] != b.inputs[1] || input(a, 2) != input(b, 2))
        return false;
    const graph::Resident& first = *a.inputs[0].resident();
    const graph::Resident& second = *b.inputs[0].resident();
    return first.type == second.type && first.rows == second.rows &&
           std::ranges::equal(first.pieces, second.pieces, {}, &graph::Resident::Piece::rows,
                              &graph::Resident::Piece::rows);
}

/// A formula, and the nodes that it stands for.
struct Tree {
    Formula formula;
    std::vector<int> nodes;
    int leaves = 1;
};

class Fuser {
public:
    Fuser(const Flow& flow, const Capabilities& capabilities, const gpu::Policy& policy)
        : flow_(flow), capabilities_(capabilities), policy_(policy), taken_(flow.size()), summed_(flow.size()) {}

    std::vector<Group> run() {
        for (at_ = flow_.size() - 1; at_ >= 0; --at_) {
            if (taken_[at_]) continue;
            own_.clear();
            take(at_);
            Group group{.work = start(flow_[at_])};
            group.nodes = own_;
            if (auto* matmuls = std::get_if<MatmulGroup>(&group.work)) {
                adopt_siblings(*matmuls, group.nodes);
                waiting_.push_back({groups_.size(), at_});
            }
            groups_.push_back(std::move(group));
            settle_inputs();
        }
        // A matmul may still wait for a reader that the last group's own input took.
        settle_inputs();
        std::erase_if(groups_, [](const Group& group) { return group.nodes.empty(); });
        std::ranges::reverse(groups_);
        return std::move(groups_);
    }

private:
    using Work = decltype(Group::work);

    /// A group of matmuls whose input is not fused yet, since earlier matmuls may share it.
    struct Waiting {
        size_t group;
        int at;
    };

    void take(int node) {
        taken_[node] = true;
        own_.push_back(node);
    }

    Work start(const Node& node) {
        if (is_elementwise(node)) return from_formula(node);
        if (is_heavy(node)) return heavy({at_}, {node.outputs[0]});
        if (const auto* rope = node.as<graph::Rope>()) return Rotating{rotated(node, rope->head), node.outputs[0]};
        if (const auto* hadamard = node.as<graph::Hadamard>()) return Rotating{mixed(node, *hadamard), node.outputs[0]};
        if (const auto* write = node.as<graph::CacheWrite>()) return Caching{heads(node.inputs[0], write->head), at_};
        if (node.as<graph::Attention>() != nullptr) return attention(node);
        return Alone{at_};
    }

    int grow(Tree& tree, const Node& node, int most_leaves) const {
        tree.leaves += static_cast<int>(node.inputs.size()) - 1;
        std::array<int, 2> terms = {-1, -1};
        for (size_t i = 0; i < node.inputs.size(); ++i) {
            const Tensor& x = node.inputs[i];
            const std::optional<int> maker = same_shape(x, node) ? flow_.fusible(x, at_) : std::nullopt;
            if (maker && is_elementwise(flow_[*maker]) &&
                tree.leaves + std::ssize(flow_[*maker].inputs) - 1 <= most_leaves) {
                tree.nodes.push_back(*maker);
                terms[i] = grow(tree, flow_[*maker], most_leaves);
            } else {
                terms[i] = static_cast<int>(tree.formula.terms.size());
                tree.formula.terms.push_back({.what = x});
            }
        }
        Formula::Term& term = tree.formula.terms.emplace_back(Formula::Result{}, terms[0], terms[1]);
        if (const auto* unary = node.as<graph::Unary>()) term.what = *unary;
        if (const auto* binary = node.as<graph::Binary>()) term.what = *binary;
        return static_cast<int>(tree.formula.terms.size()) - 1;
    }

    static bool same_shape(const Tensor& x, const Node& node) {
        return x.rows == node.outputs[0].rows && x.columns == node.outputs[0].columns;
    }

    /// The heavy nodes, and their terms, that a formula should end. Only the last of its inputs to be ready gains
    /// by that: any other would be held up.
    std::vector<std::pair<int, size_t>> heavy_sources(const Formula& formula, const Node& root) const {
        int deepest = 0;
        for (const Formula::Term& term : formula.terms) {
            if (const auto* x = std::get_if<Tensor>(&term.what)) deepest = std::max(deepest, flow_.depth(*x));
        }
        std::vector<std::pair<int, size_t>> sources;
        for (size_t i = 0; i < formula.terms.size() && sources.size() < 2; ++i) {
            const auto* x = std::get_if<Tensor>(&formula.terms[i].what);
            if (x == nullptr || flow_.depth(*x) < deepest || !same_shape(*x, root)) continue;
            const std::optional<int> maker = flow_.fusible(*x, at_);
            if (!maker || !is_heavy(flow_[*maker])) continue;
            if (sources.empty() || are_twins(flow_[sources[0].first], flow_[*maker])) sources.emplace_back(*maker, i);
        }
        return sources;
    }

    Work from_formula(const Node& root) {
        Tree tree;
        grow(tree, root, 4);
        for (const int node : tree.nodes) take(node);
        const auto sources = heavy_sources(tree.formula, root);
        gpu::Output output{root.outputs[0], tree.formula};
        // A kernel binds its heavy nodes' inputs, those that they share once, its output and the other leaves.
        int bindings = 1 + tree.leaves - static_cast<int>(sources.size());
        for (const auto& [node, term] : sources) {
            bindings += node == sources[0].first ? static_cast<int>(flow_[node].inputs.size())
                        : input(flow_[node], 3)  ? 2
                                                 : 1;
        }
        if (sources.empty() || bindings > capabilities_.max_bindings || pieces_would_clash(sources[0].first, output))
            return Elementwise{output};
        std::vector<int> nodes;
        for (const auto& [node, term] : sources) {
            output.formula.terms[term].what = Formula::Result{static_cast<int>(nodes.size())};
            nodes.push_back(node);
            take(node);
        }
        return heavy(nodes, output);
    }

    /// A matmul in pieces is several launches, and the first must not write what a later one's formula reads.
    bool pieces_would_clash(int node, const gpu::Output& output) const {
        if (!is_matmul(flow_[node]) || flow_[node].inputs[0].resident()->pieces.size() == 1) return false;
        return std::ranges::any_of(output.formula.terms, [&](const Formula::Term& term) {
            const auto* x = std::get_if<Tensor>(&term.what);
            return x != nullptr && x->value == output.tensor.value;
        });
    }

    Work heavy(const std::vector<int>& nodes, const gpu::Output& output) {
        const Node& first = flow_[nodes[0]];
        if (const auto* norm = first.as<graph::Norm>()) {
            const bool roomy = output.formula.terms.size() == 1 || capabilities_.max_bindings >= 10;
            return Normalizing{*norm, prologue(first.inputs[0], roomy ? 3 : 1, 1), input(first, 1), input(first, 2),
                               output};
        }
        if (first.as<graph::Combine>() != nullptr) return combined(first, output);
        gpu::FusedMatmul matmul{.output = output};
        for (const int node : nodes) {
            matmul.weights.push_back(flow_[node].inputs[0]);
            if (input(first, 2)) matmul.biases.push_back(input(flow_[node], 3));
        }
        return MatmulGroup{
            .source = first.inputs[1], .matmuls = {matmul}, .experts = {input(first, 2), logits_for(first)}};
    }

    /// The logits of a matmul's experts, if their routing is what it waits for.
    Tensor logits_for(const Node& matmul) const {
        const Tensor ids = input(matmul, 2);
        if (!ids || flow_.writers(ids).size() != 1 || flow_.depth(ids) <= flow_.depth(matmul.inputs[1])) return {};
        const int writer = flow_.writers(ids)[0];
        const Node& route = flow_[writer];
        const auto* op = route.as<graph::Route>();
        const bool routed =
            op != nullptr && op->ranks_logits() && route.outputs[0] == ids && writer < flow_.readers(ids)[0];
        return routed && flow_.steady(writer, writer, at_) ? route.inputs[0] : Tensor{};
    }

    Work combined(const Node& combine, const gpu::Output& output) {
        const Tensor& shares = combine.inputs[1];
        const std::optional<int> maker = flow_.fusible(combine.inputs[0], at_);
        const Node* matmul = maker && flow_[*maker].as<graph::ExpertMatmul>() != nullptr ? &flow_[*maker] : nullptr;
        if (matmul == nullptr || policy_.deterministic || matmul->inputs[2].columns != shares.columns ||
            !gpu::can_combine(capabilities_, matmul->inputs[0], matmul->inputs[1], matmul->inputs[2])) {
            return Combining{combine.inputs[0], shares, output};
        }
        take(*maker);
        summed_[*maker] = true;
        const Tensor& x = matmul->inputs[1];
        return MatmulGroup{.source = x.reshape(shares.rows, shares.columns * x.columns),
                           .matmuls = {{{matmul->inputs[0]}, {input(*matmul, 3)}, output}},
                           .experts = {.ids = matmul->inputs[2], .shares = shares}};
    }

    /// The maker of `x`, if this group's `reads` are all that there are.
    std::optional<int> exclusive_maker(const Tensor& x, size_t reads) const {
        const std::optional<int> maker = flow_.maker(x);
        return maker && flow_.readers(x).size() == reads && flow_.steady(*maker, *maker, at_) ? maker : std::nullopt;
    }

    gpu::Input prologue(const Tensor& x, int most_leaves, size_t reads) {
        const std::optional<int> maker = exclusive_maker(x, reads);
        if (!maker || !is_elementwise(flow_[*maker])) return gpu::Input::of(x);
        Tree tree{.nodes = {*maker}};
        grow(tree, flow_[*maker], most_leaves);
        if (tree.leaves > most_leaves || !heavy_sources(tree.formula, flow_[*maker]).empty()) return gpu::Input::of(x);
        for (const int node : tree.nodes) take(node);
        return {tree.formula, x.rows, x.columns};
    }

    /// Brings later matmuls of the same rows forward into this group.
    void adopt_siblings(MatmulGroup& own, std::vector<int>& nodes) {
        std::erase_if(waiting_, [&](const Waiting& later) {
            Group& group = groups_[later.group];
            const auto& theirs = std::get<MatmulGroup>(group.work);
            if (own.experts.ids || theirs.experts.ids || theirs.source != own.source ||
                !flow_.unwritten(own.source, at_, later.at) ||
                !std::ranges::all_of(theirs.matmuls,
                                     [&](const gpu::FusedMatmul& matmul) { return can_run_here(matmul); })) {
                return false;
            }
            own.matmuls.append_range(theirs.matmuls);
            nodes.append_range(group.nodes);
            group.nodes.clear();
            return true;
        });
    }

    bool can_run_here(const gpu::FusedMatmul& matmul) const {
        const Tensor& output = matmul.output.tensor;
        const bool untouched =
            flow_.writers(output).size() == 1 &&
            std::ranges::all_of(flow_.readers(output), [&](int reader) { return reader > flow_.writers(output)[0]; });
        return untouched && std::ranges::all_of(matmul.output.formula.terms, [&](const Formula::Term& term) {
                   const auto* x = std::get_if<Tensor>(&term.what);
                   return x == nullptr || flow_.unwritten(*x, at_, flow_.size());
               });
    }

    /// Fuses the inputs of the matmuls that no earlier node can join.
    void settle_inputs() {
        const int now = at_;
        std::erase_if(waiting_, [&](const Waiting& waiting) {
            Group& group = groups_[waiting.group];
            auto& matmuls = std::get<MatmulGroup>(group.work);
            const std::vector<int>& readers = flow_.readers(matmuls.source);
            const bool joinable =
                std::ranges::any_of(readers, [&](int reader) { return reader < now && !taken_[reader]; });
            if (joinable) return false;
            at_ = waiting.at;
            own_.clear();
            const auto reads = std::ranges::count_if(group.nodes, [&](int node) { return is_matmul(flow_[node]); });
            matmuls.x = matmul_input(matmuls.source, reads);
            group.nodes.append_range(own_);
            return true;
        });
        at_ = now;
    }

    gpu::MatmulInput matmul_input(const Tensor& x, size_t reads) {
        const std::optional<int> maker = flow_.maker(x);
        const auto* hadamard = exclusive_maker(x, reads) && maker ? flow_[*maker].as<graph::Hadamard>() : nullptr;
        if (hadamard != nullptr && flow_[*maker].outputs[0] == x &&
            gpu::can_transform(capabilities_, hadamard->width)) {
            take(*maker);
            return {.input = gpu::Input::of(flow_[*maker].inputs[0]), .hadamard = hadamard->width};
        }
        const graph::Norm* norm = maker ? rms_norm_of_width(flow_[*maker], x.columns) : nullptr;
        if (norm == nullptr) return {prologue(x, 3, reads)};
        const Node& node = flow_[*maker];
        if (exclusive_maker(x, reads)) {
            take(*maker);
            return {prologue(node.inputs[0], 3, 1), norm->epsilon, input(node, 1)};
        }
        // A norm costs a matmul next to nothing, so each of several groups repeats it.
        const bool only_matmuls = std::ranges::all_of(flow_.readers(x), [&](int reader) {
            const Node& other = flow_[reader];
            return is_matmul(other) && other.inputs[1] == x && !summed_[reader];
        });
        if (!only_matmuls || !flow_.steady(*maker, *maker, flow_.size())) return {gpu::Input::of(x)};
        if (!taken_[*maker]) take(*maker);
        return {gpu::Input::of(node.inputs[0]), norm->epsilon, input(node, 1)};
    }

    gpu::Heads normalized(const Tensor& x, int size) {
        const std::optional<int> maker = flow_.fusible(x, at_);
        const graph::Norm* norm = maker ? rms_norm_of_width(flow_[*maker], size) : nullptr;
        if (norm == nullptr) return {.x = x, .size = size};
        take(*maker);
        return {.x = flow_[*maker].inputs[0],
                .size = size,
                .epsilon = norm->epsilon,
                .norm_weight = input(flow_[*maker], 1)};
    }

    gpu::Heads rotated(const Node& rope, int size) {
        gpu::Heads heads = normalized(rope.inputs[0], size);
        heads.rope = *rope.as<graph::Rope>();
        heads.row_info = rope.inputs[1];
        heads.steps = rope.inputs[2];
        return heads;
    }

    gpu::Heads mixed(const Node& node, const graph::Hadamard& op) {
        gpu::Heads heads = before_hadamard(node.inputs[0], op.head);
        heads.hadamard = op.width;
        return heads;
    }

    gpu::Heads heads(const Tensor& x, int size) {
        const std::optional<int> maker = flow_.fusible(x, at_);
        const auto* hadamard = maker ? flow_[*maker].as<graph::Hadamard>() : nullptr;
        if (hadamard == nullptr || hadamard->head != size) return before_hadamard(x, size);
        take(*maker);
        return mixed(flow_[*maker], *hadamard);
    }

    gpu::Heads before_hadamard(const Tensor& x, int size) {
        const std::optional<int> maker = flow_.fusible(x, at_);
        const auto* rope = maker ? flow_[*maker].as<graph::Rope>() : nullptr;
        if (rope == nullptr || rope->head != size) return normalized(x, size);
        take(*maker);
        return rotated(flow_[*maker], size);
    }

    /// The write of this step's rows to `cache`, if attention is the next to touch it and sees the same KV slots.
    std::optional<int> last_write(const Tensor& cache, const Node& attention) const {
        const std::vector<int>& writers = flow_.writers(cache);
        const auto after = std::ranges::lower_bound(writers, at_);
        if (after == writers.begin()) return std::nullopt;
        const int write = *(after - 1);
        const Node& node = flow_[write];
        const bool read_between =
            std::ranges::any_of(flow_.readers(cache), [&](int reader) { return reader > write && reader < at_; });
        const bool same = node.as<graph::CacheWrite>() != nullptr && node.outputs[0] == cache &&
                          node.inputs[1] == attention.inputs[3] && node.inputs[2] == attention.inputs[4];
        return same && !read_between && !taken_[write] && flow_.steady(write, write, at_) ? std::optional(write)
                                                                                          : std::nullopt;
    }

    static int bindings_of(const gpu::Attending& job) {
        std::set<int> values = {-1};
        for (const Tensor& x : {job.keys, job.values, job.row_info, job.pages, job.sinks, job.output})
            values.insert(x.value);
        std::vector<gpu::Heads> all = {job.queries};
        if (job.fresh) all.append_range(*job.fresh);
        for (const gpu::Heads& heads : all)
            values.insert({heads.x.value, heads.norm_weight.value, heads.steps.value, heads.row_info.value});
        return static_cast<int>(values.size()) - 1;
    }

    /// Keeps `fuse`'s changes to the job only if the result can be bound.
    template <class Change>
    void attempt(gpu::Attending& job, const Change& change) {
        const size_t before = own_.size();
        gpu::Attending fused = job;
        change(fused);
        if (bindings_of(fused) <= capabilities_.max_bindings) {
            job = fused;
            return;
        }
        for (; own_.size() > before; own_.pop_back()) taken_[own_.back()] = false;
    }

    gpu::Attending attention(const Node& node) {
        const graph::Attention op = *node.as<graph::Attention>();
        const std::vector<Tensor>& in = node.inputs;
        gpu::Attending job{op,
                           {.x = in[0], .size = op.key_head},
                           in[1],
                           in[2],
                           in[3],
                           in[4],
                           input(node, 5),
                           node.outputs[0],
                           input(node, 6)};
        attempt(job, [&](gpu::Attending& fused) { fused.queries = heads(in[0], op.key_head); });
        const std::optional<int> keys = last_write(in[1], node);
        const std::optional<int> values = last_write(in[2], node);
        if (!job.can_take_fresh() || !keys || !values || keys == values ||
            flow_[*keys].as<graph::CacheWrite>()->head != op.key_head ||
            flow_[*values].as<graph::CacheWrite>()->head != op.value_head) {
            return job;
        }
        if (op.quantized()) return job;
        attempt(job, [&](gpu::Attending& fused) {
            take(*keys);
            take(*values);
            fused.fresh = {
                {heads(flow_[*keys].inputs[0], op.key_head), heads(flow_[*values].inputs[0], op.value_head)}};
        });
        return job;
    }

    const Flow& flow_;
    const Capabilities& capabilities_;
    const gpu::Policy& policy_;
    std::vector<bool> taken_;
    std::vector<bool> summed_;  ///< matmuls that read their input in another shape
    std::vector<Group> groups_;
    std::vector<Waiting> waiting_;
    int at_ = 0;            ///< the node in whose place the group being made runs
    std::vector<int> own_;  ///< its nodes
};

}  // namespace

std::vector<Group> fuse(const Flow& flow, const Capabilities& capabilities, const gpu::Policy& policy) {
    return Fuser(flow, capabilities, policy).run();
}

}  // namespace millrace::compiler
