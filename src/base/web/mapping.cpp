// WebAssembly cannot map a file. A file gets addresses far past the memory's end, and what is to be read is copied.
#include <unistd.h>

#include <map>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/system.h"

namespace millrace::os {
namespace {

constexpr int offset_bits = 40;

/// By the high bits of their addresses.
std::map<uintptr_t, int> files;

uintptr_t address_of(std::span<const std::byte> bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); }

}  // namespace

std::span<const std::byte> system::map(int file, size_t size, std::atomic<bool>& /*spoiled*/, std::string_view path) {
    require(size >> offset_bits == 0, "cannot map ", path, ": it is too large");
    const uintptr_t number = files.empty() ? 1 : files.rbegin()->first + 1;
    files[number] = file;
    return {reinterpret_cast<const std::byte*>(number << offset_bits), size};  // NOLINT(performance-no-int-to-ptr)
}

void system::unmap(std::span<const std::byte> mapping) { files.erase(address_of(mapping) >> offset_bits); }
void system::advise(std::span<const std::byte> /*part*/, bool /*is_needed*/) {}

std::vector<std::byte> Readable::copy_of(std::span<const std::byte> part) {
    const auto file = files.find(address_of(part) >> offset_bits);
    if (file == files.end()) return {};
    std::vector<std::byte> copy(part.size());
    const auto offset = static_cast<off_t>(address_of(part) - (file->first << offset_bits));
    require(::pread(file->second, copy.data(), copy.size(), offset) == std::ssize(copy),
            "cannot read the model's file");
    return copy;
}

}  // namespace millrace::os
