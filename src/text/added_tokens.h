#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "text/vocabulary.h"

namespace millrace {

/// Finds the tokens that are matched whole before text is cut into words.
class AddedTokens {
public:
    explicit AddedTokens(const Vocabulary& vocabulary) {
        for (Token token = 0; token < vocabulary.size(); ++token) {
            const TokenKind kind = vocabulary.kinds[token];
            if (kind != TokenKind::added && kind != TokenKind::marker && kind != TokenKind::control) continue;
            sorted_.push_back({vocabulary.spellings[token], token});
            starts_one_[static_cast<unsigned char>(sorted_.back().spelling[0])] = true;
        }
        std::ranges::stable_sort(sorted_, {}, &Entry::spelling);
    }

    /// The longest token at the start of `text` for which `allowed(token, length)` holds, or no_token.
    template <class Allowed>
    Token longest(std::string_view text, const Allowed& allowed) const {
        if (text.empty() || !starts_one_[static_cast<unsigned char>(text[0])]) return no_token;
        Token found = no_token;
        std::ranges::subrange candidates(sorted_.begin(), sorted_.end());
        for (size_t length = 1; length <= text.size() && !candidates.empty(); ++length) {
            const auto last_byte = [&](const Entry& entry) {
                return entry.spelling.size() < length ? -1 : static_cast<unsigned char>(entry.spelling[length - 1]);
            };
            candidates =
                std::ranges::equal_range(candidates, int{static_cast<unsigned char>(text[length - 1])}, {}, last_byte);
            if (candidates.empty() || candidates.front().spelling.size() != length) continue;
            if (allowed(candidates.front().token, length)) found = candidates.front().token;
        }
        return found;
    }

    Token find(std::string_view spelling) const {
        return longest(spelling, [&](Token, size_t length) { return length == spelling.size(); });
    }

private:
    struct Entry {
        std::string_view spelling;
        Token token;
    };

    std::vector<Entry> sorted_;
    std::array<bool, 256> starts_one_{};
};

}  // namespace millrace
