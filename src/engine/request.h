#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/image.h"
#include "text/token.h"

namespace millrace::engine {

constexpr int max_choices = 128;
constexpr int max_top_logprobs = 20;
constexpr size_t max_stops = 64;
constexpr size_t max_stop_bytes = 1024;

/// The defaults are llama.cpp's.
struct Sampling {
    float temperature = 0.8F;  ///< 0: always the likeliest token
    int top_k = 40;            ///< 0: no limit
    float top_p = 0.95F;
    float min_p = 0.05F;
    std::optional<uint32_t> seed;  ///< none: a random one
    float typical_p = 1;           ///< locally typical sampling, between top-k and top-p
    /// XTC: this often, all but the least likely of the tokens whose probability reaches the threshold are left out.
    float xtc_probability = 0;
    float xtc_threshold = 0.1F;

    float repeat_penalty = 1;  ///< on the last `repeat_window` tokens, those of the prompt too
    int repeat_window = 64;    ///< -1: all
    // As OpenAI defines them, on the tokens of the reply.
    float frequency_penalty = 0;
    float presence_penalty = 0;
    std::vector<std::pair<Token, float>> logit_bias;  ///< -infinity bans a token

    /// DRY: a token that would continue a repeat of n >= `dry_allowed_length` tokens loses this times
    /// `dry_base` to the power of n - `dry_allowed_length`.
    float dry_multiplier = 0;
    float dry_base = 1.75F;
    int dry_allowed_length = 2;
    int dry_window = -1;                                          ///< the last tokens that are searched; -1: all
    std::vector<std::string> dry_breakers{"\n", ":", "\"", "*"};  ///< no repeat reaches back past one of these
};

/// Limits a reply to a language. It is made and called on helper threads, never on the scheduler's, and those of one
/// request are called one at a time. An exception fails only its own request.
class Constraint {
public:
    virtual ~Constraint() = default;
    /// Clears bit t % 32 of word t / 32 for each token t that may not come next. All bits are set on entry.
    virtual void restrict(std::span<uint32_t> allowed) = 0;
    virtual void accept(Token token) = 0;
    /// Whether the reply so far is a whole one, which the model may end here.
    virtual bool may_end() const { return false; }
    /// A cheap copy, which masks the rows of a draft. With null, the reply is not speculated on.
    virtual std::unique_ptr<Constraint> clone() const { return nullptr; }
    /// Up to `most` tokens that spell what must come next. They are verified like any draft. It does not advance.
    virtual std::vector<Token> forced(size_t /*most*/) { return {}; }
};

struct Update;

struct Request {
    /// Each gets `choices` replies: reply c to prompt p has the index p * choices + c.
    std::vector<std::vector<Token>> prompts;
    std::vector<PromptImage> images;  ///< in order, of a request with one prompt
    int choices = 1;
    int max_tokens = -1;  ///< -1: until the model ends its reply or the context is full
    Sampling sampling;
    std::vector<std::string> stops;  ///< the reply ends before the first of these
    /// Reports each token's log-probability, before bias, penalties and temperature, with this many of the likeliest.
    std::optional<int> logprobs;
    /// The same for the prompt's tokens, which are then all computed. It works with `max_tokens` 0 too.
    std::optional<int> prompt_logprobs;
    std::function<std::unique_ptr<Constraint>()> constraint;  ///< makes one for each reply
    /// Makes a test for each reply, which sees each update once its token and text are set, on the scheduler's thread.
    /// True ends the reply there, with Finish::Stop.
    std::function<std::function<bool(const Update&)>()> stop_test;

    bool ignore_end = false;    ///< goes on past the tokens that end a reply
    bool show_control = false;  ///< control tokens are spelled out in the text, but for the one that ends the reply
    bool starts_turn = false;   ///< the reply is a message, so a space that the tokenizer puts first is dropped

    /// Only requests of the same owner share a cached prefix or wait for one. Any bytes, such as an API key and a salt.
    std::string owner;
    bool reuse = true;  ///< false: it takes nothing from the prefix cache, and leaves nothing there
    /// The scale of each loaded adapter; none: those of the load. A cached prefix is known by them too.
    std::vector<float> adapter_scales;
    /// Lengths of the prompt that later requests are likely to start from: the end of the system prompt, and that of
    /// the last user turn. A model whose state cannot be rewound keeps a checkpoint at each.
    std::vector<int> checkpoints;
    /// It also keeps others near the prompt's end, at the cost of a step each. Without that, these must be the last
    /// first.
    bool guesses_checkpoints = true;
};

enum class Finish {
    None,
    End,      ///< the model ended its reply, or the embedding is complete
    Stop,     ///< at a stop string
    Length,   ///< at `max_tokens`
    Context,  ///< the context is full
};

struct Logprob {
    Token token = no_token;
    float value = 0;
};

/// A token of a prompt, given those before it.
struct ScoredToken {
    Logprob own;
    std::vector<Logprob> likeliest;
};

/// One token of a reply, or one embedding. The last update of each reply has a `finish`.
struct Update {
    int index = 0;
    Token token = no_token;
    std::string text;  ///< valid UTF-8; what may be the start of a character or a stop string comes with a later one
    float logprob = 0;
    std::vector<Logprob> likeliest;
    std::vector<float> embedding;  ///< of length 1
    float score = 0;               ///< a reranker's
    Finish finish = Finish::None;
    int stop = -1;  ///< which of `Request::stops` ended the reply
    /// For each token of the prompt but the first. Only the first update of a prompt's first choice has them.
    std::vector<ScoredToken> prompt_logprobs;

    int prompt_tokens = 0;
    int cached_tokens = 0;          ///< of the prompt, that were not computed again
    int generated_tokens = 0;       ///< so far, this one included
    int drafted_tokens = 0;         ///< so far; llama-server's `draft_n`
    int accepted_tokens = 0;        ///< of those; its `draft_n_accepted`
    double prompt_seconds = 0;      ///< from the end of its wait in the queue to the first token
    double generation_seconds = 0;  ///< since the first token
};

}  // namespace millrace::engine
