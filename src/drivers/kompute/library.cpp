#include "drivers/kompute/library.h"

// The parts of Kompute that the driver uses, unchanged, in one unit: Vulkan-Hpp is slow to compile.
// NOLINTBEGIN(bugprone-suspicious-include)
#include <Algorithm.cpp>
#include <Sequence.cpp>
#include <Tensor.cpp>
// NOLINTEND(bugprone-suspicious-include)

const millrace::kompute::Dispatcher& millrace::kompute::dispatcher() {
    static const Dispatcher instance;
    return instance;
}
