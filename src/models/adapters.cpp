#include "models/adapters.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/error.h"
#include "base/numbers.h"
#include "formats/adapter.h"
#include "formats/convert/reshape.h"
#include "quant/quantize.h"

namespace millrace::models {
namespace {

constexpr int64_t largest_rank = 8192;
/// Kernels read rows of a whole number of vectors fastest.
constexpr int64_t rank_grain = 8;

std::vector<float> checked_values(const formats::LazyTensor& tensor, float scale, std::string_view path,
                                  std::string_view name) {
    const auto is_beyond_f16 = [](float value) { return !(std::abs(value) <= 65504); };
    std::vector<float> values = formats::values_of(tensor);
    for (float& value : values) value *= scale;
    // Counting vectorises, and finding does not.
    if (std::ranges::count_if(values, is_beyond_f16) > 0) {
        fail("the adapter ", path, " has the weight ", *std::ranges::find_if(values, is_beyond_f16), " for ", name,
             "; it is damaged");
    }
    return values;
}

}  // namespace

Adapters::Adapters(const Gguf& base, std::span<const std::string> paths) {
    std::vector<formats::Adapter> adapters;
    for (const std::string& path : paths) {
        int64_t own = 0;
        for (const auto& [name, change] : adapters.emplace_back(formats::read_adapter(path, base)))
            own = std::max(own, round_up(change.rank(), rank_grain));
        require(rank() + own <= largest_rank, "the adapters' ranks add up to more than the limit of ", largest_rank);
        ends_.push_back(rank() + static_cast<int>(own));
    }
    for (size_t index = 0; index < adapters.size(); ++index) {
        const int64_t first = index == 0 ? 0 : ends_[index - 1];
        for (const auto& [name, change] : adapters[index]) {
            const int64_t inputs = change.down.extents[0];
            const int64_t outputs = change.up.extents[1];
            Entry& entry = entries_[name];
            entry.path = paths[index];
            const Type type = is_quantized(formats::adapted_matrix(base, name).type) ? Type::Q8_0 : Type::F16;
            entry.down.resize(bytes_of(type, rank() * inputs));
            entry.up.resize(bytes_of(Type::F16, outputs * rank()));
            const std::vector<float> down = checked_values(change.down, 1, entry.path, name);
            const std::vector<float> up = checked_values(change.up, change.scale, entry.path, name);
            quant::quantize(type, down.data(), std::ssize(down), &entry.down[bytes_of(type, first * inputs)]);
            for (int64_t row = 0; row < outputs; ++row) {
                quant::quantize(Type::F16, &up[row * change.rank()], change.rank(),
                                &entry.up[bytes_of(Type::F16, row * rank() + first)]);
            }
            entry.stacked = {{name + ".lora_a", type, {inputs, rank(), 1, 1}, entry.down},
                             {name + ".lora_b", Type::F16, {rank(), outputs, 1, 1}, entry.up}};
        }
    }
}

void Adapters::spread(std::span<const float> scales, std::span<float> ranks) const {
    for (size_t index = 0; index < scales.size(); ++index)
        std::fill(ranks.begin() + (index == 0 ? 0 : ends_[index - 1]), ranks.begin() + ends_[index], scales[index]);
}

const Adapters::Stacked* Adapters::find(std::string_view name) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) return nullptr;
    found->second.used = true;
    return &found->second.stacked;
}

bool Adapters::holds(const GgufTensor& tensor) const {
    return std::ranges::any_of(entries_ | std::views::values, [&](const Entry& entry) {
        return &tensor == &entry.stacked.down || &tensor == &entry.stacked.up;
    });
}

void Adapters::refuse_ignored() const {
    for (const auto& [name, entry] : entries_)
        require(entry.used, "the adapter ", entry.path, " changes ", name, ", which is not supported for this model");
}

}  // namespace millrace::models
