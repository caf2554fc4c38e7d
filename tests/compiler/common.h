#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "check/cases.h"
#include "graph/ops.h"
#include "support/devices.h"
#include "support/faulty_device.h"

namespace millrace::test {

using check::Fixture;
using compiler::Executor;
using graph::Tensor;

constexpr graph::Binary add{graph::Binary::Kind::Add};

/// Runs the fixture from its first contents. Empty if it matches the reference.
inline std::string failure_of(Fixture& fixture, Executor& executor, double tolerance = check::tolerance::f32) {
    fixture.load();
    executor.run(fixture.graph);
    return check::judge(fixture, tolerance).failure;
}

/// Three stages that no fusion can join, with temporaries between them. Returns the result.
inline Tensor add_chain(Fixture& f, const Tensor& x) {
    const int half = x.columns / 2;
    const Tensor first = rms_norm(x, {}, 1e-5F, half);
    const Tensor second = rms_norm(first.reshape(x.rows * 2, half), {}, 0.5F, half / 2);
    return f.keep(graph::Norm{x.columns, 0.25F}, {second.reshape(x.rows, x.columns)});
}

/// Runs each stage's commands backwards, one at a time. Where barriers suffice that changes no result, and unlike the
/// validation layer it can tell interleaved views from overlapping ones.
inline void reverse_stages(std::vector<Command>& commands) {
    for (auto first = commands.begin(); first != commands.end();) {
        const auto last = std::find_if(first + 1, commands.end(), [](const Command& next) { return next.barrier; });
        std::reverse(first, last);
        for (; first != last; ++first) first->barrier = true;
    }
}

class VulkanTest : public testing::Test {
protected:
    void SetUp() override {
        if (have_backend("vulkan")) device = std::make_unique<FaultyDevice>(open_device("vulkan"));
    }

    std::unique_ptr<FaultyDevice> device;
};

}  // namespace millrace::test
