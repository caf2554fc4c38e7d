#pragma once

namespace millrace::os {

/// While one exists, SIGTERM and SIGINT ask the program to stop in place of ending it. A second signal ends it.
class StopSignal {
public:
    StopSignal();
    StopSignal(const StopSignal&) = delete;
    StopSignal& operator=(const StopSignal&) = delete;
    ~StopSignal();

    /// Returns once a signal has come.
    void wait() const;
};

}  // namespace millrace::os
