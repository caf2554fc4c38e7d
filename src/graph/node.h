#pragma once

#include <cstdint>
#include <string_view>
#include <variant>
#include <vector>

#include "graph/strided.h"
#include "graph/tensor.h"
#include "quant/kv_cache.h"

/// What each operator computes. Inputs are listed in order; those marked ? may be absent (but hold their place).
/// An operator reads all its inputs before it writes, however they overlap with its outputs.
namespace millrace::graph {

/// KV slots in a page of the attention cache.
constexpr int page_size = 64;

/// The columns that attention works on for a head: whole vec4s of halves.
constexpr int padded_head(int head) { return (head + 7) / 8 * 8; }

/// A batch is made of runs: adjacent rows of one sequence at consecutive positions. `row_info` is I32 [rows, 4].
struct RowInfo {
    int32_t position;
    int32_t run;     ///< -1 for a row of padding, which comes after all others
    int32_t last;    ///< the last position that it attends to: its own, or for an encoder its text's last
    int32_t uneven;  ///< its row of a mask is not all zeros between `position` and `last`
};

constexpr int max_draft_slots = 7;

/// `runs` is I32 [runs, 12]. A run of padding has no rows. No slot is named twice.
struct SequenceSpan {
    int32_t first_row;
    int32_t rows;
    int32_t slot;            ///< its row in the recurrent states
    int32_t first_position;  ///< at 0, the state counts as zero whatever it holds
    /// This many last rows may be taken back. They leave `slot` alone, and the state after each goes to its own slot.
    int32_t drafts = 0;
    int32_t draft_slots[max_draft_slots] = {};
};

// `pages` is I32 [runs, a power of two]. Position p of run r is in the cache's row
// pages[r][p / page_size % columns] * page_size + p % page_size. Its width thus bounds the positions attended to,
// and a sliding window uses it as a ring. Entries and KV slots that no row attends to may hold anything, NaN too.

/// (table, ids [n, 1], earlier? [m, 1]) -> [n, table.columns]. The table is packed, or F32.
/// An id of -1 - i stands for earlier[i]: a token that an earlier step left on the device.
struct GetRows {};

/// (x) -> x's shape. F32 or I32, bit for bit.
struct Copy {};

/// (x) -> x's shape
struct Unary {
    enum class Kind : int32_t {
        Affine,  ///< a x + b
        Silu,    ///< x sigmoid(a x)
        Sigmoid,
        GeluTanh,
        GeluErf,
        Relu,
        Softcap,  ///< a tanh(x / a)
        Clamp,    ///< to [a, b]
        ReluSquared,
    };
    Kind kind;
    float a = 1;
    float b = 0;
};

/// (x, y) -> x's shape. y may have one row, one column or both, and is then repeated.
struct Binary {
    enum class Kind : int32_t {
        Add,
        Multiply,
    };
    Kind kind;
};

/// (x, weight?, bias?) -> x's shape. Each `width` adjacent columns are divided by sqrt(mean square + epsilon), after
/// their mean is taken off if `centered`. weight and bias are F32 [1, width] or [1, x.columns].
struct Norm {
    int32_t width;
    float epsilon;
    int32_t centered = 0;
};

/// (weight [n, k] packed, x [rows, k]) -> [rows, n]
struct Matmul {};

/// (x [rows, heads * head], row_info, steps I32 [1 or 2, pairs]) -> x's shape. In each head, pair i turns by
/// position * steps[i] / 2^32 of a circle (steps are unsigned), which is exact at any position, and is multiplied by
/// `magnitude`. Columns in no pair pass unchanged. If `steps` has a second row, a row has several positions, and that
/// says for each pair which word of `row_info` is its own.
struct Rope {
    int32_t head;
    int32_t distance;  ///< 1: pair i is columns (2i, 2i + 1). More, and at least `pairs`: columns (i, i + distance).
    float magnitude = 1;
};

/// (x [rows, heads * head]) -> x's shape. Multiplies each `width` adjacent columns, a power of two that divides a head,
/// by Sylvester's Hadamard matrix over sqrt(width). That keeps dot products, undoes itself, and spreads out outliers.
struct Hadamard {
    int32_t head;
    int32_t width;
};

// Whatever its type, a KV cache is a tensor of F16 [KV slots, 2 * CacheLayout::row_words()].

/// (x [rows, heads * head], row_info, pages) -> the cache. Writes only the KV slots of the rows that are not padding.
struct CacheWrite {
    int32_t head;
    Type type = Type::F16;

    quant::CacheLayout layout(const Tensor& x) const { return {type, x.columns / head, head}; }
};

/// (q [rows, heads * key_head], keys, values, row_info, pages, sinks? [1, heads]) -> [rows, heads * value_head].
/// Query head h reads cache head h / (heads / kv_heads), at positions from 0, or position - window + 1, to `last`.
/// A score is scale q.k, then softcap tanh(score / softcap). A sink is one more score, whose value is zero.
/// Rows of padding give zeros.
///
/// For ggml, and only on GPUs, the caches may be given as words, and there is one more input: mask? I32 [rows, any],
/// with a half for each position that is added to its score. A row then attends from `position` to `last`.
struct Attention {
    int32_t heads;
    int32_t kv_heads;
    int32_t key_head;
    int32_t value_head;
    float scale;
    int32_t window = 0;
    float softcap = 0;
    int32_t decoding = 0;  ///< a promise: row r is run r or padding, and `last` is its position
    Type key_type = Type::F16;
    Type value_type = Type::F16;
    int32_t latent = 0;       ///< `values` is `keys`, and a value is the last columns of its key
    int32_t gguf_blocks = 0;  ///< as in quant::CacheLayout

    quant::CacheLayout key_layout() const { return {key_type, kv_heads, key_head, 0, gguf_blocks != 0}; }
    quant::CacheLayout value_layout() const {
        if (latent != 0) return {key_type, kv_heads, key_head, key_head - value_head};
        return {value_type, kv_heads, value_head, 0, gguf_blocks != 0};
    }
    bool quantized() const { return key_layout().quantized() || value_layout().quantized(); }
};

/// (logits [rows, experts], bias? [1, experts]) -> ids I32 [rows, used], weights [rows, used]. The experts with the
/// largest scores, in falling order, the lower id first among equals. Ids are in range whatever the logits hold.
/// A score is the logit, and the weights are the logits' softmax: among the chosen if `normalized`, else among all.
/// With `sigmoid`, a score is sigmoid(logit) + bias, and a weight is sigmoid(logit), divided by their sum + 1e-20 if
/// `normalized`. Weights are then multiplied by `scale`.
struct Route {
    int32_t used;
    int32_t normalized = 1;
    int32_t sigmoid = 0;
    float scale = 1;
    /// Adjacent experts form equal groups, and only those of the best `groups_used` can be chosen. A group's score is
    /// its largest, or with `sigmoid` the sum of its two largest.
    int32_t groups = 1;
    int32_t groups_used = 1;

    static constexpr float least_sum = 1e-20F;
    bool ranks_logits() const { return sigmoid == 0 && groups == 1; }
};

/// (weights: experts of [n, k] packed, x [rows, k] or [rows * used, k], ids [rows, used], bias? [experts, n])
/// -> [rows * used, n]. Row r * used + j is the matmul with expert ids[r][j].
struct ExpertMatmul {};

/// (y [rows * used, n], weights [rows, used]) -> [rows, n]: each token's weighted sum.
struct Combine {};

// The recurrent operators take their state, F32 [slots, size], as an input and give the same tensor as their second
// output. They touch only the slots of their runs. Rows in no run give zeros.

/// (x [rows, channels], weight [channels, taps], bias? [1, channels], state [slots, (taps - 1) * channels], runs)
/// -> x's shape, state. A causal convolution whose last tap meets the current row, then silu if `activated`. The state
/// is the last taps - 1 rows of input, oldest first.
struct Convolve {
    int32_t activated = 1;
};

/// Mamba-2. (x [rows, heads * head], B [rows, groups * size], C as B, dt [rows, heads], constants [3, heads],
/// state [slots, heads * head * size], runs) -> x's shape, state. The constants' rows are bias, A and D.
/// With t = softplus(dt + bias), and head h in group h / (heads / groups):
///     S[p][n] = S[p][n] exp(t A) + t x[p] B[n];  y[p] = sum of S[p][n] C[n] over n, + D x[p]
struct Scan {
    int32_t groups;
};

/// The gated delta rule. (q [rows, key_heads * size], k as q, v [rows, heads * head], alpha [rows, heads], beta as
/// alpha, constants [2, heads], state [slots, heads * head * size], runs) -> v's shape, state. The constants' rows
/// are bias and A. Head h uses key head h % key_heads, or if `grouped` h / (heads / key_heads). With q and k divided by
/// sqrt(sum of squares + epsilon):
///     S *= exp(A softplus(alpha + bias));  S[p][n] += sigmoid(beta) (v[p] - S[p].k) k[n];  y[p] = S[p].q / sqrt(size)
struct DeltaRule {
    int32_t key_heads;
    float epsilon;
    int32_t grouped = 0;
};

struct LogitChange {
    int32_t token;
    float penalty;  ///< divides a positive logit, and multiplies any other
    float term;     ///< is then added; -infinity bans the token
};

/// A row of Adjust's `index`, I32 [rows, 4]. It counts words from the start of `data`.
struct AdjustmentIndex {
    int32_t mask = -1;  ///< bit t % 32 of word t / 32 from here allows token t; -1 allows all
    int32_t first_change = 0;
    int32_t changes = 0;  ///< each a LogitChange, of different tokens
    int32_t spare = 0;
};

/// (logits [rows, vocabulary], index, data I32 [1, words]) -> the logits with each row's changes, and with -infinity
/// for the tokens that its mask does not allow.
struct Adjust {};

/// A row of Sample's `settings`, I32 [rows, 8].
struct Sampling {
    float temperature;  ///< 0: the largest logit, the lowest id among equals
    int32_t top_k;      ///< 0: no limit
    float top_p;
    float min_p;
    uint32_t seed;
    uint32_t counter;  ///< differs for each draw of a reply
    int32_t spare[2];
};

/// (logits [rows, vocabulary], settings) -> I32 [rows, 1]. In llama.cpp's order, a token is kept if fewer than top_k
/// logits are larger; if those larger hold less than top_p of the softmax over what top_k kept (the largest always
/// stays); and if its logit is at least the largest + ln(min_p). Of those kept, the one with the largest
/// logit / temperature - ln(-ln(u)) is drawn, where u = ((mix(mix(mix(seed) + counter) + id) >> 9) + 0.5) / 2^23.
/// -infinity masks a token. A row with NaN, +infinity or no finite logit gives `no_token`.
struct Sample {};

/// As an id of GetRows, it and any other id past the table give zeros.
constexpr int32_t no_token = INT32_MAX;

/// Chris Wellons's lowbias32 hash.
constexpr uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    return x ^ (x >> 16);
}

/// Every field is four bytes, so an operator's bytes can key a cache.
using Operator = std::variant<GetRows, Copy, Unary, Binary, Norm, Matmul, Rope, Hadamard, CacheWrite, Attention, Route,
                              ExpertMatmul, Combine, Convolve, Scan, DeltaRule, Adjust, Sample, Strided>;

/// In snake case: "get_rows".
std::string_view name_of(const Operator& op);

/// Equal for equal operators, and only for them.
std::string key_of(const Operator& op);

struct Node {
    Operator op;
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    Device* device = nullptr;

    /// Null if it is another operator.
    template <class Op>
    const Op* as() const {
        return std::get_if<Op>(&op);
    }
};

}  // namespace millrace::graph
