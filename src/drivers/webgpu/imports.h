#pragma once

#include <string_view>

namespace millrace::webgpu {

/// From now on, the loaded library that holds the address `inside` calls `replacement` where it would call the
/// function `name` of another library. No other library is affected. Fails if it imports no such function.
void replace_import(const void* inside, std::string_view name, void* replacement);

}  // namespace millrace::webgpu
