// The functions of webgpu.h that the core uses, on the browser's WebGPU. Emscripten's own follow an older header.
// As the core expects, making a buffer or a pipeline reports its error before it returns.
#include <emscripten/em_js.h>
#include <emscripten/val.h>

#include <algorithm>
#include <functional>
#include <list>
#include <vector>

#include "base/web/events.h"
#include "drivers/webgpu/core/api.h"

using emscripten::val;
using millrace::webgpu::text_of;
using millrace::webgpu::view_of;

// clang-format off
/// An object that gets the promise's `value` or `error`, and `settled`.
EM_JS(emscripten::EM_VAL, js_watch, (emscripten::EM_VAL promise), {
    const outcome = {};
    const settle = (key) => (value) => {
        Object.assign(outcome, {[key]: value, settled: true});
        Module.signalEvent();
    };
    Emval.toValue(promise).then(settle("value"), settle("error"));
    return BigInt(Emval.toHandle(outcome));
});
/// The list that the device's uncaptured errors are added to.
EM_JS(emscripten::EM_VAL, js_errors_of, (emscripten::EM_VAL device), {
    const errors = [];
    Emval.toValue(device).addEventListener("uncapturederror", (event) => errors.push(event.error));
    return BigInt(Emval.toHandle(errors));
});
EM_JS_DEPS(webgpu, "$Emval");
// clang-format on

namespace {

struct Object {
    val js;
};

val watch(const val& promise) { return val::take_ownership(js_watch(promise.as_handle())); }

val outcome_of(const val& promise) {
    val outcome = watch(promise);
    while (!outcome["settled"].as<bool>()) millrace::os::await_event();
    return outcome;
}

/// Its callback runs in wgpuInstanceProcessEvents.
struct Pending {
    val outcome;
    WGPUDevice device;  ///< with whose release it is dropped
    std::function<void(const val& outcome)> callback;
};
std::list<Pending> pending;

WGPUFuture later(WGPUDevice device, const val& promise, std::function<void(const val&)> callback) {
    pending.push_back({watch(promise), device, std::move(callback)});
    return {};
}

bool failed(const val& outcome) { return !outcome["error"].isUndefined(); }
std::string message_of(const val& error) { return error["message"].as<std::string>(); }

/// Sizes would otherwise become BigInts.
val number(uint64_t value) { return val(static_cast<double>(value)); }

val object(std::initializer_list<std::pair<const char*, val>> properties) {
    val made = val::object();
    for (const auto& [name, value] : properties) made.set(name, value);
    return made;
}

template <class Item, class Convert>
val list(const Item* first, size_t count, const Convert& convert) {
    val made = val::array();
    for (size_t i = 0; i < count; ++i) made.call<void>("push", convert(first[i]));
    return made;
}

val bytes_at(const void* data, size_t size) {
    return val(emscripten::typed_memory_view(size, static_cast<const uint8_t*>(data)));
}

/// The limits that the core reads or asks for.
template <class Limits, class Visit>
void each_limit(Limits& limits, const Visit& visit) {
    visit("maxComputeInvocationsPerWorkgroup", limits.maxComputeInvocationsPerWorkgroup);
    visit("maxComputeWorkgroupSizeX", limits.maxComputeWorkgroupSizeX);
    visit("maxComputeWorkgroupStorageSize", limits.maxComputeWorkgroupStorageSize);
    visit("maxComputeWorkgroupsPerDimension", limits.maxComputeWorkgroupsPerDimension);
    visit("maxStorageBuffersPerShaderStage", limits.maxStorageBuffersPerShaderStage);
    visit("maxStorageBufferBindingSize", limits.maxStorageBufferBindingSize);
    visit("maxBufferSize", limits.maxBufferSize);
    visit("minStorageBufferOffsetAlignment", limits.minStorageBufferOffsetAlignment);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name): the standard's names
#define MILLRACE_PLAIN_OBJECT(Name)      \
    struct WGPU##Name##Impl : Object {}; \
    void wgpu##Name##Release(WGPU##Name released) { delete released; }

MILLRACE_PLAIN_OBJECT(BindGroup)
MILLRACE_PLAIN_OBJECT(BindGroupLayout)
MILLRACE_PLAIN_OBJECT(CommandBuffer)
MILLRACE_PLAIN_OBJECT(CommandEncoder)
MILLRACE_PLAIN_OBJECT(ComputePassEncoder)
MILLRACE_PLAIN_OBJECT(ComputePipeline)
MILLRACE_PLAIN_OBJECT(Instance)
MILLRACE_PLAIN_OBJECT(PipelineLayout)
MILLRACE_PLAIN_OBJECT(QuerySet)
MILLRACE_PLAIN_OBJECT(ShaderModule)

struct WGPUAdapterImpl : Object {
    val options;
    std::string name;
    bool used = false;  ///< an adapter gives one device, so another needs a new adapter
};

struct WGPUDeviceImpl : Object {
    WGPUUncapturedErrorCallbackInfo on_error;
    WGPUDeviceLostCallbackInfo on_loss;
    val errors = val::take_ownership(js_errors_of(js.as_handle()));
    val loss = watch(js["lost"]);
    std::vector<val> released;  ///< buffers, which commands that are not yet submitted may use
    int encoders = 0;

    void report(WGPUErrorType type, const std::string& message) {
        WGPUDevice self = this;
        on_error.callback(&self, type, view_of(message), on_error.userdata1, on_error.userdata2);
    }

    void report_news() {
        while (errors["length"].as<int>() > 0) report(WGPUErrorType_Validation, message_of(errors.call<val>("shift")));
        if (!loss["settled"].as<bool>()) return;
        WGPUDevice self = this;
        on_loss.callback(&self, WGPUDeviceLostReason_Unknown, {}, on_loss.userdata1, on_loss.userdata2);
    }

    /// The garbage collector knows nothing of a GPU's memory, and would free it too late.
    void destroy_released() {
        if (encoders > 0) return;
        for (const val& buffer : std::exchange(released, {})) buffer.call<void>("destroy");
    }
};

struct WGPUBufferImpl : Object {
    WGPUDevice device;
    std::vector<uint8_t> mapped;
};

struct WGPUQueueImpl : Object {
    WGPUDevice device;
};

namespace {
std::list<WGPUDeviceImpl> devices;
}  // namespace

WGPUInstance wgpuCreateInstance(const WGPUInstanceDescriptor* /*descriptor*/) {
    const val gpu = val::global("navigator")["gpu"];
    return gpu.isUndefined() ? nullptr : new WGPUInstanceImpl{{gpu}};
}

void wgpuInstanceProcessEvents(WGPUInstance /*instance*/) {
    const auto is_settled = [](const Pending& one) { return one.outcome["settled"].as<bool>(); };
    if (std::ranges::none_of(pending, is_settled)) millrace::os::take_turns();
    for (auto ready = pending.begin(); (ready = std::ranges::find_if(pending, is_settled)) != pending.end();) {
        const Pending taken = std::move(*ready);
        pending.erase(ready);
        taken.callback(taken.outcome);
    }
    for (WGPUDeviceImpl& device : devices) device.report_news();
}

WGPUFuture wgpuInstanceRequestAdapter(WGPUInstance instance, const WGPURequestAdapterOptions* options,
                                      WGPURequestAdapterCallbackInfo then) {
    const bool is_fast = options->powerPreference == WGPUPowerPreference_HighPerformance;
    const val wanted = object({{"powerPreference", val(is_fast ? "high-performance" : "low-power")}});
    return later(nullptr, instance->js.call<val>("requestAdapter", wanted), [=](const val& outcome) {
        const bool found = outcome["value"].as<bool>();
        then.callback(found ? WGPURequestAdapterStatus_Success : WGPURequestAdapterStatus_Unavailable,
                      found ? new WGPUAdapterImpl{{outcome["value"]}, wanted} : nullptr, {}, then.userdata1,
                      then.userdata2);
    });
}

void wgpuAdapterRelease(WGPUAdapter adapter) { delete adapter; }

WGPUStatus wgpuAdapterGetInfo(WGPUAdapter adapter, WGPUAdapterInfo* info) {
    const val about = adapter->js["info"];
    adapter->name = about["vendor"].as<std::string>() + ' ' + about["architecture"].as<std::string>();
    info->device = view_of(adapter->name);
    info->description = view_of("in a browser");
    info->adapterType = about["isFallbackAdapter"].as<bool>() ? WGPUAdapterType_CPU : WGPUAdapterType_Unknown;
    return WGPUStatus_Success;
}

void wgpuAdapterInfoFreeMembers(WGPUAdapterInfo /*info*/) {}

WGPUStatus wgpuAdapterGetLimits(WGPUAdapter adapter, WGPULimits* limits) {
    each_limit(*limits, [&]<class Limit>(const char* name, Limit& limit) {
        limit = static_cast<Limit>(adapter->js["limits"][name].as<double>());
    });
    return WGPUStatus_Success;
}

WGPUFuture wgpuAdapterRequestDevice(WGPUAdapter adapter, const WGPUDeviceDescriptor* descriptor,
                                    WGPURequestDeviceCallbackInfo then) {
    if (std::exchange(adapter->used, true)) {
        const val fresh = outcome_of(val::global("navigator")["gpu"].call<val>("requestAdapter", adapter->options));
        if (fresh["value"].as<bool>()) adapter->js = fresh["value"];
    }
    val limits = val::object();
    each_limit(*descriptor->requiredLimits, [&](const char* name, uint64_t limit) { limits.set(name, number(limit)); });
    const auto opened = [then, wanted = *descriptor](const val& outcome) {
        if (failed(outcome)) {
            return then.callback(WGPURequestDeviceStatus_Error, nullptr, view_of(message_of(outcome["error"])),
                                 then.userdata1, then.userdata2);
        }
        devices.push_back({{outcome["value"]}, wanted.uncapturedErrorCallbackInfo, wanted.deviceLostCallbackInfo});
        then.callback(WGPURequestDeviceStatus_Success, &devices.back(), {}, then.userdata1, then.userdata2);
    };
    return later(nullptr, adapter->js.call<val>("requestDevice", object({{"requiredLimits", limits}})), opened);
}

void wgpuDeviceRelease(WGPUDevice device) {
    device->js.call<void>("destroy");
    pending.remove_if([&](const Pending& one) { return one.device == device; });
    devices.remove_if([&](const WGPUDeviceImpl& other) { return &other == device; });
}

WGPUQueue wgpuDeviceGetQueue(WGPUDevice device) { return new WGPUQueueImpl{{device->js["queue"]}, device}; }

void wgpuQueueRelease(WGPUQueue queue) { delete queue; }

WGPUBuffer wgpuDeviceCreateBuffer(WGPUDevice device, const WGPUBufferDescriptor* descriptor) {
    device->js.call<void>("pushErrorScope", val("out-of-memory"));
    const val buffer = device->js.call<val>(
        "createBuffer", object({{"size", number(descriptor->size)}, {"usage", number(descriptor->usage)}}));
    const val error = outcome_of(device->js.call<val>("popErrorScope"))["value"];
    if (error.as<bool>()) device->report(WGPUErrorType_OutOfMemory, message_of(error));
    return new WGPUBufferImpl{{buffer}, device};
}

WGPUBindGroupLayout wgpuDeviceCreateBindGroupLayout(WGPUDevice device,
                                                    const WGPUBindGroupLayoutDescriptor* descriptor) {
    const val entries = list(descriptor->entries, descriptor->entryCount, [](const WGPUBindGroupLayoutEntry& entry) {
        const char* type = entry.buffer.type == WGPUBufferBindingType_Uniform   ? "uniform"
                           : entry.buffer.type == WGPUBufferBindingType_Storage ? "storage"
                                                                                : "read-only-storage";
        const val buffer = object({{"type", val(type)}, {"minBindingSize", number(entry.buffer.minBindingSize)}});
        return object(
            {{"binding", number(entry.binding)}, {"visibility", number(entry.visibility)}, {"buffer", buffer}});
    });
    return new WGPUBindGroupLayoutImpl{{device->js.call<val>("createBindGroupLayout", object({{"entries", entries}}))}};
}

WGPUBindGroup wgpuDeviceCreateBindGroup(WGPUDevice device, const WGPUBindGroupDescriptor* descriptor) {
    const val entries = list(descriptor->entries, descriptor->entryCount, [](const WGPUBindGroupEntry& entry) {
        const val range =
            object({{"buffer", entry.buffer->js}, {"offset", number(entry.offset)}, {"size", number(entry.size)}});
        return object({{"binding", number(entry.binding)}, {"resource", range}});
    });
    return new WGPUBindGroupImpl{
        {device->js.call<val>("createBindGroup", object({{"layout", descriptor->layout->js}, {"entries", entries}}))}};
}

WGPUPipelineLayout wgpuDeviceCreatePipelineLayout(WGPUDevice device, const WGPUPipelineLayoutDescriptor* descriptor) {
    const val groups = list(descriptor->bindGroupLayouts, descriptor->bindGroupLayoutCount,
                            [](WGPUBindGroupLayout layout) { return layout->js; });
    return new WGPUPipelineLayoutImpl{
        {device->js.call<val>("createPipelineLayout", object({{"bindGroupLayouts", groups}}))}};
}

WGPUShaderModule wgpuDeviceCreateShaderModule(WGPUDevice device, const WGPUShaderModuleDescriptor* descriptor) {
    const std::string code(text_of(reinterpret_cast<const WGPUShaderSourceWGSL*>(descriptor->nextInChain)->code));
    device->js.call<void>("pushErrorScope", val("validation"));
    const val shader = device->js.call<val>("createShaderModule", object({{"code", val(code)}}));
    const val error = outcome_of(device->js.call<val>("popErrorScope"))["value"];
    if (error.as<bool>()) device->report(WGPUErrorType_Validation, message_of(error));
    return new WGPUShaderModuleImpl{{shader}};
}

WGPUComputePipeline wgpuDeviceCreateComputePipeline(WGPUDevice device,
                                                    const WGPUComputePipelineDescriptor* descriptor) {
    const val stage = object({{"module", descriptor->compute.module->js}});
    const val outcome = outcome_of(device->js.call<val>(
        "createComputePipelineAsync", object({{"layout", descriptor->layout->js}, {"compute", stage}})));
    if (failed(outcome)) device->report(WGPUErrorType_Validation, message_of(outcome["error"]));
    return new WGPUComputePipelineImpl{{outcome["value"]}};
}

/// Timestamps are an optional feature, which is never asked for.
WGPUQuerySet wgpuDeviceCreateQuerySet(WGPUDevice /*device*/, const WGPUQuerySetDescriptor* /*descriptor*/) {
    return nullptr;
}

void wgpuCommandEncoderResolveQuerySet(WGPUCommandEncoder /*encoder*/, WGPUQuerySet /*set*/, uint32_t /*first*/,
                                       uint32_t /*count*/, WGPUBuffer /*target*/, uint64_t /*offset*/) {}

WGPUCommandEncoder wgpuDeviceCreateCommandEncoder(WGPUDevice device, const WGPUCommandEncoderDescriptor* /*unused*/) {
    ++device->encoders;
    return new WGPUCommandEncoderImpl{{device->js.call<val>("createCommandEncoder")}};
}

void wgpuCommandEncoderCopyBufferToBuffer(WGPUCommandEncoder encoder, WGPUBuffer source, uint64_t from,
                                          WGPUBuffer target, uint64_t to, uint64_t size) {
    encoder->js.call<void>("copyBufferToBuffer", source->js, number(from), target->js, number(to), number(size));
}

WGPUComputePassEncoder wgpuCommandEncoderBeginComputePass(WGPUCommandEncoder encoder,
                                                          const WGPUComputePassDescriptor* /*unused*/) {
    return new WGPUComputePassEncoderImpl{{encoder->js.call<val>("beginComputePass")}};
}

WGPUCommandBuffer wgpuCommandEncoderFinish(WGPUCommandEncoder encoder, const WGPUCommandBufferDescriptor* /*unused*/) {
    return new WGPUCommandBufferImpl{{encoder->js.call<val>("finish")}};
}

void wgpuComputePassEncoderSetPipeline(WGPUComputePassEncoder pass, WGPUComputePipeline pipeline) {
    pass->js.call<void>("setPipeline", pipeline->js);
}

void wgpuComputePassEncoderSetBindGroup(WGPUComputePassEncoder pass, uint32_t index, WGPUBindGroup group,
                                        size_t /*offset_count*/, const uint32_t* /*offsets*/) {
    pass->js.call<void>("setBindGroup", index, group->js);
}

void wgpuComputePassEncoderDispatchWorkgroups(WGPUComputePassEncoder pass, uint32_t x, uint32_t y, uint32_t z) {
    pass->js.call<void>("dispatchWorkgroups", x, y, z);
}

void wgpuComputePassEncoderEnd(WGPUComputePassEncoder pass) { pass->js.call<void>("end"); }

void wgpuQueueSubmit(WGPUQueue queue, size_t count, const WGPUCommandBuffer* commands) {
    queue->js.call<void>("submit", list(commands, count, [](WGPUCommandBuffer one) { return one->js; }));
    queue->device->encoders -= static_cast<int>(count);
    queue->device->destroy_released();
}

void wgpuQueueWriteBuffer(WGPUQueue queue, WGPUBuffer buffer, uint64_t offset, const void* data, size_t size) {
    queue->js.call<void>("writeBuffer", buffer->js, number(offset), bytes_at(data, size));
}

WGPUFuture wgpuQueueOnSubmittedWorkDone(WGPUQueue queue, WGPUQueueWorkDoneCallbackInfo then) {
    return later(queue->device, queue->js.call<val>("onSubmittedWorkDone"), [then](const val& outcome) {
        then.callback(failed(outcome) ? WGPUQueueWorkDoneStatus_Error : WGPUQueueWorkDoneStatus_Success, then.userdata1,
                      then.userdata2);
    });
}

uint64_t wgpuBufferGetSize(WGPUBuffer buffer) { return static_cast<uint64_t>(buffer->js["size"].as<double>()); }

WGPUFuture wgpuBufferMapAsync(WGPUBuffer buffer, WGPUMapMode mode, size_t offset, size_t size,
                              WGPUBufferMapCallbackInfo then) {
    return later(buffer->device, buffer->js.call<val>("mapAsync", number(mode), number(offset), number(size)),
                 [then](const val& outcome) {
                     then.callback(failed(outcome) ? WGPUMapAsyncStatus_Error : WGPUMapAsyncStatus_Success, {},
                                   then.userdata1, then.userdata2);
                 });
}

const void* wgpuBufferGetConstMappedRange(WGPUBuffer buffer, size_t offset, size_t size) {
    buffer->mapped.resize(size);
    const val range = buffer->js.call<val>("getMappedRange", number(offset), number(size));
    bytes_at(buffer->mapped.data(), size).call<void>("set", val::global("Uint8Array").new_(range));
    return buffer->mapped.data();
}

void wgpuBufferUnmap(WGPUBuffer buffer) { buffer->js.call<void>("unmap"); }

void wgpuBufferRelease(WGPUBuffer buffer) {
    buffer->device->released.push_back(buffer->js);
    buffer->device->destroy_released();
    delete buffer;
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
