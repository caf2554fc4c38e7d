#include "compiler/memory.h"

#include "base/error.h"
#include "base/numbers.h"
#include "compiler/footprint.h"

namespace millrace::compiler {

size_t Arena::size_of(Device* device, size_t buffer) const {
    const auto found = buffers_.find(device);
    if (found == buffers_.end() || buffer >= found->second.size() || !found->second[buffer]) return 0;
    return found->second[buffer]->size();
}

bool Arena::holds(const ArenaSize& size) const {
    for (const auto& [device, sizes] : size.buffers) {
        for (size_t index = 0; index < sizes.size(); ++index) {
            if (size_of(device, index) < sizes[index]) return false;
        }
    }
    return true;
}

void Arena::grow(const ArenaSize& size) {
    for (const auto& [device, sizes] : size.buffers) {
        auto& buffers = buffers_[device];
        if (buffers.size() < sizes.size()) buffers.resize(sizes.size());
        for (size_t index = 0; index < sizes.size(); ++index) {
            if (size_of(device, index) >= sizes[index]) continue;
            if (buffers[index]) {
                // The old buffer must be gone before the new one takes its memory.
                device->synchronize();
                buffers[index].reset();
            }
            buffers[index] = device->allocate(sizes[index]);
        }
    }
}

void Arena::poison(const ArenaSize& size) {
    for (const auto& [device, sizes] : size.buffers) {
        for (size_t index = 0; index < sizes.size(); ++index) {
            if (sizes[index] == 0) continue;
            const std::vector<uint8_t> nan(sizes[index], 0xFF);
            device->write({buffers_.at(device)[index], 0, nan.size()}, nan.data());
        }
    }
}

Range Arena::locate(const Plan& plan, int value, int piece) const {
    const Home& home = plan.homes[value];
    const graph::Graph::Value& shape = plan.graph->values()[value];
    if (!home.slots.empty()) {
        const Slot& slot = home.slots[piece];
        const size_t size = shape.resident ? shape.resident->pieces[piece].range.size : value_bytes(shape);
        return {buffers_.at(home.device)[slot.buffer], slot.offset, size};
    }
    if (!shape.resident) return {};
    const Range& range = shape.resident->pieces[piece].range;
    require(range.buffer != nullptr, shape.resident->name, " has no memory yet");
    return range;
}

Range Arena::locate(const Plan& plan, const graph::Tensor& tensor, int piece) const {
    Range range = locate(plan, tensor.value, piece);
    if (is_packed(tensor)) return range;
    const Footprint area = within_value(tensor);
    range.offset += area.begin;
    range.size = round_up(area.end() - area.begin, 4);
    return range;
}

}  // namespace millrace::compiler
