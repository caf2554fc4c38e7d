#include "device/registry.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace millrace {
namespace {

Capabilities within_default_limits(Capabilities capabilities) {
    const Capabilities defaults;
    capabilities.max_threads = std::min(capabilities.max_threads, defaults.max_threads);
    capabilities.shared_bytes = std::min(capabilities.shared_bytes, defaults.shared_bytes);
    capabilities.max_bindings = std::min(capabilities.max_bindings, defaults.max_bindings);
    capabilities.max_groups = std::min(capabilities.max_groups, defaults.max_groups);
    capabilities.max_binding = std::min(capabilities.max_binding, defaults.max_binding);
    capabilities.max_buffer = std::min(capabilities.max_buffer, defaults.max_buffer);
    capabilities.binding_alignment = std::max(capabilities.binding_alignment, defaults.binding_alignment);
    return capabilities;
}

}  // namespace

Disabled parse_disabled(std::string_view list) {
    Disabled disabled;
    while (!list.empty()) {
        const std::string_view word = list.substr(0, list.find(','));
        list.remove_prefix(std::min(list.size(), word.size() + 1));
        if (word == "matrix") {
            disabled.matrix = true;
        } else if (word == "dot") {
            disabled.dot = true;
        } else if (word == "subgroup") {
            disabled.subgroup = true;
        } else if (word == "f16") {
            disabled.f16 = true;
        } else if (word == "chain") {
            disabled.chain = true;
        } else if (word == "limits") {
            disabled.limits = true;
        } else if (word == "all") {
            disabled = {.matrix = true, .dot = true, .subgroup = true, .f16 = true, .chain = true, .limits = true};
        } else {
            fail<UsageError>("cannot disable '", word,
                             "'; the capabilities are matrix, dot, subgroup, f16, chain, limits and all");
        }
    }
    return disabled;
}

Capabilities without(Capabilities capabilities, const Disabled& disabled) {
    if (disabled.limits) capabilities = within_default_limits(capabilities);
    if (disabled.dot) capabilities.dot = false;
    if (disabled.chain) capabilities.chains = false;
    if (disabled.f16) {
        capabilities.f16 = false;
        capabilities.flushes_halves = true;
    }
    if (disabled.subgroup) capabilities.subgroup = 0;
    if (disabled.matrix || disabled.f16 || disabled.subgroup) {
        capabilities.matrix_units.clear();
        capabilities.matrix.reset();
        capabilities.fragments.reset();
        capabilities.half_sums = capabilities.half_sums_are_faster = false;
    }
    return capabilities;
}

std::string_view name_of(DeviceKind kind) {
    constexpr std::array<std::string_view, 4> names{"discrete", "integrated", "cpu", "software"};
    return names[static_cast<size_t>(kind)];
}

void Registry::add(std::string name, Loader load) { entries_.push_back({std::move(name), std::move(load)}); }

std::vector<std::string> Registry::names() const {
    std::vector<std::string> names(entries_.size());
    std::ranges::transform(entries_, names.begin(), &Entry::name);
    return names;
}

BackendStatus Registry::query(Entry& entry) {
    BackendStatus status{entry.name, {}, entry.absence};
    if (!entry.absence.empty()) return status;
    try {
        if (!entry.backend) entry.backend = entry.load();
        status.devices = entry.backend->devices();
        if (status.devices.empty()) status.absence = "its loader finds no device; install your GPU's driver";
    } catch (const std::exception& error) {
        status.absence = error.what();
        if (!entry.backend) entry.absence = status.absence;
    }
    for (size_t i = 0; i < status.devices.size(); ++i) {
        DeviceInfo& device = status.devices[i];
        device.name = device.kind == DeviceKind::Cpu ? entry.name : cat(entry.name, i);
    }
    return status;
}

BackendStatus Registry::status(std::string_view backend) {
    const auto entry = std::ranges::find(entries_, backend, &Entry::name);
    require<UsageError>(entry != entries_.end(), "there is no back end '", backend, "'");
    return query(*entry);
}

std::vector<BackendStatus> Registry::list() {
    std::vector<BackendStatus> all(entries_.size());
    std::ranges::transform(entries_, all.begin(), query);
    return all;
}

std::vector<DeviceInfo> Registry::rank(bool stop_at_discrete) {
    std::vector<DeviceInfo> ranked;
    for (Entry& entry : entries_) {
        std::vector<DeviceInfo> devices = query(entry).devices;
        std::erase_if(devices, [&](const DeviceInfo& device) {
            if (device.kind == DeviceKind::Cpu) return false;
            return device.kind == DeviceKind::Software ||
                   std::ranges::contains(ranked, device.identity, &DeviceInfo::identity);
        });
        for (const DeviceInfo& device : devices) {
            // One card under two drivers has one memory.
            if (device.uuid.empty() || !std::ranges::contains(ranked, device.uuid, &DeviceInfo::uuid))
                ranked.push_back(device);
        }
        if (stop_at_discrete && std::ranges::contains(ranked, DeviceKind::Discrete, &DeviceInfo::kind)) break;
    }
    std::ranges::stable_sort(ranked, [](const DeviceInfo& a, const DeviceInfo& b) {
        return a.kind != b.kind ? a.kind < b.kind : a.total_memory > b.total_memory;
    });
    return ranked;
}

std::vector<DeviceInfo> Registry::preferred() { return rank(false); }

DeviceInfo Registry::best() {
    const std::vector<DeviceInfo> ranked = rank(true);
    require(!ranked.empty(), "there is no device to run on; see `millrace devices`");
    return ranked.front();
}

Registry::Found Registry::locate(std::string_view name) {
    const std::string_view backend = name.substr(0, name.find_first_of("0123456789"));
    if (const auto entry = std::ranges::find(entries_, backend, &Entry::name); entry != entries_.end()) {
        const BackendStatus status = query(*entry);
        require(status.absence.empty(), "device ", name, " is not available: ", status.absence);
        for (size_t i = 0; i < status.devices.size(); ++i) {
            if (status.devices[i].name == name) return {entry->backend, i, status.devices[i]};
        }
    }
    std::string known;
    for (const BackendStatus& status : list()) {
        for (const DeviceInfo& device : status.devices) known += cat(known.empty() ? "" : ", ", device.name);
    }
    fail<UsageError>("there is no device '", name, "'; the devices are ", known);
}

DeviceInfo Registry::find(std::string_view name) { return locate(name).info; }

std::shared_ptr<Device> Registry::open(std::string_view name, const Disabled& disabled) {
    Found found = locate(name);
    found.info.capabilities = without(found.info.capabilities, disabled);
    return {found.backend->open(found.index, found.info).release(),
            [backend = found.backend](const Device* device) { delete device; }};
}

}  // namespace millrace
