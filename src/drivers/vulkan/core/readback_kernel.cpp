#include "drivers/vulkan/core/readback_kernel.h"

#include <array>

#include "base/numbers.h"
#include "lang/kernel.h"

namespace millrace::vulkan {

namespace {

constexpr int threads = 64;

}  // namespace

Source ReadbackKernel::source(const DeviceInfo& device) {
    const lang::Signature signature{
        .name = "read_back", .threads = threads, .binding_of = {0, 1}, .writable = {false, true}, .arguments = 1};
    return lang::print(device.dialect, device.capabilities, signature, [](lang::Kernel& k) {
        const lang::U32 word = k.group_id() * threads + k.thread();
        k.leave_if(word >= k.argument(0));
        k.operand(1, "target").store(word, k.operand(0, "source").load(word));
    });
}

ReadbackKernel::ReadbackKernel(const Context& context)
    : context_(context), descriptors_(descriptor_pool(context, most_trips, 2 * most_trips)) {}

void ReadbackKernel::carry(VkCommandBuffer commands, const VulkanPipeline& pipeline, const Range& source,
                           VkBuffer staging, size_t to) {
    const size_t skipped = source.offset % context_.info.capabilities.binding_alignment;
    const std::array<uint32_t, 3> arguments = {static_cast<uint32_t>(skipped / 4), 0,
                                               static_cast<uint32_t>(source.size / 4)};
    const std::array<VkDescriptorBufferInfo, 2> ranges = {
        {{handle_of(source), source.offset - skipped, skipped + source.size}, {staging, to, source.size}}};
    ++trips_;
    pipeline.bind(context_, commands, *descriptors_, ranges);
    vkCmdPushConstants(commands, *pipeline.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof arguments, arguments.data());
    vkCmdDispatch(commands, divide_up(arguments[2], threads), 1, 1);
}

void ReadbackKernel::reset() {
    if (std::exchange(trips_, 0) > 0)
        check(vkResetDescriptorPool(context_.device, *descriptors_, 0), "reset descriptors");
}

}  // namespace millrace::vulkan
