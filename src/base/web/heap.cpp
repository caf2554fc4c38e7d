#include "base/heap.h"

// WebAssembly's memory never shrinks.
namespace millrace::os {

void trim_heap() {}
void keep_heap_small() {}

}  // namespace millrace::os
