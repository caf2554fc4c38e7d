#pragma once

#include <gtest/gtest.h>

#include "device/registry.h"

/// Real devices for tests. In a program that uses any of this, Vulkan runs under the validation layer with its
/// synchronisation checks, and a message from it fails the test. Set VK_INSTANCE_LAYERS to nothing to go without.
namespace millrace::test {

Registry& registry();

std::vector<std::string> every_backend();
std::vector<std::string> gpu_backends();

/// Opens the back end's first device afresh.
std::shared_ptr<Device> open_device(const std::string& backend, const Disabled& disabled = {});

/// Marks the running test as skipped or, when CI=true, as failed. The caller then returns.
void report_missing(const std::string& reason);

/// If not, it has called `report_missing`.
bool have_backend(const std::string& backend);

/// A fixture over back ends: INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(every_backend()), backend_name).
class DeviceTest : public testing::TestWithParam<std::string> {
protected:
    void SetUp() override;

    std::shared_ptr<Device> device;
};

inline std::string backend_name(const testing::TestParamInfo<std::string>& info) { return info.param; }

/// The notices since the test began, or since the last call. Validation messages that it takes fail nothing.
/// Use it in place of `set_log_sink`.
std::vector<std::string> take_notices();

}  // namespace millrace::test
