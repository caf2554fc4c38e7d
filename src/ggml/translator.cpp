#include "ggml/translator.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::ggml {
namespace {

using graph::Strided;
using graph::StridedLayout;
using graph::Tensor;

const ggml_tensor* owner_of(const ggml_tensor& tensor) {
    return tensor.view_src != nullptr ? tensor.view_src : &tensor;
}

bool is_computed(const ggml_tensor& tensor) {
    return !is_view(tensor) && !ggml_is_empty(&tensor) && (tensor.flags & GGML_TENSOR_FLAG_COMPUTE) != 0;
}

Type word_type(Type type) { return type == Type::I32 ? Type::I32 : Type::F32; }

Tensor words_of(const View& view, int64_t beyond) {
    if (!view.first) return {};
    const auto words = static_cast<int>(view.layout.words(beyond));
    return {view.first.graph, view.first.value, word_type(view.layout.type), 1, words, words, view.first.offset};
}

}  // namespace

bool is_view(const ggml_tensor& tensor) {
    return tensor.op == GGML_OP_NONE || tensor.op == GGML_OP_VIEW || tensor.op == GGML_OP_RESHAPE ||
           tensor.op == GGML_OP_PERMUTE || tensor.op == GGML_OP_TRANSPOSE;
}

StridedLayout layout_of(const ggml_tensor& tensor) {
    // 64-bit integers are only ever indices, of which the low words suffice.
    const bool is_quantized = ggml_is_quantized(tensor.type);
    StridedLayout layout{tensor.type == GGML_TYPE_I64 || is_quantized ? Type::I32 : static_cast<Type>(tensor.type)};
    for (size_t axis = 0; axis < 4; ++axis) {
        layout.extents[axis] = static_cast<int32_t>(tensor.ne[axis]);
        layout.strides[axis] =
            tensor.ne[axis] == 1 ? 0 : static_cast<int32_t>(tensor.nb[axis] / info(layout.type).bytes);
    }
    if (is_quantized) {
        layout.extents[0] = static_cast<int32_t>(ggml_row_size(tensor.type, tensor.ne[0]) / 4);
        layout.strides[0] = 1;
    }
    return layout;
}

Tensor View::matrix(int axes) const {
    if (layout.type == Type::F16) return {};
    Tensor result{first.graph, first.value, layout.type, 1, 1, 0, first.offset};
    for (int axis = 0; axis < 4; ++axis) {
        const int extent = layout.extents[axis];
        if (extent == 1) continue;
        if (axis >= axes && result.rows == 1) result.stride = layout.strides[axis];
        if (layout.strides[axis] != (axis < axes ? result.columns : result.rows * result.stride)) return {};
        (axis < axes ? result.columns : result.rows) *= extent;
    }
    if (result.rows == 1) result.stride = result.columns;
    return result.stride >= result.columns ? result : Tensor{};
}

View View::at(int64_t elements, const StridedLayout& other) const {
    View moved{first, other};
    moved.first.offset += elements * info(layout.type).bytes / 4;
    return moved;
}

Translator::Translator(Device& device, Store& store, std::span<const Node> nodes)
    : graph(device), device_(device), store_(store), nodes_(nodes) {
    find_temporaries();
}

void Translator::find_temporaries() {
    std::unordered_map<const ggml_tensor*, int> uses_here;
    for (const Node& node : nodes_) {
        const ggml_tensor& tensor = *node.tensor;
        // Indices are never fused away, and ggml's callers read the experts' even where a graph does not ask for them.
        if (is_computed(tensor) && tensor.view_src == nullptr && tensor.op != GGML_OP_ARGSORT)
            temporaries_[&tensor] = {};
        const bool product = tensor.op == GGML_OP_MUL_MAT || tensor.op == GGML_OP_MUL_MAT_ID;
        for (size_t slot = 0; slot < GGML_MAX_SRC; ++slot) {
            const ggml_tensor* source = tensor.src[slot];
            if (source == nullptr) continue;
            ++uses_here[source];
            const bool plain = source->type == GGML_TYPE_F32 || source->type == GGML_TYPE_F16;
            if (plain && !(product && slot == 0 && source->view_src == nullptr))
                read_plainly_.insert(owner_of(*source));
        }
    }
    for (const auto& [tensor, uses] : nodes_) {
        const auto own_uses = std::ranges::count(tensor->src, tensor);  // a cast is its own destination
        const bool seen_elsewhere =
            uses != uses_here[tensor] || uses == own_uses || (tensor->flags & GGML_TENSOR_FLAG_OUTPUT) != 0;
        if (seen_elsewhere) temporaries_.erase(owner_of(*tensor));
    }
}

void Translator::run(void (*translate)(Translator&, const ggml_tensor&)) {
    while (next_ < nodes_.size()) {
        const ggml_tensor& tensor = *nodes_[next_++].tensor;
        if (is_computed(tensor)) translate(*this, tensor);
    }
}

const ggml_tensor* Translator::absorb(const ggml_tensor& node, ggml_op op) {
    if (next_ == nodes_.size() || nodes_[next_ - 1].uses != 1 || !temporaries_.contains(&node)) return nullptr;
    const ggml_tensor& user = *nodes_[next_].tensor;
    if (user.op != op || user.src[0] != &node || !is_computed(user)) return nullptr;
    const ggml_tensor& row = *user.src[1];
    if (row.type != GGML_TYPE_F32 || row.ne[0] != node.ne[0] || ggml_nrows(&row) != 1) return nullptr;
    ++next_;
    return &user;
}

View Translator::temporary(Type type, const StridedLayout::Axes& extents) {
    const StridedLayout layout = StridedLayout::dense(type, extents);
    const auto words = static_cast<int>(layout.words());
    const int columns = type == Type::F16 ? words : extents[0];
    return {graph.temporary(word_type(type), words / columns, columns), layout};
}

View Translator::view(const ggml_tensor& tensor, bool written) {
    const ggml_tensor& owner = *owner_of(tensor);
    Tensor first;
    if (const auto found = temporaries_.find(&owner); found != temporaries_.end()) {
        const StridedLayout whole = layout_of(owner);
        if (!found->second) found->second = temporary(whole.type, whole.extents).first;
        first = found->second;
        first.offset = static_cast<int64_t>(tensor.view_offs / 4);
    } else {
        const Address address = address_of(tensor);
        const size_t bytes = ggml_nbytes(&tensor);
        const Store::Location place = written ? store_.for_writing(address, bytes) : store_.for_reading(address, bytes);
        if (written) written_.emplace_back(address, address + bytes);
        first = graph.use(place.buffer);
        first.offset = static_cast<int64_t>(place.offset / 4);
    }
    return {first, layout_of(tensor)};
}

View Translator::source(const ggml_tensor& tensor) { return view(tensor, false); }
View Translator::target(const ggml_tensor& tensor) { return view(tensor, true); }

std::vector<View> Translator::sources(const ggml_tensor& node, size_t count) {
    std::vector<View> views(count);
    for (size_t slot = 0; slot < count; ++slot) {
        if (node.src[slot] != nullptr) views[slot] = source(*node.src[slot]);
    }
    return views;
}

Tensor Translator::matrix(const ggml_tensor& tensor, int axes) { return matrix(source(tensor), axes); }

Tensor Translator::matrix(const View& view, int axes) {
    if (const Tensor direct = view.matrix(axes)) return direct;
    const View copy = temporary(word_type(view.layout.type), view.layout.extents);
    emit({Strided::Kind::Repeat}, {view}, copy);
    return copy.matrix(axes);
}

View Translator::repeated(const View& view, const StridedLayout::Axes& extents) {
    const View copy = temporary(view.layout.type, extents);
    emit({Strided::Kind::Repeat}, {view}, copy);
    return copy;
}

bool Translator::is_weight(const ggml_tensor& tensor) { return store_.holds_weights(address_of(tensor)); }

Tensor Translator::packed(const ggml_tensor& tensor) {
    const Address begin = address_of(tensor);
    const auto overlaps = [&](const auto& range) {
        return range.first < begin + ggml_nbytes(&tensor) && begin < range.second;
    };
    require(std::ranges::none_of(written_, overlaps), "a graph writes ", tensor.name, " and then uses it as a weight");
    return graph.use(store_.packed(tensor, !read_plainly_.contains(&tensor)));
}

Tensor Translator::constant(Type type, int rows, std::span<const std::byte> bytes) {
    const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    Tensor& known = constants_[cat(info(type).name, rows, ' ', text)];
    if (known) return known;
    const auto resident =
        compiler::make_resident(device_, "a constant", type, rows, static_cast<int>(bytes.size() / 4 / rows));
    device_.write(compiler::whole(*resident), bytes.data());
    return known = graph.use(resident);
}

void Translator::emit(const ggml_tensor& node, const graph::Operator& op, std::vector<Tensor> inputs, int axes) {
    const View output = target(node);
    const Tensor direct = output.matrix(axes);
    const Tensor result = graph.add(op, std::move(inputs), {direct}).front();
    if (!direct)
        emit({Strided::Kind::Repeat}, {{result, StridedLayout::dense(result.type, output.layout.extents)}}, output);
}

void Translator::emit(Strided op, const std::vector<View>& inputs, const View& output) {
    std::vector<Tensor> words;
    for (size_t index = 0; index < inputs.size(); ++index) {
        op.inputs[index] = inputs[index].layout;
        words.push_back(words_of(inputs[index], op.reach(index)));
    }
    op.output = output.layout;
    graph.add(op, std::move(words), {words_of(output, 0)});
}

}  // namespace millrace::ggml
