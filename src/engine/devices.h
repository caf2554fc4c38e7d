#pragma once

#include <memory>
#include <vector>

#include "compiler/streaming/break_even.h"
#include "engine/device_pool.h"

namespace millrace::engine {

/// The devices that one model may use.
class Devices {
public:
    /// Opens the CPU, and those that `options` names or else the best.
    explicit Devices(const Options& options);

    /// For Options::pool, to load another model beside this one.
    const std::shared_ptr<DevicePool>& pool() const { return pool_; }

    /// Those that share the layers, in order.
    const std::vector<Device*>& chosen() const { return chosen_; }
    Device& cpu() const { return *open_.front(); }
    /// Null if none of the chosen is one.
    Device* first_gpu() const;
    /// The CPU or one of the chosen; null if there is no such.
    Device* named(std::string_view name) const;

    /// Also chooses the other GPUs of the first one's kind. False if there are none.
    bool add_peers();

    /// The bytes that the model may take, as they were when the device was chosen.
    size_t budget(const Device& device) const { return budgets_.at(&device); }
    /// For compiler::Options::stream_rows.
    compiler::BreakEven stream_rows(Device& gpu) const;

    /// The most bytes that were allocated at once on a GPU.
    size_t peak_allocated(const Device& gpu) const { return pool_->peak_allocated(gpu); }
    /// By how much a GPU's free memory has fallen since it was opened, by its driver's account. That includes the
    /// driver's own needs, and whatever other programs took meanwhile.
    size_t memory_taken(const Device& gpu) const;

private:
    Device& open(const std::string& name);
    void choose(const std::string& name);

    std::shared_ptr<DevicePool> pool_;
    std::vector<std::shared_ptr<Device>> open_;
    std::vector<Device*> chosen_;
    std::map<const Device*, size_t> budgets_;
};

}  // namespace millrace::engine
