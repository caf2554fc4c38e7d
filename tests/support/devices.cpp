#include "support/devices.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "base/os.h"
#include "drivers/drivers.h"
#include "drivers/mpi/mpi.h"

namespace millrace::test {
namespace {

std::mutex notices_mutex;
std::vector<std::string> notices;

void keep_notice(std::string_view line) {
    const std::scoped_lock lock(notices_mutex);
    notices.emplace_back(line);
}

class Validation final : public testing::EmptyTestEventListener {
    void OnTestStart(const testing::TestInfo& /*test*/) override { set_log_sink(keep_notice); }

    void OnTestEnd(const testing::TestInfo& /*test*/) override {
        for (const std::string& line : take_notices()) {
            if (line.starts_with("Vulkan validation")) {
                ADD_FAILURE() << line;
            } else {
                std::puts(line.c_str());
            }
        }
    }
};

bool start_validation() noexcept {
    setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation", 0);
    setenv("VK_LAYER_VALIDATE_SYNC", "1", 0);
    setenv("VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1", 0);
    // Otherwise a message that one test provokes on purpose could be muted in the next.
    setenv("VK_LAYER_ENABLE_MESSAGE_LIMIT", "0", 0);
    // wgpu 27 gives workgroup arrays a stride, which drivers ignore and the layer reports for each such kernel.
    setenv("VK_LAYER_MESSAGE_ID_FILTER", "VUID-StandaloneSpirv-None-10684", 0);
    testing::UnitTest::GetInstance()->listeners().Append(std::make_unique<Validation>().release());
    return true;
}

[[maybe_unused]] const bool validating = start_validation();

}  // namespace

// Never destroyed, since drivers and layers have torn themselves down by the time that statics are.
Registry& registry() {
    // Under mpirun, the other ranks lend their devices, and the tests of every back end cover those too.
    static const mpi::Session ranks;
    if (ranks.lend([] { return all_backends(); })) std::exit(0);
    static auto* const all = new Registry(all_backends());
    return *all;
}

std::vector<std::string> every_backend() { return registry().names(); }

std::vector<std::string> gpu_backends() {
    std::vector<std::string> names = every_backend();
    std::erase(names, "cpu");
    return names;
}

std::shared_ptr<Device> open_device(const std::string& backend, const Disabled& disabled) {
    // The validation layer would report every link of a chain as a hazard.
    Disabled unchained = disabled;
    unchained.chain = true;
    return registry().open(backend == "cpu" ? backend : backend + "0", unchained);
}

void report_missing(const std::string& reason) {
    if (os::environment("CI") == "true") FAIL() << reason;
    GTEST_SKIP() << reason;
}

bool have_backend(const std::string& backend) {
    const std::string absence = registry().status(backend).absence;
    if (!absence.empty()) report_missing(cat(backend, " is absent: ", absence));
    return absence.empty();
}

void DeviceTest::SetUp() {
    if (have_backend(GetParam())) device = open_device(GetParam());
}

std::vector<std::string> take_notices() {
    const std::scoped_lock lock(notices_mutex);
    return std::exchange(notices, {});
}

}  // namespace millrace::test
