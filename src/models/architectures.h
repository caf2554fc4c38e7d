#pragma once

#include "models/network.h"

/// Each architecture's functions, for the table in architectures.cpp.
namespace millrace::models {

Tensor llama(const Network& network);
Tensor qwen2(const Network& network);
Tensor qwen3(const Network& network);
Tensor qwen35(const Network& network);
Tensor granite(const Network& network);
Tensor granite_head(const Network& network, const Tensor& hidden);
Tensor mamba2(const Network& network);
Tensor gemma3(const Network& network);
Tensor gemma4(const Network& network);
Tensor gemma_head(const Network& network, const Tensor& hidden);
Tensor gpt_oss(const Network& network);
Tensor bert(const Network& network);
Tensor nomic_bert(const Network& network);

}  // namespace millrace::models
