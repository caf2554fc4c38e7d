#include "check/first_use.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "check/calibration.h"
#include "check/cases.h"
#include "check/fragment_probe.h"
#include "device/stored_finding.h"

namespace millrace::check {
namespace {

using Opener = std::function<std::shared_ptr<Device>(const Disabled&)>;

/// What to do without, the least loss first. Matrices need f16 and subgroups, and go with either.
constexpr std::array<std::string_view, 12> retreats = {"",
                                                       "chain",
                                                       "matrix",
                                                       "f16",
                                                       "dot",
                                                       "matrix,dot",
                                                       "subgroup",
                                                       "f16,dot",
                                                       "f16,subgroup",
                                                       "dot,subgroup",
                                                       "f16,dot,subgroup",
                                                       "chain,f16,dot,subgroup"};

Disabled with(const Disabled& disabled, std::string_view list) {
    const Disabled more = parse_disabled(list);
    return {.matrix = disabled.matrix || more.matrix,
            .dot = disabled.dot || more.dot,
            .subgroup = disabled.subgroup || more.subgroup,
            .f16 = disabled.f16 || more.f16,
            .chain = disabled.chain || more.chain,
            .limits = disabled.limits};
}

std::string fast_paths(const Capabilities& has) {
    return cat(has.matrix || has.fragments ? " matrix" : "", has.f16 ? " f16" : "",
               has.flushes_halves ? "" : " subnormals", has.dot ? " dot" : "", has.chains ? " chain" : "",
               has.subgroup > 0 ? cat(" subgroup ", has.subgroup) : "");
}

std::string heading_of(std::string_view format, const DeviceInfo& device) {
    return cat(format, '\n', MILLRACE_VERSION, '\n', device.name, '\n', device.description, '\n', device.driver,
               "\nwith:", fast_paths(device.capabilities), '\n');
}

std::optional<std::string_view> read_retreat(const StoredFinding& verdict) {
    const std::optional<std::string> line = verdict.read();
    for (const std::string_view retreat : retreats) {
        if (line == retreat) return retreat;
    }
    return std::nullopt;
}

/// Empty if all probes pass.
std::string first_failure(Device& device) {
    compiler::Executor executor({.poison = true});
    Cases probes = probe_cases();
    if (device.info().capabilities.chains) probes.push_back(chain_case(1024));
    for (const Case& probe : probes) {
        const Outcome outcome = run_case(probe, device, executor);
        if (!outcome.failure.empty()) return cat(outcome.name, ": ", outcome.failure);
    }
    return "";
}

/// The path that was measured to be faster is taken, provided that it is right.
std::optional<Calibration> checked_calibration(Device& device) {
    std::optional<Calibration> found = calibrate(device);
    if (!found || (!found->matrix_is_slower && !found->dot_is_slower && !found->half_sums_are_faster)) return found;
    const Capabilities all = device.info().capabilities;
    device.refine(found->applied_to(all));
    if (!first_failure(device).empty())
        found->matrix_is_slower = found->dot_is_slower = found->half_sums_are_faster = false;
    device.refine(all);
    return found;
}

void apply_calibration(Device& device, const std::string& folder) try {
    const StoredFinding stored(folder, heading_of("millrace calibration 3", device.info()));
    std::optional<Calibration> found = stored.read().and_then(Calibration::from_text);
    if (!found) {
        found = checked_calibration(device);
        if (!found) return;
        stored.write(found->to_text());
    }
    device.refine(found->applied_to(device.info().capabilities));
} catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): a GPU that is full now is timed another time
}

/// Leaves `device` opened with the retreat that it returns.
std::string_view find_retreat(std::shared_ptr<Device>& device, const Opener& open, const Disabled& disabled) {
    const DeviceInfo info = device->info();
    std::vector<std::string> tried;
    std::string failure;
    for (const std::string_view retreat : retreats) {
        std::string paths = fast_paths(without(info.capabilities, parse_disabled(retreat)));
        if (std::ranges::contains(tried, paths)) continue;
        tried.push_back(std::move(paths));
        if (!retreat.empty()) {
            device.reset();
            device = open(with(disabled, retreat));
        }
        try {
            failure = first_failure(*device);
        } catch (const DeviceLost& loss) {
            if (!device->info().capabilities.chains) throw;
            failure = loss.what();
        }
        if (failure.empty()) return retreat;
    }
    fail(info.name, " (", info.description, ", ", info.driver, ") is wrong even without its fast paths (", failure,
         "); update its driver, or choose another --device");
}

}  // namespace

std::shared_ptr<Device> open_checked(const Opener& open_unprobed, const Disabled& disabled, const std::string& folder) {
    const Opener open = [&](const Disabled& chosen) {
        std::shared_ptr<Device> opened = open_unprobed(chosen);
        probe_fragments(*opened);
        return opened;
    };
    std::shared_ptr<Device> device = open(disabled);
    if (device->info().dialect == Dialect::Host) return device;
    const StoredFinding file(folder, heading_of("millrace verdict 2", device->info()) + "without: ");
    std::optional<std::string_view> retreat = read_retreat(file);
    if (!retreat) {
        retreat = find_retreat(device, open, disabled);
        file.write(*retreat);
    } else if (!retreat->empty()) {
        device.reset();
        device = open(with(disabled, *retreat));
    }
    if (!retreat->empty()) {
        notice(device->info().name, " runs with --disable ", *retreat, ": its driver, ", device->info().driver,
               ", gave wrong results without that");
    }
    if (device->info().kind != DeviceKind::Software) apply_calibration(*device, folder);
    return device;
}

std::shared_ptr<Device> open_checked(Registry& registry, std::string_view name, const Disabled& disabled) {
    return open_checked([&](const Disabled& chosen) { return registry.open(name, chosen); }, disabled,
                        os::cache_folder() + "/verdicts");
}

}  // namespace millrace::check
