#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/log.h"
#include "device/registry.h"
#include "ggml/session.h"

namespace millrace::ggml {

/// A device that ggml is told of. It is opened when first used, and serves one thread at a time.
class Offer {
public:
    Offer(Registry& registry, DeviceInfo device, size_t index);

    /// Calls `work` with the session, and says whether that went well. A failure is reported, and never thrown.
    template <class Work>
    bool attempt(const Work& work) noexcept try {
        const std::scoped_lock lock(mutex_);
        work(session());
        return true;
    } catch (const std::exception& error) {
        notice("error: ", error.what());
        return false;
    }

    /// What is left for new buffers now.
    size_t free_memory() const noexcept;

    const DeviceInfo info;
    const std::string name;
    const std::string description;

private:
    Session& session();

    Registry* registry_;
    std::mutex mutex_;
    std::optional<Session> session_;
};

/// The GPUs that MILLRACE_DEVICE names, or else each real one once. They last until the process ends.
std::vector<Offer*> make_offers();

}  // namespace millrace::ggml
