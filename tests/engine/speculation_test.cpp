#include <random>

#include "rig.h"

namespace millrace::test {
namespace {

using engine::Request;
using engine::Scheduler;
using engine::Speculation;

const Speculation no_speculation{.most_tokens = 0};

/// "ab=", then digits up to a comma, over and over.
class Fields final : public engine::Constraint {
public:
    void restrict(std::span<uint32_t> allowed) override {
        std::ranges::fill(allowed, 0);
        for (const char letter : place_ < key.size() ? key.substr(place_, 1) : "012,")
            allowed[letter / 32] |= 1U << letter % 32;
    }
    void accept(Token token) override { place_ = token == ',' ? 0 : std::min(place_ + 1, key.size()); }
    std::unique_ptr<Constraint> clone() const override { return std::make_unique<Fields>(*this); }
    std::vector<Token> forced(size_t /*most*/) override { return {key.begin() + place_, key.end()}; }

private:
    static constexpr std::string_view key = "abcdef=";
    size_t place_ = 0;
};

/// Greedy and seeded, with shared prefixes and with each feature that looks at earlier tokens.
std::vector<Request> varied_requests(int count, int longest) {
    std::mt19937 random(11);
    std::vector<Request> requests;
    for (int index = 0; index < count; index++) {
        const std::vector<Token> prompt =
            joined(message(longest, random() % 3), message(1 + random() % longest, index));
        Request& request = requests.emplace_back(request_for(prompt, 1 + random() % longest, index));
        engine::Sampling& sampling = request.sampling;
        if (index % 3 == 0) sampling.temperature = 0;
        // Here the noise decides most draws, so that even a drafter with random weights is often right.
        if (index % 3 == 1) sampling = {.temperature = 8, .top_k = 0, .top_p = 1, .min_p = 0, .seed = index};
        // And with few tokens to choose from, so is a look-up.
        if (index % 4 == 0) sampling.logit_bias = {{'a', 40}, {'b', 38}};
        switch (random() % 8) {
            case 0:
                sampling.repeat_penalty = 1.3F, sampling.frequency_penalty = 0.1F, sampling.repeat_window = 3;
                break;
            case 1: sampling.dry_multiplier = 0.2F; break;
            case 2: sampling.typical_p = 0.9F, sampling.xtc_probability = 0.3F; break;
            case 3: request.constraint = [] { return std::make_unique<Fields>(); }; break;
            case 4: request.stops = {"aabab", "x", "y", "z"}; break;
            case 5: request.logprobs.reset(); break;
            default: break;
        }
    }
    return requests;
}

std::vector<Answer> answers_alone(Scheduler& scheduler, std::vector<Request> requests, bool reuse) {
    std::vector<Answer> answers;
    for (Request& request : requests) {
        request.reuse = reuse;
        answers.push_back(answer_of(scheduler, request));
    }
    return answers;
}

std::vector<Answer> answers_in_a_crowd(Scheduler& scheduler, const std::vector<Request>& requests) {
    std::vector<engine::Reply> replies;
    replies.reserve(requests.size());
    for (const Request& request : requests) replies.push_back(scheduler.generate(request));
    std::vector<Answer> answers;
    answers.reserve(replies.size());
    for (engine::Reply& reply : replies) answers.push_back(answers_of(std::move(reply)).at(0));
    return answers;
}

void expect_same(const std::vector<Answer>& answers, const std::vector<Answer>& expected) {
    for (size_t i = 0; i < expected.size(); i++) {
        ASSERT_EQ(answers[i].tokens, expected[i].tokens) << "request " << i;
        ASSERT_EQ(answers[i].text, expected[i].text) << "request " << i;
        ASSERT_EQ(answers[i].logprobs, expected[i].logprobs) << "request " << i;
    }
}

std::vector<ModelKind> speculating_kinds() {
    std::vector<ModelKind> kinds = model_kinds();
    kinds.push_back({"moe", {.experts = 4}});
    kinds.push_back({"mtp", {.architecture = "qwen35"}});
    return kinds;
}

class Speculating : public OnEachKind {};
INSTANTIATE_TEST_SUITE_P(, Speculating, testing::ValuesIn(speculating_kinds()), kind_name);

TEST_P(Speculating, EachDrafterGivesTheTokensOfNoneAloneInACrowdAndFromTheCache) {
    const std::vector<Request> requests = varied_requests(100, 40);
    Scheduler plain(file, on("cpu", {.speculation = no_speculation}));
    const std::vector<Answer> expected = answers_alone(plain, requests, false);

    TinyModel smaller = GetParam().model;
    smaller.layers = 1;
    const auto draft = std::make_shared<const Gguf>(smaller.build());
    for (const Speculation& speculation : {Speculation{},
                                           {.most_tokens = 3, .fixed_length = true},
                                           {.model = draft, .most_tokens = 4, .fixed_length = true}}) {
        Scheduler scheduler(file,
                            on("cpu", {.context = 2048, .sequences = 3, .batch = 24, .speculation = speculation}));
        expect_same(answers_in_a_crowd(scheduler, requests), expected);
        expect_same(answers_alone(scheduler, requests, true), expected);
        scheduler.drain();
        const engine::Metrics metrics = scheduler.metrics();
        EXPECT_GT(metrics.accepted_tokens, 50U);
        EXPECT_GT(metrics.drafted_tokens, metrics.accepted_tokens);
        EXPECT_GT(metrics.cached_tokens, metrics.prompt_tokens / 2);
    }
}

TEST_P(Speculating, TheCpusLogitsHaveTheSameBitsWhateverTheChunks) {
    TinyModel model = GetParam().model;
    model.width = 80;
    model.window *= 10;
    const Gguf wide = model.build();
    const std::vector<Token> tokens = random_tokens(2300, 1);
    const std::vector<float> expected = logits_of(wide, on("cpu", {.context = 2304}), tokens, 512);
    for (const int chunk : {3, 37})
        EXPECT_EQ(largest_difference(logits_of(wide, on("cpu", {.context = 2304}), tokens, chunk), expected), 0)
            << chunk;
}

TEST_P(Speculating, AModelThatDraftsForItselfIsAlwaysRight) {
    const Speculation itself{.model = std::make_shared<const Gguf>(file), .most_tokens = 4, .fixed_length = true};
    Scheduler scheduler(file, on("cpu", {.batch = 16, .speculation = itself}));
    const engine::Update last = answer_of(scheduler, request_for(random_tokens(100, 1), 150)).last;
    EXPECT_GT(last.drafted_tokens, 100);
    EXPECT_EQ(last.accepted_tokens, last.drafted_tokens);
}

TEST(Drafts, OnAGpuGiveRightReplies) {
    if (!have_backend("vulkan")) return;
    const Gguf file = TinyModel{.architecture = "qwen35"}.build();
    Scheduler scheduler(
        file,
        on("vulkan",
           {.context = 256, .sequences = 1, .batch = 4, .speculation = {.most_tokens = 3, .fixed_length = true}}));
    std::vector<Request> requests = varied_requests(12, 12);
    for (Request& request : requests) request.logprobs = 0;
    const std::vector<Answer> answers = answers_in_a_crowd(scheduler, requests);
    Oracle oracle(file, tolerance_on("vulkan"));
    for (size_t i = 0; i < requests.size(); i++) oracle.expect_right(requests[i].prompts[0], answers[i]);
    scheduler.drain();
    EXPECT_GT(scheduler.metrics().accepted_tokens, 0U);
}

TEST(Drafts, GrowWhenTheyAreRightAndStopWhenTheyAreWrong) {
    const TinyModel model{.architecture = "qwen35", .layers = 4};
    Scheduler scheduler(model.build(), on("cpu", {.context = 2048}));
    Request request = request_for(random_tokens(10, 1), 1000);
    EXPECT_LT(answer_of(scheduler, request).last.drafted_tokens, 40);
    request.sampling.logit_bias = {{'a', 100}};
    EXPECT_GT(answer_of(scheduler, request).last.accepted_tokens, 800);
}

TEST(Drafts, OfAModelThatIsNeverRightAreFewAndShort) {
    const auto draft = std::make_shared<const Gguf>(TinyModel{.layers = 1}.build());
    Scheduler scheduler(TinyModel{.architecture = "qwen3", .layers = 16}.build(),
                        on("cpu", {.speculation = {.ngram = false, .model = draft}}));
    const engine::Update last = answer_of(scheduler, request_for(random_tokens(10, 1), 100)).last;
    ASSERT_EQ(last.accepted_tokens, 0);
    EXPECT_GT(last.drafted_tokens, 0);
    EXPECT_LE(last.drafted_tokens, 4);
}

TEST(Drafts, ShrinkAsTheBatchFills) {
    Scheduler scheduler(TinyModel{}.build(), on("cpu", {.context = 8192, .sequences = 32}));
    Request request = request_for({1}, 100);
    request.sampling.logit_bias = {{'a', 100}};
    const int alone = answer_of(scheduler, request).last.drafted_tokens;
    request.choices = 24;
    EXPECT_LT(answers_of(scheduler.generate(request)).at(0).last.drafted_tokens, alone / 2);
}

TEST(Drafts, ComeFromWhatAConstraintForces) {
    Scheduler scheduler(TinyModel{}.build(), on("cpu"));
    Request request = request_for({1}, 7);
    request.constraint = [] { return std::make_unique<Fields>(); };
    const Answer answer = answer_of(scheduler, request);
    EXPECT_EQ(answer.text, "abcdef=");
    EXPECT_GE(answer.last.accepted_tokens, 3);
}

TEST(ADraftModel, WithAnotherVocabularyIsRefused) {
    const auto swap_two = [](Metadata& metadata) {
        const std::vector<std::string_view> own = metadata.texts("tokenizer.ggml.tokens");
        std::vector<std::string> tokens(own.begin(), own.end());
        std::swap(tokens['a'], tokens['b']);
        metadata.set_texts("tokenizer.ggml.tokens", tokens);
    };
    const auto draft = std::make_shared<const Gguf>(TinyModel{.edit_metadata = swap_two}.build());
    EXPECT_THAT([&] { Scheduler(TinyModel{}.build(), on("cpu", {.speculation = {.model = draft}})); },
                throws<UsageError>("they differ at token 97"));
}

}  // namespace
}  // namespace millrace::test
