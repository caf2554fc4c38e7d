#include "drivers/drivers.h"

#include "device/module.h"
#include "drivers/cpu/cpu.h"
#include "drivers/mpi/mpi.h"

namespace millrace {

Registry all_backends(int cpu_threads) {
    Registry registry;
    for (const char* name : {MILLRACE_MODULES}) {
        registry.add(name, [name] { return load_module(name); });
    }
    if (mpi::borrows()) registry.add("mpi", mpi::make_backend);
    registry.add("cpu", [cpu_threads] { return cpu::make_backend(cpu_threads); });
    return registry;
}

}  // namespace millrace
