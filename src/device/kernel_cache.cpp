#include "device/kernel_cache.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/os.h"

namespace millrace {
namespace {

// An entry is a line with the checksum of the rest, then the whole key, then the binary.
constexpr std::string_view format = "millrace kernel 1";
constexpr uint64_t most_bytes = 512 << 20;

std::string digest(std::string_view bytes) { return cat(std::hash<std::string_view>{}(bytes)); }

std::string folder() { return os::cache_folder() + "/kernels/"; }

std::string path_of(std::string_view key) { return folder() + digest(key); }

}  // namespace

CachedKernel::CachedKernel(const DeviceInfo& device, std::string_view compiler, const Source& source)
    : key_(cat(format, '\0', device.description, '\0', device.driver, '\0', compiler, '\0', source.text, '\0')) {}

std::optional<std::string> CachedKernel::load() const {
    try {
        const std::string path = path_of(key_);
        if (!os::exists(path)) return std::nullopt;
        const std::string entry = os::read_file(path);
        const size_t line_end = entry.find('\n');
        const std::string_view rest = std::string_view(entry).substr(line_end + 1);
        if (entry.substr(0, line_end) != digest(rest) || !rest.starts_with(key_)) return std::nullopt;
        return std::string(rest.substr(key_.size()));
    } catch (const Error&) {
        return std::nullopt;
    }
}

void CachedKernel::store(std::string_view binary) const {
    const std::string rest = cat(key_, binary);
    try {
        os::write_atomically(path_of(key_), cat(digest(rest), '\n', rest));
        static std::atomic_flag pruned;
        if (!pruned.test_and_set()) prune_kernel_cache(most_bytes);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the kernel is compiled again next time
    }
}

void prune_kernel_cache(uint64_t limit) {
    struct Entry {
        std::string path;
        int64_t time;
        uint64_t size;
    };
    std::vector<Entry> entries;
    uint64_t total = 0;
    for (const std::string& name : os::list_folder(folder())) {
        const std::string path = folder() + name;
        total += entries.emplace_back(path, os::modified_time(path), os::file_size(path)).size;
    }
    if (total <= limit) return;
    std::ranges::sort(entries, {}, &Entry::time);
    for (auto oldest = entries.begin(); total > limit / 2; ++oldest) {
        os::remove(oldest->path);
        total -= oldest->size;
    }
}

}  // namespace millrace
