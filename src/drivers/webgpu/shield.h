#pragma once

#include <atomic>

namespace millrace::webgpu {

/// wgpu-native aborts the process when Vulkan fails a submission or a wait, and WebGPU has no other way to do either.
/// While a shield lives, such a failure on its thread sets `failed` and is hidden from wgpu. With `failed` set, the
/// device is idle, submissions are dropped, and wgpu is told that all have finished, so it can free all that it holds.
class Shield {
public:
    /// Must come before wgpu's first instance, which is when it looks up Vulkan's functions.
    static void install();

    /// `failed` belongs to the device that is called meanwhile, and only shields set it.
    explicit Shield(std::atomic<bool>& failed);
    Shield(const Shield&) = delete;
    Shield& operator=(const Shield&) = delete;
    ~Shield();
};

}  // namespace millrace::webgpu
