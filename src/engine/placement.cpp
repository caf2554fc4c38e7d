#include "engine/placement.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/error.h"
#include "drivers/mpi/mpi.h"
#include "engine/tensor_overrides.h"

namespace millrace::engine {
namespace {

struct Share {
    Device* device;
    double size;
};

std::vector<Share> shares_of(const Devices& devices, const Options& options) {
    std::vector<Share> shares;
    for (size_t i = 0; i < devices.chosen().size(); i++) {
        Device* device = devices.chosen()[i];
        const size_t size = options.shares.empty() ? std::max<size_t>(devices.budget(*device), 1) : options.shares[i];
        if (size > 0) shares.push_back({device, static_cast<double>(size)});
    }
    require<UsageError>(!shares.empty(), "--tensor-split must have a number that is not 0");
    return shares;
}

/// Gives each device adjacent layers whose costs are in proportion to its share, and at least one if there are enough.
std::vector<Device*> share_out(const std::vector<double>& costs, const std::vector<Share>& shares) {
    const auto add_size = [](double sum, const Share& share) { return sum + share.size; };
    const double scale =
        std::accumulate(shares.begin(), shares.end(), 0.0, add_size) / std::accumulate(costs.begin(), costs.end(), 1.0);
    std::vector<Device*> devices;
    size_t current = 0;
    double boundary = shares[0].size;
    double before = 0;
    for (size_t layer = 0; layer < costs.size(); layer++) {
        const size_t devices_after = shares.size() - 1 - current;
        const bool is_past = (before + costs[layer] / 2) * scale > boundary;
        if (layer > 0 && devices_after > 0 && (is_past || costs.size() - layer <= devices_after))
            boundary += shares[++current].size;
        devices.push_back(shares[current].device);
        before += costs[layer];
    }
    return devices;
}

/// Orders the layers so that any first few are spread evenly: the digits of the index, reversed, as a fraction. The bus
/// then carries one layer's weights while the GPU computes the layers that it holds.
double place_in_spread(int layer) {
    double fraction = 0;
    for (int digit = 0; layer >> digit != 0; ++digit) fraction += std::ldexp(layer >> digit & 1, -1 - digit);
    return fraction;
}

}  // namespace

std::vector<Device*> Placement::devices() const {
    std::vector<Device*> all;
    const auto add = [&](Device* device) {
        if (device != nullptr && std::ranges::count(all, device) == 0) all.push_back(device);
    };
    std::ranges::for_each(layers, add);
    std::ranges::for_each(experts, add);
    for (const auto& [name, device] : weights) add(device);
    add(stream_through);
    return all;
}

Device& Placement::device_of(const std::string& tensor, Device& usual) const {
    const auto found =
        weights.find(tensor.ends_with(".bias") ? tensor.substr(0, tensor.rfind('.')) + ".weight" : tensor);
    return found == weights.end() ? usual : *found->second;
}

Placer::Placer(const Survey& survey, const Devices& devices, const Options& options)
    : survey_(survey), devices_(devices), options_(options), overridden_(overridden_weights(survey, devices, options)) {
    Names tables;
    for (const auto& [name, weight] : survey.weights) {
        if (weight.role == Survey::Role::Expert && weight.layer < options.cpu_expert_layers)
            overridden_.emplace(name, &devices.cpu());
        if (weight.role == Survey::Role::Table) tables.push_back(name);
    }
    if (!tables.empty()) spills_.push_back(std::move(tables));
    table_steps_ = static_cast<int>(spills_.size());
    add_spill_for_each_layer(Survey::Role::Expert);
    add_spill_for_each_layer(Survey::Role::FeedForward);
}

double Placer::table_share() const {
    double tables = 0;
    double all = 1;
    for (const auto& [name, weight] : survey_.weights) {
        all += static_cast<double>(weight.bytes);
        if (weight.role == Survey::Role::Table) tables += static_cast<double>(weight.bytes);
    }
    return tables / all;
}

void Placer::add_spill_for_each_layer(Survey::Role role) {
    std::map<double, Names> layers;
    for (const auto& [name, weight] : survey_.weights)
        if (weight.role == role && !overridden_.contains(name)) layers[place_in_spread(weight.layer)].push_back(name);
    for (auto& [place, names] : layers) spills_.push_back(std::move(names));
}

/// Where all of a layer's experts lie on one device, the work between them runs there too.
void Placer::gather_experts(Placement& placement) const {
    std::map<int, std::set<Device*>> homes;
    for (const auto& [name, weight] : survey_.weights) {
        if (weight.role == Survey::Role::Expert)
            homes[weight.layer].insert(&placement.device_of(name, *placement.layers[weight.layer]));
    }
    placement.experts = placement.layers;
    for (const auto& [layer, devices] : homes)
        if (devices.size() == 1) placement.experts[layer] = *devices.begin();
}

Placement Placer::place(int context, int spill) const {
    Device* cpu = &devices_.cpu();
    const int layers = static_cast<int>(survey_.layers.size());
    const int spilled_groups = std::min(spill, static_cast<int>(spills_.size()));
    const int unwanted = options_.gpu_layers < 0 ? 0 : layers - options_.gpu_layers;
    const int cpu_layers = std::clamp(std::max(unwanted, spill - spilled_groups), 0, layers);
    Placement placement{.weights = overridden_};
    for (const Names& names : std::span(spills_).first(spilled_groups))
        for (const std::string& name : names) placement.weights.emplace(name, cpu);

    std::vector<double> costs(layers);
    for (int layer = 0; layer < layers; ++layer) costs[layer] = 1.0 * survey_.layers[layer].kv_slot_bytes * context;
    for (const auto& [name, weight] : survey_.weights)
        if (!placement.weights.contains(name)) costs[weight.layer] += static_cast<double>(weight.bytes);
    costs.erase(costs.begin(), costs.begin() + cpu_layers);
    placement.layers = share_out(costs, shares_of(devices_, options_));
    placement.layers.insert(placement.layers.begin(), cpu_layers, cpu);
    gather_experts(placement);

    const bool multiplies_on_cpu = std::ranges::any_of(survey_.weights, [&](const auto& entry) {
        const auto& [name, weight] = entry;
        return weight.role != Survey::Role::Table && &placement.device_of(name, *placement.layers[weight.layer]) == cpu;
    });
    Device* gpu = devices_.first_gpu();
    // The GPU rounds differently from the CPU, whose matmuls it would take over only in large steps.
    if (multiplies_on_cpu && !options_.deterministic && spill < most_spill() && gpu != nullptr &&
        !mpi::is_remote(gpu->info())) {
        placement.stream_through = gpu;
        if (!stream_rows_) stream_rows_ = devices_.stream_rows(*gpu);
        placement.stream_rows = *stream_rows_;
    }
    return placement;
}

}  // namespace millrace::engine
