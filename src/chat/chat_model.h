#pragma once

#include <memory>
#include <mutex>

#include "chat/chat_template.h"
#include "chat/events.h"
#include "chat/pictures.h"
#include "engine/scheduler.h"
#include "grammar/token_trie.h"

namespace millrace::chat {

struct Demands;

/// A request for the scheduler, and the reader of its updates.
struct Prepared {
    engine::Request request;
    EventReader reader;
};

/// The way into a model for every front end. Any number of threads may share one. What is wrong with a conversation
/// is a UsageError, and where one part is to blame a ConversationError.
class ChatModel {
public:
    /// With a null `chat_template` it takes only plain prompts. The template and the tokenizer must outlive this
    /// object, and it must outlive the requests that it makes.
    ChatModel(const Tokenizer& tokenizer, const ChatTemplate* chat_template, int context);
    /// For a loaded model, which may take images.
    ChatModel(const engine::Scheduler& scheduler, const ChatTemplate* chat_template);

    /// `settings` says how to sample, how long, how many choices and where to stop. The prompt is filled in.
    Prepared prepare(const Conversation& conversation, engine::Request settings) const;

    /// For a request that has its prompts, whose replies are plain text.
    Prepared prepare_completion(engine::Request request, const Format& format = {}) const;

    /// The prompt that `prepare` would make, whatever its length.
    std::string prompt_text(const Conversation& conversation) const;
    std::vector<Token> prompt_tokens(const Conversation& conversation, std::string_view owner = {}) const;

    /// Drops the oldest turns until the prompt leaves `reply_tokens` of the context free, and returns how many messages
    /// that were. System messages and the last user's turn always stay, so it may still not fit.
    size_t drop_oldest_turns(Conversation& conversation, int reply_tokens, std::string_view owner = {}) const;

    /// Throws ContextOverflow for a prompt of so many tokens that it leaves no room for a reply.
    void require_fit(size_t tokens) const;
    /// The same for a text of so many bytes that it cannot fit, without the seconds that counting its tokens takes.
    void require_chance(size_t bytes) const;

    bool has_template() const { return template_ != nullptr; }
    bool sees_images() const { return pictures_ != nullptr; }
    /// Whether the template shows that the model can reason before it answers.
    bool reasons() const;

private:
    struct Prompt;

    Prompt render(const Conversation& conversation, bool finds_ends = false) const;
    struct Encoded {
        std::vector<Token> tokens;
        std::vector<engine::PromptImage> images;
    };
    /// Stops soon after the context's end, so that a prompt that is too long does not have all its images decoded.
    Encoded encode(const MarkedText& text, const Conversation& conversation, std::string_view owner) const;
    void constrain(engine::Request& request, const ReplyForm& form, const Demands& demands,
                   std::string_view written) const;
    const grammar::TokenTrie& trie() const;

    const Tokenizer& tokenizer_;
    const ChatTemplate* template_;
    int context_;
    std::unique_ptr<Pictures> pictures_;
    size_t longest_token_ = 1;
    mutable std::once_flag trie_made_;
    /// Shared with the requests, since a cancelled one may still be computing a mask when this object is gone.
    mutable std::shared_ptr<const grammar::TokenTrie> trie_;
};

}  // namespace millrace::chat
