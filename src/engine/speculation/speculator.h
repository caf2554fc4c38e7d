#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "engine/sequences.h"
#include "engine/speculation/drafter.h"
#include "engine/speculation/ngram_lookup.h"

namespace millrace::engine {

/// Chooses each job's drafter and the length of its draft, for the most tokens in the least time. The choice depends on
/// the tokens so far and on fixed costs, never on a clock.
class Speculator {
public:
    Speculator(Runner& runner, Sequences& sequences, Speculation settings);

    /// In a step of this many sequences, by the tokens that the job has now.
    bool wants_draft(const Job& job, int sequences);
    /// Fills the drafts of jobs that have no step in flight, and reserves their pages.
    void propose(std::span<Job* const> jobs, int sequences);
    /// Its draft was verified, and this many tokens were right.
    void observe(const Job& job, int accepted);
    void forget(const Job& job);

private:
    enum class Source { Constraint, Ngram, Model };

    struct Plan {
        Source source = Source::Ngram;
        int tokens = 0;
        double speed = 0;  ///< expected tokens in the time of a plain step
    };

    /// What is known of one reply.
    struct Record {
        NgramLookup ngrams;
        Acceptance model{0.7, 4};
        Acceptance forced{0.8, 6};
        Source source = Source::Ngram;  ///< of the last draft
        /// A model that does not pay is tried again at this length of the reply, after ever longer pauses.
        int next_trial = 0;
        int pause = 0;
        bool was_right = false;  ///< the model, ever
    };

    Record& record_of(const Job& job);
    int most_tokens(const Job& job, int sequences) const;
    Plan plan(const Job& job, int sequences, int most);
    Plan best_length(Source source, int sequences, int most, const std::function<double(int ahead)>& chance) const;

    Runner& runner_;
    Sequences& sequences_;
    Speculation settings_;
    double row_cost_;
    std::unique_ptr<Drafter> drafter_;
    std::map<const Job*, Record> records_;
};

}  // namespace millrace::engine
