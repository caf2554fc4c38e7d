#pragma once

#include <string>

#include "formats/convert/family.h"

namespace millrace::formats {

/// Writes the `tokenizer.*` keys of a folder, for a model that embeds `size` tokens.
void convert_tokenizer(const std::string& folder, const Config& config, int64_t size, Metadata& out);

}  // namespace millrace::formats
