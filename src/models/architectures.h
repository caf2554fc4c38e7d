#pragma once

#include "models/network.h"

/// Each architecture's functions, for the table in architectures.cpp.
namespace millrace::models {

Tensor llama(const Network& network);
Tensor qwen2(const Network& network);
Tensor qwen3(const Network& network);

}  // namespace millrace::models
