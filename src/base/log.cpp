#include "base/log.h"

#include <cstdio>
#include <mutex>

namespace millrace {
namespace {

std::mutex log_mutex;
std::function<void(std::string_view)> log_sink;

}  // namespace

void set_log_sink(std::function<void(std::string_view)> sink) {
    const std::scoped_lock lock(log_mutex);
    log_sink = std::move(sink);
}

void log_line(std::string_view line) {
    const std::scoped_lock lock(log_mutex);
    if (log_sink) {
        log_sink(line);
    } else {
        std::fputs(cat("millrace: ", line, '\n').c_str(), stderr);
    }
}

}  // namespace millrace
