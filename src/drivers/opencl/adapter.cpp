#include "drivers/opencl/adapter.h"

#include <CL/cl_ext.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/host.h"
#include "base/log.h"

namespace millrace::opencl {
namespace {

// Kernels count bytes in 32 bits.
constexpr size_t largest_buffer = (size_t{1} << 32) - 4096;
// A kernel that needs many registers may be allowed fewer threads than the device's limit, which is known only once
// it is compiled. This many fit on every desktop GPU.
constexpr size_t safe_threads = 256;
// A compiler may take some workgroup memory for itself, as NVIDIA's does.
constexpr cl_ulong reserved_shared_bytes = 128;
constexpr cl_ulong most_shared_bytes = 64 << 10;
// Every GPU of Intel's has this size.
constexpr int intel_subgroup = 16;

template <class Value>
Value property(const Adapter& adapter, cl_device_info name) {
    return query<Value>(cl().GetDeviceInfo, adapter.device, name);
}

std::string text_property(const Adapter& adapter, cl_device_info name) {
    return query_text(cl().GetDeviceInfo, adapter.device, name);
}

bool has_extension(const Adapter& adapter, std::string_view name) {
    return cat(' ', text_property(adapter, CL_DEVICE_EXTENSIONS), ' ').contains(cat(' ', name, ' '));
}

/// A custom device need meet no minimum. The embedded profile may have 1 KiB of workgroup memory, and no infinity or
/// NaN, which is how the engine learns of an overflow.
bool is_usable(const Adapter& adapter) try {
    return (property<cl_device_type>(adapter, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CUSTOM) == 0 &&
           text_property(adapter, CL_DEVICE_VERSION) >= "OpenCL 1.2" &&
           property<cl_ulong>(adapter, CL_DEVICE_LOCAL_MEM_SIZE) >=
               Capabilities().shared_bytes + reserved_shared_bytes &&
           (property<cl_device_fp_config>(adapter, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_INF_NAN) != 0 &&
           property<cl_bool>(adapter, CL_DEVICE_AVAILABLE) == CL_TRUE &&
           property<cl_bool>(adapter, CL_DEVICE_COMPILER_AVAILABLE) == CL_TRUE &&
           property<cl_bool>(adapter, CL_DEVICE_ENDIAN_LITTLE) == CL_TRUE;
} catch (const Error& error) {
    notice("an OpenCL device is left out: ", error.what());
    return false;
}

DeviceKind kind_of(const Adapter& adapter) {
    if ((property<cl_device_type>(adapter, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) == 0) return DeviceKind::Software;
    const bool unified = property<cl_bool>(adapter, CL_DEVICE_HOST_UNIFIED_MEMORY) == CL_TRUE;
    return unified ? DeviceKind::Integrated : DeviceKind::Discrete;
}

/// 90 for sm_90, or 0 unless the driver is NVIDIA's own: others drive the same cards but take no inline PTX.
cl_uint ptx_architecture(const Adapter& adapter) {
    if (!query_text(cl().GetPlatformInfo, adapter.platform, CL_PLATFORM_VENDOR).starts_with("NVIDIA") ||
        !has_extension(adapter, "cl_nv_device_attribute_query")) {
        return 0;
    }
    return property<cl_uint>(adapter, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV) * 10 +
           property<cl_uint>(adapter, CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV);
}

size_t thread_limit(const Adapter& adapter) {
    std::vector<size_t> axes(property<cl_uint>(adapter, CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS));
    check(cl().GetDeviceInfo(adapter.device, CL_DEVICE_MAX_WORK_ITEM_SIZES, axes.size() * sizeof(size_t), axes.data(),
                             nullptr),
          "answer a query");
    return std::min(axes.at(0), property<size_t>(adapter, CL_DEVICE_MAX_WORK_GROUP_SIZE));
}

/// Kernels that use Khronos's extensions are compiled as OpenCL C 3.0, which declares their functions.
bool has_khronos_extension(const Adapter& adapter, std::string_view name) {
    return text_property(adapter, CL_DEVICE_VERSION) >= "OpenCL 3.0" && has_extension(adapter, name);
}

/// Kernels need its size to be known: Intel lets them ask for one, and AMD's are wavefronts.
int khronos_subgroup(const Adapter& adapter) {
    if (!has_khronos_extension(adapter, "cl_khr_subgroup_shuffle")) return 0;
    if (has_extension(adapter, "cl_intel_required_subgroup_size")) return intel_subgroup;
    if (!has_extension(adapter, "cl_amd_device_attribute_query")) return 0;
    return static_cast<int>(property<cl_uint>(adapter, CL_DEVICE_WAVEFRONT_WIDTH_AMD));
}

Capabilities capabilities_of(const Adapter& adapter, cl_uint ptx) {
    Capabilities result;
    // NVIDIA's compiler fits the registers to the workgroup size that a kernel requires.
    result.max_threads = ptx != 0 ? thread_limit(adapter) : std::min(thread_limit(adapter), safe_threads);
    result.shared_bytes =
        std::min(property<cl_ulong>(adapter, CL_DEVICE_LOCAL_MEM_SIZE) - reserved_shared_bytes, most_shared_bytes);
    result.max_bindings = 32;  // with 32 arguments, well inside the 1,024 bytes of parameters that OpenCL promises
    result.binding_alignment = 16;
    result.max_buffer = std::min<size_t>(property<cl_ulong>(adapter, CL_DEVICE_MAX_MEM_ALLOC_SIZE), largest_buffer);
    result.max_buffer -= result.max_buffer % 256;
    result.max_binding = result.max_buffer;
    result.whole_bindings = true;
    result.compute_units = property<cl_uint>(adapter, CL_DEVICE_MAX_COMPUTE_UNITS);
    result.subgroup = ptx != 0 ? 32 : khronos_subgroup(adapter);
    result.dot = ptx != 0 ? ptx >= 61 : has_khronos_extension(adapter, "cl_khr_integer_dot_product");
    result.f16 = ptx >= 80;
    if (ptx >= 80) result.matrix_units = {{fragment_shape}, {fragment_shape, MatrixUnit::Types::F16IntoF16}};
    return result;
}

/// Only AMD's driver says what is free. Elsewhere a tenth is left to the driver, the desktop and other programs.
size_t free_memory(const Adapter& adapter, size_t total) {
    std::array<size_t, 2> kibibytes{};  // in all, and in the largest block
    if (has_extension(adapter, "cl_amd_device_attribute_query") &&
        cl().GetDeviceInfo(adapter.device, CL_DEVICE_GLOBAL_FREE_MEMORY_AMD, sizeof kibibytes, kibibytes.data(),
                           nullptr) == CL_SUCCESS) {
        return std::min(total, kibibytes[0] << 10);
    }
    const size_t usable = total / 10 * 9;
    const size_t left = usable - std::min(usable, adapter.allocated.load());
    // Such a GPU calls most of the host's memory its own, whoever is using it.
    return kind_of(adapter) == DeviceKind::Integrated ? std::min(left, os::memory_status().available) : left;
}

/// A platform whose card is absent answers with an error.
std::vector<cl_device_id> devices_of(cl_platform_id platform) {
    cl_uint count = 0;
    if (cl().GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
    std::vector<cl_device_id> devices(count);
    check(cl().GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, devices.data(), nullptr), "list its devices");
    return devices;
}

}  // namespace

std::vector<std::unique_ptr<Adapter>> find_adapters() {
    cl_uint count = 0;
    const cl_int status = cl().GetPlatformIDs(0, nullptr, &count);
    if (status != CL_PLATFORM_NOT_FOUND_KHR) check(status, "list its drivers");
    require(count > 0, "no OpenCL driver is installed");
    std::vector<cl_platform_id> platforms(count);
    check(cl().GetPlatformIDs(count, platforms.data(), nullptr), "list its drivers");

    std::vector<std::unique_ptr<Adapter>> adapters;
    for (cl_platform_id platform : platforms) {
        for (cl_device_id device : devices_of(platform)) {
            auto adapter = std::make_unique<Adapter>(platform, device);
            if (is_usable(*adapter)) adapters.push_back(std::move(adapter));
        }
    }
    std::ranges::stable_sort(adapters, {}, [](const auto& adapter) { return kind_of(*adapter); });
    return adapters;
}

DeviceInfo describe(const Adapter& adapter) {
    const cl_uint ptx = ptx_architecture(adapter);
    const size_t total = property<cl_ulong>(adapter, CL_DEVICE_GLOBAL_MEM_SIZE);
    return {.description = text_property(adapter, CL_DEVICE_NAME),
            .driver = cat(query_text(cl().GetPlatformInfo, adapter.platform, CL_PLATFORM_NAME), ' ',
                          text_property(adapter, CL_DRIVER_VERSION)),
            .identity = cat(property<cl_uint>(adapter, CL_DEVICE_VENDOR_ID)),
            .kind = kind_of(adapter),
            .total_memory = total,
            .free_memory = free_memory(adapter, total),
            .dialect = ptx != 0 ? Dialect::OpenClPtx : Dialect::OpenCl,
            .capabilities = capabilities_of(adapter, ptx)};
}

}  // namespace millrace::opencl
