#include "engine/devices.h"

#include <algorithm>

#include "base/error.h"
#include "base/os.h"
#include "compiler/executor.h"

namespace millrace::engine {

Devices::Devices(const Options& options) : pool_(options.pool ? options.pool : std::make_shared<DevicePool>(options)) {
    require<UsageError>(options.shares.empty() || options.shares.size() == options.devices.size(),
                        "--tensor-split has ", options.shares.size(), " numbers, but --device names ",
                        options.devices.size(), " devices");
    open("cpu");
    for (const std::string& name : options.devices) choose(name);
    if (chosen_.empty()) choose(options.gpu_layers == 0 ? "cpu" : pool_->best().name);
}

Device& Devices::open(const std::string& name) {
    if (Device* device = named(name)) return *device;
    Device& device = *open_.emplace_back(pool_->open(name));
    budgets_[&device] = pool_->budget(device);
    return device;
}

void Devices::choose(const std::string& name) {
    Device* device = &open(name);
    require<UsageError>(!std::ranges::contains(chosen_, device), "--device names ", name, " twice");
    chosen_.push_back(device);
}

Device* Devices::first_gpu() const {
    const auto found = std::ranges::find_if(chosen_, [](Device* device) { return !is_cpu(*device); });
    return found == chosen_.end() ? nullptr : *found;
}

Device* Devices::named(std::string_view name) const {
    const auto found = std::ranges::find_if(open_, [&](const auto& device) { return device->info().name == name; });
    return found == open_.end() ? nullptr : found->get();
}

bool Devices::add_peers() {
    const DeviceInfo& first = chosen_.front()->info();
    for (const DeviceInfo& other : pool_->preferred())
        if (other.kind == first.kind && other.name != first.name) choose(other.name);
    return chosen_.size() > 1;
}

compiler::BreakEven Devices::stream_rows(Device& gpu) const {
    if (!pool_->is_real() || gpu.info().kind == DeviceKind::Software) return {};
    return compiler::find_break_even(cpu(), gpu, os::cache_folder() + "/rates");
}

size_t Devices::memory_taken(const Device& gpu) const {
    const size_t before = gpu.info().free_memory;
    return before - std::min(before, pool_->find(gpu.info().name).free_memory);
}

}  // namespace millrace::engine
