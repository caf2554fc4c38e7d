#include "engine/logits.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "engine/runner.h"
#include "engine/sequences.h"
#include "engine/speculation/drafter.h"

namespace millrace::engine {
namespace {

void require_within(const Runner& runner, std::span<const Token> tokens) {
    const int vocabulary = runner.model().vocabulary;
    require<UsageError>(std::ssize(tokens) <= runner.capacity().sequence_limit, "there are ", tokens.size(),
                        " tokens, but the context holds ", runner.capacity().sequence_limit, "; raise -c");
    for (const Token token : tokens)
        require<UsageError>(token >= 0 && token < vocabulary, "the token ", token, " is not in the vocabulary of ",
                            vocabulary);
}

}  // namespace

void fail_not_finite() {
    fail<NotFinite>(
        "the model computed values that are not finite: its file is damaged, or the device is at fault; "
        "`millrace check` tests the device, and --verify finds the first wrong step");
}

void require_finite(std::span<const float> values) {
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) fail_not_finite();
}

double log_sum_exp(std::span<const float> logits) {
    const float largest = std::ranges::max(logits);
    double sum = 0;
    for (const float logit : logits) sum += std::exp(logit - largest);
    return largest + std::log(sum);
}

std::vector<Logprob> likeliest(std::span<const float> logits, int count, double log_sum) {
    std::vector<Logprob> best;
    for (Token token = 0; token < std::ssize(logits) && count > 0; token++) {
        if (std::ssize(best) == count && logits[token] <= best.back().value) continue;
        best.insert(std::ranges::upper_bound(best, logits[token], std::greater{}, &Logprob::value),
                    {token, logits[token]});
        if (std::ssize(best) > count) best.pop_back();
    }
    for (Logprob& entry : best) entry.value = static_cast<float>(entry.value - log_sum);
    return best;
}

void evaluate(Runner& runner, std::span<const Token> tokens, int chunk, int first_wanted,
              const std::function<void(int position, std::span<const float> logits)>& use) {
    const int vocabulary = runner.model().vocabulary;
    const int length = static_cast<int>(tokens.size());
    require_within(runner, tokens);
    Sequences sequences(runner.workspace());
    Sequence& sequence = *sequences.start(tokens, 0);
    while (sequence.length() < length) {
        const int position = sequence.length();
        const int unwanted = std::max(0, first_wanted - position);
        const int rows = std::min({length - position, chunk - position % chunk, runner.capacity().rows,
                                   unwanted + runner.capacity().outputs});
        BatchEntry run = sequences.append(sequence, tokens.subspan(position, rows));
        run.wanted = std::max(0, rows - unwanted);
        run.first_wanted = rows - run.wanted;
        run.reads = true;
        const std::unique_ptr<Flight> flight = runner.submit({run});
        flight->wait();
        require_finite(flight->values(0));
        for (int i = 0; i < run.wanted; i++)
            use(position + run.first_wanted + i, flight->values(0).subspan(size_t{1} * i * vocabulary, vocabulary));
    }
}

void evaluate_drafts(Runner& runner, std::span<const Token> tokens, int steps,
                     const std::function<void(int position, std::span<const float> logits)>& use) {
    require<UsageError>(runner.capacity().mtp, runner.model().file.path(), " has no MTP head");
    require_within(runner, tokens);
    Sequences sequences(runner.workspace());
    Sequence& sequence = *sequences.start(tokens, 0);
    for (int first = 1; first + steps <= std::ssize(tokens); first++) {
        runner.submit({sequences.append(sequence, tokens.subspan(first - 1, 1))})->wait();
        runner.workspace().recall_hidden_state(sequence.slot, 0);
        std::unique_ptr<Flight> flight;
        for (int ahead = 0; ahead < steps; ahead++) {
            BatchEntry row = mtp_row(runner.capacity(), sequence, ahead, tokens[first + ahead]);
            row.wanted = 1;
            row.reads = true;
            flight = runner.submit({row}, Stage::MtpHead);
            flight->wait();
        }
        require_finite(flight->values(0));
        use(first + steps - 1, flight->values(0));
    }
}

}  // namespace millrace::engine
