#pragma once

#include <vector>

#include "lang/program.h"

namespace millrace::lang {

/// The order of a program's text. It follows from what the statements use, not from the order in which C++ happened
/// to evaluate arguments. No value moves past a statement.
struct Schedule {
    std::vector<int> order;       ///< statements and the values that they need
    std::vector<bool> inlinable;  ///< for each instruction: it needs no name of its own
};

Schedule schedule(const Program& program);

}  // namespace millrace::lang
