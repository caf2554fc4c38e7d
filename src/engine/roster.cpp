#include "engine/roster.h"

#include <algorithm>
#include <map>

#include "engine/checkpoints.h"

namespace millrace::engine {
namespace {

using graph::page_size;

/// The lower, the better its claim to run.
std::pair<int, uint64_t> rank(const std::shared_ptr<Job>& job) { return {job->channel->running, job->ticket}; }

/// Where its tokens part from all that the prefix cache knew, if that is well past the state that it started from.
int branch_point(const Job& job) {
    return job.sequence->known >= job.cached_length + page_size ? job.sequence->known : 0;
}

}  // namespace

Roster::Roster(Sequences& sequences, const Capacity& capacity, const Tokenizer& tokenizer, Metrics& metrics,
               Hooks hooks)
    : sequences_(sequences), capacity_(capacity), tokenizer_(tokenizer), metrics_(metrics), hooks_(std::move(hooks)) {}

void Roster::enqueue(const std::shared_ptr<RequestChannel>& channel, int index) {
    try {
        waiting_.push_back(hooks_.make_job(channel, index));
    } catch (const std::exception&) {
        return channel->fail(std::current_exception());
    }
    waiting_.back()->ticket = ++tickets_;
    may_admit_ = true;
}

void Roster::update() {
    const auto is_closed = [](const auto& job) { return !job->channel->is_open(); };
    for (const auto& job : Jobs(running_))
        if (is_closed(job)) retire(job, true);
    may_admit_ |= std::erase_if(waiting_, is_closed) > 0;
    take_checkpoints();
    if (std::exchange(may_admit_, false)) admit();
}

void Roster::take_checkpoints() {
    for (const auto& job : running_) {
        if (job->checkpoints.empty() || job->checkpoints.back() != job->sequence->length()) continue;
        sequences_.cache().add_checkpoint(*job->sequence, job->sequence->length() == branch_point(*job));
        job->checkpoints.pop_back();
    }
}

void Roster::admit() {
    for (Jobs untried = waiting_; !untried.empty();) {
        const auto next = std::ranges::min_element(untried, {}, rank);
        const std::shared_ptr<Job> job = std::move(*next);
        untried.erase(next);
        const bool had_begun = job->has_begun;
        if (!try_start(job)) {
            // Texts to embed are all soon done, so that a long one need not be passed.
            if (!capacity_.samples) return;
        } else if (!had_begun && job->index + 1 < job->channel->replies) {
            enqueue(job->channel, job->index + 1);
            if (job->channel->is_open()) untried.push_back(waiting_.back());
        }
    }
}

bool Roster::try_start(const std::shared_ptr<Job>& job) {
    if (awaits_prefill(*job)) {
        may_admit_ = true;
        return false;
    }
    while (true) {
        if (Sequence* sequence =
                sequences_.start(job->keys(0, job->length()), job->reusable(), job->channel->scope())) {
            start(job, *sequence);
            return true;
        }
        const std::shared_ptr<Job> displaced = displaced_by(*job);
        if (!displaced) return false;
        if (hooks_.collect()) continue;
        // One that gave way only because its request had more than its share queues again at the end.
        if (displaced->ticket < job->ticket) displaced->ticket = ++tickets_;
        preempt(displaced);
    }
}

/// Whether a running job is about to put much of this one's prompt in the cache, so that waiting for it saves work.
bool Roster::awaits_prefill(const Job& job) const {
    const PrefixScope scope = job.channel->scope();
    return std::ranges::any_of(running_, [&](const auto& other) {
        const int done = other->sequence->length();
        if (done >= other->prompt_length || !scope.shares_with(other->sequence->scope)) return false;
        const int common = common_prefix(std::span(job.tokens).first(job.reusable()), other->tokens);
        if (!capacity_.stateful()) return common >= done + page_size;
        return std::ranges::any_of(other->checkpoints, [&](int length) {
            return length <= common && length >= other->cached_length + page_size;
        });
    });
}

/// The first of those that must give way for the job, if it would then fit. They are the replies of a request with more
/// than its share, and, for a request with nothing running, those that passed it.
std::shared_ptr<Job> Roster::displaced_by(const Job& job) const {
    const int own = job.channel->running;
    const auto gives_way = [&](const Job& other, int running) {
        return running >= own + 2 || (own == 0 && other.ticket > job.ticket);
    };
    const auto may_give_way = [&](const auto& other) { return gives_way(*other, other->channel->running); };
    if (!capacity_.samples || std::ranges::none_of(running_, may_give_way)) return nullptr;

    Jobs others = running_;
    std::ranges::sort(others, std::greater{}, rank);
    std::shared_ptr<Job> first;
    std::map<const RequestChannel*, int> gone;
    std::vector<const Sequence*> staying;
    for (const auto& other : others) {
        int& left = gone[other->channel.get()];
        if (gives_way(*other, other->channel->running - left)) {
            left++;
            if (!first) first = other;
        } else {
            staying.push_back(other->sequence);
        }
    }
    return sequences_.fits_beside(job.length(), staying) ? first : nullptr;
}

void Roster::start(const std::shared_ptr<Job>& job, Sequence& sequence) {
    job->sequence = &sequence;
    job->channel->running++;
    running_.push_back(job);
    std::erase(waiting_, job);
    job->checkpoints.clear();
    if (std::exchange(job->has_begun, true)) return;

    job->cached_length = sequence.length();
    metrics_.prompt_tokens += job->prompt_length;
    metrics_.cached_tokens += job->cached_length;
    if (sequence.scope.shared && sequences_.cache().has_room_for_checkpoints()) plan_checkpoints(*job);
    try {
        job->begin();
    } catch (const std::exception&) {
        job->channel->fail(std::current_exception());
    }
}

void Roster::plan_checkpoints(Job& job) {
    const Request& request = job.channel->request;
    std::vector<int> hints = request.checkpoints;
    if (branch_point(job) > 0) hints.push_back(branch_point(job));
    job.checkpoints =
        request.guesses_checkpoints ? checkpoint_positions(job.tokens, hints, tokenizer_) : request.checkpoints;
    for (const PromptImage& image : job.images())
        std::erase_if(job.checkpoints, [&](int length) { return length > image.position && length < image.end(); });
    sequences_.cache().supersede(*job.sequence, job.checkpoints);
    std::erase_if(job.checkpoints, [&](int length) { return length < job.cached_length; });
    take_checkpoints();
}

void Roster::preempt_one() { preempt(std::shared_ptr(*std::ranges::max_element(running_, {}, rank))); }

void Roster::preempt(const std::shared_ptr<Job>& job) {
    retire(job, true);
    job->in_flight = 0;
    job->samples_on_host = false;
    job->parked.reset();
    job->draft.clear();
    waiting_.push_back(job);
    metrics_.preemptions++;
}

void Roster::retire(const std::shared_ptr<Job>& job, bool keep) {
    Sequence& sequence = *std::exchange(job->sequence, nullptr);
    if (!keep) sequences_.roll_back(sequence, 0);
    sequences_.release(sequence);
    job->channel->running--;
    hooks_.retired(*job);
    may_admit_ = true;
    std::erase(running_, job);
}

}  // namespace millrace::engine
