#include "engine/speculation/speculator.h"

#include <algorithm>

namespace millrace::engine {
namespace {

// Costs are in plain steps of one sequence.

/// A step with a draft cannot be queued ahead, so a GPU waits for the host.
constexpr double unqueued_cost = 0.08;
/// A plan must promise this much, since its acceptance is only estimated.
constexpr double least_gain = 1.03;
constexpr int shortest_pause = 32;
constexpr int pause_if_never_right = 128;
constexpr int longest_pause = 1024;

/// What each row adds to a step. On two cores, SmolLM2 gave 0.03 in Q8_0 and 0.12 in Q4_K_M with AVX-512, and 0.18
/// and 0.27 with AVX2; the CPU's cost is their mean. The others are estimates.
double row_cost_of(Runner& runner) {
    constexpr double on_cpu = 0.15;
    constexpr double with_matrix_units = 0.08;
    constexpr double without_matrix_units = 0.15;
    /// Rows seldom share their experts, so each reads more weights.
    constexpr double for_experts = 0.25;
    const Placement& placement = runner.workspace().layout().placement;
    const bool uses_cpu =
        std::ranges::any_of(placement.devices(), [](const Device* device) { return is_cpu(*device); });
    const double on_gpu = placement.output().info().capabilities.matrix ? with_matrix_units : without_matrix_units;
    return (uses_cpu ? on_cpu : on_gpu) + (runner.model().keys.count("expert_count", 0) > 1 ? for_experts : 0);
}

}  // namespace

Speculator::Speculator(Runner& runner, Sequences& sequences, Speculation settings)
    : runner_(runner), sequences_(sequences), settings_(std::move(settings)), row_cost_(row_cost_of(runner)) {
    if (runner.draft() != nullptr)
        drafter_ = make_model_drafter(runner);
    else if (runner.capacity().mtp)
        drafter_ = make_mtp_drafter(runner);
}

Speculator::Record& Speculator::record_of(const Job& job) {
    auto found = records_.find(&job);
    if (found == records_.end()) found = records_.emplace(&job, Record{NgramLookup(job.prompt_length)}).first;
    if (settings_.ngram) found->second.ngrams.catch_up(job.tokens);
    return found->second;
}

/// No job takes more than its share of a step's outputs, since its rows slow every other reply.
int Speculator::most_tokens(const Job& job, int sequences) const {
    const Capacity& capacity = runner_.capacity();
    return std::min({settings_.most_tokens, job.draft_room(), capacity.outputs / sequences - 1, capacity.most_draft});
}

/// A job's part of the step shrinks to the cost of one row as the batch fills, and then no draft pays.
Speculator::Plan Speculator::best_length(Source source, int sequences, int most,
                                         const std::function<double(int ahead)>& chance) const {
    const auto computed = [&](int rows) { return runner_.capacity().exact_rows ? rows : row_bucket(rows); };
    const double plain = (1 + row_cost_ * (sequences - 1)) / sequences;
    const double token_cost = source == Source::Model ? drafter_->cost() / sequences : 0;
    Plan best{source, 0, least_gain / plain};
    double all_right = 1;
    double expected = 1;
    for (int tokens = 1; tokens <= most; tokens++) {
        all_right *= chance(tokens - 1);
        expected += all_right;
        const int rows = sequences == 1 ? computed(1 + tokens) - 1 : tokens;
        const double cost =
            plain + row_cost_ * rows + token_cost * tokens + (runner_.queues_ahead() ? unqueued_cost : 0);
        if (expected / cost > best.speed) best = {source, tokens, expected / cost};
    }
    return best;
}

Speculator::Plan Speculator::plan(const Job& job, int sequences, int most) {
    if (most <= 0) return {};
    const Record& record = record_of(job);
    if (settings_.fixed_length) return {drafter_ ? Source::Model : Source::Ngram, most};

    Plan best = best_length(Source::Constraint, sequences, std::min<int>(most, job.forced().size()),
                            [&](int) { return record.forced.rate(); });
    const auto consider = [&](Source source, const std::function<double(int)>& chance) {
        if (const Plan other = best_length(source, sequences, most, chance); other.speed > best.speed) best = other;
    };
    if (record.ngrams.chance(0) > 0) consider(Source::Ngram, [&](int ahead) { return record.ngrams.chance(ahead); });
    if (!drafter_) return best;
    consider(Source::Model, [&](int) { return record.model.rate(); });
    // One token finds out most cheaply whether the model suits this text.
    if (best.source == Source::Model && !record.was_right) best.tokens = std::min(best.tokens, 1);
    if (best.tokens > 0 || job.generated() < record.next_trial) return best;
    const bool could_pay = best_length(Source::Model, sequences, most, [](int) { return 0.9; }).tokens > 0;
    return {Source::Model, could_pay ? 1 : 0};
}

bool Speculator::wants_draft(const Job& job, int sequences) {
    return plan(job, sequences, most_tokens(job, sequences)).tokens > 0;
}

void Speculator::propose(std::span<Job* const> jobs, int sequences) {
    int spare_rows = sequences_.room_for_drafts();
    std::vector<Drafter::Order> orders;
    for (Job* job : jobs) {
        const Plan chosen = plan(*job, sequences, std::min(most_tokens(*job, sequences), spare_rows));
        if (chosen.tokens == 0 || !sequences_.reserve(*job->sequence, job->length() + chosen.tokens)) continue;
        spare_rows -= chosen.tokens;
        Record& record = record_of(*job);
        record.source = chosen.source;
        if (chosen.source == Source::Model)
            orders.push_back({job, chosen.tokens});
        else if (chosen.source == Source::Ngram)
            job->draft = record.ngrams.guess(job->tokens, chosen.tokens);
        else
            job->draft.assign_range(job->forced().first(chosen.tokens));
    }
    if (!orders.empty()) drafter_->propose(std::move(orders));
}

void Speculator::observe(const Job& job, int accepted) {
    Record& record = record_of(job);
    if (record.source == Source::Ngram) return;
    Acceptance& acceptance = record.source == Source::Model ? record.model : record.forced;
    for (int i = 0; i <= accepted && i < std::ssize(job.draft); i++) acceptance.add(i < accepted);
    if (record.source != Source::Model) return;
    const bool was_trial = job.generated() > record.next_trial;
    record.was_right |= accepted > 0;
    const int least = record.was_right ? shortest_pause : pause_if_never_right;
    record.pause = accepted > 0 ? 0 : std::clamp(was_trial ? 2 * record.pause : record.pause, least, longest_pause);
    record.next_trial = job.generated() + record.pause;
}

void Speculator::forget(const Job& job) {
    records_.erase(&job);
    if (drafter_) drafter_->forget(job);
}

}  // namespace millrace::engine
