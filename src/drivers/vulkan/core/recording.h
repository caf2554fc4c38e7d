#pragma once

#include <functional>

#include "drivers/vulkan/core/context.h"

namespace millrace::vulkan {

/// What the recordings of both drivers have in common: their commands, barriers, arguments and timestamps.
class GpuRecording : public Recording {
public:
    std::vector<double> seconds() override;

protected:
    GpuRecording(const Context& context, std::vector<Command> commands, bool timed);

    /// Fills a command buffer. `dispatch` binds and dispatches the command of that index.
    void encode(VkCommandBuffer target, const std::function<void(size_t)>& dispatch) const;

    const Context& context_;
    const std::vector<Command> commands_;

private:
    Owned<VkQueryPool, vkDestroyQueryPool> timestamps_;
};

}  // namespace millrace::vulkan
