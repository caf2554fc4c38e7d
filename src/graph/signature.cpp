#include "graph/signature.h"

#include <algorithm>
#include <bit>
#include <climits>

#include "base/error.h"

namespace millrace::graph {
namespace {

constexpr int64_t any = -1;

Shape shape_of(const Tensor& tensor) { return {tensor.type, tensor.rows, tensor.columns}; }

bool is_packed(const Tensor& tensor) { return tensor.resident() && tensor.resident()->packed; }

/// One overload of `operator()` holds each operator's rules.
class Rules {
public:
    Rules(std::string_view name, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs)
        : name_(name), inputs_(inputs), outputs_(outputs) {}

    Signature operator()(const GetRows&) {
        const bool packed = is_packed(peek());
        const Tensor table = packed ? take_weight("the table") : take("the table", Type::F32);
        const Tensor ids = take("ids", Type::I32, any, 1);
        take_optional("earlier", Type::I32, any, 1);
        if (packed) equal("the table's matrix count", table.resident()->matrices, 1);
        return gives({{Type::F32, ids.rows, table.columns}}, packed ? table : Tensor{});
    }

    Signature operator()(const Copy&) {
        return gives({shape_of(take("x", peek().type == Type::I32 ? Type::I32 : Type::F32))});
    }

    Signature operator()(const Unary& op) {
        if (op.kind == Unary::Kind::Softcap) check(op.a > 0, "the cap is ", op.a, ", but must be positive");
        if (op.kind == Unary::Kind::Clamp) check(op.a <= op.b, "the low end, ", op.a, ", is above ", op.b);
        return gives({shape_of(take("x", Type::F32))});
    }

    Signature operator()(const Binary&) {
        const Tensor x = take("x", Type::F32);
        take("y", Type::F32, peek().rows == 1 ? 1 : x.rows, peek().columns == 1 ? 1 : x.columns);
        return gives({shape_of(x)});
    }

    Signature operator()(const Norm& op) {
        const Tensor x = take("x", Type::F32);
        quotient("x's width", x.columns, "the norm's width", op.width);
        check(op.epsilon >= 0, "epsilon is ", op.epsilon, ", but must not be negative");
        for (const char* role : {"the weight", "the bias"}) {
            take_optional(role, Type::F32, 1, peek().columns == x.columns ? x.columns : op.width);
        }
        return gives({shape_of(x)});
    }

    Signature operator()(const Matmul&) {
        const Tensor weight = take_weight("the weight");
        equal("the weight's matrix count", weight.resident()->matrices, 1);
        const Tensor x = take(cat("the input of ", weight.resident()->name), Type::F32, any, weight.columns);
        return gives({{Type::F32, x.rows, weight.rows}}, weight);
    }

    Signature operator()(const Rope& op) {
        const Tensor x = take("x", Type::F32);
        take_places(x);
        const int pairs = take("steps", Type::I32, peek().rows == 2 ? 2 : 1, any).columns;
        quotient("x's width", x.columns, "the head", op.head);
        check(op.distance == 1 || op.distance >= pairs, "the distance is ", op.distance, ", but must be 1 or at least ",
              pairs);
        const int64_t reach = op.distance == 1 ? int64_t{2} * pairs : int64_t{op.distance} + pairs;
        check(reach <= op.head, "the pairs reach over ", reach, " columns, but a head has ", op.head);
        return gives({shape_of(x)});
    }

    Signature operator()(const Hadamard& op) {
        const Tensor x = take("x", Type::F32);
        quotient("x's width", x.columns, "the head", op.head);
        quotient("the head", op.head, "the width", op.width);
        check(std::has_single_bit<unsigned>(op.width), "the width is ", op.width, ", but must be a power of two");
        return gives({shape_of(x)});
    }

    Signature operator()(const CacheWrite& op) {
        const Tensor x = take("x", Type::F32);
        take_places(x);
        take_pages();
        quotient("x's width", x.columns, "the head", op.head);
        check(!outputs_.empty() && outputs_[0], "the cache must be given as the output");
        return gives({{Type::F16, outputs_[0].rows, columns_of(op.layout(x))}}, outputs_[0]);
    }

    Signature operator()(const Attention& op) {
        quotient("the head count", op.heads, "the cache's head count", op.kv_heads);
        check(op.key_head > 0 && op.value_head > 0 && op.key_head < INT_MAX / 2 && op.value_head < INT_MAX / 2,
              "heads cannot be ", op.key_head, " and ", op.value_head, " wide");
        check(op.window >= 0 && op.softcap >= 0, "the window and the cap are ", op.window, " and ", op.softcap,
              ", but must not be negative");
        const Tensor q = take("q", Type::F32, any, product(op.heads, op.key_head));
        const Type stored = peek().type == Type::I32 ? Type::I32 : Type::F16;
        const int halves = stored == Type::I32 ? 2 : 1;
        const Tensor keys = take("the key cache", stored, any, columns_of(op.key_layout()) / halves);
        take("the value cache", stored, keys.rows, columns_of(op.value_layout()) / halves);
        take_places(q);
        take_pages();
        take_optional("sinks", Type::F32, 1, op.heads);
        take_optional("the mask", Type::I32, q.rows, any);
        return gives({{Type::F32, q.rows, product(op.heads, op.value_head)}}, keys);
    }

    Signature operator()(const Route& op) {
        const Tensor logits = take("logits", Type::F32);
        check(op.used > 0 && op.used <= logits.columns, op.used, " of ", logits.columns, " experts cannot be used");
        const int group = quotient("the expert count", logits.columns, "the group count", op.groups);
        check(op.groups_used > 0 && op.groups_used <= op.groups && op.groups_used * group >= op.used &&
                  (op.groups == 1 || group > 1),
              op.used, " experts cannot be chosen from ", op.groups_used, " of ", op.groups, " groups of ", group);
        check(op.sigmoid != 0 || !peek(), "a bias needs sigmoid scores");
        take_optional("the bias", Type::F32, 1, logits.columns);
        return gives({{Type::I32, logits.rows, op.used}, {Type::F32, logits.rows, op.used}});
    }

    Signature operator()(const ExpertMatmul&) {
        const Tensor weights = take_weight("the stack of weights");
        const int experts = weights.resident()->matrices;
        const int width = quotient("the stack's height", weights.rows, "the expert count", experts);
        const Tensor x = take(cat("the input of ", weights.resident()->name), Type::F32, any, weights.columns);
        const Tensor ids = take("ids", Type::I32);
        const int products = product(ids.rows, ids.columns);
        check(x.rows == ids.rows || x.rows == products, "x has ", x.rows, " rows, but must have ", ids.rows, " or ",
              products);
        take_optional("the bias", Type::F32, experts, width);
        return gives({{Type::F32, products, width}}, weights);
    }

    Signature operator()(const Combine&) {
        const Tensor y = take("y", Type::F32);
        const Tensor weights = take("weights", Type::F32);
        equal("y's row count", y.rows, product(weights.rows, weights.columns));
        return gives({{Type::F32, weights.rows, y.columns}});
    }

    Signature operator()(const Convolve&) {
        const Tensor x = take("x", Type::F32);
        const int taps = take("the weight", Type::F32, x.columns, any).columns;
        check(taps > 1, "the weight has ", taps, " tap, but must have at least 2");
        take_optional("the bias", Type::F32, 1, x.columns);
        return recurrent(x, product(taps - 1, x.columns));
    }

    Signature operator()(const Scan& op) {
        const Tensor x = take("x", Type::F32);
        const Tensor b = take("B", Type::F32, x.rows, any);
        take("C", Type::F32, x.rows, b.columns);
        const int heads = take("dt", Type::F32, x.rows, any).columns;
        take("constants", Type::F32, 3, heads);
        quotient("x's width", x.columns, "the head count", heads);
        quotient("the head count", heads, "the group count", op.groups);
        return recurrent(x, product(x.columns, quotient("B's width", b.columns, "the group count", op.groups)));
    }

    Signature operator()(const DeltaRule& op) {
        const Tensor q = take("q", Type::F32);
        take("k", Type::F32, q.rows, q.columns);
        const Tensor v = take("v", Type::F32, q.rows, any);
        const int heads = take("alpha", Type::F32, q.rows, any).columns;
        take("beta", Type::F32, q.rows, heads);
        take("constants", Type::F32, 2, heads);
        quotient("v's width", v.columns, "the head count", heads);
        if (op.grouped != 0) quotient("the head count", heads, "the key head count", op.key_heads);
        return recurrent(v, product(v.columns, quotient("q's width", q.columns, "the key head count", op.key_heads)));
    }

    Signature operator()(const Adjust&) {
        const Tensor logits = take("logits", Type::F32);
        take("the index", Type::I32, logits.rows, sizeof(AdjustmentIndex) / 4);
        take("data", Type::I32, 1, any);
        return gives({shape_of(logits)});
    }

    Signature operator()(const Sample&) {
        const Tensor logits = take("logits", Type::F32);
        take("settings", Type::I32, logits.rows, sizeof(Sampling) / 4);
        return gives({{Type::I32, logits.rows, 1}});
    }

    Signature operator()(const Strided& op) {
        const auto words = [&](const StridedLayout& layout, int64_t beyond) {
            check(layout.words(beyond) <= INT_MAX && layout.count() <= INT_MAX, "an operand has ", layout.count(),
                  " elements, which is too many");
            return Shape{layout.type == Type::I32 ? Type::I32 : Type::F32, 1, static_cast<int>(layout.words(beyond))};
        };
        check(static_cast<bool>(peek()), "x is absent");
        for (size_t i = 0; i < op.inputs.size(); ++i) {
            const Shape shape = words(op.inputs[i], op.reach(i));
            take_optional(cat("input ", i), shape.type, 1, shape.columns);
        }
        check(op.kind < Strided::Kind::Contract || op.output.is_dense(), "the output must be dense");
        return gives({words(op.output, 0)});
    }

private:
    template <class... Parts>
    void check(bool holds, const Parts&... parts) const {
        require(holds, name_, ": ", parts...);
    }

    void equal(std::string_view what, int64_t found, int64_t wanted) const {
        check(found == wanted, what, " is ", found, ", but must be ", wanted);
    }

    int quotient(std::string_view whole_name, int whole, std::string_view part_name, int part) const {
        check(whole > 0 && part > 0 && whole % part == 0, whole_name, ", ", whole, ", is not a multiple of ", part_name,
              ", ", part);
        return whole / part;
    }

    int product(int a, int b) const {
        check(int64_t{a} * b <= INT_MAX, a, " x ", b, " is too large for one side of a tensor");
        return a * b;
    }

    int columns_of(const quant::CacheLayout& layout) const {
        constexpr int widest_quantized_head = 2048;
        check(std::ranges::contains(layout.types, layout.type), "a cache cannot be ", info(layout.type).name);
        check(!layout.quantized() || layout.head <= widest_quantized_head, "a head of ", layout.head,
              " is too wide to quantise");
        const int grain = layout.quantized() ? 16 : 8;
        check(layout.skipped >= 0 && layout.skipped % grain == 0, "a latent value starts at column ", layout.skipped,
              " of its key, which must be a multiple of ", grain);
        return product(static_cast<int>(std::min<int64_t>(layout.row_words(), INT_MAX)), 2);
    }

    void expect(std::string_view role, const Tensor& tensor, Type type, int64_t rows, int64_t columns) const {
        check(tensor.graph != nullptr, role, " is absent");
        check(!is_packed(tensor), role, " is packed, but must be plain");
        check(tensor.type == type, role, " is ", info(tensor.type).name, ", but must be ", info(type).name);
        if (rows == any) rows = tensor.rows;
        if (columns == any) columns = tensor.columns;
        check(tensor.rows == rows && tensor.columns == columns, role, " is ", tensor.rows, " x ", tensor.columns,
              ", but must be ", rows, " x ", columns);
    }

    Tensor peek() const { return taken_ < inputs_.size() ? inputs_[taken_] : Tensor{}; }

    Tensor take(std::string_view role, Type type, int64_t rows = any, int64_t columns = any) {
        const Tensor tensor = peek();
        expect(role, tensor, type, rows, columns);
        ++taken_;
        return tensor;
    }

    void take_optional(std::string_view role, Type type, int64_t rows, int64_t columns) {
        if (peek()) expect(role, peek(), type, rows, columns);
        ++taken_;
    }

    Tensor take_weight(std::string_view role) {
        const Tensor weight = peek();
        check(is_packed(weight), role, " must be a packed resident");
        ++taken_;
        return weight;
    }

    void take_places(const Tensor& x) { take("row_info", Type::I32, x.rows, sizeof(RowInfo) / 4); }

    void take_pages() {
        const int width = take("pages", Type::I32).columns;
        check(std::has_single_bit<unsigned>(width), "pages has ", width, " columns, but must have a power of two");
    }

    /// Takes the state and the runs.
    Signature recurrent(const Tensor& like, int state_size) {
        const int place = static_cast<int>(taken_);
        const Tensor state = take("the state", Type::F32, any, state_size);
        take("runs", Type::I32, any, sizeof(SequenceSpan) / 4);
        check(outputs_.size() < 2 || !outputs_[1] || outputs_[1] == state, "the second output must be the state");
        Signature signature = gives({shape_of(like), shape_of(state)}, state);
        signature.state = place;
        return signature;
    }

    Signature gives(std::vector<Shape> shapes, const Tensor& anchor = {}) const {
        check(inputs_.size() <= taken_, inputs_.size(), " inputs were given, but it takes ", taken_);
        check(outputs_.size() <= shapes.size(), outputs_.size(), " outputs were given, but it has ", shapes.size());
        for (size_t i = 0; i < outputs_.size(); ++i) {
            if (outputs_[i]) expect("the output", outputs_[i], shapes[i].type, shapes[i].rows, shapes[i].columns);
        }
        return {.inputs = taken_, .outputs = std::move(shapes), .anchor = anchor};
    }

    std::string_view name_;
    const std::vector<Tensor>& inputs_;
    const std::vector<Tensor>& outputs_;
    size_t taken_ = 0;
};

}  // namespace

Signature signature_of(const Operator& op, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
    return std::visit(Rules(name_of(op), inputs, outputs), op);
}

}  // namespace millrace::graph
