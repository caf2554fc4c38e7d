// WebAssembly cannot map a file. A file gets addresses far past the memory's end, and what is to be read is copied.
#include <unistd.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/system.h"

namespace millrace::os {
namespace {

constexpr int offset_bits = 40;
constexpr size_t read_ahead_bytes = size_t{8} << 20;

/// By the high bits of their addresses.
std::map<uintptr_t, int> files;

/// Each read is a round trip to the browser's process, and weights are asked for in order, a few rows at a time.
struct ReadAhead {
    uintptr_t address = 0;
    std::vector<std::byte> bytes;
    /// Where the last part that was asked for ends.
    uintptr_t next = 0;
} ahead;

uintptr_t address_of(std::span<const std::byte> bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); }

/// Fewer bytes at the end of the file.
std::vector<std::byte> read(int file, uintptr_t address, size_t size) {
    std::vector<std::byte> bytes(size);
    const auto offset = static_cast<off_t>(address % (uintptr_t{1} << offset_bits));
    bytes.resize(std::max<ssize_t>(0, ::pread(file, bytes.data(), size, offset)));
    return bytes;
}

}  // namespace

std::span<const std::byte> system::map(int file, size_t size, std::atomic<bool>& /*spoiled*/, std::string_view path) {
    require(size >> offset_bits == 0, "cannot map ", path, ": it is too large");
    const uintptr_t number = files.empty() ? 1 : files.rbegin()->first + 1;
    files[number] = file;
    return {reinterpret_cast<const std::byte*>(number << offset_bits), size};  // NOLINT(performance-no-int-to-ptr)
}

void system::unmap(std::span<const std::byte> mapping) {
    files.erase(address_of(mapping) >> offset_bits);
    ahead = {};
}

void system::advise(std::span<const std::byte> /*part*/, bool /*is_needed*/) {}

std::vector<std::byte> Readable::copy_of(std::span<const std::byte> part) {
    const uintptr_t address = address_of(part);
    const auto file = files.find(address >> offset_bits);
    if (file == files.end()) return {};
    const auto is_held = [&] {
        return address >= ahead.address && address + part.size() <= ahead.address + ahead.bytes.size();
    };
    if (!is_held() && address == ahead.next && part.size() < read_ahead_bytes)
        ahead = {address, read(file->second, address, read_ahead_bytes)};
    ahead.next = address + part.size();
    if (is_held()) return {std::from_range, std::span(ahead.bytes).subspan(address - ahead.address, part.size())};
    std::vector<std::byte> copy = read(file->second, address, part.size());
    require(copy.size() == part.size(), "cannot read the model's file");
    return copy;
}

}  // namespace millrace::os
