#pragma once

#include "kernels/gpu/decoder.h"
#include "kernels/gpu/matmul/activations.h"

/// What the schedules of a matmul share.
namespace millrace::gpu {

/// One piece of a matmul's weights, with the output's columns that it gives.
struct Piece {
    FusedMatmul matmul;
    int index = 0;

    const Tensor& weight() const { return matmul.weights[0]; }
    int rows() const { return matmul.output.tensor.columns; }
    int streams() const { return static_cast<int>(matmul.weights.size()); }
};

inline WeightLayout layout_of(const Piece& piece) { return {piece.weight().type, piece.weight().columns}; }

/// The sums of one row that a thread finishes, four columns at a time.
struct Columns {
    std::vector<U32> vec4s;
    int reach = 0;  ///< bounds them
    std::function<Four(int index, int stream)> sum;
};

/// What becomes of a piece's sums: the biases, the fused formula and the output.
struct Epilogue {
    Epilogue(LaunchBuilder& builder, const Piece& piece);

    /// `factor` is that of the row's activations. All loads come before the first store, so that none waits for it.
    void store(Kernel& k, U32 expert, U32 row, F32 factor, const Columns& columns) const;

    std::vector<View> biases;  ///< for each stream
    Sink sink;
};

std::vector<Weight> weights_of(LaunchBuilder& builder, const Piece& piece);

/// A piece, bound to a launch. Its weights are its streams.
struct Part : Epilogue {
    Part(LaunchBuilder& builder, const Piece& piece) : Epilogue(builder, piece), weights(weights_of(builder, piece)) {}

    const WeightLayout& layout() const { return weights[0].layout; }
    int rows() const { return weights[0].rows; }
    int tiles() const { return weights[0].tiles; }
    int streams() const { return static_cast<int>(weights.size()); }

    std::vector<Weight> weights;
};

/// Which rows of the output a launch computes, and with which matrices.
struct Work {
    enum class Kind {
        Dense,    ///< all, with the one matrix
        Chosen,   ///< each on its own, with the expert that `table`, the ids, names
        Grouped,  ///< in tiles of rows that share an expert; a launch takes the `table` of `group_by_expert`
    };
    Kind kind = Kind::Dense;
    int rows = 0;
    int weight_rows = 0;  ///< of all the matrices that multiply them side by side, and so share the device
    int repeats = 1;      ///< rows of output for each of input
    Tensor table;
    int experts = 1;
    int used = 1;         ///< experts for each token
    bool routes = false;  ///< of Chosen: the table is not ids, but the logits to rank
    Tensor shares;        ///< of Chosen: a row of output sums all of a token's experts, whose inputs lie side by side

    int summed_experts() const { return shares ? used : 1; }
};

/// The `used` experts with the largest scores, in falling order, in workgroup memory. Among equals the lower id comes
/// first, and NaN ranks last. The whole workgroup calls it.
Words best_experts(Kernel& k, const Row& scores, int experts, int used);
constexpr int ranking_groups = 32;
/// A bound on the workgroup memory that this takes.
constexpr int ranking_bytes(int experts, int used) { return 4 * (experts + used + ranking_groups) + 48; }

/// Up to a tile's worth of output rows that share a matrix.
class Block {
public:
    /// The rows are those from `first`, or with a `list`, the `listed` that are there from word `first`.
    Block(U32 expert, U32 matrix, U32 first, U32 count, int repeats = 1, std::optional<Words> list = {}, int listed = 0)
        : expert(expert),
          matrix(matrix),
          first_(first),
          count_(count),
          list_(list),
          listed_(listed),
          repeats_(repeats) {}

    Bool holds(U32 index) const { return index < count_; }
    /// Past the block's end, a row of the same matrix.
    U32 output_row(U32 index) const;
    U32 input_row(U32 index) const { return output_row(index) / repeats_; }

    /// Past a dense block's end, the rows that follow it, which the input must have. These are evenly spaced.
    U32 padded_input_row(U32 index) const { return list_ ? input_row(index) : first_ + index; }

    const U32 expert;
    const U32 matrix;          ///< its number within the piece
    std::optional<F32> share;  ///< of this thread's expert, where they are summed

private:
    U32 first_;
    U32 count_;
    std::optional<Words> list_;
    int listed_;
    int repeats_;
};

/// Work, bound to a launch that takes `tokens` rows at a time. A workgroup is one tile of rows (an m_tile) of one tile
/// of weights.
class TileMap {
public:
    TileMap(LaunchBuilder& builder, const Work& work, const Piece& piece, int tokens);

    int count() const { return count_; }
    /// Workgroups that share weights are neighbours, so that they find them in the cache.
    U32 tile(const Kernel& k) const;
    /// This workgroup's rows; if it has none, it ends here.
    /// Where experts are summed, they take equal parts of the workgroup's threads.
    Block block(Kernel& k) const;

private:
    Work::Kind kind_;
    int used_;
    bool routes_;
    int tokens_;
    int repeats_;
    int count_;
    int matrices_ = 1;
    bool partial_ = false;  ///< other pieces hold other experts
    View table_;
    View shares_;
    Argument m_tiles_;
    Argument rows_;
    Argument first_expert_;
};

/// "Q4_K_4096x14336", with "2x" before the shape for two streams.
std::string describe(const Piece& piece);
void count_costs(LaunchBuilder& builder, const Work& work, const Piece& piece);

/// Appends the launch that sorts the rows into tiles of `tokens`, and returns a table with a row for each tile: its
/// expert, how many of that expert's rows are left, and then `tokens` of them. Some tiles are empty.
Tensor group_by_expert(Target& target, const Tensor& ids, int experts, int tokens);
constexpr int tile_header = 2;

}  // namespace millrace::gpu
