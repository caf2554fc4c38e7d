#include "cli/line_editor.h"

#include <editline/readline.h>

#include <cstdlib>
#include <memory>

namespace millrace::cli {

std::optional<std::string> read_message() {
    rl_outstream = stderr;
    rl_inhibit_completion = 1;
    std::string message;
    for (const char* prompt = "> ";; prompt = ". ") {
        const std::unique_ptr<char, void (*)(void*)> line(readline(prompt), std::free);
        if (!line) return std::nullopt;
        message += line.get();
        if (!message.ends_with('\\')) break;
        message.back() = '\n';
    }
    if (!message.empty()) add_history(message.c_str());
    return message;
}

}  // namespace millrace::cli
