#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/metadata.h"
#include "quant/type.h"

namespace millrace {

namespace os {
class MappedFile;
}

/// A tensor's extents as GGUF orders them: the length of a row first, and 1 where unused.
using Extents = std::array<int64_t, 4>;

/// Such as "4096 x 11008".
std::string describe(const Extents& extents);

using MappedFiles = std::vector<std::shared_ptr<const os::MappedFile>>;

struct GgufTensor {
    std::string name;
    Type type = Type::F32;
    Extents extents{1, 1, 1, 1};      ///< all positive; a row is a whole number of blocks
    std::span<const std::byte> data;  ///< in the mapped file, aligned to 8 bytes at least; see os::Readable

    [[nodiscard]] int64_t rows() const { return extents[1] * extents[2] * extents[3]; }
    [[nodiscard]] int64_t elements() const { return extents[0] * rows(); }
};

/// An opened and checked GGUF model, with llama.cpp's keys and names whichever converter wrote it. Copies share the
/// mapping. It never changes, so any thread may read it.
class Gguf {
public:
    /// Maps a file of version 2 or 3, with its fellows if it is any shard of a split model.
    static Gguf open(const std::string& path);

    /// Reads a whole file's bytes, and keeps them. For tests and fuzzers.
    static Gguf from_bytes(std::string bytes, const std::string& name = "model.gguf");

    /// Reads the start of a file or of one shard, to judge it before the rest is at hand. Its tensors have no data.
    /// None if the header goes on past `start`.
    static std::optional<Gguf> from_header(std::span<const std::byte> start, const std::string& name);

    /// What to call the model in messages.
    [[nodiscard]] const std::string& path() const { return path_; }
    [[nodiscard]] const std::vector<std::string>& shard_paths() const { return shard_paths_; }
    [[nodiscard]] const Metadata& metadata() const { return metadata_; }
    [[nodiscard]] std::string_view architecture() const { return metadata_.text("general.architecture"); }

    /// In the file's order. Those of a type that Millrace cannot read are left out, and are an error only when they
    /// are asked for by name, or by require_known_types().
    [[nodiscard]] std::span<const GgufTensor> tensors() const { return tensors_; }
    void require_known_types() const;

    /// Of all tensors, whatever their types.
    [[nodiscard]] std::vector<std::string_view> tensor_names() const;

    /// Fails if a file was overwritten since it was opened. Call it after reading tensors' data, and before using the
    /// result.
    void require_unchanged() const;
    [[nodiscard]] const MappedFiles& files() const { return files_; }

    /// Null if it is absent.
    [[nodiscard]] const GgufTensor* find(std::string_view name) const;

    /// Fail, naming the tensor, if it is absent or has other extents than the metadata implies.
    [[nodiscard]] const GgufTensor& tensor(std::string_view name) const;
    [[nodiscard]] const GgufTensor& tensor(std::string_view name, std::initializer_list<int64_t> extents) const;

    /// Hints about a part of a tensor's data: start reading it from the disk; take it out of resident memory, as after
    /// an upload. It stays readable either way.
    void prefetch(std::span<const std::byte> data) const;
    void release(std::span<const std::byte> data) const;

private:
    struct Shard;
    void add(Shard& shard);
    void add_shards(Shard& named);
    void standardise();

    std::string path_;
    std::vector<std::string> shard_paths_;
    Metadata metadata_;
    std::vector<GgufTensor> tensors_;
    std::map<std::string, size_t, std::less<>> positions_;
    std::map<std::string, uint32_t, std::less<>> unknown_types_;
    MappedFiles files_;
    std::shared_ptr<const void> bytes_;  ///< keeps what the metadata points into
};

}  // namespace millrace
