#pragma once

#include "models/network.h"

/// Each architecture's functions, for the table in architectures.cpp.
namespace millrace::models {

Tensor llama(const Network& network);
Tensor qwen2(const Network& network);
Tensor qwen3(const Network& network);
Tensor qwen35(const Network& network);
Prediction qwen35_mtp(const Network& network, const Tensor& hidden, MtpWork work);
Tensor granite(const Network& network);
Tensor granite_head(const Network& network, const Tensor& hidden);
Tensor mamba2(const Network& network);
Tensor gemma3(const Network& network);
Tensor gemma4(const Network& network);
Prediction gemma4_mtp(const Network& network, const Tensor& hidden, MtpWork work);
Tensor gemma_head(const Network& network, const Tensor& hidden);
Tensor gpt_oss(const Network& network);
Tensor mistral3(const Network& network);
Tensor smollm3(const Network& network);
Tensor phi3(const Network& network);
Tensor gpt2(const Network& network);
Tensor glm4(const Network& network);
Tensor glm4_moe(const Network& network);
Tensor minimax_m2(const Network& network);
Tensor lfm2(const Network& network);
Tensor nemotron_h(const Network& network);
Tensor deepseek2(const Network& network);
Tensor gemma2(const Network& network);
Tensor gemma2_head(const Network& network, const Tensor& hidden);
Tensor bert(const Network& network);
Tensor nomic_bert(const Network& network);
Tensor modern_bert(const Network& network);
Tensor gemma_embedding(const Network& network);

}  // namespace millrace::models
