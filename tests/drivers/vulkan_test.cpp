// The drivers over Vulkan, when the API itself fails. This program stands in for some of the loader's functions.

#include <dlfcn.h>

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/os.h"
#include "drivers/vulkan/core/api.h"
#include "mixer.h"
#include "support/devices.h"

namespace {

std::atomic<bool> memory_is_full = false;
std::atomic<bool> descriptors_are_spent = false;
std::atomic<bool> device_is_lost = false;
std::atomic<int> queue_submissions = 0;

}  // namespace

#define REAL(name) reinterpret_cast<PFN_##name>(dlsym(RTLD_NEXT, #name))

extern "C" [[gnu::visibility("default")]] VkResult vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info,
                                                                    const VkAllocationCallbacks* callbacks,
                                                                    VkDeviceMemory* memory) {
    return memory_is_full ? VK_ERROR_OUT_OF_DEVICE_MEMORY : REAL(vkAllocateMemory)(device, info, callbacks, memory);
}

extern "C" [[gnu::visibility("default")]] VkResult vkCreateDescriptorPool(VkDevice device,
                                                                          const VkDescriptorPoolCreateInfo* info,
                                                                          const VkAllocationCallbacks* callbacks,
                                                                          VkDescriptorPool* pool) {
    if (descriptors_are_spent) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    return REAL(vkCreateDescriptorPool)(device, info, callbacks, pool);
}

extern "C" [[gnu::visibility("default")]] VkResult vkQueueSubmit(VkQueue queue, uint32_t count,
                                                                 const VkSubmitInfo* submissions, VkFence fence) {
    ++queue_submissions;
    return device_is_lost ? VK_ERROR_DEVICE_LOST : REAL(vkQueueSubmit)(queue, count, submissions, fence);
}

namespace millrace::test {
namespace {

class OverVulkan : public DeviceTest {
protected:
    void TearDown() override { memory_is_full = descriptors_are_spent = device_is_lost = false; }
};

TEST_P(OverVulkan, WithMemoryFullAllocationsFailAndLargeTransfersStillWork) {
    const Words words = random_words(3 << 20, 1);
    const Range buffer{device->allocate(words.size() * 4), 0, words.size() * 4};
    memory_is_full = true;
    EXPECT_THROW(device->allocate(buffer.size), OutOfMemory);
    EXPECT_THROW(open_device(GetParam()), OutOfMemory);
    device->write(buffer, words.data());
    EXPECT_TRUE(download(*device, buffer) == words);
    memory_is_full = false;
    expect_it_works(*device);
}

TEST_P(OverVulkan, ARecordingThatFailsHarmsNothing) {
    descriptors_are_spent = true;
    EXPECT_THROW(expect_it_works(*device), OutOfMemory);
    descriptors_are_spent = false;
    expect_it_works(*device);
}

TEST_P(OverVulkan, ALostDeviceStaysLostAndCanBeOpenedAgain) {
    expect_it_works(*device);
    device_is_lost = true;
    EXPECT_THROW(expect_it_works(*device), DeviceLost);
    device_is_lost = false;
    EXPECT_THROW(expect_it_works(*device), DeviceLost);
    device = open_device(GetParam());
    expect_it_works(*device);
}

TEST_P(OverVulkan, AStepIsOneSubmissionOrOneForEachSequence) {
    const Range input = upload(*device, {0});
    const Range output = upload(*device, {0});
    const auto recording = device->record({Mixer(*device).command(input, output, {.count = 1})}, false);
    device->synchronize();
    queue_submissions = 0;
    uint32_t word = 1;
    device->write(input, &word);
    device->submit(recording);
    device->read(output, &word);
    device->synchronize();
    EXPECT_EQ(queue_submissions, GetParam() == "vulkan" ? 1 : 3);
}

// Software drivers compute the right answer without barriers, so only the validation layer can show that ours are
// needed and are there. This shows that it is watching.
TEST_P(OverVulkan, ARemovedBarrierIsReported) {
    const auto layers = vulkan::enumerate<VkLayerProperties>(vkEnumerateInstanceLayerProperties);
    const auto asked_for = [](const auto& layer) { return os::environment("VK_INSTANCE_LAYERS") == layer.layerName; };
    if (std::ranges::none_of(layers, asked_for)) return report_missing("the validation layer is off or not installed");
    const Mixer mixer(*device);
    const Range middle = upload(*device, Words(Mix::threads));
    std::vector commands{mixer.command(upload(*device, Words(Mix::threads)), middle, {}),
                         mixer.command(middle, upload(*device, Words(Mix::threads)), {})};
    device->record(commands, false);
    EXPECT_TRUE(take_notices().empty());
    commands[1].barrier = false;
    device->record(commands, false);
    const std::vector<std::string> notices = take_notices();
    ASSERT_FALSE(notices.empty());
    EXPECT_TRUE(notices[0].starts_with("Vulkan validation") && notices[0].contains("READ_AFTER_WRITE")) << notices[0];
}

INSTANTIATE_TEST_SUITE_P(, OverVulkan, testing::Values("vulkan", "kompute"), backend_name);

}  // namespace
}  // namespace millrace::test
