#include "formats/safetensors.h"

#include <cstdlib>

#include "base/error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, size_t size) {
    try {
        size_t total = 0;
        for (const auto& tensor : millrace::formats::read_safetensors("input", {data, size})) {
            total += tensor.data.size();
            if (tensor.data.data() < data || tensor.data.data() + tensor.data.size() > data + size) std::abort();
        }
        if (total > size) std::abort();
    } catch (const millrace::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
    }
    return 0;
}
