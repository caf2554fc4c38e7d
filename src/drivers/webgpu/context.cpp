#include "drivers/webgpu/context.h"

#include <cctype>
#include <cstring>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"
#include "device/checks.h"
#include "drivers/webgpu/adapter.h"
#include "drivers/webgpu/shield.h"

namespace millrace::webgpu {
namespace {

struct Failure {
    WGPUErrorType type;
    std::string message;

    // wgpu-native calls both of these validation errors as a rule, and only their text tells them apart.
    bool out_of_memory() const {
        return type == WGPUErrorType_OutOfMemory || message.contains("Not enough memory left");
    }
    bool device_lost() const { return message.contains("device is lost"); }
};

// wgpu reports an error inside the call that caused it. Error scopes would not do: all threads share one stack.
thread_local std::optional<Failure> failure;

std::string one_line(std::string_view message) {
    std::string line;
    for (const char letter : message) {
        if (std::isspace(static_cast<unsigned char>(letter)) == 0) {
            line += letter;
        } else if (!line.empty() && line.back() != ' ') {
            line += ' ';
        }
    }
    return line;
}

void on_error(const WGPUDevice* /*device*/, WGPUErrorType type, WGPUStringView message, void* /*first*/,
              void* /*second*/) {
    if (!failure) failure = {type, one_line(text_of(message))};
}

void on_loss(const WGPUDevice* /*device*/, WGPUDeviceLostReason /*reason*/, WGPUStringView /*message*/, void* lost,
             void* /*second*/) {
    *static_cast<std::atomic<bool>*>(lost) = true;
}

void on_device(WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView message, void* result,
               void* /*second*/) {
    if (status == WGPURequestDeviceStatus_Success) {
        static_cast<DeviceHandle*>(result)->reset(device);
    } else {
        on_error(nullptr, WGPUErrorType_Unknown, message, nullptr, nullptr);
    }
}

WGPULimits required_limits(const Capabilities& capabilities) {
    WGPULimits limits;
    std::memset(&limits, 0xFF, sizeof limits);  // "undefined" in every field, which asks for the default
    limits.nextInChain = nullptr;
    limits.maxComputeInvocationsPerWorkgroup = limits.maxComputeWorkgroupSizeX = capabilities.max_threads;
    limits.maxComputeWorkgroupStorageSize = capabilities.shared_bytes;
    limits.maxComputeWorkgroupsPerDimension = capabilities.max_groups;
    limits.maxStorageBuffersPerShaderStage = capabilities.max_bindings;
    limits.maxStorageBufferBindingSize = capabilities.max_binding;
    limits.maxBufferSize = capabilities.max_buffer;
    limits.minStorageBufferOffsetAlignment = capabilities.binding_alignment;
    return limits;
}

/// Whether a device is to be all that the standard promises, and no more.
bool is_baseline(const Capabilities& capabilities) {
    const Capabilities defaults;
    return capabilities.subgroup == 0 && capabilities.max_threads <= defaults.max_threads &&
           capabilities.max_buffer <= defaults.max_buffer;
}

}  // namespace

Context::Context(WGPUAdapter adapter, DeviceInfo info)
    : info_(std::move(info)),
      timestamps_(!is_baseline(info_.capabilities) &&
                  wgpuAdapterHasFeature(adapter, native(WGPUNativeFeature_TimestampQueryInsidePasses)) != 0) {
    std::vector<WGPUFeatureName> features;
    if (timestamps_) features = {WGPUFeatureName_TimestampQuery, native(WGPUNativeFeature_TimestampQueryInsidePasses)};
    if (info_.capabilities.subgroup > 0) features.push_back(native(WGPUNativeFeature_Subgroup));
    const WGPULimits limits = required_limits(info_.capabilities);
    const WGPUDeviceDescriptor descriptor{
        .requiredFeatureCount = features.size(),
        .requiredFeatures = features.data(),
        .requiredLimits = &limits,
        .deviceLostCallbackInfo = {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = on_loss, .userdata1 = &lost_},
        .uncapturedErrorCallbackInfo = {.callback = on_error}};
    // wgpu answers before the call returns.
    wgpuAdapterRequestDevice(adapter, &descriptor,
                             {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = on_device, .userdata1 = &device_});
    check(cat("open ", info_.name));
    require(device_ != nullptr, "WebGPU gave no answer when asked for ", info_.name);
    queue_.reset(wgpuDeviceGetQueue(device()));
}

Context::~Context() {
    const Shield shield(queue_failed_);  // releasing a device waits for it
    queue_.reset();
    device_.reset();
    failure.reset();
}

void Context::check(std::string_view action) const {
    const std::optional<Failure> first = std::exchange(failure, std::nullopt);
    // wgpu gives up on a device that runs out of memory, unless it was making a buffer for us.
    const bool full = first && first->out_of_memory();
    if (full || (first && first->device_lost())) lost_ = true;
    require<DeviceLost>(!lost_ && !queue_failed_, "WebGPU could not ", action, ": ", full ? "out of memory, and " : "",
                        "the device was lost");
    if (first) fail("WebGPU could not ", action, ": ", first->message);
}

void Context::check_stream(std::string_view action) const {
    try {
        check(action);
    } catch (const Error& error) {
        lost_ = true;
        throw DeviceLost(error.what());
    }
}

Event Context::submit(EncoderHandle encoder) const {
    check_stream("submit work");  // a finish that fails leaks its commands, and they keep the device's memory
    // wgpu aborts the process if the commands are invalid, or if it has given up on the device. This reports both.
    const CommandsHandle commands(wgpuCommandEncoderFinish(encoder.get(), nullptr));
    check_stream("encode its commands");
    const Shield shield(queue_failed_);
    WGPUCommandBuffer list = commands.get();
    const Event index = wgpuQueueSubmitForIndex(queue(), 1, &list);
    check_stream("submit work");
    return index;
}

void Context::poll(const Event* event) const {
    const Shield shield(queue_failed_);
    wgpuDevicePoll(device(), static_cast<WGPUBool>(event != nullptr), event);
}

void Context::drain() const {
    const Shield shield(queue_failed_);
    wgpuDevicePoll(device(), 1, nullptr);
}

BufferHandle Context::make_buffer(size_t bytes, WGPUBufferUsage usage) const {
    const WGPUBufferDescriptor descriptor{.usage = usage, .size = round_up(std::max<size_t>(bytes, 1), 16)};
    BufferHandle buffer(wgpuDeviceCreateBuffer(device(), &descriptor));
    const std::string action = cat("allocate ", bytes, " bytes on ", info_.name);
    if (failure && failure->out_of_memory()) {
        failure.reset();
        fail<OutOfMemory>("WebGPU could not ", action, ": out of memory");
    }
    check(action);
    return buffer;
}

WebGpuBuffer::WebGpuBuffer(const Context& context, size_t bytes) : bytes_(bytes) {
    check_allocation(context.info(), bytes);
    handle_ = context.make_buffer(bytes, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst);
}

}  // namespace millrace::webgpu
