#include "engine/job.h"

#include "engine/sequence.h"

namespace millrace::engine {

Job::Job(std::shared_ptr<RequestChannel> channel, int index)
    : channel(std::move(channel)), index(index), tokens(this->channel->prompt(index)), prompt_length(length()) {}

std::vector<Token> Job::keys(int first, int count) const {
    std::vector<Token> keys(tokens.begin() + first, tokens.begin() + first + count);
    for (const PromptImage& image : images()) {
        for (int at = std::max(first, image.position); at < std::min(first + count, image.end()); at++)
            keys[at - first] = image.tile->key;
    }
    return keys;
}

std::vector<std::shared_ptr<ImageTile>> Job::unencoded() const {
    std::vector<std::shared_ptr<ImageTile>> tiles;
    for (const PromptImage& image : images())
        if (image.end() > sequence->length() && image.tile->features.data() == nullptr) tiles.push_back(image.tile);
    return tiles;
}

Update Job::update() const {
    return {.index = index,
            .prompt_tokens = prompt_length,
            .cached_tokens = cached_length,
            .generated_tokens = generated(),
            .drafted_tokens = drafted,
            .accepted_tokens = accepted};
}

}  // namespace millrace::engine
