#pragma once

namespace millrace::os {

/// While one exists, SIGTERM and SIGINT ask the program to stop in place of ending it. A second signal ends it.
class StopSignal {
public:
    StopSignal();
    StopSignal(const StopSignal&) = delete;
    StopSignal& operator=(const StopSignal&) = delete;
    ~StopSignal();

    /// Whether a signal has come, after waiting up to `seconds` for one.
    bool wait(int seconds) const;
};

}  // namespace millrace::os
