#pragma once

#include "base/progress.h"

namespace millrace::cli {

/// Shows on stderr how far each task has come, if it takes long enough to wonder: as a bar on a terminal, and as a
/// line now and then elsewhere.
Progress progress_bar();

/// On a steady clock that started with the program.
double seconds_since_start();

}  // namespace millrace::cli
