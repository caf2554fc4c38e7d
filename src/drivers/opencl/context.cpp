#include "drivers/opencl/context.h"

#include <array>

#include "base/error.h"
#include "base/numbers.h"
#include "device/checks.h"

namespace millrace::opencl {
namespace {

/// Drivers put off an allocation until its first use, and may tell of its failure only through that command's event.
cl_int touch(cl_command_queue queue, cl_mem memory) {
    const cl_uint zero = 0;
    EventHandle filled;
    const cl_int status =
        cl().EnqueueFillBuffer(queue, memory, &zero, sizeof zero, 0, sizeof zero, 0, nullptr, std::out_ptr(filled));
    if (status != CL_SUCCESS) return status;
    cl_event event = filled.get();
    const cl_int waited = cl().WaitForEvents(1, &event);
    return waited == CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST ? status_of(filled) : waited;
}

}  // namespace

Context::Context(Adapter& owner, DeviceInfo description) : adapter(owner), info(std::move(description)) {
    const std::array<cl_context_properties, 3> properties{CL_CONTEXT_PLATFORM,
                                                          reinterpret_cast<cl_context_properties>(adapter.platform), 0};
    handle.reset(
        create("open the device", cl().CreateContext, properties.data(), 1, &adapter.device, nullptr, nullptr));
    queue.reset(create("make a queue", cl().CreateCommandQueue, handle.get(), adapter.device, 0));
    timed_queue.reset(
        create("make a queue", cl().CreateCommandQueue, handle.get(), adapter.device, CL_QUEUE_PROFILING_ENABLE));
}

OpenClBuffer::OpenClBuffer(const Context& context, size_t bytes) : adapter_(context.adapter), bytes_(bytes) {
    check_allocation(context.info, bytes);
    // Some drivers grant more than the card holds, and page.
    cl_int status = CL_MEM_OBJECT_ALLOCATION_FAILURE;
    if (adapter_.allocated + bytes <= context.info.total_memory) {
        const size_t padded = round_up(std::max<size_t>(bytes, 1), 16);
        memory_.reset(cl().CreateBuffer(context.handle.get(), CL_MEM_READ_WRITE, padded, nullptr, &status));
    }
    // A failure belongs here, not in the middle of a reply. This queue is idle as a rule.
    if (status == CL_SUCCESS) status = touch(context.timed_queue.get(), memory_.get());
    check(status == CL_OUT_OF_RESOURCES ? CL_MEM_OBJECT_ALLOCATION_FAILURE : status,
          cat("allocate ", bytes, " bytes on ", context.info.name));
    adapter_.allocated += bytes;
}

}  // namespace millrace::opencl
