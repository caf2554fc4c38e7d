// Matmul and ExpertMatmul: rounding the activations, and sharing the work among threads.

#include <array>
#include <numeric>

#include "base/error.h"
#include "kernels/cpu/call.h"
#include "kernels/cpu/scratch.h"

namespace millrace::cpu {
namespace {

/// A task's sums, and a stretch of its lines, stay in the second-level cache.
constexpr int task_lines = 256;
constexpr int task_rows = 128;

/// Fewer weights than this are not worth a task.
constexpr int task_weights = 32768;

/// The rows of x, as the weights' kernel takes them.
class Activations {
public:
    explicit Activations(const Call& call) {
        const View& x = call.in[1];
        data_ = x.data;
        stride_ = x.stride * sizeof(float);
        if (!call.layout->quantized) return;
        thread_local Scratch scratch;
        const size_t count = x.columns / slice_columns;
        auto* slices = scratch.get<Slice>(x.rows * count);
        call.for_rows(x.rows, x.columns,
                      [&](int row) { call.simd->quantize(*call.layout, x.row(row), slices + row * count); });
        data_ = reinterpret_cast<const std::byte*>(slices);
        stride_ = count * sizeof(Slice);
    }

    const void* row(int index) const { return data_ + index * stride_; }

private:
    const std::byte* data_;
    size_t stride_;
};

struct Task {
    MatmulJob product;
    const float* bias;
};

/// Up to `weight_streams` tasks of the same rows.
void run_together(const Simd& simd, std::span<const Task> tasks) {
    std::array<MatmulJob, most_weight_streams> copies;
    const auto products = std::span(copies).first(tasks.size());
    std::ranges::transform(tasks, products.begin(), &Task::product);
    if (products.front().layout->quantized) {
        simd.multiply_codes(products);
    } else {
        std::ranges::for_each(products, simd.multiply_floats);
    }
    for (const auto& [product, bias] : tasks) {
        for (const Line& line : product.lines.first(bias != nullptr ? product.lines.size() : 0))
            simd.add_scaled(1, bias + product.first_row, line.y + product.first_row, product.rows);
    }
}

/// For the few lines of decoding. Each thread takes the same stripe of every expert, which it may have prefetched.
void run_in_stripes(const Call& call, std::span<const Task> experts) {
    constexpr int least_tasks = 3;  // of a stripe, so that a slow core can be helped
    const int threads = call.pool->size();
    const int rows = call.out[0].columns;
    const int tiles = divide_up(rows, tile_rows);
    const int64_t groups = divide_up<int64_t>(std::ssize(experts), weight_streams());
    const int64_t parts = std::min<int64_t>(divide_up(tiles, threads), divide_up<int64_t>(least_tasks, groups));
    const auto row_at = [&](int64_t part) { return std::min<int>(part * tiles / (threads * parts) * tile_rows, rows); };
    call.pool->for_each_in_stripes(groups * parts, [&](int64_t index) {
        const int64_t part = index / (groups * parts) * parts + index % parts;
        const int64_t group = index / parts % groups;
        if (row_at(part) == row_at(part + 1)) return;
        std::array<Task, most_weight_streams> tasks;
        size_t count = 0;
        for (int64_t expert = group; expert < std::ssize(experts); expert += groups) {
            Task& task = tasks[count++] = experts[expert];
            task.product.first_row = row_at(part);
            task.product.rows = row_at(part + 1) - row_at(part);
        }
        run_together(*call.simd, std::span(tasks).first(count));
    });
}

Task whole_task(const Call& call, int matrix, std::span<const Line> lines, const float* bias) {
    const int rows = call.out[0].columns;
    return {{&*call.layout, call.in[0].data + matrix * call.layout->bytes(rows), 0, rows, lines}, bias};
}

/// Tasks shrink toward the end, so that the threads finish together. No result depends on where they are cut.
class Schedule {
public:
    Schedule(const Call& call, size_t lines)
        : call_(call), rows_(call.out[0].columns), work_(static_cast<int64_t>(lines) * rows_), work_left_(work_) {}

    void add(const Task& whole) {
        std::span<const Line> lines = whole.product.lines;
        while (!lines.empty()) {
            const size_t count = divide_up(lines.size(), divide_up(lines.size(), task_lines));
            for (int row = 0; row < rows_;) {
                const int rows = std::min(next_rows(count), rows_ - row);
                tasks_.push_back(
                    {{whole.product.layout, whole.product.matrix, row, rows, lines.first(count)}, whole.bias});
                work_left_ -= rows * count;
                row += rows;
            }
            lines = lines.subspan(count);
        }
    }

    void run() const {
        call_.pool->for_each(tasks_.size(), [&](int64_t index) { run_together(*call_.simd, {&tasks_[index], 1}); });
    }

private:
    int next_rows(int64_t lines) const {
        const int64_t share = work_left_ / (2 * call_.pool->size() * lines);
        const int64_t rows = std::max(share, divide_up<int64_t>(task_weights, call_.layout->columns * lines));
        if (lines > few_lines) return round_up(std::min<int64_t>(rows, task_rows), 2 * tile_rows);
        // Enough tiles for all streams, unless that would leave a thread with none.
        const int least = std::clamp<int64_t>(work_ / (call_.pool->size() * tile_rows * lines), 1, weight_streams());
        return round_up(std::min<int64_t>(rows, rows_), least * tile_rows);
    }

    const Call& call_;
    int rows_;
    int64_t work_;
    int64_t work_left_;
    std::vector<Task> tasks_;
};

}  // namespace

void run(const graph::Matmul&, const Call& call) {
    const Activations x(call);
    const View& y = call.out[0];
    std::vector<Line> lines(y.rows);
    for (int row = 0; row < y.rows; ++row) lines[row] = {x.row(row), y.row(row)};
    Schedule schedule(call, lines.size());
    schedule.add(whole_task(call, 0, lines, nullptr));
    schedule.run();
}

void run(const graph::ExpertMatmul&, const Call& call) {
    const Activations x(call);
    const View &ids = call.in[2], &bias = call.in[3], &y = call.out[0];
    const auto expert_of = [&](int row) { return ids.row<int32_t>(row / ids.columns)[row % ids.columns]; };

    // The rows are sorted by expert, so that each expert's weights are read once.
    std::vector<int> ends(call.matrices + 1);
    for (int row = 0; row < y.rows; ++row) {
        const int expert = expert_of(row);
        require(expert >= 0 && expert < call.matrices, "expert_matmul: there is no expert ", expert);
        ++ends[expert + 1];
    }
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    std::vector<Line> lines(y.rows);
    for (int row = 0; row < y.rows; ++row) {
        lines[ends[expert_of(row)]++] = {x.row(call.in[1].rows == y.rows ? row : row / ids.columns), y.row(row)};
    }

    std::vector<Task> experts;
    for (int expert = 0, first = 0; expert < call.matrices; first = ends[expert++]) {
        const auto own = std::span(lines).subspan(first, ends[expert] - first);
        if (!own.empty()) experts.push_back(whole_task(call, expert, own, bias ? bias.row(expert) : nullptr));
    }
    if (ids.rows <= few_lines) return run_in_stripes(call, experts);
    Schedule schedule(call, lines.size());
    for (const Task& expert : experts) schedule.add(expert);
    schedule.run();
}

}  // namespace millrace::cpu
