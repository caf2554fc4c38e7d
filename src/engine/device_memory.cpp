#include "engine/device_memory.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::engine {

size_t Scattered::bytes() const {
    size_t total = 0;
    for (const auto& [device, range] : parts) total += range.size;
    return total;
}

void Scattered::copy_to(const Scattered& target) const {
    for (size_t i = 0; i < parts.size(); i++) parts[i].first->copy(parts[i].second, target.parts[i].second);
}

HostCopy::HostCopy(const Scattered& source) : bytes_(source.bytes()) {
    std::byte* next = bytes_.data();
    for (const auto& [device, range] : source.parts) {
        device->read(range, next);
        next += range.size;
        if (!std::ranges::contains(arrivals_, device, &std::pair<Device*, Event>::first))
            arrivals_.emplace_back(device, 0);
    }
    for (auto& [device, event] : arrivals_) event = device->signal();
}

HostCopy::~HostCopy() {
    try {
        wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost device writes nothing more
    }
}

void HostCopy::wait() {
    for (const auto& [device, event] : std::exchange(arrivals_, {})) device->wait(event);
}

void HostCopy::copy_to(const Scattered& target) {
    wait();
    const std::byte* next = bytes_.data();
    for (const auto& [device, range] : target.parts) {
        device->write(range, next);
        next += range.size;
    }
}

}  // namespace millrace::engine
