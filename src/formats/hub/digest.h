#pragma once

#include <string>
#include <string_view>

#include "base/progress.h"

namespace millrace::formats {

/// In hexadecimal.
std::string sha256(std::string_view text);

/// The hub names a large file by its SHA-256, and a small one as Git does, by a SHA-1 of its size and bytes.
bool file_has_digest(const std::string& path, std::string_view digest, const Progress& progress, std::string_view task);

}  // namespace millrace::formats
