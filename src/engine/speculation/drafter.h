#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/job.h"
#include "engine/runner.h"

namespace millrace::engine {

/// A model that drafts tokens, one step for each. It samples with the reply's own noise, so that where its
/// probabilities are close to the target's it draws the same token.
class Drafter {
public:
    struct Order {
        Job* job = nullptr;
        int tokens = 0;
    };

    virtual ~Drafter() = default;
    Drafter(const Drafter&) = delete;
    Drafter& operator=(const Drafter&) = delete;

    /// Of one of its steps, in steps of the target.
    virtual double cost() const = 0;
    /// Fills each job's draft, perhaps with fewer tokens. The jobs' sequences have room for them.
    virtual void propose(std::vector<Order> orders) = 0;
    virtual void forget(const Job& /*job*/) {}

protected:
    explicit Drafter(Runner& runner) : runner_(runner) {}

    /// The rows that give a job's draft token number `ahead`. For all but the first, `last` is the one before.
    virtual BatchEntry rows_for(const Job& job, int ahead, Token last) = 0;
    /// The orders must be sorted, the longest first. On a GPU all steps are queued before the first is waited for.
    void run_steps(std::span<const Order> orders, Stage stage, int vocabulary);

    Runner& runner_;
};

/// The row of a step of the MTP head that gives a sequence's draft token number `ahead`, after `last`.
BatchEntry mtp_row(const Capacity& capacity, const Sequence& sequence, int ahead, Token last);

/// With the runner's own MTP head.
std::unique_ptr<Drafter> make_mtp_drafter(Runner& target);
/// With the runner's draft model.
std::unique_ptr<Drafter> make_model_drafter(Runner& target);

}  // namespace millrace::engine
