// Kernels that lavapipe cannot run. For all others, the validation layer runs spirv-val.

#include <gtest/gtest.h>
#include <spirv-tools/libspirv.h>

#include <atomic>
#include <cstring>

#include "check/check.h"
#include "support/devices.h"

namespace millrace::test {
namespace {

/// What spirv-val has against a module.
std::string faults_of(const std::string& bytes) {
    std::vector<uint32_t> words(bytes.size() / 4);
    std::memcpy(words.data(), bytes.data(), bytes.size());
    spv_context context = spvContextCreate(SPV_ENV_VULKAN_1_2);
    spv_diagnostic diagnostic = nullptr;
    const bool is_valid = spvValidateBinary(context, words.data(), words.size(), &diagnostic) == SPV_SUCCESS;
    std::string faults = is_valid ? "" : diagnostic->error;
    spvDiagnosticDestroy(diagnostic);
    spvContextDestroy(context);
    return faults;
}

/// Validates the kernels of a card that no software driver resembles, and runs none.
class Validator final : public Device {
public:
    explicit Validator(const Capabilities& capabilities)
        : info_{.name = "validator", .dialect = Dialect::SpirV, .capabilities = capabilities} {}

    const DeviceInfo& info() const override { return info_; }

    std::shared_ptr<Pipeline> compile(const Source& source) override {
        EXPECT_EQ(faults_of(source.text), "") << source.name;
        if (source.text.contains("SPV_KHR_cooperative_matrix")) ++with_matrices;
        return std::make_shared<Pipeline>();
    }

    std::shared_ptr<Buffer> allocate(size_t bytes) override { return std::make_shared<Nothing>(bytes); }
    std::shared_ptr<Recording> record(std::vector<Command> /*commands*/, bool /*timed*/) override {
        return std::make_shared<Nothing>(0);
    }
    void write(const Range& /*target*/, const void* /*source*/) override {}
    void read(const Range& /*source*/, void* /*target*/) override {}
    void copy(const Range& /*source*/, const Range& /*target*/) override {}
    void submit(const std::shared_ptr<Recording>& /*recording*/) override {}
    std::shared_ptr<Buffer> alarm() override { return allocate(16); }
    Event signal() override { return 0; }
    void wait(Event /*event*/) override {}
    bool finished(Event /*event*/) override { return true; }

    std::atomic<int> with_matrices = 0;

private:
    struct Nothing final : Buffer, Recording {
        explicit Nothing(size_t size) : bytes(size) {}
        size_t size() const override { return bytes; }
        std::vector<double> seconds() override { return {}; }

        size_t bytes;
    };

    DeviceInfo info_;
};

TEST(SpirV, EveryKernelOfACardWithFragmentsIsValid) {
    Validator card({.max_threads = 1024,
                    .shared_bytes = 48 << 10,
                    .compute_units = 40,
                    .subgroup = 32,
                    .f16 = true,
                    .dot = true,
                    .chains = true,
                    .matrix_units = {{fragment_shape}, {{16, 16, 16}}},
                    .matrix = MatrixShape{16, 16, 16},
                    .fragments = FragmentLayout{},
                    .half_sums = true});
    check::check_operators(card, {.all_schedules = true}, [](const check::Outcome& /*outcome*/) {});
    EXPECT_GT(card.with_matrices, 20);
}

}  // namespace
}  // namespace millrace::test
