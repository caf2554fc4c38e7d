#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <numeric>
#include <random>
#include <set>

#include "engine/logits.h"
#include "engine/stop_filter.h"
#include "rig.h"
#include "support/chaining.h"
#include "text/tokenizer.h"

namespace millrace::test {
namespace {

using engine::Finish;
using engine::Request;
using engine::Scheduler;

class EachKind : public OnEachKind {};
INSTANTIATE_TEST_SUITE_P(, EachKind, testing::ValuesIn(model_kinds()), kind_name);

TEST_P(EachKind, ANextTurnAnEditAndARepeatReuseThePrefix) {
    Scheduler scheduler(file, on("cpu", {.context = 2048, .batch = 64}));
    Oracle oracle(file, tolerance_on("cpu"));
    const auto ask = [&](const std::vector<Token>& messages, int tokens, size_t least_cached) {
        const std::vector<Token> prompt = joined(messages, {TinyModel::start_of_turn, 'a', '\n'});
        const Answer answer = answer_of(scheduler, request_for(prompt, tokens));
        oracle.expect_right(prompt, answer);
        EXPECT_GE(answer.last.cached_tokens, least_cached);
        EXPECT_LT(answer.last.cached_tokens, prompt.size());
        return joined(prompt, answer.tokens);
    };
    const std::vector<Token> system = message(300, 1);
    const std::vector<Token> first = joined(system, message(200, 2));
    ask(first, 1, 0);
    const std::vector<Token> answered = ask(first, 200, first.size());
    const std::vector<Token> history = joined(answered, {TinyModel::end_of_turn});
    ask(joined(history, message(150, 3)), 5, answered.size() - 1);
    ask(joined(history, message(40, 4)), 5, history.size());

    // A template may write a reply into the history otherwise than the model did.
    const std::vector<Token> other = joined(message(250, 5), message(10, 6));
    ask(other, 200, 0);
    ask(joined(joined(other, message(8, 7)), message(9, 8)), 5, other.size());
}

TEST_P(EachKind, StepsThatAreChainedGiveTheRightReply) {
    if (!have_backend("vulkan")) return;
    const std::shared_ptr<Device> software = open_device("vulkan");
    if (!software->info().capabilities.matrix) GTEST_SKIP() << "this driver may lack Vulkan's memory model";
    Rig rig{.faults = {{"vulkan", chaining(*software)}}};
    std::atomic<int> chained = 0;
    rig.faults["vulkan"].edit_source = [&](const Source& source) { chained += source.name == "clear_counters"; };
    engine::Scheduler scheduler(file, rig.with({.devices = {"vulkan0"}, .context = 128}));
    const std::vector<Token> prompt = message(9, 1);
    Oracle(file, tolerance_on("vulkan")).expect_right(prompt, answer_of(scheduler, request_for(prompt, 6)));
    EXPECT_GT(chained, 0);
}

TEST_P(EachKind, OwnersShareNoPrefix) {
    Scheduler scheduler(file, on("cpu", {.context = 4096, .sequences = 2, .batch = 64}));
    const auto request_of = [](const std::string& owner) {
        Request request = request_for(joined(message(300, 1), message(100, 2)), 2);
        request.owner = owner;
        return request;
    };
    const auto cached = [&](const std::string& owner) {
        return answer_of(scheduler, request_of(owner)).last.cached_tokens;
    };
    engine::Reply beside = scheduler.generate(request_of("alice"));
    EXPECT_EQ(cached("bob"), 0);
    EXPECT_EQ(answers_of(std::move(beside)).at(0).last.cached_tokens, 0);
    EXPECT_GE(cached("alice"), 300);
    EXPECT_EQ(cached(""), 0);
}

TEST_P(EachKind, ARequestThatDoesNotReuseLeavesNothingBehind) {
    Scheduler scheduler(file, on("cpu", {.context = 4096, .sequences = 2, .batch = 64}));
    Request request = request_for(joined(message(300, 1), message(100, 2)), 2);
    request.reuse = false;
    answer_of(scheduler, request);
    scheduler.when_idle([](engine::Runner&) {});
    EXPECT_EQ(scheduler.metrics().kept_kv_slots, 0);

    engine::Reply beside = scheduler.generate(request);
    request.reuse = true;
    EXPECT_EQ(answer_of(scheduler, request).last.cached_tokens, 0);
}

TEST_P(EachKind, AnEarlierRequestLeavesNoTrace) {
    const engine::Options options = on("cpu", {.context = 32768, .kept_sequences = 0, .batch = 64});
    const Request unrelated = request_for(joined({256}, random_tokens(70, 1)), 10);
    Scheduler fresh(file, options);
    const Answer expected = answer_of(fresh, unrelated);

    Scheduler used(file, options);
    answer_of(used, request_for(random_tokens(200, 2), 10));
    EXPECT_EQ(answer_of(used, unrelated).logprobs, expected.logprobs);
    used.generate(request_for(random_tokens(200, 3), -1)).for_each([](const engine::Update&) { return false; });
    EXPECT_EQ(answer_of(used, unrelated).logprobs, expected.logprobs);
    EXPECT_EQ(used.metrics().cancelled, 1U);
}

/// Requests with shared prefixes come and go while the cache is too small for all, and each must be right.
void run_crowd(const Gguf& file, const std::string& backend, const engine::Options& options, int requests,
               int longest) {
    Scheduler scheduler(file, on(backend, options));
    Oracle oracle(file, tolerance_on(backend));
    std::mt19937 random(7);
    std::vector<std::vector<Token>> known{{1}};
    std::deque<std::pair<Request, engine::Reply>> open;
    const auto settle = [&] {
        for (const Answer& answer : answers_of(std::move(open.front().second))) {
            if (answer.tokens.empty()) continue;
            oracle.expect_right(open.front().first.prompts[0], answer);
            known.push_back(joined(open.front().first.prompts[0], answer.tokens));
        }
        open.pop_front();
    };
    for (int index = 0; index < requests; index++) {
        std::vector<Token> prompt = known[known.size() - 1 - random() % std::min<size_t>(known.size(), 4)];
        if (random() % 2 == 0 || std::ssize(prompt) > longest)
            prompt.resize(random() % std::min<size_t>(prompt.size(), longest));
        Request request =
            request_for(joined(prompt, message(random() % (longest / 4), index)), 1 + random() % (longest / 2), index);
        request.choices = random() % 4 == 0 ? 2 : 1;
        if (random() % 3 == 0) request.stops = {"a", "b", "c", "d", "e", "f", "g", "h"};
        open.emplace_back(request, scheduler.generate(request));
        if (open.size() > 5) settle();
        if (random() % 5 == 0) open[random() % open.size()].second.cancel();
    }
    while (!open.empty()) settle();
    scheduler.drain();
    const bool has_room_for_checkpoints = options.kept_sequences != 0 || options.cache_ram > 0;
    EXPECT_TRUE(scheduler.metrics().cached_tokens > 0 || !has_room_for_checkpoints) << options.context;
    EXPECT_EQ(scheduler.metrics().used_kv_slots, 0);
    EXPECT_EQ(scheduler.metrics().failed, 0U);
}

TEST_P(EachKind, ACrowdInASmallCacheGetsTheRepliesOfEachAlone) {
    run_crowd(file, "cpu", {.context = 512, .sequences = 4, .batch = 48}, 100, 240);
    // Rings need a context that is large beside them.
    run_crowd(file, "cpu", {.context = 2048, .sequences = 3, .kept_sequences = 2, .batch = 24}, 60, 400);
    run_crowd(file, "cpu", {.context = 1024, .sequences = 2, .kept_sequences = 0, .batch = 16}, 30, 300);
    run_crowd(file, "cpu", {.context = 768, .sequences = 2, .kept_sequences = 0, .batch = 16, .cache_ram = 1}, 40, 300);
}

TEST(QueuedAhead, ACrowdOnAGpuGetsTheRepliesOfEachAlone) {
    if (!have_backend("vulkan")) return;
    run_crowd(TinyModel{.recurrent = true}.build(), "vulkan", {.context = 192, .sequences = 2, .batch = 4}, 24, 60);
}

class Serving : public testing::Test {
protected:
    const Gguf file = TinyModel{}.build();
    const std::vector<Token> prompt = random_tokens(20, 1);
    Scheduler scheduler{file, on("cpu", {.context = 512, .sequences = 4, .batch = 32, .queue = 2})};
};

TEST_F(Serving, RepliesThatOnlyFitAloneTakeTurns) {
    Request request = request_for(prompt, 400);
    request.choices = 4;
    const std::vector<Answer> answers = answers_of(scheduler.generate(request));
    Oracle oracle(file, tolerance_on("cpu"));
    std::set<std::vector<Token>> different;
    for (const Answer& answer : answers) {
        EXPECT_EQ(answer.tokens.size(), 400U);
        oracle.expect_right(prompt, answer);
        different.insert(answer.tokens);
    }
    EXPECT_EQ(different.size(), 4U);
    EXPECT_GT(scheduler.metrics().preemptions, 0U);
}

TEST_F(Serving, ChoicesShareALongPrompt) {
    Request request = request_for(random_tokens(200, 1), 2);
    request.choices = 3;
    const std::vector<Answer> answers = answers_of(scheduler.generate(request));
    EXPECT_GT(answers.at(1).last.cached_tokens, 200 - graph::page_size - 1);
    EXPECT_GT(answers.at(2).last.cached_tokens, 200 - graph::page_size - 1);
}

TEST_F(Serving, AShortPromptPassesALongOne) {
    Request request = request_for(random_tokens(300, 2), 1);
    request.prompts.push_back(random_tokens(5, 3));
    EXPECT_EQ(scheduler.generate(request).next()->index, 1);
}

TEST_F(Serving, TheQueueIsBoundedAndLeavingFreesAPlace) {
    Gate gate;
    std::vector<engine::Reply> replies;
    for (int i = 0; i < 6; i++) replies.push_back(scheduler.generate(gate.guarding(request_for(prompt, 3))));
    EXPECT_THAT([&] { scheduler.generate(request_for(prompt, 3)); }, throws<engine::Busy>("queue is full"));
    EXPECT_FALSE(replies[0].next(0.01));
    EXPECT_FALSE(replies[0].done());
    replies.pop_back();
    replies.push_back(scheduler.generate(request_for(prompt, 3)));
    gate.open();

    scheduler.drain();
    for (engine::Reply& reply : replies) EXPECT_EQ(answers_of(std::move(reply)).at(0).tokens.size(), 3U);
    EXPECT_THAT([&] { scheduler.generate(request_for(prompt, 3)); }, throws<engine::Busy>("no more requests"));
    const engine::Metrics metrics = scheduler.metrics();
    EXPECT_THAT((std::array{metrics.requests, metrics.refused, metrics.cancelled}), testing::ElementsAre(7, 2, 1));
    EXPECT_EQ(metrics.health, engine::Health::Draining);
}

TEST_F(Serving, ManyThreadsGetTheirOwnReplies) {
    std::vector<std::future<Answer>> answers;
    for (unsigned i = 0; i < 6; i++)
        answers.push_back(std::async(
            std::launch::async, [&, i] { return answer_of(scheduler, request_for(random_tokens(30, i), 40, i)); }));
    Oracle oracle(file, tolerance_on("cpu"));
    for (unsigned i = 0; i < 6; i++) oracle.expect_right(random_tokens(30, i), answers[i].get());
}

TEST_F(Serving, AReplyEndsForTheRightReason) {
    Request request = request_for(prompt, 30);
    request.reuse = false;
    for (Token token = 0; token < 128; token++) request.sampling.logit_bias.emplace_back(token, 50);
    const Answer whole = answer_of(scheduler, request);
    EXPECT_EQ(whole.last.finish, Finish::Length);
    EXPECT_EQ(whole.text, scheduler.tokenizer().decode(whole.tokens));

    request.stops = {whole.text.substr(12, 3), whole.text.substr(28) + "never"};
    const Answer stopped = answer_of(scheduler, request);
    EXPECT_EQ(stopped.last.finish, Finish::Stop);
    EXPECT_EQ(stopped.text, whole.text.substr(0, whole.text.find(request.stops[0])));
    request.stops.erase(request.stops.begin());
    EXPECT_EQ(answer_of(scheduler, request).text, whole.text);

    request.ignore_end = false;
    request.sampling.logit_bias = {{TinyModel::end_of_turn, 100}};
    const Answer ended = answer_of(scheduler, request);
    EXPECT_EQ(ended.last.finish, Finish::End);
    EXPECT_EQ(ended.text, "");

    const Answer cut = answer_of(scheduler, request_for(random_tokens(509, 1), -1));
    EXPECT_EQ(cut.last.finish, Finish::Context);
    EXPECT_EQ(cut.tokens.size(), 3U);
    EXPECT_EQ(answer_of(scheduler, request_for(prompt, 0)).last.generated_tokens, 0);
}

TEST_F(Serving, PenaltiesAndLogprobsFollowTheirDefinitions) {
    Request request = request_for(prompt, 60);
    request.sampling = {.temperature = 0,
                        .repeat_penalty = 1.2F,
                        .repeat_window = 25,
                        .frequency_penalty = 0.2F,
                        .presence_penalty = 0.3F};
    request.logprobs = 3;
    const Answer answer = answer_of(scheduler, request);
    const std::vector<Token> all = joined(prompt, answer.tokens);
    const std::vector<float> logits = logits_of(file, on("cpu"), all, 512);
    std::span<const float> row;
    for (size_t next = prompt.size(); next < all.size(); next++) {
        row = std::span(logits).subspan((next - 1) * TinyModel::vocabulary, TinyModel::vocabulary);
        std::vector<float> scores(row.begin(), row.end());
        for (Token token = 0; token < TinyModel::vocabulary; token++) {
            if (std::count(&all[next - std::min<size_t>(next, 25)], &all[next], token) > 0)
                scores[token] *= scores[token] > 0 ? 1 / 1.2F : 1.2F;
            const auto uses = static_cast<float>(std::count(&all[prompt.size()], &all[next], token));
            scores[token] -= 0.2F * uses + (uses > 0 ? 0.3F : 0);
        }
        EXPECT_NEAR(scores[all[next]], std::ranges::max(scores), tolerance_on("cpu")) << next;
    }
    std::vector<float> sorted(row.begin(), row.end());
    std::ranges::sort(sorted, std::greater{});
    double total = 0;
    for (const float logit : row) total += std::exp(logit);
    ASSERT_EQ(answer.last.likeliest.size(), 3U);
    for (int rank = 0; rank < 3; rank++) {
        EXPECT_NEAR(answer.last.likeliest[rank].value, sorted[rank] - std::log(total), tolerance_on("cpu"));
        EXPECT_NEAR(row[answer.last.likeliest[rank].token], sorted[rank], tolerance_on("cpu"));
    }
}

/// Each token must be the one after the last, up to 'e', after which nothing may come.
class Alphabet final : public engine::Constraint {
public:
    void restrict(std::span<uint32_t> allowed) override {
        std::ranges::fill(allowed, 0);
        if (next_ <= 'e') allowed[next_ / 32] = 1U << next_ % 32;
    }
    void accept(Token token) override { next_ = token + 1; }

private:
    Token next_ = 'a';
};

class Constrained : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, Constrained, testing::Values("cpu", "vulkan"), backend_name);

TEST_P(Constrained, RepliesKeepToTheMaskAndADeadEndFailsOnlyItsOwn) {
    const Gguf file = TinyModel{}.build();
    Scheduler scheduler(file, on(GetParam(), {.sequences = 2, .batch = 1}));
    Request request = request_for({1}, 5);
    request.constraint = [] { return std::make_unique<Alphabet>(); };
    EXPECT_EQ(answer_of(scheduler, request).text, "abcde");

    request.max_tokens = 9;
    engine::Reply free = scheduler.generate(request_for({2}, 30));
    EXPECT_THAT([&] { answer_of(scheduler, request); }, throws<UsageError>("no token can continue"));
    Oracle(file, tolerance_on(GetParam())).expect_right({2}, answers_of(std::move(free)).at(0));
}

TEST_F(Serving, BadRequestsAreRefusedByName) {
    const auto sending = [&](const Request& request) { return [&, request] { scheduler.generate(request); }; };
    EXPECT_THAT(sending({.prompts = {random_tokens(600, 1)}}),
                throws<UsageError>("600 tokens, but the context holds 512"));
    EXPECT_THAT(sending({.prompts = {{}}}), throws<UsageError>("empty"));
    EXPECT_THAT(sending({.prompts = {{-1}}}), throws<UsageError>("token -1"));
    EXPECT_THAT(sending({.prompts = {prompt}, .choices = 0}), throws<UsageError>("n is 0"));
    EXPECT_THAT(sending({.prompts = {prompt}, .sampling = {.temperature = NAN}}), throws<UsageError>("temperature"));
    EXPECT_THAT(sending({.prompts = {prompt}, .sampling = {.logit_bias = {{260, 1}}}}),
                throws<UsageError>("logit_bias"));
    EXPECT_THAT(sending({.prompts = {prompt}, .stops = {""}}), throws<UsageError>("stop string"));
    EXPECT_THAT([&] { scheduler.embed({prompt}); }, throws<UsageError>("--pooling"));
    EXPECT_EQ(answer_of(scheduler, request_for(prompt, 2)).tokens.size(), 2U);
}

TEST(Unloading, FailsTheRequestsThatAreLeft) {
    auto scheduler = std::make_unique<Scheduler>(TinyModel{}.build(), on("cpu", {.context = 32768}));
    engine::Reply reply = scheduler->generate(request_for({1}, -1));
    scheduler.reset();
    EXPECT_THAT([&] { answers_of(std::move(reply)); }, throws<Error>("unloaded"));
}

TEST(Embeddings, PackedOrChunkedMatchEachAlone) {
    const auto bidirectional = [](Metadata& metadata) { metadata.set_flag("llama.attention.causal", false); };
    std::vector<std::vector<Token>> texts;
    for (unsigned i = 0; i < 30; i++) texts.push_back(random_tokens(1 + i * 37 % 100, i));
    for (const Gguf& file : {TinyModel{}.build(), TinyModel{.edit_metadata = bidirectional}.build()}) {
        std::set<std::vector<float>> by_pooling;
        for (const char* pooling : {"mean", "cls", "last"}) {
            Scheduler packed(file, on("cpu", {.context = 100, .sequences = 8, .batch = 24, .pooling = pooling}));
            Scheduler alone(file, on("cpu", {.context = 100, .pooling = pooling}));
            const std::vector<Answer> together = answers_of(packed.embed(texts));
            for (size_t i = 0; i < texts.size(); i++) {
                const std::vector<float> expected = answers_of(alone.embed({texts[i]})).at(0).last.embedding;
                EXPECT_LT(largest_difference(together.at(i).last.embedding, expected), 0.002F);
                EXPECT_NEAR(std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0), 1, 1e-5);
            }
            by_pooling.insert(together[5].last.embedding);
            EXPECT_THAT([&] { packed.embed({random_tokens(101, 1)}); },
                        throws<UsageError>("101 tokens, but the context holds 100"));
        }
        EXPECT_EQ(by_pooling.size(), 3U);
    }
}

TEST(StopFilter, GivesTheSameTextHoweverItIsCut) {
    std::mt19937 random(3);
    const auto word = [&](size_t length) {
        std::string text;
        while (text.size() < length) text += "ab"[random() % 2];
        return text;
    };
    for (int round = 0; round < 500; round++) {
        const std::string text = word(20);
        const std::vector<std::string> stops{word(3 + random() % 4), word(5)};
        std::string expected = text;
        for (size_t end = text.size(); end > 0; end--) {
            size_t longest = 0;
            for (const std::string& stop : stops)
                if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
            if (longest > 0) expected = text.substr(0, end - longest);
        }
        engine::StopFilter filter(stops);
        std::string passed;
        for (size_t start = 0, size = 0; start < text.size(); start += size) {
            size = 1 + random() % 9;
            passed += filter.push(text.substr(start, size));
        }
        EXPECT_EQ(passed + filter.finish(), expected);
        EXPECT_EQ(filter.stopped(), expected != text);
    }
}

TEST(AReply, FindsTheKernelsOfItsDraftsAndOfItsNextDepthCompiled) {
    if (!have_backend("vulkan")) return;
    Rig rig{.faults = {{"vulkan", {.kind = DeviceKind::Discrete}}}};
    for (const int experts_on_cpu : {0, 4}) {
        Scheduler scheduler(TinyModel{.layers = 1, .experts = experts_on_cpu}.build(),
                            rig.with({.cpu_expert_layers = 1, .context = 512, .batch = 4}));
        const auto kernels_after = [&](int tokens) {
            Request request = request_for({1}, tokens);
            request.sampling.logit_bias = {{'a', 100}};
            answer_of(scheduler, request);
            uint64_t count = 0;
            scheduler.when_idle([&](engine::Runner& runner) {
                runner.executor().wait_for_precompiling();
                count = runner.executor().counters().kernels;
            });
            return count;
        };
        const uint64_t at_first = kernels_after(1);
        EXPECT_EQ(kernels_after(300), at_first) << experts_on_cpu;
        EXPECT_GT(scheduler.metrics().accepted_tokens, 100U);
    }
}

TEST(Idling, PreparesTheKernelsOfLaterSteps) {
    if (!have_backend("vulkan")) return;
    Rig rig{.faults = {{"vulkan", {.kind = DeviceKind::Discrete}}}};
    const Gguf file = TinyModel{}.build();
    engine::Scheduler scheduler(file, rig.with({.context = 256, .sequences = 2, .batch = 8}));
    scheduler.prepare_when_idle();
    const std::vector<Token> prompt = random_tokens(11, 1);
    Oracle(file, tolerance_on("vulkan")).expect_right(prompt, answer_of(scheduler, request_for(prompt, 3)));

    const auto kernels = [&] {
        uint64_t count = 0;
        scheduler.when_idle([&](engine::Runner& runner) { count = runner.executor().counters().kernels; });
        return count;
    };
    const uint64_t prepared = kernels();
    for (const int length : {1, 2, 3, 7, 21}) {
        answers_of(
            scheduler.generate({.prompts = {random_tokens(length, length)}, .max_tokens = 4, .ignore_end = true}));
    }
    answers_of(scheduler.generate(
        {.prompts = {random_tokens(3, 8), random_tokens(4, 9)}, .max_tokens = 4, .ignore_end = true}));
    EXPECT_EQ(kernels(), prepared);
}

TEST(Idling, KeepsNoRequestWaitingForTheCompiler) {
    if (!have_backend("vulkan")) return;
    std::atomic<bool> is_held = false;
    std::atomic<bool> is_compiling = false;
    const auto hold = [&](Source& /*source*/) {
        if (!is_held) return;
        is_compiling = true;
        is_compiling.notify_all();
        is_held.wait(true);
    };
    Rig rig{.faults = {{"vulkan", {.kind = DeviceKind::Discrete, .edit_source = hold}}}};
    engine::Scheduler scheduler(TinyModel{}.build(), rig.with({.context = 256, .sequences = 2, .batch = 8}));
    const auto ask = [&] {
        engine::Request request = request_for(random_tokens(3, 1), 1);
        request.reuse = false;
        return answer_of(scheduler, request).text;
    };
    const std::string first = ask();
    scheduler.when_idle([](engine::Runner& runner) { runner.executor().wait_for_precompiling(); });
    is_held = true;
    scheduler.prepare_when_idle();
    is_compiling.wait(false);
    auto second = std::async(std::launch::async, ask);
    EXPECT_EQ(second.wait_for(std::chrono::seconds(30)), std::future_status::ready);
    is_held = false;
    is_held.notify_all();
    EXPECT_EQ(second.get(), first);
}

}  // namespace
}  // namespace millrace::test
