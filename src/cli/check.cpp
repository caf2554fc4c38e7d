#include "check/check.h"

#include "base/error.h"
#include "base/log.h"
#include "base/printed.h"
#include "check/fragment_probe.h"
#include "check/schedules.h"
#include "cli/command.h"
#include "drivers/drivers.h"

namespace millrace::cli {
namespace {

void print_outcome(const check::Outcome& outcome) {
    print(printed("%-4s %-70s error %.1e, at most %.1e\n", outcome.failure.empty() ? "ok" : "FAIL",
                  outcome.name.c_str(), outcome.error, outcome.tolerance));
    if (!outcome.failure.empty()) print(cat("     ", outcome.failure, '\n'));
}

void print_timing(const check::Timing& timing) {
    if (timing.seconds == 0) {
        print(printed("%-60s skipped on a software driver; --op with this name times it\n", timing.name.c_str()));
        return;
    }
    print(printed("%-60s %12.2f us %9.1f GB/s %9.3f TFLOP/s\n", timing.name.c_str(), timing.seconds * 1e6,
                  timing.bytes / timing.seconds / 1e9, timing.flops / timing.seconds / 1e12));
    print(timing.profile);
}

int check_devices(Flags& flags) {
    std::vector<std::string> names;
    std::string disable;
    std::string schedule;
    bool perf = false;
    int threads = 0;
    check::Settings settings;
    flags.add("-dev,--device", names, "The devices, as `devices` names them; by default the one that `run` would use");
    flags.add("--op", settings.filter, "Only the cases whose name holds this text, such as matmul or Q4_K");
    flags.add("--perf", perf, "Time large shapes, in place of checking small ones");
    flags.add("--disable", disable, "Do without any of: matrix, dot, subgroup, f16, chain, limits, all");
    flags.add("-t,--threads", threads, "The CPU's threads; 0 for one a core", {0, 1024});
    flags.add("--profile", settings.executor.profile, "With --perf, time each kernel of each case");
    flags.add("--verify", settings.executor.verify, "Name the kernel at which a case first differs");
    flags.add("--dump-kernels", settings.executor.dump_kernels, "Write the kernels' source to this folder");
    flags.add("--schedule", schedule, "Force the schedules whose name starts so; by default every one is checked");
    flags.parse();
    settings.all_schedules = !flags.given("--schedule");
    if (!schedule.empty())
        settings.executor.schedules = [&](const DeviceInfo&) { return check::force_schedule(schedule); };
    const Disabled disabled = parse_disabled(disable);

    Registry registry = all_backends(threads);
    if (names.empty()) names.push_back(registry.best().name);
    int failures = 0;
    for (const std::string& name : names) {
        const std::shared_ptr<Device> device = registry.open(name, disabled);
        check::probe_fragments(*device);
        notice(name, ": ", device->info().description, ", ", device->info().driver);
        if (perf) {
            check::time_operators(*device, settings, print_timing);
            continue;
        }
        int cases = 0;
        const int failed = check::check_operators(*device, settings, [&](const check::Outcome& outcome) {
            ++cases;
            print_outcome(outcome);
        });
        print(cat(name, ": ", cases - failed, " of ", cases, " cases passed\n"));
        failures += failed;
    }
    require(failures == 0, failures, " of the cases failed; --disable can switch off the fast path at fault");
    return 0;
}

const Command command("check", "Compare a device's operators with the reference, or time them", check_devices);

}  // namespace
}  // namespace millrace::cli
