#pragma once

#include <cstdint>

namespace millrace {

/// An index into a model's vocabulary.
using Token = int32_t;

inline constexpr Token no_token = -1;

}  // namespace millrace
