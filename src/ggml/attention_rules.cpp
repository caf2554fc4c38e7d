#include <array>
#include <bit>
#include <utility>

#include "base/numbers.h"
#include "ggml/operators.h"

/// ggml's attention, on the models' own kernels. Each of its streams is a run, whose pages lie one after the other.
namespace millrace::ggml {
namespace {

using graph::page_size;
using graph::StridedLayout;
using graph::Tensor;
using Kind = graph::Strided::Kind;

enum Source { Queries, Keys, Values, Mask, Sinks };
enum Parameter { Scale, MaxBias, Softcap };

bool is_cache(const ggml_tensor& tensor, int64_t streams) {
    const bool has_halves = tensor.type == GGML_TYPE_F16 && tensor.nb[0] == 2 && tensor.ne[0] % 8 == 0 &&
                            (tensor.view_offs | tensor.nb[1] | tensor.nb[2] | tensor.nb[3]) % 16 == 0;
    return (has_halves || is_in_blocks(tensor)) && tensor.ne[0] <= 512 && tensor.ne[1] < 1 << 23 &&
           tensor.ne[3] == streams;
}

bool accepts_attention(const ggml_tensor& node) {
    const ggml_tensor* mask = node.src[Mask];
    return parameter<float>(node, MaxBias) == 0 && parameter<float>(node, Softcap) >= 0 && is_f32(node.src[Queries]) &&
           is_cache(*node.src[Keys], node.ne[3]) && is_cache(*node.src[Values], node.ne[3]) &&
           node.src[Keys]->ne[2] == node.src[Values]->ne[2] && (mask == nullptr || mask->ne[2] == 1);
}

View with_heads_in_a_row(View view) {
    std::swap(view.layout.extents[1], view.layout.extents[2]);
    std::swap(view.layout.strides[1], view.layout.strides[2]);
    return view;
}

View as_words(View view) {
    StridedLayout& layout = view.layout;
    if (layout.type != Type::F16) return view;
    layout.type = Type::I32;
    layout.extents[0] /= 2;
    for (size_t axis = 1; axis < 4; ++axis) layout.strides[axis] /= 2;
    return view;
}

/// A row for each KV slot of all the streams, which lie `pitch` rows apart.
struct Cache {
    /// `words` is [words of a head, heads, KV slots, streams]. `rows` is absent unless they lie as attention needs.
    explicit Cache(View words) {
        const int streams = std::exchange(words.layout.extents[3], 1);
        rows = words.matrix(2);
        if (!rows || streams == 1) return;
        pitch = static_cast<int>(words.layout.strides[3] / rows.stride);
        rows.rows += (streams - 1) * pitch;
        if (words.layout.strides[3] % (rows.stride * page_size) != 0) rows = {};
    }

    Tensor rows;
    int pitch = 0;
};

/// llama.cpp's cache is read where it lies, and any other layout from a copy.
std::array<Cache, 2> caches_of(Translator& t, const ggml_tensor& node) {
    const auto words = [&](Source source) { return with_heads_in_a_row(as_words(t.source(*node.src[source]))); };
    const Cache keys(words(Keys));
    const Cache values(words(Values));
    if (keys.rows && values.rows && keys.pitch == values.pitch) return {keys, values};
    const auto copied = [&](const View& view) {
        StridedLayout::Axes extents = view.layout.extents;
        extents[2] = round_up(extents[2], page_size);
        return Cache(t.repeated(view, extents));
    };
    return {copied(words(Keys)), copied(words(Values))};
}

Tensor pages_of(Translator& t, int kv_slots, int streams, int pitch) {
    const auto width = static_cast<int>(std::bit_ceil<unsigned>(divide_up(kv_slots, page_size)));
    std::vector<int32_t> pages(static_cast<size_t>(streams) * width);
    for (int i = 0; i < streams * width; ++i) pages[i] = i / width * (pitch / page_size) + i % width;
    return t.constant(Type::I32, streams, std::as_bytes(std::span(pages)));
}

/// The rows' RowInfo, and their mask if there is one.
std::array<Tensor, 2> places_of(Translator& t, const ggml_tensor& node) {
    const auto [size, heads, tokens, streams] = layout_of(node).extents;
    const auto kv_slots = static_cast<int32_t>(node.src[Keys]->ne[1]);
    if (node.src[Mask] == nullptr) {
        std::vector<graph::RowInfo> rows(static_cast<size_t>(tokens) * streams);
        for (int row = 0; row < tokens * streams; ++row) rows[row] = {0, row / tokens, kv_slots - 1};
        return {t.constant(Type::I32, tokens * streams, std::as_bytes(std::span(rows))), {}};
    }
    View mask = t.source(*node.src[Mask]);
    mask.layout.extents[1] = tokens;
    if (kv_slots % 2 != 0 || mask.layout.extents[3] != streams || !mask.layout.is_dense())
        mask = t.repeated(mask, {round_up(kv_slots, 2), tokens, 1, streams});
    const Tensor words = as_words(mask).matrix();
    Tensor& row_info = t.row_info[{node.src[Mask], int64_t{tokens} << 32 | streams}];
    if (!row_info) {
        const View spans = t.temporary(Type::I32, {sizeof(graph::RowInfo) / 4, tokens, 1, streams});
        mask.layout.extents[0] = kv_slots;
        t.emit({Kind::Unmasked}, {mask}, spans);
        row_info = spans.matrix();
    }
    return {row_info, words};
}

void attention(Translator& t, const ggml_tensor& node) {
    const auto [value_head, heads, tokens, streams] = layout_of(node).extents;
    const ggml_tensor& stored = *node.src[Keys];
    const graph::Attention op{.heads = heads,
                              .kv_heads = static_cast<int32_t>(stored.ne[2]),
                              .key_head = static_cast<int32_t>(stored.ne[0]),
                              .value_head = value_head,
                              .scale = parameter<float>(node, Scale),
                              .softcap = parameter<float>(node, Softcap),
                              .decoding = tokens == 1 ? 1 : 0,
                              .key_type = static_cast<Type>(stored.type),
                              .value_type = static_cast<Type>(node.src[Values]->type),
                              .gguf_blocks = 1};
    const Tensor queries = t.matrix(with_heads_in_a_row(t.source(*node.src[Queries])), 2);
    const auto [keys, values] = caches_of(t, node);
    const auto [row_info, mask] = places_of(t, node);
    const Tensor pages = pages_of(t, static_cast<int>(stored.ne[1]), streams, keys.pitch);
    const Tensor sinks = node.src[Sinks] != nullptr ? t.matrix(*node.src[Sinks]) : Tensor{};
    t.emit(node, op, {queries, keys.rows, values.rows, row_info, pages, sinks, mask}, 2);
}

constexpr auto rules = std::to_array<Rule>({{GGML_OP_FLASH_ATTN_EXT, accepts_attention, attention}});

}  // namespace

std::span<const Rule> attention_rules() { return rules; }

}  // namespace millrace::ggml
