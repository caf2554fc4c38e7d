#pragma once

#include <memory>

#include "engine/host_bytes.h"
#include "media/image.h"
#include "text/token.h"

namespace millrace::engine {

/// Tokens from here on are no model's. In the prefix cache, each stands for the rows of one tile.
constexpr Token first_tile_key = 1 << 30;

/// An image, or a part of one that is encoded on its own. Requests to one model may share it.
struct ImageTile {
    media::Image pixels;
    int across = 0;  ///< tokens
    int down = 0;
    Token key = first_tile_key;  ///< no different tile has the same
    /// The scheduler's own: ImageTraits::features floats for each token, once it is encoded.
    HostBytes features;

    int tokens() const { return across * down; }
};

/// A tile whose tokens take the place of as many of the prompt's.
struct PromptImage {
    int position = 0;
    std::shared_ptr<ImageTile> tile;

    int end() const { return position + tile->tokens(); }
};

}  // namespace millrace::engine
