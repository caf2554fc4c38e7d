#include "base/log.h"
#include "base/os.h"
#include "cli/command.h"
#include "cli/progress_bar.h"
#include "cli/table.h"
#include "formats/mixes.h"
#include "formats/open.h"

namespace millrace::cli {
namespace {

int quantize(Flags& flags) {
    std::string model;
    std::string output;
    std::string mix;
    int threads = 0;
    flags.add_model(model);
    flags.add("OUT", output, "The GGUF file to write");
    flags.required();
    flags.add("TYPE", mix, "One of " + formats::mix_names());
    flags.required();
    flags.add("-t,--threads", threads, "Threads; 0 takes all cores", {0, 1024});
    flags.parse();
    quantize_model(model, output, mix, progress_bar(), threads);
    notice("wrote ", output, ", of ", readable_size(os::file_size(output)));
    return 0;
}

const Command command("quantize", "Convert a model to a GGUF file of another weight type", quantize);

}  // namespace
}  // namespace millrace::cli
