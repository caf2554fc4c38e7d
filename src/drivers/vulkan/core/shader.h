#pragma once

#include "drivers/vulkan/core/context.h"

/// Both functions use the cache on disk, and are safe from any thread.
namespace millrace::vulkan {

std::vector<uint32_t> compile_spirv(const Context& context, const Source& source);

/// `info` has the module of `source` and a layout; this adds what its subgroups need. The caller owns the result.
VkPipeline create_pipeline(const Context& context, const Source& source, VkComputePipelineCreateInfo info);

}  // namespace millrace::vulkan
