#include "compiler/binding.h"

#include <algorithm>

#include "base/numbers.h"
#include "compiler/footprint.h"
#include "device/checks.h"

namespace millrace::compiler {
namespace {

Range hull(const Range& a, const Range& b) {
    const size_t begin = std::min(a.offset, b.offset);
    return {a.buffer, begin, std::max(a.offset + a.size, b.offset + b.size) - begin};
}

Range aligned(const Range& range, const Capabilities& capabilities) {
    const size_t buffer_size = range.buffer->size();
    if (capabilities.whole_bindings) return {range.buffer, 0, buffer_size};
    const size_t begin = range.offset / capabilities.binding_alignment * capabilities.binding_alignment;
    return {range.buffer, begin, std::min(round_up(range.offset + range.size, vector_bytes), buffer_size) - begin};
}

struct Binding {
    Range range;
    bool writable;
    int value;  ///< of its first operand
};

/// Starts with a binding for each operand, but for those that work in place.
class Bindings {
public:
    Bindings(const gpu::Launch& launch, std::span<const Range> operands, const Capabilities& capabilities) {
        for (size_t index = 0; index < operands.size(); ++index) {
            const gpu::Operand& operand = launch.operands[index];
            list.push_back({aligned(operands[index], capabilities), operand.written(), operand.tensor.value});
            binding_of.push_back(static_cast<int>(list.size()) - 1);
            // Kernels promise their compiler that no byte which they write is reached through two bindings.
            for (size_t earlier = 0; earlier < index; ++earlier) {
                const gpu::Operand& other = launch.operands[earlier];
                if (!(operand.written() || other.written()) || !overlap(operand.tensor, other.tensor)) continue;
                const auto [first, second] = std::minmax({binding_of[earlier], binding_of[index]});
                if (first != second) merge(first, second);
            }
        }
    }

    void make_written_buffers_writable() {
        for (Binding& binding : list) {
            binding.writable = std::ranges::any_of(list, [&](const Binding& other) {
                return other.writable && other.range.buffer == binding.range.buffer;
            });
        }
    }

    /// Merges the first two bindings of one buffer that `should` accepts, and says whether there were any.
    template <class Predicate>
    bool merge_if(const Predicate& should) {
        for (int second = 1; second < std::ssize(list); ++second) {
            for (int first = 0; first < second; ++first) {
                if (list[first].range.buffer != list[second].range.buffer) continue;
                if (!should(list[first], list[second])) continue;
                merge(first, second);
                return true;
            }
        }
        return false;
    }

    std::vector<Binding> list;
    std::vector<int> binding_of;

private:
    void merge(int first, int second) {
        list[first].range = hull(list[first].range, list[second].range);
        list[first].writable |= list[second].writable;
        list.erase(list.begin() + second);
        for (int& binding : binding_of) binding = binding == second ? first : binding - (binding > second ? 1 : 0);
    }
};

void merge_bindings(Bindings& bindings, const Capabilities& capabilities) {
    const auto clash = [&](const Binding& a, const Binding& b) {
        return capabilities.exclusive_writes && a.writable && millrace::overlap(a.range, b.range);
    };
    const auto fit = [&](const Binding& a, const Binding& b) {
        return hull(a.range, b.range).size <= capabilities.max_binding;
    };
    const auto one_value = [&](const Binding& a, const Binding& b) { return a.value == b.value && fit(a, b); };
    const auto alike = [&](const Binding& a, const Binding& b) { return a.writable == b.writable && fit(a, b); };

    if (capabilities.exclusive_writes) bindings.make_written_buffers_writable();
    for (bool merged = true; merged;) {
        merged = bindings.merge_if(clash) ||
                 (std::ssize(bindings.list) > capabilities.max_bindings &&
                  (bindings.merge_if(one_value) || bindings.merge_if(alike) || bindings.merge_if(fit)));
    }
}

void fold(Dispatch& dispatch, uint32_t first_group, uint32_t groups, const Capabilities& capabilities) {
    Command& command = dispatch.command;
    dispatch.signature.folded = true;
    command.groups_y = static_cast<uint32_t>(divide_up<uint64_t>(groups, capabilities.max_groups));
    command.groups_x = static_cast<uint32_t>(divide_up<uint64_t>(groups, command.groups_y));
    command.arguments.insert(command.arguments.end(), {first_group, command.groups_x, first_group + groups});
}

}  // namespace

Dispatch bind_launch(const gpu::Launch& launch, std::span<const Range> operands, const Capabilities& capabilities,
                     uint32_t first_group, uint32_t groups) {
    Bindings bindings(launch, operands, capabilities);
    merge_bindings(bindings, capabilities);

    Dispatch dispatch{.signature = {.name = launch.name,
                                    .threads = launch.threads,
                                    .binding_of = bindings.binding_of,
                                    .arguments = static_cast<int>(launch.arguments.size()),
                                    .precise = launch.precise}};
    Command& command = dispatch.command;
    for (const Binding& binding : bindings.list) {
        command.bindings.push_back(binding.range);
        dispatch.signature.writable.push_back(binding.writable);
    }
    for (size_t index = 0; index < operands.size(); ++index) {
        dispatch.signature.settled.push_back(launch.operands[index].settled);
        const size_t start = command.bindings[bindings.binding_of[index]].offset;
        command.arguments.push_back(static_cast<uint32_t>((operands[index].offset - start) / 4));
    }
    command.arguments.insert(command.arguments.end(), launch.arguments.begin(), launch.arguments.end());
    command.groups_x = groups;
    if (groups > capabilities.max_groups || groups < launch.groups) fold(dispatch, first_group, groups, capabilities);
    return dispatch;
}

}  // namespace millrace::compiler
