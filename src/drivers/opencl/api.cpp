#include "drivers/opencl/api.h"

#include "base/error.h"

namespace millrace::opencl {
namespace {

// Not in the standard: how NVIDIA's driver reports a kernel that faulted.
constexpr cl_int nvidia_fault = -9999;

}  // namespace

const Api& cl() {
    static const Api api;
    return api;
}

void check(cl_int status, std::string_view action) {
    switch (status) {
        case CL_SUCCESS: return;
        case CL_MEM_OBJECT_ALLOCATION_FAILURE:
        case CL_OUT_OF_HOST_MEMORY: fail<OutOfMemory>("OpenCL could not ", action, ": out of memory");
        // The standard has no status for a lost device. These are what drivers answer after a fault or a reset.
        case CL_DEVICE_NOT_AVAILABLE:
        case CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST:
        case CL_INVALID_COMMAND_QUEUE:
        case CL_OUT_OF_RESOURCES:
        case nvidia_fault: fail<DeviceLost>("OpenCL could not ", action, ": the device failed (status ", status, ')');
        default: fail("OpenCL could not ", action, " (status ", status, ')');
    }
}

}  // namespace millrace::opencl
