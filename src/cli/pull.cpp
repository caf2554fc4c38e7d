#include "base/error.h"
#include "cli/command.h"
#include "cli/progress_bar.h"
#include "engine/header.h"
#include "engine/memory.h"
#include "formats/open.h"
#include "models/model.h"
#include "text/tokenizer.h"

namespace millrace::cli {
namespace {

void require_runnable(const Gguf& file) {
    if (models::is_assistant(file)) return;
    const Tokenizer tokenizer(file.metadata());
    // The user of an encoder that names no pooling chooses one.
    const bool is_encoder = !file.metadata().flag(cat(file.architecture(), ".attention.causal"), true);
    try {
        engine::estimate_memory(file, {.devices = {"cpu"}, .context = 1, .pooling = is_encoder ? "mean" : ""});
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): it may be meant for another device or computer
    }
}

int pull(Flags& flags) {
    std::string model;
    flags.add_model(model);
    flags.parse();
    print(cat(pull_model(model, {engine::require_supported, require_runnable}, progress_bar()), '\n'));
    return 0;
}

const Command command("pull", "Fetch or update a model, and print the path of its GGUF file", pull);

}  // namespace
}  // namespace millrace::cli
