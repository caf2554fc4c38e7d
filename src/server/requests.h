#pragma once

#include <mutex>
#include <optional>

#include "engine/request.h"
#include "server/constraint/token_trie.h"
#include "server/dialect.h"
#include "server/fields.h"
#include "text/chat.h"

namespace millrace::server {

/// A checked request for text, and what its response needs to know.
struct Generation {
    engine::Request request;
    bool is_chat = false;
    bool streams = false;
    bool reports_usage = false;  ///< in a stream
    bool echoes = false;
    ReplyForm form;
};

struct Embedding {
    std::vector<std::vector<Token>> texts;
    bool as_base64 = false;
};

/// Turns the bodies of requests into work for a model. What is wrong, or cannot be honoured, is a UsageError.
/// Any number of threads may share one.
class RequestReader {
public:
    /// `chat_template` may be null. Both must outlive the reader and the requests that it makes.
    RequestReader(const Tokenizer& tokenizer, const ChatTemplate* chat_template, int context);

    Generation chat(const Field& body) const;
    Generation completion(const Field& body) const;
    Embedding embedding(const Field& body, int width) const;
    std::string prompt_text(const Field& body) const;
    std::vector<Token> tokens(const Field& list) const;

private:
    struct Conversation;

    Conversation conversation(const Field& body) const;
    void read_common(const Field& body, Generation& generation) const;
    std::vector<std::vector<Token>> texts(const Field& field, size_t most, bool is_prompt) const;
    void require_chance(const char* field, size_t bytes) const;
    void require_fit(const char* field, size_t tokens, std::string_view qualifier = "") const;
    const TokenTrie& trie() const;

    const Tokenizer& tokenizer_;
    const ChatTemplate* chat_template_;
    int context_;
    size_t longest_token_ = 1;
    mutable std::once_flag trie_made_;
    mutable std::optional<TokenTrie> trie_;
};

}  // namespace millrace::server
