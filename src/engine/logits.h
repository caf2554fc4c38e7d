#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/error.h"
#include "engine/request.h"

namespace millrace::engine {

class Runner;

struct NotFinite : Error {
    using Error::Error;
};

/// The message for logits or an embedding with NaN or infinity.
[[noreturn]] void fail_not_finite();
void require_finite(std::span<const float> values);

/// What to take from each logit to make it a log-probability.
double log_sum_exp(std::span<const float> logits);

/// The `count` largest, in falling order.
std::vector<Logprob> likeliest(std::span<const float> logits, int count, double log_sum);

/// Feeds `tokens` as a fresh sequence, at most `chunk` at a time, to a model that was loaded with `all_logits`.
/// `use` gets the logits of each position from `first_wanted` on, in order.
void evaluate(Runner& runner, std::span<const Token> tokens, int chunk, int first_wanted,
              const std::function<void(int position, std::span<const float> logits)>& use);

/// The same for the MTP head of a model that was loaded to generate. For each position from `steps` on, `use` gets the
/// logits of a draft's last step, where that draft began `steps` tokens earlier and has been right so far.
void evaluate_drafts(Runner& runner, std::span<const Token> tokens, int steps,
                     const std::function<void(int position, std::span<const float> logits)>& use);

}  // namespace millrace::engine
