#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/cat.h"
#include "formats/metadata.h"
#include "text/vocabulary.h"

namespace millrace::test {

/// A vocabulary of the kind `model` that covers every byte. Its first tokens are <unk>, <s>, </s>, <|im_start|>,
/// <|im_end|>, the added <think>, and a mislabelled <|user|>. It merges runs of "a" and of spaces, and "th".
inline Metadata tiny_vocabulary(std::string_view model = "gpt2", const std::vector<std::string>& more_control = {}) {
    std::vector<std::string> tokens{"<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "<|user|>"};
    std::vector<int32_t> types{2, 3, 3, 3, 3, 4, 4};
    const auto spelled = [&](std::string_view text) {
        std::string result;
        append_spelled(result, text, model == "gpt2" ? Spelling::byte_level : Spelling::meta_space);
        return result;
    };
    const auto add = [&](std::string token, int32_t type) {
        tokens.push_back(std::move(token));
        types.push_back(type);
    };
    for (int byte = 0; byte < 256; ++byte) {
        if (model == "gpt2" || (byte >= ' ' && byte < 127)) add(spelled(std::string(1, static_cast<char>(byte))), 1);
        if (model != "gpt2") add(cat("<0x", "0123456789ABCDEF"[byte / 16], "0123456789ABCDEF"[byte % 16], '>'), 6);
    }
    std::vector<std::string> merges;
    for (const auto& [left, right] : std::vector<std::pair<std::string_view, std::string_view>>{
             {"a", "a"}, {"aa", "aa"}, {" ", " "}, {"t", "h"}, {" ", "th"}, {"<", "s"}, {"\"", ":"}, {"\"", "}"}}) {
        add(spelled(cat(left, right)), 1);
        merges.push_back(cat(spelled(left), ' ', spelled(right)));
    }
    merges.emplace_back("<s >");
    for (const std::string& token : more_control) add(token, 3);
    Metadata metadata;
    metadata.set_text("tokenizer.ggml.model", model);
    metadata.set_text("tokenizer.ggml.pre", "llama-bpe");
    metadata.set_texts("tokenizer.ggml.tokens", tokens);
    metadata.set_integers("tokenizer.ggml.token_type", types);
    metadata.set_texts("tokenizer.ggml.merges", merges);
    metadata.set_integer("tokenizer.ggml.bos_token_id", 1);
    metadata.set_integer("tokenizer.ggml.eos_token_id", 2);
    return metadata;
}

}  // namespace millrace::test
