#include "formats/base64.h"

#include <emscripten/em_js.h>

#include "base/error.h"

// clang-format off
/// Returns how many bytes it wrote, or -1.
EM_JS(int, js_from_base64, (const char* text, char* bytes), {
    try {
        const decoded = Uint8Array.from(atob(UTF8ToString(Number(text))), (letter) => letter.charCodeAt(0));
        HEAPU8.set(decoded, Number(bytes));
        return decoded.length;
    } catch {
        return -1;
    }
});
EM_JS_DEPS(base64, "$UTF8ToString");
// clang-format on

namespace millrace::formats {

std::string from_base64(std::string_view text, std::string_view what) {
    std::string bytes(text.size(), '\0');
    const int size = js_from_base64(std::string(text).c_str(), bytes.data());
    require<UsageError>(size >= 0, what, " is not base64");
    bytes.resize(size);
    return bytes;
}

}  // namespace millrace::formats
