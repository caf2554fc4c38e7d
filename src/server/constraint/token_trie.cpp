#include "server/constraint/token_trie.h"

#include <algorithm>

#include "text/tokenizer.h"

namespace millrace::server {

TokenTrie::TokenTrie(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {
    std::vector<std::pair<std::string_view, Token>> sorted;
    for (Token token = 0; token < tokenizer.size(); ++token) {
        if (tokenizer.is_ordinary(token) && !tokenizer.ends_generation(token))
            sorted.emplace_back(tokenizer.bytes(token), token);
    }
    std::ranges::sort(sorted);
    std::vector<uint32_t> path;
    const auto climb_to = [&](size_t depth) {
        for (; path.size() > depth; path.pop_back()) nodes_[path.back()].after = nodes_.size();
    };
    std::string_view previous;
    for (const auto& [bytes, token] : sorted) {
        // A token with the same bytes as the one before gets a last node of its own, beside that one's.
        const size_t shared = std::ranges::mismatch(bytes, previous).in1 - bytes.begin();
        climb_to(std::min(shared, bytes.size() - 1));
        while (path.size() < bytes.size()) {
            nodes_.push_back(
                {no_token, 0, static_cast<uint16_t>(path.size()), static_cast<uint8_t>(bytes[path.size()])});
            path.push_back(nodes_.size() - 1);
        }
        nodes_.back().token = token;
        longest_ = std::max(longest_, bytes.size());
        previous = bytes;
    }
    climb_to(0);
}

std::vector<int> TokenTrie::tokens_needed(std::string_view text) const {
    std::vector<int> needed(text.size() + 1, 0);
    for (size_t start = text.size(); start-- > 0;) {
        int best = needed[start + 1];
        for (size_t index = 0, end = nodes_.size(); index < end;) {
            const Node& node = nodes_[index];
            const size_t position = start + node.depth;
            if (position == text.size() || node.byte > static_cast<uint8_t>(text[position])) break;
            const bool matches = node.byte == static_cast<uint8_t>(text[position]);
            if (matches && node.token != no_token) best = std::min(best, needed[position + 1]);
            const bool descends = matches && node.after > index + 1;
            if (descends) end = node.after;
            index = descends ? index + 1 : node.after;
        }
        needed[start] = best + 1;
    }
    return needed;
}

}  // namespace millrace::server
