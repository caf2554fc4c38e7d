#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace millrace::cli {

using Table = std::vector<std::vector<std::string>>;

/// Lines with their columns aligned, each after `indent`.
std::string lay_out(const Table& rows, const std::string& indent = "");

/// Such as "258.3 MiB".
std::string readable_size(uint64_t bytes);

}  // namespace millrace::cli
