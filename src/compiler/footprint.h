#pragma once

#include <string_view>

#include "graph/graph.h"

/// Which bytes a view touches, and how many a device can bind.
namespace millrace::compiler {

/// Kernels load this many bytes at once, so values and bindings start and end at its multiples.
constexpr size_t vector_bytes = 16;

/// Larger allocations gain nothing, and fail sooner where memory is fragmented.
constexpr size_t preferred_buffer = size_t{1} << 30;

/// The largest buffer that can be bound whole.
size_t binding_limit(const DeviceInfo& device);

/// Throws OutOfMemory if `what` cannot be bound.
void require_bindable(const DeviceInfo& device, std::string_view what, size_t bytes);

/// Values that share a buffer start at its multiples, so that their bindings never overlap.
size_t value_alignment(const DeviceInfo& device);

inline bool is_host(const Device& device) { return device.info().dialect == Dialect::Host; }

bool is_packed(const graph::Tensor& tensor);

/// Of a plain value.
size_t value_bytes(const graph::Graph::Value& value);

/// `rows` runs of `width` bytes.
struct Footprint {
    /// The bytes are a buffer's, so that residents that share memory are seen to. Without one they are `value`'s.
    const Buffer* buffer = nullptr;
    int value = -1;
    int64_t begin = 0;
    int64_t width = 0;
    int64_t stride = 0;
    int64_t rows = 1;

    int64_t end() const { return begin + (rows - 1) * stride + width; }
    bool operator==(const Footprint&) const = default;
};

/// Of a plain view, from the start of its value.
Footprint within_value(const graph::Tensor& tensor);

/// Of a plain view, for comparing with those of other values.
Footprint footprint(const graph::Tensor& tensor);

/// Exact: views whose rows interleave do not overlap.
bool overlap(const Footprint& a, const Footprint& b);

/// Absent operands and packed weights overlap nothing.
bool overlap(const graph::Tensor& a, const graph::Tensor& b);

}  // namespace millrace::compiler
