#include "device/kernel_cache.h"

#include "base/error.h"
#include "base/os.h"

namespace millrace {
namespace {

// An entry is a line with the checksum of the rest, then the whole key, then the binary.
constexpr std::string_view format = "millrace kernel 1";

std::string digest(std::string_view bytes) { return cat(std::hash<std::string_view>{}(bytes)); }

std::string path_of(std::string_view key) { return cat(os::cache_folder(), "/kernels/", digest(key)); }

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
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the kernel is compiled again next time
    }
}

}  // namespace millrace
