#include "cli/progress_bar.h"

#include <chrono>
#include <memory>
#include <utility>

#include "base/log.h"
#include "base/printed.h"
#include "base/terminal.h"

namespace millrace::cli {
namespace {

const std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

class Bar {
public:
    Bar() = default;
    Bar(const Bar&) = delete;
    Bar& operator=(const Bar&) = delete;
    ~Bar() { erase(); }

    void show(std::string_view task, uint64_t done, uint64_t total) {
        const double now = seconds_since_start();
        if (task != task_) {
            task_ = task;
            due_ = now + interval();
        }
        const bool complete = done >= total;
        if (!complete && now < due_) return;
        due_ = now + interval();
        if (complete) {
            erase();
            task_.clear();
            return;
        }
        const double share = static_cast<double>(done) / static_cast<double>(total);
        const std::string figures = printed("%3.0f%% of %.0f MB", 100 * share, static_cast<double>(total) / 1e6);
        if (on_terminal_)
            draw(share, figures);
        else
            notice(task, ": ", figures);
    }

private:
    static constexpr const char* clear_line = "\r\x1b[K";

    double interval() const { return on_terminal_ ? 0.2 : 10; }

    void erase() {
        if (std::exchange(drawn_, false)) std::fputs(clear_line, stderr);
    }

    void draw(double share, const std::string& figures) {
        drawn_ = true;
        constexpr int width = 20;
        // The line must fit 80 columns to be redrawn. It ends at its start, so that a notice overwrites it.
        const std::string filled(static_cast<size_t>(share * width), '#');
        std::fprintf(stderr, "%s%.36s [%-*s] %s\r", clear_line, task_.c_str(), width, filled.c_str(), figures.c_str());
    }

    bool on_terminal_ = os::is_terminal(stderr);
    bool drawn_ = false;
    std::string task_;
    double due_ = 0;
};

}  // namespace

Progress progress_bar() {
    return [bar = std::make_shared<Bar>()](std::string_view task, uint64_t done, uint64_t total) {
        bar->show(task, done, total);
    };
}

double seconds_since_start() { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(); }

}  // namespace millrace::cli
