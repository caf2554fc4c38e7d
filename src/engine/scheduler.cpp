#include "engine/scheduler.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <random>
#include <thread>

#include "base/log.h"
#include "engine/batcher.h"
#include "engine/header.h"
#include "engine/validation.h"
#include "text/tokenizer.h"

namespace millrace::engine {

class Scheduler::Worker {
public:
    Worker(const Gguf& file, Options options) : file_(file), options_(std::move(options)) {
        load_with_tokenizer();
        const Capacity& capacity = runner_->capacity();
        info = {.vocabulary = runner_->model().vocabulary,
                .width = runner_->model().width,
                .context = capacity.sequence_limit,
                .sequences = capacity.sequences,
                .embeds = !capacity.samples,
                .ranks = runner_->model().classifier != nullptr,
                .sampling = default_sampling(file_),
                .adapters = options_.adapters,
                .image_features = capacity.images.features};
        if (const models::Vision* vision = runner_->vision()) {
            info.images = vision->processor;
            options_.mmproj = vision->model.file.path();
        }
        options_.sees_images = info.images.has_value();
        // Requests are checked against these, so a later load must give the same.
        options_.context = capacity.context;
        options_.progress = {};
        start_batcher();
        published_ = counts_;
        thread_ = std::thread([this] { serve(); });
    }

    Worker(const Worker&) = delete;
    Worker& operator=(const Worker&) = delete;

    ~Worker() {
        {
            const std::scoped_lock lock(mutex_);
            stopping_ = true;
        }
        wake_.notify_all();
        thread_.join();
        const auto cause = std::make_exception_ptr(Error("the model was unloaded before the request was done"));
        for (const auto& channel : unfinished_) channel->fail(cause);
    }

    const Tokenizer& tokenizer() const { return tokenizer_.get(); }

    Reply enqueue(Request request) {
        const auto channel = std::make_shared<RequestChannel>(std::move(request));
        {
            const std::scoped_lock lock(mutex_);
            forget_finished();
            const bool has_room = std::ssize(unfinished_) < int64_t{info.sequences} + options_.queue;
            refused_ += draining_ || !has_room ? 1 : 0;
            require<Busy>(!draining_, "the model is being unloaded, and takes no more requests");
            require<Busy>(has_room, "the queue is full, with ", options_.queue, " requests waiting; try again later");
            requests_++;
            unfinished_.push_back(channel);
            incoming_.push_back(channel);
        }
        wake_.notify_all();
        return Reply(channel);
    }

    void prepare_when_idle() {
        when_idle([this](Runner& runner) {
            if (runner.prepares_ahead()) unprepared_.append_range(usual_shapes(runner.capacity()));
        });
        wake_.notify_all();
    }

    void drain() {
        std::unique_lock lock(mutex_);
        draining_ = true;
        unprepared_.clear();
        idle_.wait(lock, [this] { return is_idle(); });
    }

    Metrics metrics() {
        const std::scoped_lock lock(mutex_);
        forget_finished();
        Metrics metrics = published_;
        if (draining_) metrics.health = Health::Draining;
        metrics.waiting += static_cast<int>(incoming_.size());
        metrics.requests = requests_;
        metrics.refused = refused_;
        metrics.failed = failed_;
        metrics.cancelled = cancelled_;
        return metrics;
    }

    void when_idle(const std::function<void(Runner&)>& use) {
        std::unique_lock lock(mutex_);
        idle_.wait(lock, [this] { return is_idle(); });
        require<DeviceLost>(runner_ != nullptr, "the device was lost, and the model could not be loaded again");
        use(*runner_);
    }

    ModelInfo info;

private:
    /// Reading a large vocabulary takes about as long as opening a GPU, so the two overlap.
    void load_with_tokenizer() {
        tokenizer_ = std::async(std::launch::async, [this] { return Tokenizer(file_.metadata()); });
        Options options = options_;
        options.progress = [this](std::string_view task, uint64_t done, uint64_t total) {
            // A fault in the vocabulary need not wait for the weights.
            if (done == total || tokenizer_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
                tokenizer_.get();
            if (options_.progress) options_.progress(task, done, total);
        };
        runner_ = std::make_unique<Runner>(file_, options);
    }

    void start_batcher() {
        batcher_.emplace(*runner_, tokenizer(), options_, queue_, counts_, [this] {
            const std::scoped_lock lock(mutex_);
            return stopping_ || !incoming_.empty();
        });
    }

    bool is_idle() const { return !working_ && incoming_.empty() && !can_prepare(); }
    bool can_prepare() const { return runner_ && !unprepared_.empty(); }

    void forget_finished() {
        std::erase_if(unfinished_, [this](const std::shared_ptr<RequestChannel>& channel) {
            const RequestChannel::State state = channel->state();
            failed_ += state == RequestChannel::State::Failed ? 1 : 0;
            cancelled_ += state == RequestChannel::State::Cancelled ? 1 : 0;
            return state != RequestChannel::State::Open;
        });
    }

    void serve() {
        while (await_work()) {
            if (!runner_) {
                reload();
                continue;
            }
            try {
                if (const std::optional<Shape> shape = take_unprepared())
                    prepare(*shape);
                else
                    batcher_->step();
            } catch (const DeviceLost& error) {
                recover(error);
            } catch (const std::exception&) {
                // The step may have run in part, so no sequence can be trusted.
                batcher_->fail_begun(std::current_exception());
                start_batcher();
            }
        }
    }

    /// Nothing while there are requests.
    std::optional<Shape> take_unprepared() {
        if (!queue_.empty() || batcher_->busy()) return std::nullopt;
        const std::scoped_lock lock(mutex_);
        if (unprepared_.empty()) return std::nullopt;
        const Shape shape = unprepared_.front();
        unprepared_.pop_front();
        return shape;
    }

    /// A request that comes meanwhile waits for no compiler.
    void prepare(const Shape& shape) {
        constexpr std::chrono::milliseconds poll_interval(2);
        if (runner_->try_prepare(shape)) return;
        std::unique_lock lock(mutex_);
        if (!draining_) unprepared_.push_front(shape);
        wake_.wait_for(lock, poll_interval, [this] { return stopping_ || !incoming_.empty(); });
    }

    /// False when it is time to stop.
    bool await_work() {
        constexpr std::chrono::seconds retry_interval(5);
        std::unique_lock lock(mutex_);
        forget_finished();
        published_ = counts_;
        working_ = !queue_.empty() || (batcher_ && batcher_->busy()) || counts_.health == Health::Recovering;
        if (!working_) {
            idle_.notify_all();
            const auto has_news = [this] { return stopping_ || !incoming_.empty() || can_prepare(); };
            if (runner_)
                wake_.wait(lock, has_news);
            else
                wake_.wait_for(lock, retry_interval, has_news);
            working_ = true;
        }
        queue_.insert(queue_.end(), incoming_.begin(), incoming_.end());
        published_.waiting += static_cast<int>(incoming_.size());
        incoming_.clear();
        return !stopping_;
    }

    void recover(const DeviceLost& error) {
        notice(error.what(), "; loading the model again");
        counts_.health = Health::Recovering;
        counts_.device_losses++;
        counts_.running = 0;
        {
            // Whoever hears of the failure must not then find the model healthy.
            const std::scoped_lock lock(mutex_);
            published_ = counts_;
        }
        batcher_->fail_begun(std::current_exception());
        batcher_.reset();
        runner_.reset();
    }

    void reload() {
        try {
            runner_ = std::make_unique<Runner>(file_, options_);
            start_batcher();
            counts_.health = Health::Ready;
        } catch (const std::exception& error) {
            const DeviceLost cause(cat("the device was lost, and loading the model again failed: ", error.what()));
            if (counts_.health != Health::Failed) notice(cause.what());
            for (const auto& channel : queue_) channel->fail(std::make_exception_ptr(cause));
            queue_.clear();
            counts_.waiting = 0;
            counts_.health = Health::Failed;
        }
    }

    const Gguf file_;
    Options options_;
    std::shared_future<Tokenizer> tokenizer_;

    // The thread's own, but for `when_idle`.
    std::unique_ptr<Runner> runner_;
    Inbox queue_;
    Metrics counts_;
    std::optional<Batcher> batcher_;

    // Under the mutex.
    std::mutex mutex_;
    std::condition_variable wake_;
    std::condition_variable idle_;
    Inbox incoming_;
    std::vector<std::shared_ptr<RequestChannel>> unfinished_;
    std::deque<Shape> unprepared_;
    Metrics published_;
    uint64_t requests_ = 0;
    uint64_t refused_ = 0;
    uint64_t failed_ = 0;
    uint64_t cancelled_ = 0;
    bool working_ = false;
    bool draining_ = false;
    bool stopping_ = false;

    std::thread thread_;
};

Scheduler::Scheduler(const Gguf& file, Options options) : worker_(std::make_unique<Worker>(file, std::move(options))) {}
Scheduler::~Scheduler() = default;

const ModelInfo& Scheduler::info() const { return worker_->info; }
const Tokenizer& Scheduler::tokenizer() const { return worker_->tokenizer(); }
void Scheduler::prepare_when_idle() { worker_->prepare_when_idle(); }
void Scheduler::drain() { worker_->drain(); }
Metrics Scheduler::metrics() const { return worker_->metrics(); }
void Scheduler::when_idle(const std::function<void(Runner&)>& use) { worker_->when_idle(use); }

Reply Scheduler::generate(Request request) {
    validate_generation(request, info());
    // Naming the default scales is the same as naming none, to the prefix cache too.
    if (std::ranges::equal(request.adapter_scales, info().adapters, {}, {}, &Adapter::scale))
        request.adapter_scales.clear();
    if (!request.sampling.seed) request.sampling.seed = std::random_device()();
    if (request.max_tokens != 0 || request.prompt_logprobs) return worker_->enqueue(std::move(request));

    const auto channel = std::make_shared<RequestChannel>(std::move(request));
    for (int index = 0; index < channel->replies; index++) {
        const size_t prompt = channel->prompt(index).size();
        channel->push({.index = index, .finish = Finish::Length, .prompt_tokens = static_cast<int>(prompt)});
    }
    return Reply(channel);
}

Reply Scheduler::embed(std::vector<std::vector<Token>> texts) {
    Request request{.prompts = std::move(texts), .reuse = false};
    validate_embedding(request, info());
    return worker_->enqueue(std::move(request));
}

Reply Scheduler::rerank(std::vector<std::vector<Token>> pairs) {
    Request request{.prompts = std::move(pairs), .reuse = false};
    validate_reranking(request, info());
    return worker_->enqueue(std::move(request));
}

}  // namespace millrace::engine
