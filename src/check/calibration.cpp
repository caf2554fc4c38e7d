#include "check/calibration.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

#include "base/cat.h"
#include "check/cases.h"
#include "compiler/profile.h"
#include "device/registry.h"
#include "lang/kernel.h"

namespace millrace::check {
namespace {

/// Long enough to dwarf the cost of a submission.
constexpr double least_seconds = 0.004;
/// A fast path is given up only if it is this many times slower, which noise does not explain.
constexpr double clearly_slower = 1.15;

/// The least of a few tries, since other programs can only slow one down.
double best_seconds(Device& device, const std::function<void()>& queue_work, int attempts = 3) {
    double best = HUGE_VAL;
    for (int attempt = 0; attempt < attempts; ++attempt) {
        const double start = compiler::now();
        queue_work();
        device.synchronize();
        best = std::min(best, compiler::now() - start);
    }
    return best;
}

/// A kernel that does nothing but multiply and add, in enough independent chains to fill a compute unit.
class ArithmeticLoad {
public:
    explicit ArithmeticLoad(Device& device)
        : device_(device),
          threads_(std::min(device.info().capabilities.max_threads, 512)),
          result_{device.allocate(16), 0, 16} {
        const lang::Signature signature{
            .name = "arithmetic_load", .threads = threads_, .binding_of = {0}, .writable = {true}, .arguments = 1};
        pipeline_ = device.compile(lang::print(device.info().dialect, device.info().capabilities, signature, build));
    }

    double flops(uint32_t groups) const {
        constexpr uint32_t most_turns = 1 << 15;  // a software driver ends longer loops by force
        for (uint32_t turns = 1;; turns *= 2) {
            const auto recording = device_.record(
                {{.pipeline = pipeline_, .bindings = {result_}, .arguments = {0, turns}, .groups_x = groups}}, false);
            const double seconds = best_seconds(device_, [&] { device_.submit(recording); });
            if (seconds >= least_seconds || turns == most_turns)
                return 2.0 * chains * links * turns * threads_ * groups / seconds;
        }
    }

    /// Another program's work makes even the smallest submission wait for its turn.
    bool is_contended() const {
        constexpr double usual_wait = 0.001;
        const auto recording =
            device_.record({{.pipeline = pipeline_, .bindings = {result_}, .arguments = {0, 1}, .groups_x = 1}}, false);
        std::array<double, 15> waits{};
        for (double& wait : waits) wait = best_seconds(device_, [&] { device_.submit(recording); }, 1);
        std::ranges::sort(waits);
        return waits[waits.size() / 2] > usual_wait;
    }

private:
    static constexpr int chains = 8;
    static constexpr int links = 8;

    static void build(lang::Kernel& k) {
        const lang::Words result = k.operand(0, "result");
        const lang::F32 factor = to_float(k.thread()) * 1e-4F;
        std::vector<lang::Var<lang::F32>> values;
        values.reserve(chains);
        for (int chain = 0; chain < chains; ++chain) values.emplace_back("value", factor + static_cast<float>(chain));
        k.long_loop("turn", 0, k.argument(0), 1, [&](lang::U32) {
            for (int link = 0; link < links; ++link)
                for (auto& value : values) value = fma(value.get(), factor, factor);
        });
        for (int chain = 1; chain < chains; ++chain) values[0] += values[chain];
        k.when(values[0].get() < 0.0F, [&] { result.store(0, values[0].get()); });
    }

    Device& device_;
    int threads_;
    Range result_;
    std::shared_ptr<Pipeline> pipeline_;
};

/// Gives a device other capabilities while it lives.
class Pretence {
public:
    Pretence(Device& device, const Capabilities& pretended) : device_(device), real_(device.info().capabilities) {
        device.refine(pretended);
    }
    Pretence(const Pretence&) = delete;
    Pretence& operator=(const Pretence&) = delete;
    ~Pretence() { device_.refine(real_); }

private:
    Device& device_;
    Capabilities real_;
};

double seconds_of(const Case& work, Device& device, const Capabilities& capabilities) {
    const Pretence scope(device, capabilities);
    Fixture fixture(device);
    work.build(fixture);
    fixture.load();
    compiler::Executor executor;
    compiler::Program program(fixture.graph);
    executor.prepare(program);
    for (int runs = 1;; runs *= 2) {
        const double seconds = best_seconds(device, [&] {
            for (int run = 0; run < runs; ++run) executor.run(program);
        });
        if (seconds >= least_seconds) return seconds / runs;
    }
}

}  // namespace

std::string Calibration::to_text() const {
    return cat(static_cast<int64_t>(flops), ' ', compute_units, ' ', int{matrix_is_slower}, ' ', int{dot_is_slower},
               ' ', int{half_sums_are_faster}, ' ', int{chain_is_slower});
}

std::optional<Calibration> Calibration::from_text(const std::string& text) {
    Calibration read;
    std::istringstream words(text);
    words >> read.flops >> read.compute_units >> read.matrix_is_slower >> read.dot_is_slower >>
        read.half_sums_are_faster >> read.chain_is_slower;
    return words && read.flops > 0 && read.compute_units > 0 ? std::optional(read) : std::nullopt;
}

Capabilities Calibration::applied_to(Capabilities capabilities) const {
    capabilities.flops = flops;
    capabilities.half_sums_are_faster = half_sums_are_faster;
    if (capabilities.compute_units == 0) capabilities.compute_units = compute_units;
    return without(capabilities, {.matrix = matrix_is_slower, .dot = dot_is_slower, .chain = chain_is_slower});
}

std::optional<Calibration> calibrate(Device& gpu) {
    constexpr uint32_t many_groups = 1024;
    const ArithmeticLoad load(gpu);
    if (load.is_contended()) return std::nullopt;
    load.flops(many_groups);  // wakes the GPU from its idle clock
    // A workgroup runs on one compute unit.
    const double of_one = load.flops(1);
    Calibration found{.flops = load.flops(many_groups)};
    if (load.is_contended()) return std::nullopt;
    found.compute_units = std::max(1, static_cast<int>(std::lround(found.flops / of_one)));

    const Capabilities has = found.applied_to(gpu.info().capabilities);
    const int size = found.flops > 1e12 ? 4096 : found.flops > 1e11 ? 1024 : 256;
    const Case prefill = matmul_case(Type::Q4_K, size, size, 256);
    const Case batch = matmul_case(Type::Q4_K, size, size, 4);
    const auto is_slower = [&](const Case& work, const Capabilities& one, const Capabilities& other) {
        const auto seems_so = [&] {
            return seconds_of(work, gpu, one) > clearly_slower * seconds_of(work, gpu, other);
        };
        return std::ranges::all_of(std::array{1, 2}, [&](int /*trial*/) { return seems_so(); });
    };
    const Capabilities plain = without(has, {.matrix = true});
    Capabilities in_halves = has;
    in_halves.half_sums_are_faster = true;
    found.matrix_is_slower = has.matrix && is_slower(prefill, has, plain);
    found.dot_is_slower = has.dot && is_slower(batch, plain, without(plain, {.dot = true}));
    found.half_sums_are_faster = has.half_sums && is_slower(prefill, has, in_halves);
    found.chain_is_slower = has.chains && is_slower(chain_case(size), has, without(has, {.chain = true}));
    return load.is_contended() ? std::nullopt : std::optional(found);
}

}  // namespace millrace::check
