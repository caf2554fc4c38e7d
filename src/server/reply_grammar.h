#pragma once

#include <memory>
#include <optional>

#include "server/constraint/grammar.h"
#include "server/dialect.h"

namespace millrace::server {

/// What a request demands of its replies.
struct Demands {
    std::optional<Json> schema;  ///< of the answer
    bool must_call = false;
    bool one_call = false;
};

/// The replies that meet the demands, after any reasoning.
std::shared_ptr<const Grammar> reply_grammar(const TokenTrie& trie, const ReplyForm& form, const Demands& demands);

/// Whether some replies would not.
bool needs_grammar(const ReplyForm& form, const Demands& demands);

}  // namespace millrace::server
