#include "base/host.h"

#include <emscripten/heap.h>
#include <malloc.h>

#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/numbers.h"

namespace millrace::os {

std::string processor_name() { return "WebAssembly"; }

int usable_cores() { return 1; }

MemoryStatus memory_status() { return {emscripten_get_heap_max(), emscripten_get_heap_max() - mallinfo().uordblks}; }

Pages::Pages(size_t bytes) {
    constexpr size_t page = 4096;
    const size_t size = round_up(std::max<size_t>(bytes, 1), page);
    void* start = std::aligned_alloc(page, size);
    require<OutOfMemory>(start != nullptr, "cpu: out of memory for a buffer of ", bytes >> 20, " MiB");
    bytes_ = {static_cast<std::byte*>(std::memset(start, 0, size)), size};
}

Pages::~Pages() { std::free(bytes_.data()); }

}  // namespace millrace::os
