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

/// The rows of an x, as the weights' kernel takes them.
struct Activations {
    const std::byte* data;
    size_t stride;

    const void* row(int index) const { return data + index * stride; }
};

/// For each call. Those that have the same x and type of weights share them.
std::vector<Activations> activations_of(std::span<const Call> calls) {
    const auto first_like = [&](const Call& call) {
        return std::ranges::find_if(calls, [&](const Call& other) {
            return other.in[1] == call.in[1] && other.layout->type == call.layout->type;
        });
    };
    size_t total = 0;
    for (const Call& call : calls) {
        if (call.layout->quantized && &*first_like(call) == &call)
            total += size_t{1} * call.in[1].rows * (call.in[1].columns / slice_columns);
    }
    thread_local Scratch scratch;
    Slice* slices = total > 0 ? scratch.get<Slice>(total) : nullptr;
    std::vector<Activations> all;
    all.reserve(calls.size());
    for (const Call& call : calls) {
        const View& x = call.in[1];
        if (const auto first = first_like(call); &*first != &call) {
            all.push_back(all[first - calls.begin()]);
        } else if (call.layout->quantized) {
            const size_t count = x.columns / slice_columns;
            call.for_rows(x.rows, x.columns,
                          [&](int row) { call.simd->quantize(*call.layout, x.row(row), slices + row * count); });
            all.push_back({reinterpret_cast<const std::byte*>(slices), count * sizeof(Slice)});
            slices += x.rows * count;
        } else {
            all.push_back({x.data, x.stride * sizeof(float)});
        }
    }
    return all;
}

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

int64_t products_of(const MatmulJob& job) { return std::ssize(job.lines) * job.rows * job.layout->columns; }

/// Tasks shrink toward the end, so that the threads finish together. No result depends on where they are cut.
class Schedule {
public:
    Schedule(const Call& call, std::span<const Task> matrices) : call_(call) {
        for (const Task& whole : matrices) work_ += products_of(whole.product);
        work_left_ = work_;
        for (const Task& whole : matrices) cut(whole);
    }

    void run() const {
        call_.pool->for_each(tasks_.size(), [&](int64_t index) { run_together(*call_.simd, {&tasks_[index], 1}); });
    }

private:
    void cut(const Task& whole) {
        const MatmulJob& job = whole.product;
        for (std::span<const Line> lines = job.lines; !lines.empty();) {
            const size_t count = divide_up(lines.size(), divide_up(lines.size(), task_lines));
            for (int row = 0; row < job.rows;) {
                const int rows = std::min(next_rows(job, count), job.rows - row);
                tasks_.push_back({{job.layout, job.matrix, row, rows, lines.first(count)}, whole.bias});
                work_left_ -= products_of(tasks_.back().product);
                row += rows;
            }
            lines = lines.subspan(count);
        }
    }

    int next_rows(const MatmulJob& job, int64_t lines) const {
        const int64_t of_a_row = job.layout->columns * lines;
        const int64_t share = work_left_ / (2 * call_.pool->size() * of_a_row);
        const int64_t rows = std::max(share, divide_up<int64_t>(task_weights, of_a_row));
        if (lines > few_lines) return round_up(std::min<int64_t>(rows, task_rows), 2 * tile_rows);
        // Enough tiles for all streams, unless that would leave a thread with none.
        const int least = std::clamp<int64_t>(work_ / (call_.pool->size() * tile_rows * of_a_row), 1, weight_streams());
        return round_up(std::min<int64_t>(rows, job.rows), least * tile_rows);
    }

    const Call& call_;
    int64_t work_ = 0;
    int64_t work_left_ = 0;
    std::vector<Task> tasks_;
};

/// Room for a line for each row of each call's output.
std::vector<Line> room_for_lines(std::span<const Call> calls) {
    size_t count = 0;
    for (const Call& call : calls) count += call.out[0].rows;
    return std::vector<Line>(count);
}

/// Sorts the rows by expert into `lines`, so that each expert's weights are read once.
void add_experts(const Call& call, const Activations& x, std::span<Line> lines, std::vector<Task>& experts) {
    const View &ids = call.in[2], &bias = call.in[3], &y = call.out[0];
    const auto expert_of = [&](int row) { return ids.row<int32_t>(row / ids.columns)[row % ids.columns]; };
    std::vector<int> ends(call.matrices + 1);
    for (int row = 0; row < y.rows; ++row) {
        const int expert = expert_of(row);
        require(expert >= 0 && expert < call.matrices, "expert_matmul: there is no expert ", expert);
        ++ends[expert + 1];
    }
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    for (int row = 0; row < y.rows; ++row) {
        lines[ends[expert_of(row)]++] = {x.row(call.in[1].rows == y.rows ? row : row / ids.columns), y.row(row)};
    }
    for (int expert = 0, first = 0; expert < call.matrices; first = ends[expert++]) {
        const auto own = lines.subspan(first, ends[expert] - first);
        if (!own.empty()) experts.push_back(whole_task(call, expert, own, bias ? bias.row(expert) : nullptr));
    }
}

}  // namespace

void run(const graph::Matmul&, std::span<const Call> calls) {
    const std::vector<Activations> x = activations_of(calls);
    std::vector<Line> lines = room_for_lines(calls);
    std::vector<Task> matrices;
    matrices.reserve(calls.size());
    for (size_t index = 0, first = 0; index < calls.size(); first += calls[index++].out[0].rows) {
        const View& y = calls[index].out[0];
        for (int row = 0; row < y.rows; ++row) lines[first + row] = {x[index].row(row), y.row(row)};
        matrices.push_back(whole_task(calls[index], 0, std::span(lines).subspan(first, y.rows), nullptr));
    }
    Schedule(calls[0], matrices).run();
}

void run(const graph::ExpertMatmul&, std::span<const Call> calls) {
    const std::vector<Activations> x = activations_of(calls);
    std::vector<Line> lines = room_for_lines(calls);
    std::vector<Task> experts;
    for (size_t index = 0, first = 0; index < calls.size(); first += calls[index++].out[0].rows)
        add_experts(calls[index], x[index], std::span(lines).subspan(first), experts);
    if (calls[0].in[2].rows <= few_lines) return run_in_stripes(calls[0], experts);
    Schedule(calls[0], experts).run();
}

}  // namespace millrace::cpu
