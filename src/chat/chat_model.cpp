#include "chat/chat_model.h"

#include <algorithm>
#include <set>

#include "chat/image_marks.h"
#include "chat/reasoning_budget.h"
#include "chat/reply_grammar.h"
#include "grammar/grammar_constraint.h"
#include "text/tokenizer.h"

namespace millrace::chat {
namespace {

using Part = ConversationError::Part;

template <class... Words>
[[noreturn]] void refuse(Part part, const Words&... problem) {
    throw ConversationError(part, cat(problem...));
}

Json definition_of(const Tool& tool) {
    if (!tool.definition.is_null()) return tool.definition;
    Json function = Json().set("name", tool.name);
    if (!tool.description.empty()) function.set("description", tool.description);
    if (!tool.parameters.is_null()) function.set("parameters", tool.parameters);
    return Json().set("type", "function").set("function", std::move(function));
}

std::vector<Tool> callable_tools(const Conversation& conversation) {
    const ToolChoice& choice = conversation.tool_choice;
    std::set<std::string_view> offered;
    std::vector<Tool> callable;
    for (const Tool& tool : conversation.tools) {
        if (!offered.insert(tool.name).second) refuse(Part::tools, "has two tools of one name");
        if (choice.mode == ToolChoice::Mode::none) continue;
        if (!choice.names.empty() && !std::ranges::contains(choice.names, tool.name)) continue;
        callable.push_back({tool.name, tool.parameters, tool.is_strict});
        if (tool.parameters.is_null()) callable.back().parameters.set("properties", Json::Object());
    }
    if (!std::ranges::all_of(choice.names, [&](const std::string& name) { return offered.contains(name); }))
        refuse(Part::tool_choice, "names a tool that is not offered");
    if (choice.mode == ToolChoice::Mode::required && callable.empty())
        refuse(Part::tool_choice, "requires a call, but there is no tool");
    return callable;
}

Json template_variables(const Conversation& conversation, std::string_view source) {
    const Json& given = conversation.template_kwargs;
    if (!given.is_null() && !given.object()) refuse(Part::template_kwargs, "must be a JSON object");
    Json variables = given.is_null() ? Json::Object() : given;
    const auto& [enabled, effort, budget] = conversation.reasoning;
    if (!effort.empty() && source.contains("reasoning_effort")) {
        variables.set("reasoning_effort", effort);
    }
    if (!effort.empty()) variables.set("enable_thinking", effort != "none");
    if (enabled || budget == 0) variables.set("enable_thinking", enabled.value_or(true) && budget != 0);
    return variables;
}

/// The assistant's last message, if the reply goes on with it.
const Message* continued_message(const Conversation& conversation) {
    const Message* last = conversation.messages.empty() ? nullptr : &conversation.messages.back();
    const bool can_go_on = last && last->role == "assistant" && last->tool_calls.empty();
    if (conversation.ending == Ending::continued && !can_go_on)
        refuse(Part::messages, "must end with a message of the assistant, without calls, for it to be continued");
    return can_go_on && (conversation.ending == Ending::automatic || conversation.ending == Ending::continued)
               ? last
               : nullptr;
}

/// Adds a message's start to a prompt that has opened the assistant's turn, and returns what it has of the answer.
std::string continue_with(const Message& message, MarkedText& prompt, ReplyForm& form) {
    const Dialect& dialect = form.dialect;
    const auto tag = [&](const auto&... parts) { prompt.append(cat(parts...), Origin::chat_template); };
    std::string thought = dialect.reasons() ? message.reasoning : "";
    std::string answer = message.content.text();
    bool thinks = !thought.empty();
    bool answers = !answer.empty();
    if (!dialect.thought_end.empty() && trimmed(answer).starts_with(dialect.thought_start)) {
        const std::string rest = answer.substr(answer.find(dialect.thought_start) + dialect.thought_start.size());
        const size_t end = rest.find(dialect.thought_end);
        thinks = true;
        answers = end != std::string::npos;
        thought = rest.substr(0, end);
        answer = answers ? rest.substr(end + dialect.thought_end.size()) : "";
        for (std::string* part : {&thought, &answer}) part->erase(0, part->find_first_not_of('\n'));
    }
    if (thinks && form.opening != Opening::thinking) {
        dialect.calls->has_channels ? tag(channels::channel, "analysis", channels::message)
                                    : tag(dialect.thought_start, '\n');
        form.opening = Opening::thinking;
    }
    prompt.append(thought, Origin::input);
    if (!answers) return "";
    if (dialect.calls->has_channels) {
        tag(thinks ? channels::next_message : "", channels::answer);
    } else if (form.opening == Opening::thinking) {
        tag(thought.ends_with('\n') ? "" : "\n", dialect.thought_end, "\n\n");
    }
    prompt.append(answer, Origin::input);
    form.opening = answer.empty() ? Opening::answering : Opening::continuing;
    return answer;
}

/// How many of a prompt's tokens lie before the byte `end`. It encodes only the shorter side again.
int tokens_before(const std::function<std::vector<Token>(const MarkedText&)>& encode, const MarkedText& text,
                  const std::vector<Token>& tokens, size_t end) {
    if (end < text.size() / 2) {
        const std::vector<Token> start = encode(text.slice(0, end));
        return static_cast<int>(std::ranges::mismatch(tokens, start).in1 - tokens.begin());
    }
    const std::vector<Token> rest = encode(text.slice(end));
    return static_cast<int>(tokens.rend() -
                            std::mismatch(tokens.rbegin(), tokens.rend(), rest.rbegin(), rest.rend()).first);
}

}  // namespace

struct ChatModel::Prompt : RenderedChat {
    ReplyForm form;
    std::string written;  ///< The start of the answer, where a message is continued.
};

ChatModel::ChatModel(const Tokenizer& tokenizer, const ChatTemplate* chat_template, int context)
    : tokenizer_(tokenizer), template_(chat_template), context_(context) {
    for (Token token = 0; token < tokenizer.size(); ++token)
        longest_token_ = std::max(longest_token_, tokenizer.bytes(token).size());
}

ChatModel::ChatModel(const engine::Scheduler& scheduler, const ChatTemplate* chat_template)
    : ChatModel(scheduler.tokenizer(), chat_template, scheduler.info().context) {
    const engine::ModelInfo& info = scheduler.info();
    if (info.images) pictures_ = std::make_unique<Pictures>(*info.images, info.image_features);
}

const grammar::TokenTrie& ChatModel::trie() const {
    std::call_once(trie_made_, [&] { trie_ = std::make_shared<const grammar::TokenTrie>(tokenizer_); });
    return *trie_;
}

void ChatModel::require_fit(size_t tokens) const {
    if (tokens >= static_cast<size_t>(context_)) throw ContextOverflow(tokens, context_);
}

void ChatModel::require_chance(size_t bytes) const {
    constexpr size_t quickly_counted = 1 << 20;
    if (bytes > quickly_counted && bytes / longest_token_ >= static_cast<size_t>(context_))
        throw ContextOverflow(bytes / longest_token_, context_, true);
}

bool ChatModel::reasons() const { return has_template() && template_->dialect().reasons(); }

ChatModel::Prompt ChatModel::render(const Conversation& conversation, bool finds_ends) const {
    require<UsageError>(has_template(), "this model has no chat template; give it one, or prompt it with raw text");
    const size_t images = images_in(conversation.messages).size();
    if (images > 0 && !sees_images())
        refuse(Part::messages, "has an image, but this model reads only text: it was loaded with no mmproj file");
    if (images > most_images) refuse(Part::messages, "has ", images, " images, past the limit of ", most_images);
    ReplyForm form{.tools = callable_tools(conversation), .one_call = !conversation.tool_choice.parallel};
    const bool has_tools = !form.tools.empty();
    form.dialect = template_->dialect(has_tools);
    Chat chat{.messages = conversation.messages,
              .variables = template_variables(conversation, template_->source(has_tools)),
              .add_generation_prompt = conversation.ending != Ending::closed};
    const Message* continued = continued_message(conversation);
    if (continued) chat.messages.pop_back();
    if (has_tools) {
        Json::Array shown;
        for (const Tool& tool : conversation.tools) shown.push_back(definition_of(tool));
        chat.tools = std::move(shown);
    }
    Prompt prompt{template_->render(chat, finds_ends), std::move(form)};
    if (images > 0 && split_at_images(prompt.text).images.size() < images)
        refuse(Part::messages, "has an image where the chat template does not show it");
    Opening& opening = prompt.form.opening = opening_of(prompt.form.dialect, prompt.text.text());
    if (continued) prompt.written = continue_with(*continued, prompt.text, prompt.form);
    // Some templates open a thought whatever they are told.
    if (!continued && opening == Opening::thinking && chat.variables["enable_thinking"] == false) {
        prompt.text.append(cat('\n', prompt.form.dialect.thought_end, "\n\n"), Origin::chat_template);
        opening = Opening::answering;
    }
    return prompt;
}

ChatModel::Encoded ChatModel::encode(const MarkedText& text, const Conversation& conversation,
                                     std::string_view owner) const {
    const std::vector<std::string_view> files = images_in(conversation.messages);
    if (files.empty()) return {tokenizer_.encode_prompt(text)};
    const MarkedParts parts = split_at_images(text);
    Encoded encoded;
    MarkedText pending = parts.texts.front();
    const auto flush = [&] {
        encoded.tokens.append_range(tokenizer_.encode_prompt(std::exchange(pending, {}), encoded.tokens.empty()));
    };
    for (size_t index = 0; index < parts.images.size() && std::ssize(encoded.tokens) <= context_; ++index) {
        const size_t number = parts.images[index];
        if (number >= files.size()) refuse(Part::messages, "has an image that the chat template garbles");
        Picture picture;
        try {
            picture = pictures_->of(files[number], owner);
        } catch (const UsageError& error) {
            refuse(Part::messages, "has an image, number ", number + 1, ", that is refused: ", error.what());
        }
        for (size_t tile = 0; tile < picture.tiles.size(); ++tile) {
            pending.append(picture.texts[tile], Origin::chat_template);
            flush();
            // Penalties and drafters see these rows as more of the control token before them.
            const engine::PromptImage& image = encoded.images.emplace_back(encoded.tokens.size(), picture.tiles[tile]);
            encoded.tokens.resize(image.end(), Token{encoded.tokens.back()});
        }
        pending.append(picture.texts.back(), Origin::chat_template);
        pending.append(parts.texts[index + 1]);
    }
    flush();
    return encoded;
}

void ChatModel::constrain(engine::Request& request, const ReplyForm& form, const Demands& demands,
                          std::string_view written) const {
    if (request.ignore_end) refuse(Part::ignore_end, "cannot be combined with a schema, a grammar or a required tool");
    const auto first = std::make_shared<grammar::GrammarConstraint>(reply_grammar(trie(), form, demands));
    if (demands.format && !demands.must_call && !first->accept_text(written))
        refuse(Part::messages, "ends with an answer whose start does not fit the format");
    request.constraint = [kept = trie_, first] { return first->clone(); };
}

std::string ChatModel::prompt_text(const Conversation& conversation) const {
    const MarkedParts parts = split_at_images(render(conversation).text);
    std::string text = parts.texts.front().text();
    for (const MarkedText& after : std::span(parts.texts).subspan(1)) text += cat("<__media__>", after.text());
    return text;
}

std::vector<Token> ChatModel::prompt_tokens(const Conversation& conversation, std::string_view owner) const {
    return encode(render(conversation).text, conversation, owner).tokens;
}

size_t ChatModel::drop_oldest_turns(Conversation& conversation, int reply_tokens, std::string_view owner) const {
    const auto fits = [&](const Conversation& tried) {
        if (images_in(tried.messages).size() > most_images) return false;
        const MarkedText text = render(tried).text;
        const int64_t room = int64_t{context_} - std::max(reply_tokens, 1);
        return static_cast<int64_t>(text.size() / longest_token_) <= room &&
               std::ssize(encode(text, tried, owner).tokens) <= room;
    };
    if (fits(conversation)) return 0;
    const std::vector<Message> all = conversation.messages;
    std::vector<size_t> starts;
    for (size_t index = 0; index < all.size(); ++index) {
        if (all[index].role == "user") starts.push_back(index);
    }
    if (starts.empty()) return 0;
    Conversation tried = conversation;
    const auto from = [&](size_t start) -> const Conversation& {
        tried.messages.clear();
        for (size_t index = 0; index < all.size(); ++index) {
            if (index >= start || all[index].role == "system" || all[index].role == "developer")
                tried.messages.push_back(all[index]);
        }
        return tried;
    };
    conversation =
        from(*std::partition_point(starts.begin(), starts.end() - 1, [&](size_t start) { return !fits(from(start)); }));
    return all.size() - conversation.messages.size();
}

Prepared ChatModel::prepare(const Conversation& conversation, engine::Request settings) const {
    if (conversation.truncates) {
        Conversation shorter = conversation;
        shorter.truncates = false;
        drop_oldest_turns(shorter, std::min(settings.max_tokens < 0 ? context_ / 4 : settings.max_tokens, context_ / 2),
                          settings.owner);
        return prepare(shorter, std::move(settings));
    }
    size_t bytes = 0;
    for (const Message& message : conversation.messages) {
        for (const Content::Part& part : message.content.parts)
            bytes += part.kind == Content::Part::Kind::text ? trimmed(part.data).size() : 0;
    }
    require_chance(bytes);
    Prompt prompt = render(conversation, true);
    require_chance(prompt.text.size());
    const auto encoded = [&](const MarkedText& text) { return encode(text, conversation, settings.owner); };
    auto [all_tokens, images] = encoded(prompt.text);
    settings.prompts = {std::move(all_tokens)};
    settings.images = std::move(images);
    const std::vector<Token>& tokens = settings.prompts[0];
    require_fit(tokens.size());
    for (const size_t end : {prompt.system_end, prompt.query_end}) {
        const int length = end == 0 ? 0
                                    : tokens_before([&](const MarkedText& part) { return encoded(part).tokens; },
                                                    prompt.text, tokens, end);
        if (length > 0 && length < std::ssize(tokens)) settings.checkpoints.push_back(length);
    }
    settings.starts_turn = prompt.form.opening != Opening::continuing;
    settings.show_control = true;

    const ToolChoice& choice = conversation.tool_choice;
    const Demands demands{conversation.format, choice.mode == ToolChoice::Mode::required, !choice.names.empty(),
                          settings.starts_turn && tokenizer_.adds_space_prefix()};
    prompt.form.is_verbatim = demands.format && !demands.must_call;
    if (needs_grammar(prompt.form, demands)) {
        prompt.form.trie = &trie();
        constrain(settings, prompt.form, demands, prompt.written);
    }
    const auto form = std::make_shared<const ReplyForm>(std::move(prompt.form));
    if (const int budget = conversation.reasoning.budget; budget >= 0 && form->dialect.reasons()) {
        settings.constraint = [&tokenizer = tokenizer_, form, budget, inner = std::move(settings.constraint)] {
            return std::make_unique<ReasoningBudget>(tokenizer, *form, budget, inner ? inner() : nullptr);
        };
    }
    EventReader reader(tokenizer_, settings, form);
    EventReader::stop_in_answers(tokenizer_, settings, form);
    return {std::move(settings), std::move(reader)};
}

Prepared ChatModel::prepare_completion(engine::Request request, const Format& format) const {
    if (format)
        constrain(request, {},
                  {.format = format,
                   .drops_space = format.kind == Format::Kind::json_schema && tokenizer_.adds_space_prefix()},
                  "");
    EventReader reader(tokenizer_, request, nullptr);
    return {std::move(request), std::move(reader)};
}

}  // namespace millrace::chat
