#include "device/checks.h"

#include "base/error.h"

namespace millrace {
namespace {

void check_binding(const DeviceInfo& device, const Source& source, const Range& binding) {
    const Capabilities& limits = device.capabilities;
    check_range(binding);
    require(binding.size > 0 && binding.size <= limits.max_binding, "kernel ", source.name, " binds ", binding.size,
            " bytes, but ", device.name, " allows 4 to ", limits.max_binding);
    require(limits.whole_bindings ? binding.offset == 0 : binding.offset % limits.binding_alignment == 0, "kernel ",
            source.name, " has a binding at offset ", binding.offset, ", which ", device.name, " does not allow");
}

void check_exclusive_writes(const Source& source, const std::vector<Range>& bindings) {
    for (size_t i = 0; i < bindings.size(); ++i) {
        for (size_t j = 0; j < i; ++j) {
            if (bindings[i].buffer != bindings[j].buffer) continue;
            require(source.writable[i] == source.writable[j], "kernel ", source.name,
                    " binds one buffer both read-only and writable, at ", j, " and ", i);
            require(!source.writable[i] || !overlap(bindings[i], bindings[j]), "kernel ", source.name,
                    " has writable bindings that overlap, at ", j, " and ", i);
        }
    }
}

}  // namespace

bool overlap(const Range& a, const Range& b) {
    return a.buffer == b.buffer && a.offset < b.offset + b.size && b.offset < a.offset + a.size;
}

void check_allocation(const DeviceInfo& device, size_t bytes) {
    require<OutOfMemory>(bytes <= device.capabilities.max_buffer, "a buffer of ", bytes, " bytes is more than ",
                         device.name, " allows (", device.capabilities.max_buffer, ")");
}

void check_range(const Range& range) {
    require(range.buffer != nullptr, "a range has no buffer");
    const size_t size = range.buffer->size();
    require(range.offset <= size && range.size <= size - range.offset && (range.offset | range.size) % 4 == 0,
            range.size, " bytes at ", range.offset, " are not whole words inside a buffer of ", size, " bytes");
}

void check_copy(const Range& source, const Range& target) {
    check_range(source);
    check_range(target);
    require(source.size == target.size, "cannot copy ", source.size, " bytes to a range of ", target.size);
    require(!overlap(source, target), "cannot copy between ranges that overlap");
}

void check_source(const DeviceInfo& device, const Source& source) {
    const Capabilities& limits = device.capabilities;
    require(source.threads > 0 && source.threads <= limits.max_threads, "kernel ", source.name, " has ", source.threads,
            " threads, but ", device.name, " allows ", limits.max_threads);
    require(source.writable.size() <= static_cast<size_t>(limits.max_bindings), "kernel ", source.name, " has ",
            source.writable.size(), " bindings, but ", device.name, " allows ", limits.max_bindings);
    require(source.arguments >= 1 && source.arguments <= Source::most_arguments, "kernel ", source.name, " has ",
            source.arguments, " arguments, not 1 to ", Source::most_arguments);
}

void check_dispatch(const DeviceInfo& device, const Source& source, const Command& command) {
    const Capabilities& limits = device.capabilities;
    require(command.bindings.size() == source.writable.size() &&
                command.arguments.size() == static_cast<size_t>(source.arguments),
            "kernel ", source.name, " takes ", source.writable.size(), " bindings and ", source.arguments,
            " arguments, not ", command.bindings.size(), " and ", command.arguments.size());
    require(command.groups_x <= limits.max_groups && command.groups_y <= limits.max_groups, "kernel ", source.name,
            " has ", command.groups_x, " x ", command.groups_y, " workgroups, but ", device.name, " allows ",
            limits.max_groups, " along an axis");
    for (const Range& binding : command.bindings) check_binding(device, source, binding);
    if (limits.exclusive_writes) check_exclusive_writes(source, command.bindings);
}

}  // namespace millrace
