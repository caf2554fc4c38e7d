// Kernels that pass over rows once: look-ups, copies, elementwise operators and norms.
#include "kernels/gpu/decoder.h"
#include "kernels/gpu/fused.h"
#include "kernels/gpu/operators.h"

namespace millrace::gpu {
namespace {

constexpr int threads = 128;

/// A launch with a thread for each of `items` in each row.
Launch for_each_item(Draft& draft, int rows, int items, const std::function<void(Kernel&, U32, U32)>& body) {
    const int64_t total = static_cast<int64_t>(rows) * items;
    const Argument count = draft.argument(static_cast<uint32_t>(total));
    return draft.finish(divide_up(total, threads), threads, [=](Kernel& k) {
        const U32 item = k.let("item", k.group_id() * threads + k.thread());
        k.leave_if(item >= count.in(k));
        body(k, k.let("row", item / items), k.let("index", item % items));
    });
}

struct Ids {
    Ids(Draft& draft, const graph::Node& node)
        : given(draft.read("ids", node.inputs[1])),
          earlier(draft.read("earlier", node.inputs.size() > 2 ? node.inputs[2] : Tensor{})) {}

    U32 operator[](U32 row) const {
        const U32 id = given.word(row, 0);
        if (!earlier) return id;
        const Bool indirect = as_signed(id) < 0;
        return select(indirect, earlier.word(select(indirect, ~id, 0), 0), id);
    }

    View given;
    View earlier;
};

Launch get_plain_rows(const graph::Node& node) {
    Draft draft("get_rows");
    const Tensor& output = node.outputs[0];
    const View table = draft.update("table", node.inputs[0], false);
    const Ids ids(draft, node);
    const View y = draft.write("output", output);
    const Argument table_rows = draft.argument(node.inputs[0].rows);
    const int quads = divide_up(output.columns, 4);
    return for_each_item(draft, output.rows, quads, [=](Kernel& k, U32 row, U32 quad) {
        const U32 id = k.let("id", ids[row]);
        const Bool known = id < table_rows.in(k);
        const Four values = table[select(known, id, 0)].load4(quad, quads);
        y[row].store4(k, quad, quads, make_four([&](int i) { return select(known, values[i], 0.0F); }));
    });
}

/// Writes the rows that are in one piece of the table. The first piece also writes the zeros of unknown ids.
Launch get_packed_rows(const graph::Node& node, int piece) {
    const Tensor& table = node.inputs[0];
    const Tensor& output = node.outputs[0];
    const graph::Resident& resident = *table.resident();
    Draft draft(cat("get_rows_", info(table.type).name));
    const Weight weight(draft, table, piece);
    const Ids ids(draft, node);
    const View y = resident.pieces.size() > 1 ? draft.update("output", output) : draft.write("output", output);
    const Argument first = draft.argument(resident.pieces[piece].first_row);
    const Argument table_rows = draft.argument(table.rows);
    const int groups = weight.layout.groups;
    const int spans = divide_up(groups, threads);
    return draft.finish(static_cast<int64_t>(output.rows) * spans, threads, [=](Kernel& k) {
        const Decoder decoder(k, weight.layout, 1);
        k.barrier();
        const U32 row = k.let("row", k.group_id() / spans);
        const U32 group = k.let("group", k.group_id() % spans * threads + k.thread());
        const U32 id = k.let("id", ids[row]);
        const Bool here = k.let("here", id - first.in(k) < weight.rows);
        k.when(group < groups && (here || (id >= table_rows.in(k) && first.in(k) == 0)), [&] {
            const U32 local = select(here, id - first.in(k), 0);
            const auto fetched = decoder.fetch(Words(weight.operand), local / tile_rows, local % tile_rows, group);
            const std::vector<F32> values = decoder.floats(fetched, group, 0);
            for (int quad = 0; quad < 8; ++quad) {
                y[row].store4(k, group * 8 + quad, groups * 8,
                              make_four([&](int i) { return select(here, values[4 * quad + i], 0.0F); }));
            }
        });
    });
}

}  // namespace

void get_rows(Target& target, const graph::Node& node) {
    const graph::Resident* table = node.inputs[0].resident();
    if (table == nullptr || !table->packed) {
        target.launches.push_back(get_plain_rows(node));
        return;
    }
    for (int piece = 0; piece < std::ssize(table->pieces); ++piece) {
        target.launches.push_back(get_packed_rows(node, piece));
    }
}

Launch copy(const Tensor& from, const Tensor& to) {
    Draft draft("copy");
    const View x = draft.read_in_place("input", from);
    const View y = draft.write("output", to);
    const int words = from.type == Type::F16 ? from.columns / 2 : from.columns;
    if (x.aligned && y.aligned && words % 4 == 0) {
        return for_each_item(draft, from.rows, words / 4, [=](Kernel& /*k*/, U32 row, U32 quad) {
            y.words().store_quad(row * (y.stride / 4) + quad, x.words().load_quad(row * (x.stride / 4) + quad));
        });
    }
    return for_each_item(draft, from.rows, words, [=](Kernel& /*k*/, U32 row, U32 column) {
        y.words().store(row * y.stride + column, x.word(row, column));
    });
}

void elementwise(Target& target, const Output& output) {
    Draft draft("elementwise");
    const Sink sink(draft, output);
    const int quads = divide_up(output.tensor.columns, 4);
    target.launches.push_back(for_each_item(
        draft, output.tensor.rows, quads, [=](Kernel& k, U32 row, U32 quad) { sink.store4(k, row, quad, quads, {}); }));
}

void combine(Target& target, const Tensor& results, const Tensor& weights, const Output& output) {
    Draft draft("combine");
    const View y = draft.read("results", results);
    const View shares = draft.read("shares", weights);
    const Sink sink(draft, output);
    const int quads = divide_up(results.columns, 4);
    target.launches.push_back(for_each_item(draft, weights.rows, quads, [=](Kernel& k, U32 row, U32 quad) {
        auto sums = k.vars<F32>("sum", 4, 0.0F);
        for (int j = 0; j < shares.columns; ++j) {
            const F32 share = shares[row].load(j);
            const Four values = y[row * shares.columns + j].load4(quad, quads);
            for (int i = 0; i < 4; ++i) sums[i] += share * values[i];
        }
        sink.store4(k, row, quad, quads, std::array<Four, 1>{make_four([&](int i) { return sums[i].get(); })});
    }));
}

void norm(Target& target, const graph::Norm& op, const Input& input, const Tensor& weight, const Tensor& bias,
          const Output& output) {
    Draft draft(op.centered != 0 ? "layer_norm" : "rms_norm");
    const Source x(draft, input, true);
    const View gain = draft.read("weight", weight);
    const View shift = draft.read("bias", bias);
    const Sink sink(draft, output);
    draft.fix(key_of(op));
    const int width = op.width;
    const int parts = input.columns / width;
    const int lanes = std::min(power_above(divide_up(width, 4)), target.threads(1024));
    const int size = std::max(lanes, threads);
    const Argument count = draft.argument(input.rows * parts);
    target.launches.push_back(draft.finish(divide_up(input.rows * parts, size / lanes), size, [=](Kernel& k) {
        const U32 item = k.let("item", k.group_id() * (size / lanes) + k.thread() / lanes);
        const U32 row = k.let("row", min(item, count.in(k)-1) / parts);
        const U32 first = k.let("first", item % parts * width);
        // Few enough columns a thread are unrolled, so that their loads are in flight together.
        const auto each_column = [&](const Kernel::LoopBody& body) {
            if (width % lanes != 0 || width / lanes > 8)
                return k.loop("column", k.thread() % lanes, width, lanes, body);
            for (int i = 0; i < width / lanes; ++i) body(k.thread() % lanes + i * lanes);
        };
        const auto mean_of = [&](const std::function<F32(F32)>& term) {
            Var<F32> sum("sum", 0.0F);
            each_column([&](U32 column) { sum += term(x.load(row, first + column)); });
            return k.lane_sum(sum, lanes) / static_cast<float>(width);
        };
        const F32 mean = op.centered != 0 ? mean_of([](F32 value) { return value; }) : F32(0.0F);
        const F32 scale = rsqrt(mean_of([&](F32 value) { return (value - mean) * (value - mean); }) + op.epsilon);
        k.leave_if(item >= count.in(k));
        each_column([&](U32 column) {
            const auto at = [&](const View& view) {
                return view[0].load(view.columns == width ? column : first + column);
            };
            const F32 normal = (x.load(row, first + column) - mean) * scale;
            const F32 weighted = gain ? normal * at(gain) : normal;
            sink.store(row, first + column, std::array{shift ? weighted + at(shift) : weighted});
        });
    }));
}

}  // namespace millrace::gpu
