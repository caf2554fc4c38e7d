#include "compiler/footprint.h"

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"

namespace millrace::compiler {
namespace {

bool touches(const Footprint& area, int64_t begin, int64_t end) {
    const int64_t past_first_row = begin - (area.begin + area.width);
    const int64_t row = past_first_row < 0 ? 0 : past_first_row / area.stride + 1;
    return row < area.rows && area.begin + row * area.stride < end;
}

}  // namespace

size_t binding_limit(const DeviceInfo& device) {
    if (device.dialect == Dialect::Host) return device.capabilities.max_buffer;
    const size_t limit = std::min(device.capabilities.max_binding, device.capabilities.max_buffer);
    // Kernels index words with 32 bits, and some drivers turn the index into bytes in 32 bits too.
    return std::min<size_t>(limit, UINT32_MAX) / value_alignment(device) * value_alignment(device);
}

void require_bindable(const DeviceInfo& device, std::string_view what, size_t bytes) {
    require<OutOfMemory>(bytes <= binding_limit(device), what, " takes ", bytes, " bytes, but ", device.name,
                         " binds at most ", binding_limit(device), "; use a smaller context or batch");
}

size_t value_alignment(const DeviceInfo& device) {
    constexpr size_t cache_line = 128;
    return std::max(device.capabilities.binding_alignment, cache_line);
}

bool is_packed(const graph::Tensor& tensor) {
    const graph::Resident* resident = tensor.resident();
    return resident != nullptr && resident->packed;
}

size_t value_bytes(const graph::Graph::Value& value) {
    return round_up(bytes_of(value.type, int64_t{value.rows} * value.columns), 4);
}

Footprint within_value(const graph::Tensor& tensor) {
    const int64_t element = info(tensor.type).bytes;
    Footprint area{.value = tensor.value,
                   .begin = tensor.offset * element,
                   .width = tensor.columns * element,
                   .stride = tensor.stride * element,
                   .rows = tensor.rows};
    if (area.rows == 1 || area.stride <= area.width) {
        area.width = area.stride = area.end() - area.begin;
        area.rows = 1;
    }
    return area;
}

Footprint footprint(const graph::Tensor& tensor) {
    Footprint area = within_value(tensor);
    const graph::Resident* resident = tensor.resident();
    if (resident == nullptr || !resident->pieces.front().range.buffer) return area;
    const Range& range = resident->pieces.front().range;
    area.buffer = range.buffer.get();
    area.value = -1;
    area.begin += static_cast<int64_t>(range.offset);
    return area;
}

bool overlap(const Footprint& a, const Footprint& b) {
    if (a.buffer != b.buffer || a.value != b.value || a.end() <= b.begin || b.end() <= a.begin) return false;
    const Footprint& few = a.rows < b.rows ? a : b;
    const Footprint& many = a.rows < b.rows ? b : a;
    for (int64_t begin = few.begin; begin < few.end(); begin += few.stride) {
        if (touches(many, begin, begin + few.width)) return true;
    }
    return false;
}

bool overlap(const graph::Tensor& a, const graph::Tensor& b) {
    return a && b && !is_packed(a) && !is_packed(b) && overlap(footprint(a), footprint(b));
}

}  // namespace millrace::compiler
