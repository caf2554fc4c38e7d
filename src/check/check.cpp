#include "check/check.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "check/cases.h"
#include "check/schedules.h"
#include "compiler/recorder.h"

namespace millrace::check {
namespace {

/// Notes the schedules that a case offers, and forces in turn those that have not run.
class Coverage {
public:
    gpu::ChooseSchedule chooser() {
        return [this](const gpu::Problem& problem, std::span<const std::string> names) {
            const std::string described = describe(problem);
            const std::string kind = described.substr(0, described.find(' '));
            for (const std::string& name : names) {
                if (seen_.emplace(kind, name).second && name != names[0]) waiting_.insert(name);
            }
            return forced_.empty() ? 0 : force_schedule(forced_)(problem, names);
        };
    }

    const std::string& forced() const { return forced_; }

    /// False, and back to the defaults, once none is left.
    bool force_next() {
        forced_ = waiting_.empty() ? "" : waiting_.extract(waiting_.begin()).value();
        return !forced_.empty();
    }

private:
    std::set<std::pair<std::string, std::string>> seen_;  ///< operators and names
    std::set<std::string> waiting_;
    std::string forced_;
};

int run_cases(const Cases& cases, Device& device, compiler::Options options, bool all_schedules,
              const std::function<void(const Outcome&)>& report) {
    Coverage coverage;
    if (all_schedules) options.schedules = [&](const DeviceInfo&) { return coverage.chooser(); };
    compiler::Executor executor(options);
    int failures = 0;
    for (const Case& which : cases) {
        do {
            Outcome outcome = run_case(which, device, executor);
            if (!coverage.forced().empty()) outcome.name += cat(", as ", coverage.forced());
            failures += outcome.failure.empty() ? 0 : 1;
            report(outcome);
        } while (coverage.force_next());
    }
    executor.write_trace();
    return failures;
}

}  // namespace

Outcome judge(const Fixture& fixture, double tolerance) {
    Outcome outcome{.tolerance = tolerance};
    for (const auto& [difference, where] : fixture.compare()) {
        outcome.error = std::max(outcome.error, difference.typical);
        if (outcome.failure.empty() && !difference.within(tolerance)) {
            outcome.failure = cat("in ", where, ", ", difference.describe());
        }
    }
    return outcome;
}

Outcome run_case(const Case& which, Device& device, compiler::Executor& executor) {
    Outcome outcome{.tolerance = which.tolerance};
    try {
        Fixture fixture(device);
        which.build(fixture);
        fixture.load();
        executor.run(fixture.graph);
        outcome = judge(fixture, which.tolerance);
    } catch (const OutOfMemory&) {
        throw;
    } catch (const DeviceLost&) {
        throw;
    } catch (const Error& error) {
        outcome.failure = error.what();
    }
    outcome.name = which.name;
    return outcome;
}

Cases probe_cases() {
    return {feed_forward_case(Type::Q4_K, 256, 256, 1), small_scales_case(Type::Q6_K, 70),
            attention_case("decoding", {4, 2, 64}, {{{100, 1}}}), attention_case("a prompt", {4, 2, 64}, {{{30, 70}}}),
            nan_case()};
}

int check_operators(Device& device, const Settings& settings, const std::function<void(const Outcome&)>& report) {
    Cases cases;
    for (const auto add : {add_row_cases, add_matmul_cases, add_attention_cases, add_recurrent_cases}) add(cases);
    if (device.info().dialect != Dialect::Host) add_strided_cases(cases);
    std::erase_if(cases, [&](const Case& which) { return !which.name.contains(settings.filter); });
    require<UsageError>(!cases.empty(), "no case has \"", settings.filter,
                        "\" in its name; try an operator, such as matmul or attention, or a type, such as Q4_K");
    compiler::Options options = settings.executor;
    options.poison = true;
    const int failures = run_cases(cases, device, options, settings.all_schedules, report);
    if (!device.info().capabilities.chains || options.verify || compiler::is_timed(options)) return failures;
    // A driver compiles a kernel differently once it waits and signals.
    options.chain_all = true;
    for (Case& which : cases) which.name += ", chained";
    return failures + run_cases(cases, device, options, settings.all_schedules, report);
}

}  // namespace millrace::check
