#include "base/stop_signal.h"

#include <semaphore.h>

#include <cerrno>
#include <csignal>
#include <ctime>

namespace millrace::os {
namespace {

sem_t arrived;

void handle_with(void (*handler)(int)) {
    std::signal(SIGTERM, handler);
    std::signal(SIGINT, handler);
}

void on_signal(int /*number*/) {
    std::signal(SIGTERM, SIG_DFL);
    std::signal(SIGINT, SIG_DFL);
    sem_post(&arrived);
}

}  // namespace

StopSignal::StopSignal() {
    sem_init(&arrived, 0, 0);
    handle_with(on_signal);
}

StopSignal::~StopSignal() { handle_with(SIG_DFL); }

bool StopSignal::wait(int seconds) const {
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += seconds;
    while (sem_timedwait(&arrived, &deadline) != 0) {
        if (errno != EINTR) return false;
    }
    return true;
}

}  // namespace millrace::os
