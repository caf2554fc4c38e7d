#pragma once

#include <memory>
#include <unordered_map>

#include "engine/request.h"
#include "server/constraint/automaton.h"

namespace millrace::server {

/// Keeps one reply inside a grammar. As its tokens run out, it allows only those after which the rest still fits, so
/// that the reply is complete whenever the shortest complete one would be.
class GrammarConstraint final : public engine::Constraint {
public:
    GrammarConstraint(std::shared_ptr<const Grammar> grammar, int most_tokens);

    void restrict(std::span<uint32_t> allowed) override;
    void accept(Token token) override;
    bool was_hurried() const override { return was_hurried_; }

private:
    struct Mask {
        std::vector<uint32_t> words;
        int nearest = Grammar::impossible;  ///< The distances after the tokens in it.
        int furthest = 0;
    };

    Mask mask_within(int distance);

    std::shared_ptr<const Grammar> grammar_;
    Automaton automaton_;
    Automaton::State state_;
    std::unordered_map<Automaton::State, Mask> masks_;
    int tokens_left_;
    bool was_hurried_ = false;
};

}  // namespace millrace::server
