#pragma once

#include <atomic>

#include "base/os.h"

namespace millrace::os {

#ifdef __EMSCRIPTEN__
constexpr bool maps_files = false;
#else
constexpr bool maps_files = true;
#endif

/// Bytes that may lie in a MappedFile, where they can be read. That is where they lie, except in a browser, which maps
/// no files and so has to copy them.
class Readable {
public:
    explicit Readable(std::span<const std::byte> part) : part_(part) {
        if constexpr (!maps_files) copy_ = copy_of(part);
    }

    [[nodiscard]] std::span<const std::byte> bytes() const { return copy_.empty() ? part_ : copy_; }
    [[nodiscard]] const std::byte* data() const { return bytes().data(); }

private:
    /// Empty if the part lies in no file.
    static std::vector<std::byte> copy_of(std::span<const std::byte> part);

    std::span<const std::byte> part_;
    std::vector<std::byte> copy_;
};

/// A read-only view of a regular file. Another program may overwrite the file under it, so whoever reads the view calls
/// `require_unchanged` before trusting what was read. Bytes that are gone read as zeros, in place of raising SIGBUS.
class MappedFile {
public:
    explicit MappedFile(std::string path);
    MappedFile(const MappedFile&) = delete;
    MappedFile& operator=(const MappedFile&) = delete;
    ~MappedFile();

    [[nodiscard]] const std::string& path() const { return path_; }
    [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }

    /// Fails, from then on, once the file was written to or could not be read. Renaming or deleting it is harmless.
    /// It costs one system call, and any thread may call it.
    void require_unchanged() const;

    /// Hints about `part`, which are ignored unless it lies in this file: start reading it from the disk; take it out
    /// of the process's resident memory. It stays readable either way.
    void prefetch(std::span<const std::byte> part) const;
    void release(std::span<const std::byte> part) const;

private:
    void advise(std::span<const std::byte> part, bool is_needed) const;
    [[nodiscard]] size_t fingerprint() const;

    std::string path_;
    Descriptor file_;
    std::span<const std::byte> bytes_;
    int64_t modified_ = 0;
    size_t fingerprint_ = 0;
    mutable std::atomic<int64_t> verified_at_ = 0;  ///< the change time at which the fingerprint last held
    mutable std::atomic<bool> spoiled_ = false;
};

}  // namespace millrace::os
