#include "drivers/opencl/context.h"

#include <array>

#include "base/error.h"
#include "base/numbers.h"
#include "device/checks.h"

namespace millrace::opencl {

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
    // Drivers put off the allocation until the first use. Its failure belongs here, not in the middle of a reply.
    if (status == CL_SUCCESS) {
        const cl_uint zero = 0;
        status = cl().EnqueueFillBuffer(context.queue.get(), memory_.get(), &zero, sizeof zero, 0, sizeof zero, 0,
                                        nullptr, nullptr);
    }
    check(status == CL_OUT_OF_RESOURCES ? CL_MEM_OBJECT_ALLOCATION_FAILURE : status,
          cat("allocate ", bytes, " bytes on ", context.info.name));
    adapter_.allocated += bytes;
}

}  // namespace millrace::opencl
