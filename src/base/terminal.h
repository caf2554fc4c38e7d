#pragma once

#include <cstdio>

namespace millrace::os {

bool is_terminal(std::FILE* stream);

/// While one exists, Ctrl-C sets a flag in place of ending the program. A second Ctrl-C ends it after all.
class InterruptFlag {
public:
    InterruptFlag();
    InterruptFlag(const InterruptFlag&) = delete;
    InterruptFlag& operator=(const InterruptFlag&) = delete;
    ~InterruptFlag();

    [[nodiscard]] bool is_set() const;

private:
    void (*previous_)(int);
};

}  // namespace millrace::os
