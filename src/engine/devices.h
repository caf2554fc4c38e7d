#pragma once

#include <memory>
#include <vector>

#include "device/registry.h"
#include "engine/options.h"

namespace millrace::engine {

/// The open devices of one loaded model.
class Devices {
public:
    /// Opens the CPU, and those that `options` names or else the best.
    explicit Devices(const Options& options);

    /// Those that share the layers, in order.
    const std::vector<Device*>& chosen() const { return chosen_; }
    /// The CPU, with fresh figures of its memory.
    DeviceInfo host() { return registry_.find("cpu"); }
    Device& cpu() const { return *open_.front(); }
    /// Null if none of the chosen is one.
    Device* first_gpu() const;

    /// Also chooses the other GPUs of the first one's kind. False if there are none.
    bool add_peers();

    /// The most bytes that were allocated at once on a GPU.
    size_t peak_allocated(const Device& gpu) const;
    /// By how much a GPU's free memory has fallen since it was opened, by its driver's account. That includes the
    /// driver's own needs, and whatever other programs took meanwhile.
    size_t memory_taken(const Device& gpu);

private:
    void choose(const std::string& name);

    Registry registry_;
    Disabled disabled_;
    bool checks_;
    std::vector<std::shared_ptr<Device>> open_;
    std::vector<Device*> chosen_;
};

inline bool is_cpu(const Device& device) { return device.info().dialect == Dialect::Host; }

}  // namespace millrace::engine
