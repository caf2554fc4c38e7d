#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/numbers.h"
#include "base/os.h"
#include "cli/bench_report.h"
#include "cli/command.h"
#include "cli/model_flags.h"
#include "cli/progress_bar.h"
#include "cli/speculation_flags.h"
#include "engine/runner.h"
#include "engine/scheduler.h"

namespace millrace::cli {
namespace {

using Prompts = std::vector<std::vector<Token>>;

struct Settings {
    std::vector<int> prompts{512};
    std::vector<int> generations{128};
    std::vector<int> depths{0};
    std::vector<int> sequences{1};
    int rows = 1;
    int repeats = 5;
    bool no_warmup = false;
    std::string format = "md";
};

std::vector<BenchTest> tests_of(const Settings& settings) {
    std::vector<BenchTest> tests;
    for (const int depth : settings.depths) {
        for (const int sequences : settings.sequences) {
            for (const int prompt : settings.prompts)
                if (prompt > 0) tests.push_back({.prompt = prompt, .depth = depth, .sequences = sequences});
            for (const int generated : settings.generations)
                if (generated > 0) tests.push_back({.generated = generated, .depth = depth, .sequences = sequences});
        }
    }
    require<UsageError>(!tests.empty(), "-p and -n are both 0, which leaves nothing to time");
    return tests;
}

/// A draft stops short of a reply's limit, so a reply in steps of several rows is ended well before that.
int reply_limit(int tokens, int step_rows) { return step_rows > 1 ? tokens + 2 * step_rows : tokens; }

int64_t length_of(const BenchTest& test, int step_rows) {
    return int64_t{test.depth} + std::max(test.prompt, 1) + reply_limit(std::max(test.generated, 1), step_rows);
}

/// Room for every test's sequences to run at once. At depth there is room for the repeat before too, which would
/// otherwise outlast the depth itself in the prefix cache.
int context_for(const std::vector<BenchTest>& tests, int step_rows) {
    int64_t context = 0;
    for (const BenchTest& test : tests) {
        const int64_t length = round_up(length_of(test, step_rows), graph::page_size);
        const int64_t before =
            test.depth > 0 ? length - test.depth / graph::page_size * graph::page_size + graph::page_size : 0;
        context = std::max(context, (length + before) * test.sequences);
    }
    require<UsageError>(context <= engine::max_context, "the tests need a context of ", context, ", past the limit of ",
                        engine::max_context);
    return static_cast<int>(context);
}

/// Times requests as `run` makes them, with its default sampling.
class Timer {
public:
    /// In steps of several rows, tokens that were drafted do not count.
    Timer(engine::Scheduler& scheduler, int step_rows) : scheduler_(scheduler), step_rows_(step_rows) {}

    /// Prompts of varied tokens, no two of which start alike.
    Prompts fresh_prompts(int count, int length) {
        Prompts prompts = extended(Prompts(count), length);
        for (int i = 0; i < count && length > 0; i++)
            prompts[i][0] = (prompts[0][0] + i) % scheduler_.info().vocabulary;
        return prompts;
    }

    /// One repeat, in tokens a second. Only `past` is in the cache when the clock starts.
    double rate(const BenchTest& test, const Prompts& past) {
        // The state of a model that cannot be rewound is then in a checkpoint, and no later repeat computes it again.
        if (test.depth > 0) generate(forked(past, 1), 1, test.depth);
        // Each generated token takes one step: the first is sampled from a prompt of one token.
        const Prompts prompts = forked(past, std::max(test.prompt, 1));
        const double start = seconds_since_start();
        const auto [cached, generated] = generate(prompts, std::max(test.generated, 1), test.depth);
        const double seconds = seconds_since_start() - start;
        require(cached == test.depth * test.sequences, test.name(), " found ", cached,
                " tokens in the cache in place of ", test.depth * test.sequences, ", so its time would mislead");
        return (test.prompt > 0 ? test.prompt * test.sequences : generated) / seconds;
    }

    /// Compiles the test's kernels. A GPU that idled through that, or through the load, takes time to raise its clock.
    void warm_up(const BenchTest& test, const Prompts& past, bool on_gpu) {
        constexpr double seconds_to_doze = 1;
        constexpr double seconds_to_wake = 0.5;
        const double begin = seconds_since_start();
        rate(test, past);
        scheduler_.when_idle([](engine::Runner& runner) { runner.executor().wait_for_precompiling(); });
        const double start = seconds_since_start();
        const bool is_dozing = std::exchange(is_first_, false) || start > begin + seconds_to_doze;
        while (on_gpu && is_dozing && seconds_since_start() < start + seconds_to_wake) rate(test, past);
    }

private:
    Prompts extended(Prompts prompts, int count) {
        for (std::vector<Token>& prompt : prompts)
            for (int i = 0; i < count; i++)
                prompt.push_back(static_cast<Token>(graph::mix(++draws_) % scheduler_.info().vocabulary));
        return prompts;
    }

    /// No earlier request went on with the same token.
    Prompts forked(const Prompts& past, int count) {
        Prompts prompts = extended(past, count);
        for (std::vector<Token>& prompt : prompts)
            prompt[prompt.size() - count] = static_cast<Token>(++forks_ % scheduler_.info().vocabulary);
        return prompts;
    }

    /// Of all sequences together.
    struct Counts {
        int cached = 0;
        int generated = 0;
    };

    Counts generate(const Prompts& prompts, int tokens, int depth) {
        Counts counts;
        engine::Request request{.prompts = prompts,
                                .max_tokens = reply_limit(tokens, step_rows_),
                                .ignore_end = true,
                                .reuse = depth > 0,
                                .checkpoints = {depth},
                                .guesses_checkpoints = false};
        if (step_rows_ > 1) {
            // A step's last token is the one that was not drafted.
            request.stop_test = [tokens] {
                return [tokens, accepted = 0](const engine::Update& update) mutable {
                    return std::exchange(accepted, update.accepted_tokens) == update.accepted_tokens &&
                           update.generated_tokens >= tokens;
                };
            };
        }
        scheduler_.generate(std::move(request)).for_each([&](const engine::Update& update) {
            if (update.finish == engine::Finish::None) return true;
            counts.cached += update.cached_tokens;
            counts.generated += update.generated_tokens - (step_rows_ > 1 ? update.accepted_tokens : 0);
            return true;
        });
        return counts;
    }

    engine::Scheduler& scheduler_;
    int step_rows_;
    uint32_t draws_ = 0;
    uint32_t forks_ = 0;
    bool is_first_ = true;  ///< no test has been warmed up yet
};

std::vector<BenchMemory> memory_of(engine::Runner& runner) {
    std::vector<BenchMemory> memory;
    for (Device* device : runner.workspace().layout().placement.devices()) {
        BenchMemory& entry = memory.emplace_back(runner.workspace().footprint(*device));
        if (engine::is_cpu(*device)) continue;
        entry.peak_allocated = runner.devices().peak_allocated(*device);
        entry.taken = runner.devices().memory_taken(*device);
    }
    return memory;
}

void add_flags(Flags& flags, Settings& settings) {
    const Bounds<int> tokens{0, engine::max_context};
    flags.add("-p,--n-prompt", settings.prompts, "Tokens in a prompt; 0 for no such test", tokens);
    flags.add("-n,--n-gen", settings.generations, "Tokens to generate; 0 for no such test", tokens);
    flags.add("-d,--n-depth", settings.depths, "Tokens that are in each sequence before", tokens);
    flags.add("-np,--parallel", settings.sequences, "Sequences at once; the rate is their sum",
              {1, engine::max_sequences});
    flags.add("--step-rows", settings.rows,
              "Generate in steps of this many rows, a token and a draft; the rate is then of steps",
              {1, engine::max_draft + 1});
    flags.add("-r,--repetitions", settings.repeats, "Timed repeats of each test", {1});
    flags.add("--no-warmup", settings.no_warmup, "Do without the untimed repeats that compile the kernels");
    flags.add_choice("-o,--output", settings.format, {"md", "json"}, "The format");
}

int bench(Flags& flags) {
    Settings settings;
    engine::Options options{.speculation = {.ngram = false, .mtp = false}};
    add_flags(flags, settings);
    const ModelFlags model(flags, options);
    add_speculation(flags, options.speculation);
    flags.parse();
    if (settings.rows > 1) {
        options.speculation.ngram = options.speculation.fixed_length = true;
        options.speculation.most_tokens = settings.rows - 1;
    }
    std::vector<BenchTest> tests = tests_of(settings);
    options.context = context_for(tests, settings.rows);
    options.longest_extension = 0;
    for (const BenchTest& test : tests)
        options.longest_extension = std::max<int>(options.longest_extension, length_of(test, settings.rows));
    options.sequences = std::ranges::max(settings.sequences);
    options.kept_sequences =
        std::ranges::max(settings.depths) > 0 ? std::min(2 * options.sequences, engine::max_sequences) : 0;
    options.cache_ram = 0;

    const Gguf file = model.open();
    engine::Scheduler scheduler(file, options);
    BenchSetting setting{.model = os::name_of(file.path()), .load_seconds = seconds_since_start()};
    Timer timer(scheduler, settings.rows);
    timer.rate({.generated = 1}, Prompts(1));
    setting.first_token_seconds = seconds_since_start();
    for (const BenchTest& test : tests) {
        const int64_t length = length_of(test, settings.rows);
        require<UsageError>(length <= scheduler.info().context, test.name(), " needs a context of ", length,
                            " tokens, but the model's is ", scheduler.info().context);
    }
    scheduler.when_idle([&](engine::Runner& runner) {
        require<UsageError>(settings.rows <= runner.capacity().most_draft + 1, "--step-rows is ", settings.rows,
                            ", but this model verifies at most ", runner.capacity().most_draft + 1, " rows at once");
        for (Device* device : runner.workspace().layout().placement.devices())
            setting.devices += cat(setting.devices.empty() ? "" : ",", device->info().name);
    });

    if (settings.format == "md") print(markdown_heading());
    Prompts past;
    for (BenchTest& test : tests) {
        if (std::ssize(past) != test.sequences || std::ssize(past[0]) != test.depth)
            past = timer.fresh_prompts(test.sequences, test.depth);
        if (!settings.no_warmup) timer.warm_up(test, past, setting.devices != "cpu");
        scheduler.when_idle([](engine::Runner& runner) { runner.executor().reset_profile(); });
        for (int repeat = 0; repeat < settings.repeats; repeat++) test.rates.push_back(timer.rate(test, past));
        if (settings.format == "md") print(markdown_row(setting, test));
        if (options.profile) notice("the kernels of ", test.name(), ":");
        scheduler.when_idle([&](engine::Runner& runner) { model.report(runner); });
    }
    scheduler.when_idle([&](engine::Runner& runner) { setting.memory = memory_of(runner); });
    if (settings.format == "json") print(bench_json(setting, tests));
    if (!options.quiet) std::ranges::for_each(bench_summary(setting), log_line);
    return 0;
}

const Command command("bench", "Time prefill and decoding", bench);

}  // namespace
}  // namespace millrace::cli
