#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "formats/metadata.h"
#include "text/segmenter.h"
#include "text/utf8.h"
#include "text/vocabulary.h"

namespace millrace {
namespace {

using Character = utf8proc_int32_t;

bool is_space(Character character) {
    const utf8proc_category_t category = utf8proc_category(character);
    return character == '\t' || character == '\n' || character == '\r' ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_dropped(Character character) {
    return character == 0xFFFD || utf8proc_category(character) >= UTF8PROC_CATEGORY_CC;
}

bool is_punctuation(Character character) {
    const utf8proc_category_t category = utf8proc_category(character);
    const utf8proc_category_t last = character < 128 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO;
    return category >= UTF8PROC_CATEGORY_PC && category <= last;
}

bool is_ideograph(Character character) {
    constexpr std::array<std::array<Character, 2>, 7> blocks{{{0x3400, 0x4DBF},
                                                              {0x4E00, 0x9FFF},
                                                              {0xF900, 0xFAFF},
                                                              {0x20000, 0x2A6DF},
                                                              {0x2A700, 0x2B81F},
                                                              {0x2B920, 0x2CEAF},
                                                              {0x2F800, 0x2FA1F}}};
    return std::ranges::any_of(blocks,
                               [&](const auto& block) { return character >= block[0] && character <= block[1]; });
}

class WordPieceSegmenter final : public Segmenter {
public:
    WordPieceSegmenter(const Metadata& metadata, const Vocabulary& vocabulary)
        : vocabulary_(vocabulary),
          lowercase_(metadata.flag("tokenizer.ggml.normalizer.lowercase", true)),
          strip_accents_(metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase_)) {
        require(vocabulary.unknown != no_token, "tokenizer.ggml.unknown_token_id is missing, and WordPiece needs it");
    }

    void encode(std::string_view text, std::vector<Token>& tokens) const override {
        Word word;
        for (size_t position = 0; position < text.size();) {
            const auto character = static_cast<Character>(read_character(text, position));
            if (is_space(character)) {
                end_word(word, tokens);
            } else if (!is_dropped(character)) {
                add_normalised(character, word, tokens);
            }
        }
        end_word(word, tokens);
    }

private:
    struct Word {
        std::string spelled{meta_space};
        size_t characters = 0;
    };

    void add_normalised(Character character, Word& word, std::vector<Token>& tokens) const {
        std::array<Character, 8> parts{character};
        utf8proc_ssize_t count = 1;
        if (strip_accents_) {
            count = utf8proc_decompose_char(character, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
        }
        for (utf8proc_ssize_t index = 0; index < count; ++index) {
            const Character part = parts[index];
            if (strip_accents_ && utf8proc_category(part) == UTF8PROC_CATEGORY_MN) continue;
            const bool stands_alone = is_punctuation(part) || is_ideograph(part);
            if (stands_alone) end_word(word, tokens);
            append_character(word.spelled, lowercase_ ? utf8proc_tolower(part) : part);
            ++word.characters;
            if (stands_alone) end_word(word, tokens);
        }
    }

    void end_word(Word& word, std::vector<Token>& tokens) const {
        constexpr size_t longest_word = 100;
        if (word.characters == 0) return;
        const size_t first = tokens.size();
        if (word.characters > longest_word || !cover(word.spelled, tokens)) {
            tokens.resize(first);
            tokens.push_back(vocabulary_.unknown);
        }
        word.spelled = meta_space;
        word.characters = 0;
    }

    bool cover(std::string_view word, std::vector<Token>& tokens) const {
        while (!word.empty()) {
            size_t length = word.size();
            while (length > 0 && vocabulary_.spellings.find(word.substr(0, length)) == no_token) --length;
            if (length == 0 || word.substr(0, length) == meta_space) return false;
            tokens.push_back(vocabulary_.spellings.find(word.substr(0, length)));
            word.remove_prefix(length);
        }
        return true;
    }

    const Vocabulary& vocabulary_;
    bool lowercase_;
    bool strip_accents_;
};

}  // namespace

std::unique_ptr<Segmenter> make_word_piece_segmenter(const Metadata& metadata, const Vocabulary& vocabulary) {
    return std::make_unique<WordPieceSegmenter>(metadata, vocabulary);
}

}  // namespace millrace
