#include "kernels/gpu/matmul/parts.h"

namespace millrace::gpu {

std::vector<Weight> weights_of(LaunchBuilder& builder, const Piece& piece) {
    std::vector<Weight> weights;
    weights.reserve(piece.streams());
    for (const Tensor& weight : piece.matmul.weights) weights.emplace_back(builder, weight, piece.index);
    return weights;
}

Epilogue::Epilogue(LaunchBuilder& builder, const Piece& piece) {
    for (const Tensor& bias : piece.matmul.biases) biases.push_back(builder.read("bias", bias));
    biases.resize(piece.streams());
    const Output& output = piece.matmul.output;
    const graph::Resident& resident = *piece.weight().resident();
    // Each piece of a stack writes some rows, which must outlast the launches of the others.
    const bool in_part = resident.matrices > 1 && resident.pieces.size() > 1;
    sink.fused = Fused(builder, output.formula, !in_part);
    sink.view = in_part ? builder.update("output", output.tensor) : builder.write("output", output.tensor);
}

void Epilogue::store(Kernel& k, U32 expert, U32 row, F32 factor, const Columns& columns) const {
    std::vector<Four> outputs;
    for (int index = 0; index < std::ssize(columns.vec4s); ++index) {
        const U32 vec4 = columns.vec4s[index];
        std::vector<Four> results;
        for (int stream = 0; stream < std::ssize(biases); ++stream) {
            const Four sum = columns.sum(index, stream);
            const View& bias = biases[stream];
            const Four shift = bias ? bias[expert].load4(vec4, columns.reach) : sum;
            results.push_back(make_four([&](int i) { return bias ? fma(sum[i], factor, shift[i]) : sum[i] * factor; }));
        }
        outputs.push_back(sink.fused.evaluate4(sink.fused.fetch4(row, vec4, columns.reach), results));
    }
    for (size_t index = 0; index < outputs.size(); ++index)
        sink.view[row].store4(k, columns.vec4s[index], columns.reach, outputs[index]);
}

U32 Block::output_row(U32 index) const {
    return list_ ? list_->load(first_ + min(index, listed_ - 1)) : first_ + min(index, count_ - 1);
}

TileMap::TileMap(LaunchBuilder& builder, const Work& work, const Piece& piece, int tokens)
    : kind_(work.kind),
      used_(work.used),
      routes_(work.routes),
      tokens_(tokens),
      repeats_(work.repeats),
      count_(divide_up(work.rows, tokens)) {
    if (kind_ != Work::Kind::Dense) {
        const graph::Resident::Piece& held = piece.weight().resident()->pieces[piece.index];
        matrices_ = held.rows / piece.rows();
        partial_ = matrices_ < work.experts;
        first_expert_ = builder.argument(held.first_row / piece.rows());
        if (kind_ == Work::Kind::Chosen) {
            table_ = builder.read(routes_ ? "logits" : "ids", work.table);
            shares_ = builder.read("shares", work.shares);
        } else {
            table_ = builder.read("tiles", work.table);
            count_ = work.table.rows;
        }
    }
    m_tiles_ = builder.argument(count_);
    rows_ = builder.argument(work.rows);
    builder.fix(static_cast<int>(kind_), tokens, repeats_, used_, matrices_, partial_, count_ == 1);
}

U32 TileMap::tile(const Kernel& k) const { return count_ == 1 ? k.group_id() : k.group_id() / m_tiles_.in(k); }

Block TileMap::block(Kernel& k) const {
    const U32 m_tile = k.let("m_tile", count_ == 1 ? U32(0) : k.group_id() % m_tiles_.in(k));
    if (kind_ == Work::Kind::Dense)
        return {0, 0, m_tile * tokens_, tokens_ == 1 ? U32(1) : rows_.in(k)-m_tile * tokens_};
    if (shares_) {
        const U32 summed_expert = k.thread() / (k.threads() / used_);
        const U32 expert = k.let("expert", table_.word(m_tile, summed_expert));
        Block block(expert, expert, m_tile, 1);
        block.share.emplace(shares_[m_tile].load(summed_expert));
        return block;
    }
    if (kind_ == Work::Kind::Chosen) {
        const U32 expert = k.let(
            "expert", routes_ ? best_experts(k, table_[m_tile / used_], table_.columns, used_).load(m_tile % used_)
                              : table_.word(m_tile / used_, m_tile % used_));
        const U32 matrix = expert - first_expert_.in(k);
        if (partial_) k.leave_if(k.uniform(matrix) >= matrices_);
        return {expert, matrix, m_tile, 1, repeats_};
    }
    const U32 expert = k.let("expert", table_.word(m_tile, 0));
    const U32 matrix = expert - first_expert_.in(k);
    const U32 count = k.uniform(select(matrix < matrices_, table_.word(m_tile, 1), 0));
    k.leave_if(count == 0);
    return {expert, matrix, m_tile * table_.stride + tile_header, count, repeats_, table_.words(), tokens_};
}

std::string describe(const Piece& piece) {
    return cat(info(piece.weight().type).name, '_', piece.streams() > 1 ? "2x" : "", piece.rows(), 'x',
               piece.weight().columns);
}

void count_costs(LaunchBuilder& builder, const Work& work, const Piece& piece) {
    const double weights = 1.0 * piece.streams() * piece.rows() * piece.weight().columns;
    const TypeInfo& type = info(piece.weight().type);
    builder.costs(weights * type.bytes / type.block * std::min(work.rows * work.summed_experts(), work.experts),
                  2 * weights * work.rows * work.summed_experts());
}

}  // namespace millrace::gpu
