#pragma once

#include <array>

#include "drivers/opencl/stream.h"

namespace millrace::opencl {

/// Each command has a kernel object of its own, with its arguments set, so a replay is one call a dispatch.
class OpenClRecording final : public Recording {
public:
    OpenClRecording(const Context& context, std::vector<Command> commands, bool timed);

    void enqueue(Stream& stream);
    std::vector<double> seconds() override;

private:
    struct Dispatch {
        KernelHandle kernel;
        std::array<size_t, 2> grid;
        std::array<size_t, 2> group;
        EventHandle timing;
    };

    const Context& context_;
    std::vector<Command> commands_;
    std::vector<Dispatch> dispatches_;
    bool timed_;
};

}  // namespace millrace::opencl
