#pragma once

#include <string_view>

#include "cli/flags.h"

namespace millrace::cli {

/// A file adds its command by defining one of these at namespace scope:
///     const Command command("list", "Show the models that were fetched", list);
/// The function adds its flags, calls `flags.parse()`, does the work and returns the exit status. An exception
/// becomes the error line, with status 2 for a UsageError and 1 for any other.
struct Command {
    using Function = int (*)(Flags& flags);

    Command(const char* name, const char* summary, Function function) noexcept;

    const char* name;
    const char* summary;
    Function function;
    const Command* next;
};

/// Writes a result to stdout, at once. Fails if it cannot, as on a full disk.
void print(std::string_view text);

}  // namespace millrace::cli
