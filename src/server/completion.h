#pragma once

#include <string>
#include <vector>

#include "server/reply_parser.h"
#include "server/requests.h"

namespace millrace::server {

/// The response to a chat or a completion request, in OpenAI's form, made from the engine's updates.
class Completion {
public:
    /// `generation` and `tokenizer` must outlive it.
    Completion(const Generation& generation, const Tokenizer& tokenizer, std::string model);

    /// Takes an update, and returns the server-sent events that it gives in a stream.
    std::string add(const engine::Update& update);

    /// After the last update: a stream's last events, or else the whole response.
    std::string finish() const;

    Json usage() const;

private:
    struct Scored {
        engine::Logprob chosen;
        std::vector<engine::Logprob> likeliest;
        size_t offset;  ///< in characters
    };

    struct Choice {
        ReplyParser parser;
        Delta unsent;
        std::vector<Scored> scores;  ///< unsent too
        const char* finish_reason = nullptr;
        size_t characters = 0;
        bool has_begun = false;
        int prompt_tokens = 0;
        int cached_tokens = 0;
        int generated_tokens = 0;
    };

    /// Whether the token ends a reply, and so is no part of it.
    bool is_end(Token token) const;
    std::string visible_text(const engine::Update& update) const;
    Json envelope(Json::Array choices) const;
    Json choice_json(int index, const Delta& delta, const std::vector<Scored>& scores, const char* finish_reason) const;
    Json message_json(const Delta& delta) const;
    Json chat_logprobs(const std::vector<Scored>& scores) const;
    Json text_logprobs(const std::vector<Scored>& scores) const;
    std::string event(Json choice) const;

    const Generation& generation_;
    const Tokenizer& tokenizer_;
    std::string model_;
    std::string id_;
    int64_t created_;
    std::vector<Choice> choices_;
};

std::string server_sent_event(const Json& data);

}  // namespace millrace::server
