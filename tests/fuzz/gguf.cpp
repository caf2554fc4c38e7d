// From a file's bytes to a loaded model and its first tokens. An input is tried as it is, and then as a header with
// constant weights after it, so that no mutation is spent on weights.
#include "formats/gguf.h"

#include "base/error.h"
#include "base/log.h"
#include "engine/memory.h"
#include "engine/scheduler.h"

namespace {

using namespace millrace;

constexpr size_t weight_bytes = 2 << 20;
constexpr size_t most_memory = 64 << 20;

void run(std::string bytes) {
    const Gguf file = Gguf::from_bytes(std::move(bytes));
    for (const auto& [key, value] : file.metadata().values()) static_cast<void>(file.metadata().describe(key));
    const engine::Options options{
        .devices = {"cpu"}, .threads = 1, .context = 16, .kept_sequences = 0, .batch = 4, .quiet = true};
    if (engine::estimate_memory(file, options).devices.at(0).total() > most_memory) return;
    engine::Scheduler scheduler(file, options);
    engine::Reply reply = scheduler.info().embeds
                              ? scheduler.embed({{0, 1}})
                              : scheduler.generate({.prompts = {{0, 1}}, .max_tokens = 2, .sampling = {.seed = 1}});
    reply.for_each([](const engine::Update& /*update*/) { return true; });
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
    set_log_sink([](std::string_view /*line*/) {});
    for (const size_t padding : {size_t{0}, weight_bytes}) {
        try {
            run(std::string(data, size).append(padding, '\x11'));
        } catch (const Error& error) {
            if (!std::string_view(error.what()).contains("truncated")) break;
        }
    }
    return 0;
}
