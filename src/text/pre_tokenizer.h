#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

/// How a family of BPE tokenizers cuts text into the words that are merged apart.
struct PreTokenizerRule {
    std::string_view names;             ///< The values of tokenizer.ggml.pre that mean it, with spaces between.
    std::vector<std::string> patterns;  ///< Each cuts the pieces of the one before into matches and gaps.
    bool takes_whole_words = false;     ///< A word that is a token is not merged.
    bool adds_bos = false;              ///< Unless the file says otherwise.
    bool composes = false;              ///< Text is brought to NFC first.
    bool groups_thousands = false;      ///< The first pattern's matches are cut into threes from the right.
    bool meta_space = false;            ///< Tokens are spelled as SentencePiece spells them.
};

const std::vector<PreTokenizerRule>& pre_tokenizer_rules();

/// An unknown name is an Error.
const PreTokenizerRule& find_pre_tokenizer_rule(std::string_view name);

class PreTokenizer {
public:
    using Visitor = std::function<void(std::string_view)>;

    explicit PreTokenizer(const PreTokenizerRule& rule);
    ~PreTokenizer();

    /// Visits the words of valid UTF-8 in order. None is empty.
    void split(std::string_view text, const Visitor& visit) const;

private:
    struct Pattern;
    struct Search;

    void split_from(size_t step, std::string_view text, Search& search) const;
    void split_thousands(std::string_view digits, Search& search) const;

    std::vector<Pattern> patterns_;
    bool groups_thousands_;
};

}  // namespace millrace
