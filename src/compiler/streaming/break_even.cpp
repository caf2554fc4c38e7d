#include "compiler/streaming/break_even.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "compiler/executor.h"
#include "compiler/profile.h"
#include "compiler/weights.h"
#include "device/stored_finding.h"

namespace millrace::compiler {
namespace {

struct Shape {
    int matrices;
    int used;  ///< by a token
    int rows;  ///< of each matrix
    int columns;

    constexpr int64_t elements() const { return int64_t{matrices} * rows * columns; }
};

constexpr Shape dense{.matrices = 1, .used = 1, .rows = 14336, .columns = 4096};
constexpr Shape experts{.matrices = 32, .used = 8, .rows = 896, .columns = 2048};
static_assert(dense.elements() == experts.elements(), "one time for fetching serves both");

/// Together they are 264 MB, which is more than the cache that a CPU's cores can use.
constexpr int weight_count = 8;
constexpr int fetched_rows = 32;
constexpr int least_answer = 2;
constexpr int greatest_answer = 1024;

/// Weights of one shape on the CPU.
class Probe {
public:
    Probe(Device& cpu, Device& gpu, const Shape& shape)
        : cpu_(cpu), gpu_(gpu), shape_(shape), zeros_(bytes_of(Type::Q4_K, shape.elements())), weights_(weight_count) {
        Weights loader(cpu);
        for (SharedResident& weight : weights_) {
            weight = loader.add_packed(
                {"a test weight", Type::Q4_K, shape.matrices * shape.rows, shape.columns, shape.matrices, zeros_});
            weight->pinned_for = &gpu;
        }
        loader.load();
    }

    double seconds_to_fetch() const { return best_seconds(gpu_, fetched_rows); }

    /// For each matrix. The CPU changes kernels as rows grow, so no one slope would do.
    int rows_done_in(double seconds) const {
        double before = best_seconds(cpu_, 1);
        for (int rows = 2; rows <= greatest_answer && before < seconds; rows *= 2) {
            const double taken = best_seconds(cpu_, rows);
            if (taken >= seconds)
                return static_cast<int>(std::ceil(std::lerp(rows / 2.0, rows, (seconds - before) / (taken - before))));
            before = taken;
        }
        return before < seconds ? greatest_answer : least_answer;
    }

private:
    double best_seconds(Device& device, int rows) const {
        const int products = rows * shape_.matrices;
        const int tokens = products / shape_.used;
        const SharedResident x = make_resident(device, "x", Type::F32, tokens, shape_.columns);
        const SharedResident ids = make_resident(device, "ids", Type::I32, tokens, shape_.used);
        const SharedResident y = make_resident(device, "y", Type::F32, products, shape_.rows);
        std::vector<int32_t> in_turn(products);
        for (int i = 0; i < products; ++i) in_turn[i] = i % shape_.matrices;
        device.write(whole(*x), std::vector<float>(static_cast<size_t>(tokens) * shape_.columns, 1).data());
        device.write(whole(*ids), in_turn.data());

        graph::Graph graph(device);
        for (const SharedResident& weight : weights_) {
            if (shape_.matrices == 1)
                graph.add(graph::Matmul{}, {graph.use(weight), graph.use(x)}, {graph.use(y)});
            else
                graph.add(graph::ExpertMatmul{}, {graph.use(weight), graph.use(x), graph.use(ids)}, {graph.use(y)});
        }
        Program program(graph);
        Executor executor({.stream_through = &device == &gpu_ ? &gpu_ : nullptr, .stream_rows = {1, 1}});
        double best = HUGE_VAL;
        for (int run = 0; run < 4; ++run) {
            const double start = now();
            executor.run(program);
            device.synchronize();
            best = std::min(best, now() - start);
        }
        return best;
    }

    Device& cpu_;
    Device& gpu_;
    Shape shape_;
    std::vector<std::byte> zeros_;
    std::vector<SharedResident> weights_;
};

BreakEven measure(Device& cpu, Device& gpu) {
    const Probe probe(cpu, gpu, dense);
    const double fetched = probe.seconds_to_fetch();
    return {.dense = probe.rows_done_in(fetched), .expert = Probe(cpu, gpu, experts).rows_done_in(fetched)};
}

bool is_possible(int rows) { return rows >= least_answer && rows <= greatest_answer; }

}  // namespace

BreakEven find_break_even(Device& cpu, Device& gpu, const std::string& folder) {
    const std::string heading =
        cat("millrace break-even 2\n", cpu.info().description, ", ", cpu.info().capabilities.compute_units,
            " threads\n", gpu.info().name, ", ", gpu.info().description, ", ", gpu.info().driver,
            "\nrows for a dense matrix and for an expert: ");
    const StoredFinding stored(folder, heading);
    BreakEven rows;
    std::istringstream line(stored.read().value_or(""));
    if (line >> rows.dense >> rows.expert && is_possible(rows.dense) && is_possible(rows.expert)) return rows;
    try {
        rows = measure(cpu, gpu);
    } catch (const OutOfMemory&) {
        return {};
    }
    stored.write(cat(rows.dense, ' ', rows.expert));
    return rows;
}

}  // namespace millrace::compiler
