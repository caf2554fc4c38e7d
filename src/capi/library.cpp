// The calls that need no model.
#include <array>
#include <cstdio>
#include <cstdlib>

#include "base/log.h"
#include "capi/boundary.h"
#include "drivers/drivers.h"

using namespace millrace;
using namespace millrace::capi;

namespace {

// Of a fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 2048> last_error{};

millrace_status record(millrace_status status, const char* text) noexcept {
    std::snprintf(last_error.data(), last_error.size(), "%s", text);
    return status;
}

}  // namespace

millrace_status millrace::capi::record_failure() noexcept {
    try {
        throw;
    } catch (const Cancelled& error) {
        return record(MILLRACE_CANCELLED, error.what());
    } catch (const UsageError& error) {
        return record(MILLRACE_INVALID_ARGUMENT, error.what());
    } catch (const OutOfMemory& error) {
        return record(MILLRACE_OUT_OF_MEMORY, error.what());
    } catch (const std::bad_alloc&) {
        return record(MILLRACE_OUT_OF_MEMORY, "the computer is out of memory");
    } catch (const DeviceLost& error) {
        return record(MILLRACE_DEVICE_LOST, error.what());
    } catch (const engine::Busy& error) {
        return record(MILLRACE_BUSY, error.what());
    } catch (const std::exception& error) {
        return record(MILLRACE_FAILED, error.what());
    } catch (...) {
        return record(MILLRACE_FAILED, "a callback threw an exception");
    }
}

const char* millrace_version() { return MILLRACE_VERSION; }
const char* millrace_last_error() { return last_error.data(); }
void millrace_free(void* memory) { std::free(memory); }

millrace_status millrace_set_log(void (*log)(const char*, void*), void* user) {
    return guarded([&] {
        if (log == nullptr) return set_log_sink({});
        set_log_sink([=](std::string_view line) { log(std::string(line).c_str(), user); });
    });
}

millrace_status millrace_list_devices(void (*visit)(const millrace_device*, void*), void* user) {
    return guarded([&] {
        given(visit, "visit");
        Registry registry = all_backends();
        const std::string best = registry.best().name;
        for (const BackendStatus& backend : registry.list()) {
            for (const DeviceInfo& device : backend.devices) {
                const std::string kind(name_of(device.kind));
                const millrace_device entry{device.name.c_str(), device.description.c_str(), kind.c_str(),
                                            device.total_memory, device.free_memory,         device.name == best};
                visit(&entry, user);
            }
        }
    });
}

millrace_status millrace_cancel_new(millrace_cancel** cancel) {
    return guarded([&] {
        millrace_cancel*& result = *given(cancel, "cancel");
        result = new millrace_cancel;
    });
}

void millrace_cancel_set(millrace_cancel* cancel) {
    if (cancel != nullptr) cancel->is_set = true;
}

void millrace_cancel_free(millrace_cancel* cancel) { delete cancel; }
