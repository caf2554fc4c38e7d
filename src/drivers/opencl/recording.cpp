#include "drivers/opencl/recording.h"

#include "base/error.h"
#include "device/checks.h"
#include "drivers/opencl/pipeline.h"

namespace millrace::opencl {
namespace {

void set_arguments(cl_kernel kernel, const Command& command) {
    cl_uint index = 0;
    for (const Range& binding : command.bindings) {
        cl_mem memory = OpenClBuffer::of(binding);
        check(cl().SetKernelArg(kernel, index++, sizeof(cl_mem), static_cast<void*>(&memory)), "bind a buffer");
    }
    for (const uint32_t argument : command.arguments) {
        check(cl().SetKernelArg(kernel, index++, sizeof argument, &argument), "set a kernel's argument");
    }
}

/// What is enqueued on `later` from now on waits for all that is on `earlier`.
cl_int order(cl_command_queue earlier, cl_command_queue later) {
    EventHandle marker;
    check(cl().EnqueueMarkerWithWaitList(earlier, 0, nullptr, std::out_ptr(marker)), "mark its queue");
    check(cl().Flush(earlier), "start its queue");
    cl_event event = marker.get();
    return cl().EnqueueBarrierWithWaitList(later, 1, &event, nullptr);
}

}  // namespace

OpenClRecording::OpenClRecording(const Context& context, std::vector<Command> commands, bool timed)
    : context_(context), commands_(std::move(commands)), timed_(timed) {
    for (const Command& command : commands_) {
        const auto& pipeline = static_cast<const OpenClPipeline&>(*command.pipeline);
        check_dispatch(context.info, pipeline.source(), command);
        const size_t threads = pipeline.source().threads;
        dispatches_.push_back({pipeline.make_kernel(), {command.groups_x * threads, command.groups_y}, {threads, 1}});
        set_arguments(dispatches_.back().kernel.get(), command);
    }
}

void OpenClRecording::enqueue(Stream& stream) {
    cl_command_queue queue = timed_ ? context_.timed_queue.get() : context_.queue.get();
    if (timed_) stream.guarded("order its queues", [&] { return order(context_.queue.get(), queue); });
    for (Dispatch& dispatch : dispatches_) {
        if (dispatch.grid[0] == 0 || dispatch.grid[1] == 0) continue;  // an error before OpenCL 2.1
        stream.enqueue("launch a kernel", [&](cl_event* watched) {
            cl_event timing = nullptr;
            const cl_int status =
                cl().EnqueueNDRangeKernel(queue, dispatch.kernel.get(), 2, nullptr, dispatch.grid.data(),
                                          dispatch.group.data(), 0, nullptr, timed_ ? &timing : watched);
            dispatch.timing.reset(timing);
            if (timing != nullptr && watched != nullptr && cl().RetainEvent(timing) == CL_SUCCESS) *watched = timing;
            return status;
        });
    }
    if (timed_) stream.guarded("order its queues", [&] { return order(queue, context_.queue.get()); });
    stream.guarded("start its queue", [&] { return cl().Flush(context_.queue.get()); });
}

std::vector<double> OpenClRecording::seconds() {
    require(timed_, "this recording is not timed");
    std::vector<double> result;
    for (const Dispatch& dispatch : dispatches_) {
        const auto nanoseconds = [&](cl_profiling_info moment) {
            return dispatch.timing ? query<cl_ulong>(cl().GetEventProfilingInfo, dispatch.timing.get(), moment) : 0;
        };
        const cl_ulong taken = nanoseconds(CL_PROFILING_COMMAND_END) - nanoseconds(CL_PROFILING_COMMAND_START);
        result.push_back(static_cast<double>(taken) * 1e-9);
    }
    return result;
}

}  // namespace millrace::opencl
