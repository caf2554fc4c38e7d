#include "engine/logits.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/numbers.h"
#include "base/os.h"
#include "cli/command.h"
#include "cli/input.h"
#include "cli/model_flags.h"
#include "cli/speculation_flags.h"
#include "engine/runner.h"

namespace millrace::cli {
namespace {

std::vector<Token> read_tokens(const std::string& path) {
    constexpr const char* spaces = " \t\r\n";
    const std::string text = read_input(path);
    std::vector<Token> tokens;
    for (size_t start = text.find_first_not_of(spaces); start != std::string::npos;) {
        const std::string_view word = std::string_view(text).substr(start, text.find_first_of(spaces, start) - start);
        const auto [end, error] = std::from_chars(word.begin(), word.end(), tokens.emplace_back());
        require(error == std::errc() && end == word.end(), path, " holds '", printable(word),
                "', which is not a token id; write whole numbers with spaces between them");
        start = text.find_first_not_of(spaces, start + word.size());
    }
    require(!tokens.empty(), path, " holds no token ids");
    return tokens;
}

/// Version 1.0 of NumPy's format, for a float32 matrix.
std::string npy_header(size_t rows, int columns) {
    using namespace std::string_view_literals;
    constexpr std::string_view magic = "\x93NUMPY\x01\x00"sv;
    constexpr size_t before_text = magic.size() + 2;
    std::string text = cat("{'descr': '<f4', 'fortran_order': False, 'shape': (", rows, ", ", columns, "), }");
    text.resize(round_up(before_text + text.size() + 1, 64) - before_text - 1, ' ');
    text += '\n';
    return cat(magic, static_cast<char>(text.size()), '\0', text);
}

int logits(Flags& flags) {
    std::string tokens_path;
    std::string output_path;
    int mtp_step = 0;
    engine::Options options;
    flags.add_path("--tokens", tokens_path, "A file of token ids, with spaces between them");
    flags.required();
    flags.add_path("-o,--output", output_path, "The .npy file for float32 logits [tokens, vocabulary]");
    flags.required();
    flags.add("--mtp-step", mtp_step, "Write the logits of this step of the MTP head's drafts, not the model's", {0});
    add_context(flags, options);
    const ModelFlags model(flags, options);
    add_speculation(flags, options.speculation);
    flags.parse();

    const std::vector<Token> tokens = read_tokens(tokens_path);
    const int length = static_cast<int>(std::min<size_t>(tokens.size(), engine::max_context));
    require<UsageError>(mtp_step < length, "--mtp-step ", mtp_step, " needs more than ", length, " tokens");
    options.all_logits = mtp_step == 0;
    options.sees_images = false;
    if (options.context == 0) options.context = length;
    options.batch_limit = std::min(options.batch_limit, length);
    options.batch = std::min(options.batch, length);
    os::AtomicFile output(output_path);
    engine::Runner runner(model.open(), options);
    output.write(npy_header(tokens.size() - mtp_step, runner.model().vocabulary));
    const auto write = [&](int, std::span<const float> row) { output.write(std::as_bytes(row)); };
    if (mtp_step == 0)
        engine::evaluate(runner, tokens, model.batch(), 0, write);
    else
        engine::evaluate_drafts(runner, tokens, mtp_step, write);
    output.commit();
    model.report(runner);
    return 0;
}

const Command command("logits", "Write the logits for a list of token ids", logits);

}  // namespace
}  // namespace millrace::cli
