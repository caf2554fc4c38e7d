#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"
#include "device/module.h"
#include "drivers/kompute/library.h"
#include "drivers/vulkan/core/describe.h"
#include "drivers/vulkan/core/gpu_device.h"
#include "drivers/vulkan/core/recording.h"

namespace millrace::kompute {
namespace {

using vulkan::Context;
using Encoder = vulkan::Submission::Encoder;

/// Runs calls of Kompute, and throws their first failure as one of our errors.
void attempt(const char* doing, const std::function<void()>& calls) {
    hooks::failure() = VK_SUCCESS;
    try {
        calls();
    } catch (const std::runtime_error& error) {
        require(hooks::failure() != VK_SUCCESS, "Kompute could not ", doing, ": ", error.what());
    }
    vulkan::check(hooks::failure(), doing);
}

std::shared_ptr<vk::PhysicalDevice> physical_device_of(const Context& context) {
    return std::make_shared<vk::PhysicalDevice>(context.adapter.handle);
}

std::shared_ptr<vk::Device> device_of(const Context& context) { return std::make_shared<vk::Device>(context.device); }

std::shared_ptr<kp::Sequence> make_sequence(const Context& context) {
    std::shared_ptr<kp::Sequence> sequence;
    attempt("make a sequence", [&] {
        sequence =
            std::make_shared<kp::Sequence>(physical_device_of(context), device_of(context),
                                           std::make_shared<vk::Queue>(context.queue), context.adapter.queue_family);
    });
    return sequence;
}

/// Kompute's own operations copy only whole tensors, and put a barrier for each tensor before every dispatch.
class Operation final : public kp::OpBase {
public:
    explicit Operation(Encoder encode) : encode_(std::move(encode)) {}

    void record(const vk::CommandBuffer& commands) override { std::exchange(encode_, {})(commands); }
    void preEval(const vk::CommandBuffer& /*commands*/) override {}
    void postEval(const vk::CommandBuffer& /*commands*/) override {}

private:
    Encoder encode_;
};

class TensorBuffer final : public vulkan::GpuBuffer {
public:
    TensorBuffer(const Context& context, size_t bytes, std::shared_ptr<const void> ticket)
        : GpuBuffer(bytes), ticket_(std::move(ticket)) {
        attempt(cat("allocate ", bytes, " bytes").c_str(), [&] {
            tensor = std::make_shared<kp::Tensor>(
                physical_device_of(context), device_of(context), nullptr, std::max<size_t>(divide_up(bytes, 4), 1), 4,
                kp::Tensor::TensorDataTypes::eUnsignedInt, kp::Tensor::TensorTypes::eStorage);
        });
        handle_ = tensor->constructDescriptorBufferInfo().buffer;
    }

    std::shared_ptr<kp::Tensor> tensor;

private:
    std::shared_ptr<const void> ticket_;
};

/// An algorithm for each command. A sequence cannot be queued while it runs, so there are as many as were ever in
/// flight at once.
class KomputeRecording final : public vulkan::GpuRecording {
public:
    KomputeRecording(const Context& context, std::vector<Command> commands, bool timed)
        : GpuRecording(context, std::move(commands), timed) {
        for (const Command& command : commands_) algorithms_.push_back(make_algorithm(command));
        idle_sequence();
    }

    std::shared_ptr<kp::Sequence> idle_sequence() {
        const auto idle = std::ranges::find(sequences_, false, &kp::Sequence::isRunning);
        if (idle != sequences_.end()) return *idle;
        const std::shared_ptr<kp::Sequence> sequence = make_sequence(context_);
        attempt("record commands", [&] {
            sequence->record(std::make_shared<Operation>(
                [&](VkCommandBuffer target) { encode(target, [&](size_t index) { dispatch(target, index); }); }));
            sequence->end();
        });
        return sequences_.emplace_back(sequence);
    }

private:
    std::shared_ptr<kp::Algorithm> make_algorithm(const Command& command) const {
        std::vector<std::shared_ptr<kp::Tensor>> tensors;
        tensors.reserve(command.bindings.size());
        for (const Range& range : command.bindings) tensors.push_back(static_cast<TensorBuffer&>(*range.buffer).tensor);
        // Built in two steps, since only then does it clean up after a failure.
        auto algorithm = std::make_shared<kp::Algorithm>(device_of(context_));
        hooks::prepare_algorithm(command);
        attempt("bind a kernel", [&] {
            algorithm->rebuild(tensors, vulkan::pipeline_of(command).spirv, {command.groups_x, command.groups_y, 1});
        });
        return algorithm;
    }

    void dispatch(VkCommandBuffer target, size_t index) const {
        // Kompute takes no groups to mean a default number.
        if (commands_[index].groups_x == 0 || commands_[index].groups_y == 0) return;
        algorithms_[index]->recordBindCore(target);
        algorithms_[index]->recordDispatch(target);
    }

    std::vector<std::shared_ptr<kp::Algorithm>> algorithms_;
    std::vector<std::shared_ptr<kp::Sequence>> sequences_;
};

/// Up to three sequences, evaluated one after another without a wait.
class KomputeSubmission final : public vulkan::Submission {
public:
    explicit KomputeSubmission(const Context& context)
        : before_(make_sequence(context)), after_(make_sequence(context)) {}
    KomputeSubmission(const KomputeSubmission&) = delete;
    KomputeSubmission& operator=(const KomputeSubmission&) = delete;

    // The queue is idle by now. Only a wait frees a sequence's fence, and one for no time cannot hang.
    ~KomputeSubmission() override { await(0); }

    void transfer(const Encoder& encode) override {
        attempt("record transfers",
                [&] { (recorded_ ? after_ : before_)->record(std::make_shared<Operation>(encode)); });
    }

    void run(Recording& recording) override { recorded_ = static_cast<KomputeRecording&>(recording).idle_sequence(); }

    VkFence send() override {
        attempt("submit work", [&] {
            if (!recorded_) before_->begin();  // even an empty batch needs a fence
            if (before_->isRecording()) before_->evalAsync();
            if (recorded_) recorded_->evalAsync();
            if (after_->isRecording()) after_->evalAsync();
        });
        return hooks::last_fence();
    }

    void reset() override {
        await(UINT64_MAX);
        before_->clear();
        after_->clear();
        recorded_.reset();
    }

private:
    void await(uint64_t nanoseconds) {
        for (const auto& sequence : {before_, recorded_, after_}) {
            if (sequence) sequence->evalAwait(nanoseconds);
        }
    }

    std::shared_ptr<kp::Sequence> before_;
    std::shared_ptr<kp::Sequence> recorded_;
    std::shared_ptr<kp::Sequence> after_;
};

class KomputeDevice final : public vulkan::GpuDevice {
public:
    using GpuDevice::GpuDevice;

    std::shared_ptr<Recording> record(std::vector<Command> commands, bool timed) override {
        return std::make_shared<KomputeRecording>(context_, std::move(commands), timed);
    }

protected:
    // Each tensor is an allocation of its own, and Kompute heeds neither the budget nor the limit on their number.
    std::shared_ptr<vulkan::GpuBuffer> make_buffer(size_t bytes) override {
        constexpr long kept_for_staging = 16;
        const long most = context_.adapter.properties.core.limits.maxMemoryAllocationCount - kept_for_staging;
        require<OutOfMemory>(tickets_.use_count() <= most, info().name, " allows only ", most, " buffers");
        const size_t free = vulkan::describe(context_.adapter).free_memory;
        require<OutOfMemory>(bytes <= free, info().name, " cannot allocate ", bytes, " bytes: ", free, " are free");
        return std::make_shared<TensorBuffer>(context_, bytes, tickets_);
    }

    std::unique_ptr<vulkan::Submission> make_submission() override {
        return std::make_unique<KomputeSubmission>(context_);
    }

private:
    std::shared_ptr<const void> tickets_ = std::make_shared<int>();  ///< each live buffer holds a copy
};

class KomputeBackend final : public vulkan::GpuBackend<KomputeDevice> {
public:
    std::vector<DeviceInfo> devices() override {
        constexpr size_t largest_tensor = (size_t{1} << 32) - 256;  // it counts its bytes in 32 bits
        std::vector<DeviceInfo> devices = GpuBackend::devices();
        for (DeviceInfo& device : devices) {
            Capabilities& limits = device.capabilities;
            limits.max_buffer = std::min(limits.max_buffer, largest_tensor);
            limits.max_binding = std::min(limits.max_binding, largest_tensor);
        }
        return devices;
    }
};

}  // namespace
}  // namespace millrace::kompute

MILLRACE_DRIVER(millrace::kompute::KomputeBackend);
