#include "base/cat.h"
#include "cli/command.h"
#include "cli/progress_bar.h"
#include "formats/open.h"

namespace millrace::cli {
namespace {

int pull(Flags& flags) {
    std::string model;
    flags.add_model(model);
    flags.parse();
    print(cat(pull_model(model, progress_bar()), '\n'));
    return 0;
}

const Command command("pull", "Fetch or update a model, and print the path of its GGUF file", pull);

}  // namespace
}  // namespace millrace::cli
