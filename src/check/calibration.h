#pragma once

#include "device/device.h"

namespace millrace::check {

/// What timing a GPU shows and its driver does not tell.
struct Calibration {
    double flops = 0;
    int compute_units = 0;
    bool matrix_is_slower = false;  ///< than the plain path, as on Arc A-series cards, or where a driver emulates it
    bool dot_is_slower = false;
    bool half_sums_are_faster = false;
    bool chain_is_slower = false;

    std::string to_text() const;
    static std::optional<Calibration> from_text(const std::string& text);

    /// Compute units that the driver did tell are kept.
    Capabilities applied_to(Capabilities capabilities) const;
};

/// It takes a fraction of a second, and the time to compile a few kernels.
/// None while other programs keep the GPU busy, since the result would be wrong, and would be stored.
std::optional<Calibration> calibrate(Device& gpu);

}  // namespace millrace::check
