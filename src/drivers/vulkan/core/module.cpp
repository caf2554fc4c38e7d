#include "drivers/vulkan/core/module.h"

#include <cstring>
#include <spirv/unified1/spirv.hpp>

#include "base/error.h"
#include "drivers/vulkan/core/describe.h"

namespace millrace::vulkan {
namespace {

using Words = std::vector<uint32_t>;

constexpr int header_words = 5;

Words words_of(std::string_view bytes) {
    Words words(bytes.size() / 4);
    std::memcpy(words.data(), bytes.data(), words.size() * 4);
    return words;
}

/// Whether its instructions end where it does. Drivers take that on trust, and read on past the end.
bool is_whole(const Words& module) {
    size_t at = header_words;
    while (at < module.size() && module[at] >> spv::WordCountShift > 0) at += module[at] >> spv::WordCountShift;
    return at == module.size() && module.front() == spv::MagicNumber;
}

/// The first instruction that is, or is not, an `op`.
Words::iterator find(Words& module, spv::Op op, bool is = true) {
    auto at = module.begin() + header_words;
    while (((*at & spv::OpCodeMask) == op) != is) at += *at >> spv::WordCountShift;
    return at;
}

void insert(Words& module, Words::iterator place, spv::Op op, Words operands) {
    operands.insert(operands.begin(), static_cast<uint32_t>(operands.size() + 1) << spv::WordCountShift | op);
    module.insert(place, operands.begin(), operands.end());
}

void add_mode(Words& module, const ExecutionMode& mode) {
    const auto entry_point = find(module, spv::OpEntryPoint);
    Words operands{entry_point[2], mode.number};
    if (mode.bits != 0) operands.push_back(mode.bits);
    insert(module, entry_point + (*entry_point >> spv::WordCountShift), spv::OpExecutionMode, operands);
    const auto after_capabilities = find(module, spv::OpCapability, false);
    if (mode.extension.empty()) return insert(module, after_capabilities, spv::OpCapability, {mode.capability});
    insert(module, after_capabilities, spv::OpExtension, words_of(cat(mode.extension, std::string(4, '\0'))));
}

}  // namespace

Words module_of(const Context& context, const Source& source) {
    Words module = words_of(source.text);
    require(source.text.size() % 4 == 0 && is_whole(module), "kernel ", source.name, " is not a SPIR-V module");
    const Adapter& adapter = context.adapter;
    for (const ExecutionMode& mode : execution_modes(adapter.properties, adapter.features, source.uses_subgroups))
        add_mode(module, mode);
    return module;
}

}  // namespace millrace::vulkan
