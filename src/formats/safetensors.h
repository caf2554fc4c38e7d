#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace millrace::formats {

struct SafeTensor {
    std::string name;
    std::string type;                 ///< as the format spells it, such as "BF16"
    std::vector<int64_t> shape;       ///< the outermost axis first
    std::span<const std::byte> data;  ///< within the file, and not aligned
};

/// The tensors of a whole safetensors file, each checked to lie within it and to have the size of its shape.
std::vector<SafeTensor> read_safetensors(const std::string& path, std::span<const std::byte> file);

}  // namespace millrace::formats
