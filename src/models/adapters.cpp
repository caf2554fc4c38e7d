#include "models/adapters.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/half.h"
#include "base/numbers.h"
#include "formats/adapter.h"
#include "formats/convert/reshape.h"
#include "quant/quantize.h"

namespace millrace::models {
namespace {

constexpr int64_t largest_rank = 8192;
/// Kernels read rows of a whole number of vectors fastest.
constexpr int64_t rank_grain = 8;

uint16_t checked_f16(float value, std::string_view path, std::string_view name) {
    const uint16_t half = to_f16(value);
    require(std::isfinite(from_f16(half)), "the adapter ", path, " has the weight ", value, " for ", name,
            "; it is damaged");
    return half;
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
            entry.up.resize(outputs * rank());
            const std::vector<float> down = formats::values_of(change.down);
            const std::vector<float> up = formats::values_of(change.up);
            for (const float value : down) checked_f16(value, entry.path, name);
            quant::quantize(type, down.data(), std::ssize(down), &entry.down[bytes_of(type, first * inputs)]);
            for (int64_t i = 0; i < std::ssize(up); ++i) {
                entry.up[i / change.rank() * rank() + first + i % change.rank()] =
                    checked_f16(up[i] * change.scale, entry.path, name);
            }
            entry.stacked = {
                {name + ".lora_a", type, {inputs, rank(), 1, 1}, entry.down},
                {name + ".lora_b", Type::F16, {rank(), outputs, 1, 1}, std::as_bytes(std::span(entry.up))}};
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

void Adapters::refuse_ignored() const {
    for (const auto& [name, entry] : entries_)
        require(entry.used, "the adapter ", entry.path, " changes ", name, ", which is not supported for this model");
}

}  // namespace millrace::models
