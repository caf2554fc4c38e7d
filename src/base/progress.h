#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace millrace {

/// Hears how far a long task, such as "downloading model.gguf", has come, in bytes. Each task ends with a call where
/// `done` equals `total`. It is called on the thread that asked for the work, may be empty, and cancels by throwing.
using Progress = std::function<void(std::string_view task, uint64_t done, uint64_t total)>;

}  // namespace millrace
