#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <ranges>
#include <thread>

#include "base/error.h"
#include "base/numbers.h"
#include "check/cases.h"
#include "check/schedules.h"
#include "compiler/profile.h"
#include "graph/ops.h"

namespace millrace::check {
namespace {

/// Repeats take turns among operands of at least this many bytes in all, so that no cache holds them.
constexpr double rotated_bytes = 200e6;
constexpr int max_repeats = 48;
constexpr double seconds_a_case = 0.075;
constexpr double seconds_a_schedule = 0.004;
/// An H100 runs at a third of its speed for about this long after it was idle.
constexpr double seconds_to_wake = 0.15;
constexpr double max_software_flops = 1e9;

/// Makes the operands that all repeats share, and returns what adds one repeat. Repeats write the same output, so
/// each waits for the one before, as the stages of a model do.
using Setup = std::function<std::function<void()>(Fixture&)>;

struct Timed {
    std::string name;
    double bytes;
    double flops;
    Setup setup;
};

double size_of(Type type, double elements) { return elements * info(type).bytes / info(type).block; }

/// An input and an output in one tensor, so that no early launch of a repeat runs beside the repeats before it.
std::array<Tensor, 2> in_and_out(Fixture& f, int input_rows, int input_columns, int output_rows, int output_columns) {
    const Tensor both = f.input(input_rows + output_rows, round_up(std::max(input_columns, output_columns), 4));
    return {both.slice_rows(0, input_rows).slice_columns(0, input_columns),
            both.slice_rows(input_rows, output_rows).slice_columns(0, output_columns)};
}

/// Each row takes different experts at random.
Tensor random_experts(Fixture& f, const gpu::MatmulProblem& problem) {
    std::vector<int32_t> all(std::from_range, std::views::iota(0, problem.experts));
    std::vector<int32_t> ids;
    for (int i = 0; i < problem.m * problem.used; ++i) {
        const int place = i % problem.used;
        std::swap(all[place], all[place + f.below(problem.experts - place)]);
        ids.push_back(all[place]);
    }
    return f.resident(Type::I32, problem.m, problem.used, ids);
}

/// Two streams are a gate and an up projection, after a norm.
Timed timed(const gpu::MatmulProblem& p) {
    const double weights = 1.0 * p.streams * p.n * p.k;
    return {gpu::describe(p),
            size_of(p.type, weights * std::min(p.experts, p.m * p.used)) + 4.0 * p.m * (p.k + p.n * p.used),
            2 * weights * p.m * p.used, [=](Fixture& f) {
                const auto [x, y] = in_and_out(f, p.m, p.k, p.m * p.used, p.n);
                return [=, &f] {
                    const Tensor input = p.streams > 1 ? rms_norm(x, f.input(1, p.k), 1e-5F) : x;
                    const Tensor ids = p.experts > 1 ? random_experts(f, p) : Tensor{};
                    const auto weight = [&] { return f.weight(p.type, p.n, p.k, p.experts); };
                    const auto stream = [&] {
                        return ids ? expert_matmul(weight(), input, ids) : matmul(weight(), input);
                    };
                    if (p.streams > 1) {
                        const Tensor gate = stream();
                        f.graph.add(graph::Binary{graph::Binary::Kind::Multiply}, {silu(gate), stream()}, {y});
                    } else if (ids) {
                        f.graph.add(graph::ExpertMatmul{}, {weight(), x, ids}, {y});
                    } else {
                        f.graph.add(graph::Matmul{}, {weight(), x}, {y});
                    }
                };
            }};
}

/// The rows are shared equally among the sequences, and end at `depth`.
Timed timed(const gpu::AttentionProblem& p) {
    const graph::Attention op = p.op;
    const int each = std::max(1, p.rows / p.sequences);
    const int sequences = p.rows / each;
    const int depth = op.window > 0 && p.depth >= op.window ? op.window + each : std::max(p.depth, each);
    const double seen = std::min(depth - (each - 1) / 2.0, op.window > 0 ? op.window : 1e9);
    const double sizes = op.key_head + op.value_head;
    return {gpu::describe(p), 2 * sizes * depth * sequences * op.kv_heads + 4 * sizes * p.rows * op.heads,
            2 * seen * p.rows * op.heads * sizes, [=](Fixture& f) {
                const int pages = static_cast<int>(std::bit_ceil<unsigned>(divide_up(depth, graph::page_size)));
                const Batch batch(f, {std::vector<Stretch>(sequences, {depth - each, each}), p.rows % each, pages});
                const auto [q, y] = in_and_out(f, p.rows, op.heads * op.key_head, p.rows, op.heads * op.value_head);
                return [=, &f] {
                    const auto cache = [&](const quant::CacheLayout& layout) {
                        return batch.cache(layout.heads, layout.head, op.window, true, layout.type);
                    };
                    const Tensor keys = cache(op.key_layout());
                    const Tensor values = op.latent != 0 ? keys : cache(op.value_layout());
                    f.graph.add(op, {q, keys, values, batch.row_info, batch.pages}, {y});
                };
            }};
}

Timed product(Type type, int outputs, int inputs, int rows, int streams = 1) {
    return timed(gpu::MatmulProblem{type, rows, outputs, inputs, streams});
}

Timed attend(Heads heads, int depth, int rows) {
    const graph::Attention op{heads.query, heads.cache, heads.size, heads.size, 0.1F, 0, 0, rows == 1 ? 1 : 0};
    return timed(gpu::AttentionProblem{op, rows, 1, depth + rows});
}

Timed recurrence(bool delta, int rows) {
    constexpr int width = 4096;
    constexpr int size = 128;
    const int heads = delta ? 32 : 64;
    return {cat(delta ? "delta_rule " : "scan ", width, " x ", size, ", ", rows, " rows"), 8.0 * width * (size + rows),
            (delta ? 7.0 : 5.0) * width * size * rows, [=](Fixture& f) {
                const Batch batch(f, {{{9, rows}}});
                const Tensor x = f.input(rows, width);
                const Tensor keys = f.input(rows, delta ? 16 * size : size);
                const Tensor gates = f.input(rows, heads);
                const Tensor constants = f.input(delta ? 2 : 3, heads, -1, -0.1F);
                return [=, &f, y = f.output(rows, width)] {
                    const Tensor state = batch.state(width * size);
                    if (delta) {
                        f.graph.add(graph::DeltaRule{16, 1e-6F},
                                    {keys, keys, x, gates, gates, constants, state, batch.runs}, {y});
                    } else {
                        f.graph.add(graph::Scan{1}, {x, keys, keys, gates, constants, state, batch.runs}, {y});
                    }
                };
            }};
}

/// An operator that only passes over an F32 input, which in a model the step before has just written.
Timed pass(const std::string& name, const graph::Operator& op, int rows, int columns,
           const std::function<std::vector<Tensor>(Fixture&, const Tensor&)>& inputs_for, double passes = 2) {
    return {cat(name, ' ', rows, " x ", columns), passes * 4 * rows * columns, 0, [=](Fixture& f) {
                const std::vector<Tensor> inputs = inputs_for(f, f.input(rows, columns, -8, 8));
                return [=, &f, outputs = std::vector<Tensor>()]() mutable {
                    if (outputs.empty()) {
                        f.keep(op, inputs);
                        outputs = f.graph.nodes().back().outputs;
                    } else {
                        f.graph.add(op, inputs, outputs);
                    }
                };
            }};
}

void add_passes(std::vector<Timed>& all, int rows) {
    using Inputs = std::vector<Tensor>;
    const auto alone = [](Fixture&, const Tensor& x) { return Inputs{x}; };
    const auto with_row = [](Fixture& f, const Tensor& x) { return Inputs{x, f.input(1, x.columns)}; };
    all.insert(all.end(), {pass("copy", graph::Copy{}, rows, 4096, alone),
                           pass("unary silu", graph::Unary{graph::Unary::Kind::Silu}, rows, 14336, alone),
                           pass("binary add", graph::Binary{graph::Binary::Kind::Add}, rows, 4096, with_row),
                           pass("norm", graph::Norm{4096, 1e-5F}, rows, 4096, with_row),
                           pass("route 8 of", graph::Route{8}, rows, 128, alone, 1)});
    all.push_back(pass(
        "get_rows Q4_K", graph::GetRows{}, rows, 4096,
        [](Fixture& f, const Tensor& x) {
            std::vector<int32_t> ids(x.rows);
            for (int32_t& id : ids) id = f.below(4000);
            return Inputs{f.weight(Type::Q4_K, 4000, x.columns), f.resident(Type::I32, x.rows, 1, ids)};
        },
        1));
    all.push_back(pass("rope", graph::Rope{128, 64}, rows, 4096, [](Fixture& f, const Tensor& x) {
        return Inputs{x, Batch(f, {{{9, x.rows}}}).row_info, rope_steps(f, 64)};
    }));
    all.push_back(pass(
        "combine 8", graph::Combine{}, rows * 8, 2048,
        [rows](Fixture& f, const Tensor& x) { return Inputs{x, f.input(rows, 8)}; }, 1.125));
    all.push_back(pass("convolve", graph::Convolve{}, rows, 4352, [](Fixture& f, const Tensor& x) {
        const Batch batch(f, {{{9, x.rows}}});
        return Inputs{x, f.input(x.columns, 4), {}, batch.state(3 * x.columns), batch.runs};
    }));
}

/// The shapes are those of Llama 3 8B, Qwen3 30B-A3B, Granite 4.0 H and Qwen3.5.
std::vector<Timed> timed_cases() {
    std::vector<Timed> all;
    for (const int rows : {1, 4, 16, 512}) {
        all.insert(all.end(), {product(Type::Q4_K, 4096, 4096, rows), product(Type::Q4_K, 14336, 4096, rows, 2),
                               product(Type::Q4_K, 4096, 14336, rows), product(Type::Q6_K, 4096, 14336, rows)});
    }
    all.push_back(product(Type::Q6_K, 128256, 4096, 1));
    for (const TypeInfo& type : weight_types()) all.push_back(product(type.type, 14336, 4096, 1));
    for (const Type type : {Type::F16, Type::Q8_0, Type::Q4_K}) all.push_back(product(type, 14336, 4096, 512));
    for (const int rows : {1, 512}) {
        all.insert(all.end(), {attend({32, 8, 128}, rows == 1 ? 127 : 0, rows), attend({32, 8, 128}, 8192, rows),
                               timed(gpu::MatmulProblem{Type::Q4_K, rows, 768, 2048, 1, 128, 8}),
                               recurrence(false, rows), recurrence(true, rows)});
        add_passes(all, rows);
    }
    for (const float temperature : {0.0F, 0.8F}) {
        const auto inputs = [temperature](Fixture& f, const Tensor& x) {
            return std::vector{x, sampling_rows(f, 1, {{temperature, 40, 0.95F, 0.05F, 1}})};
        };
        all.push_back(
            pass(temperature > 0 ? "sample top 40" : "sample greedily", graph::Sample{}, 1, 128256, inputs, 1));
    }
    return all;
}

/// A graph of dependent repeats.
class Repeats {
public:
    Repeats(const Timed& timed, Device& device) : device_(device), fixture_(device) {
        // Where the arithmetic takes far longer than the reading, caches make no difference.
        const bool heavy = timed.flops > 100 * timed.bytes;
        const int most = !heavy ? max_repeats : device.info().kind == DeviceKind::Discrete ? 2 : 1;
        count_ = std::min(most, static_cast<int>(std::ceil(rotated_bytes / timed.bytes)));
        const std::function<void()> add_repeat = timed.setup(fixture_);
        for (int repeat = 0; repeat < count_; ++repeat) add_repeat();
        fixture_.load();
    }

    const graph::Graph& graph() const { return fixture_.graph; }

    /// Of one repeat, from running them for at least `duration`.
    double seconds(compiler::Executor& executor, double duration) {
        compiler::Program program(fixture_.graph);
        executor.run(program);
        device_.synchronize();
        executor.reset_profile();
        for (int runs = 1;; runs *= 4) {
            const double start = compiler::now();
            for (int run = 0; run < runs; ++run) executor.run(program);
            device_.synchronize();
            const double elapsed = compiler::now() - start;
            if (elapsed >= duration) return elapsed / runs / count_;
        }
    }

private:
    Device& device_;
    Fixture fixture_;
    int count_;
};

}  // namespace

std::vector<ScheduleTiming> time_schedules(Device& device, const gpu::Problem& problem) {
    Repeats repeats(std::visit([](const auto& shape) { return timed(shape); }, problem), device);
    std::vector<std::string> names;
    gpu::ChooseSchedule note = [&](const gpu::Problem& /*problem*/, std::span<const std::string> offered) {
        names.assign_range(offered);
        return size_t{0};
    };
    compiler::arena_size(repeats.graph(), {.schedules = [&](const DeviceInfo&) { return note; }});
    std::vector<ScheduleTiming> timings;
    // Compiling takes far longer than timing, so a core compiles each of a few.
    const size_t cores = std::max(1U, std::thread::hardware_concurrency());
    for (size_t first = 0; first < names.size(); first += cores) {
        const auto some = std::span(names).subspan(first, std::min(cores, names.size() - first));
        std::deque<compiler::Executor> executors;
        for (const std::string& name : some) {
            const compiler::Options options{.schedules = [name](const DeviceInfo&) { return force_schedule(name); }};
            executors.emplace_back(options).reserve(compiler::arena_size(repeats.graph(), options));
            executors.back().precompile(compiler::Program(repeats.graph()));
        }
        for (compiler::Executor& executor : executors) executor.wait_for_precompiling();
        repeats.seconds(executors.front(), seconds_to_wake);
        for (auto [name, executor] : std::views::zip(some, executors)) {
            const double once = repeats.seconds(executor, seconds_a_schedule);
            timings.push_back({name, std::min(once, repeats.seconds(executor, seconds_a_schedule))});
        }
    }
    return timings;
}

void time_operators(Device& device, const Settings& settings, const std::function<void(const Timing&)>& report) {
    std::vector<Timed> cases = timed_cases();
    std::erase_if(cases, [&](const Timed& timed) { return !timed.name.contains(settings.filter); });
    require<UsageError>(!cases.empty(), "no timing has \"", settings.filter,
                        "\" in its name; try an operator, such as matmul or attention, or a type, such as Q4_K");
    for (const Timed& timed : cases) {
        if (device.info().kind == DeviceKind::Software && timed.flops > max_software_flops && cases.size() > 1) {
            report({timed.name});
            continue;
        }
        compiler::Executor executor(settings.executor);
        const double seconds = Repeats(timed, device).seconds(executor, seconds_a_case);
        report({timed.name, seconds, timed.bytes, timed.flops, executor.profile()});
    }
}

}  // namespace millrace::check
