#include "server/completion.h"

#include <algorithm>
#include <ctime>
#include <random>
#include <utility>

#include "text/tokenizer.h"
#include "text/utf8.h"

namespace millrace::server {
namespace {

std::string random_word(size_t length) {
    constexpr std::string_view letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    thread_local std::mt19937_64 random((uint64_t{std::random_device()()} << 32) | std::random_device()());
    std::string word;
    while (word.size() < length) word += letters[random() % letters.size()];
    return word;
}

size_t characters_in(std::string_view text) {
    return std::ranges::count_if(text, [](char byte) { return !is_continuation_byte(byte); });
}

Json token_json(const Tokenizer& tokenizer, const engine::Logprob& scored) {
    Json::Array bytes;
    for (const char byte : tokenizer.bytes(scored.token)) bytes.emplace_back(static_cast<uint8_t>(byte));
    return Json::Object{
        {"token", tokenizer.bytes(scored.token)}, {"logprob", scored.value}, {"bytes", std::move(bytes)}};
}

}  // namespace

std::string server_sent_event(const Json& data) { return cat("data: ", data.dump(), "\n\n"); }

Completion::Completion(const Generation& generation, const Tokenizer& tokenizer, std::string model)
    : generation_(generation),
      tokenizer_(tokenizer),
      model_(std::move(model)),
      id_(cat(generation.is_chat ? "chatcmpl-" : "cmpl-", random_word(24))),
      created_(std::time(nullptr)) {
    for (const std::vector<Token>& prompt : generation.request.prompts) {
        const std::string text = generation.is_chat ? "" : tokenizer.decode(prompt, false);
        for (int choice = 0; choice < generation.request.choices; ++choice) {
            choices_.push_back({.parser = ReplyParser(generation.form),
                                .unsent = {.content = generation.echoes ? text : ""},
                                .characters = characters_in(text)});
        }
    }
}

bool Completion::is_end(Token token) const {
    return !generation_.request.ignore_end && tokenizer_.ends_generation(token);
}

/// A chat sees control tokens spelled out, for the few that its dialect uses. The others are taken out again here.
std::string Completion::visible_text(const engine::Update& update) const {
    std::string text = update.text;
    const std::string_view spelling = tokenizer_.bytes(update.token);
    if (generation_.request.show_control && tokenizer_.is_control(update.token) && !is_end(update.token) &&
        !generation_.form.dialect.uses(spelling) && text.ends_with(spelling)) {
        text.resize(text.size() - spelling.size());
    }
    return text;
}

std::string Completion::add(const engine::Update& update) {
    Choice& choice = choices_[update.index];
    choice.prompt_tokens = update.prompt_tokens;
    choice.cached_tokens = update.cached_tokens;
    choice.generated_tokens = update.generated_tokens;
    const std::string text = visible_text(update);
    choice.unsent.add(choice.parser.push(text));
    if (generation_.request.logprobs && !is_end(update.token)) {
        choice.scores.push_back({{update.token, update.logprob}, update.likeliest, choice.characters});
        choice.characters += characters_in(tokenizer_.bytes(update.token));
    }
    if (update.finish != engine::Finish::None) {
        choice.unsent.add(choice.parser.finish());
        const bool is_cut = update.finish == engine::Finish::Length || update.finish == engine::Finish::Context;
        choice.finish_reason = is_cut ? "length" : choice.parser.calls() > 0 ? "tool_calls" : "stop";
    }
    if (!generation_.streams) return "";
    std::string events;
    if (generation_.is_chat && !std::exchange(choice.has_begun, true)) {
        events = event(choice_json(update.index, {}, {}, nullptr)
                           .set("delta", Json::Object{{"role", "assistant"}, {"content", ""}}));
    }
    if (!choice.unsent.empty() || !choice.scores.empty()) {
        events += event(
            choice_json(update.index, std::exchange(choice.unsent, {}), std::exchange(choice.scores, {}), nullptr));
    }
    if (choice.finish_reason) events += event(choice_json(update.index, {}, {}, choice.finish_reason));
    return events;
}

std::string Completion::finish() const {
    if (generation_.streams) {
        return (generation_.reports_usage ? server_sent_event(envelope({}).set("usage", usage())) : "") +
               "data: [DONE]\n\n";
    }
    Json::Array choices;
    for (const Choice& choice : choices_) {
        choices.push_back(
            choice_json(static_cast<int>(choices.size()), choice.unsent, choice.scores, choice.finish_reason));
    }
    return envelope(std::move(choices)).set("usage", usage()).dump();
}

Json Completion::usage() const {
    int64_t prompt = 0;
    int64_t cached = 0;
    int64_t generated = 0;
    for (size_t index = 0; index < choices_.size(); ++index) {
        generated += choices_[index].generated_tokens;
        if (index % generation_.request.choices != 0) continue;
        prompt += choices_[index].prompt_tokens;
        cached += choices_[index].cached_tokens;
    }
    return Json::Object{{"prompt_tokens", prompt},
                        {"completion_tokens", generated},
                        {"total_tokens", prompt + generated},
                        {"prompt_tokens_details", Json::Object{{"cached_tokens", cached}}}};
}

Json Completion::envelope(Json::Array choices) const {
    const char* kind = !generation_.is_chat  ? "text_completion"
                       : generation_.streams ? "chat.completion.chunk"
                                             : "chat.completion";
    Json result = Json::Object{{"id", id_}, {"object", kind}, {"created", created_}, {"model", model_}};
    result.set("choices", std::move(choices));
    return result;
}

std::string Completion::event(Json choice) const {
    Json chunk = envelope(Json::Array{std::move(choice)});
    if (generation_.reports_usage) chunk.set("usage", {});
    return server_sent_event(chunk);
}

Json Completion::choice_json(int index, const Delta& delta, const std::vector<Scored>& scores,
                             const char* finish_reason) const {
    Json choice = Json::Object{{"index", index}};
    if (generation_.is_chat) {
        choice.set(generation_.streams ? "delta" : "message", message_json(delta));
    } else {
        choice.set("text", delta.content);
    }
    const bool has_scores = generation_.request.logprobs && (!generation_.streams || !scores.empty());
    choice.set("logprobs", !has_scores ? Json() : generation_.is_chat ? chat_logprobs(scores) : text_logprobs(scores));
    choice.set("finish_reason", finish_reason ? Json(finish_reason) : Json());
    return choice;
}

Json Completion::message_json(const Delta& delta) const {
    Json message = Json::Object();
    if (!generation_.streams)
        message =
            Json::Object{{"role", "assistant"}, {"content", delta.calls.empty() ? Json("") : Json()}, {"refusal", {}}};
    if (!delta.content.empty()) message.set("content", delta.content);
    if (!delta.reasoning.empty()) message.set("reasoning_content", delta.reasoning);
    Json::Array calls;
    for (const Delta::Call& call : delta.calls) {
        Json& entry = calls.emplace_back();
        Json function;
        if (generation_.streams) entry.set("index", call.index);
        if (!call.name.empty()) {
            // Mistral's templates refuse any other id than nine letters and digits.
            const bool is_mistral = generation_.form.dialect.call_start == "[TOOL_CALLS]";
            entry.set("id", is_mistral ? random_word(9) : "call_" + random_word(24)).set("type", "function");
            function.set("name", call.name);
        }
        entry.set("function", function.set("arguments", call.arguments));
    }
    if (!calls.empty()) message.set("tool_calls", std::move(calls));
    return message;
}

Json Completion::chat_logprobs(const std::vector<Scored>& scores) const {
    Json::Array content;
    for (const Scored& scored : scores) {
        Json::Array likeliest;
        for (const engine::Logprob& other : scored.likeliest) likeliest.push_back(token_json(tokenizer_, other));
        content.push_back(token_json(tokenizer_, scored.chosen));
        content.back().set("top_logprobs", std::move(likeliest));
    }
    return Json::Object{{"content", std::move(content)}, {"refusal", {}}};
}

Json Completion::text_logprobs(const std::vector<Scored>& scores) const {
    Json::Array tokens;
    Json::Array values;
    Json::Array likeliest;
    Json::Array offsets;
    for (const Scored& scored : scores) {
        tokens.emplace_back(tokenizer_.bytes(scored.chosen.token));
        values.emplace_back(scored.chosen.value);
        offsets.emplace_back(scored.offset);
        Json& top = likeliest.emplace_back(Json::Object());
        for (const engine::Logprob& other : scored.likeliest) {
            const std::string text = valid_utf8(tokenizer_.bytes(other.token));
            if (!top.find(text)) top.set(text, other.value);
        }
        top.set(valid_utf8(tokenizer_.bytes(scored.chosen.token)), scored.chosen.value);
    }
    return Json::Object{{"tokens", std::move(tokens)},
                        {"token_logprobs", std::move(values)},
                        {"top_logprobs", std::move(likeliest)},
                        {"text_offset", std::move(offsets)}};
}

}  // namespace millrace::server
