#include "kernels/gpu/chain.h"

#include "kernels/gpu/launch_builder.h"

namespace millrace::gpu {
namespace {

/// Each counter has a cache line to itself, since many workgroups poll it.
constexpr int words_of_a_counter = 32;

/// A poll takes about a third of a microsecond, so a workgroup gives up after about a second. It then raises the alarm,
/// which cuts every later wait to one round.
constexpr int polls_of_a_round = 2048;
constexpr int most_rounds = 1536;

void await(Kernel& k, Words counters, U32 word, U32 workgroups, Words alarm) {
    k.when(k.thread() == 0 && workgroups != 0, [&] {
        Var<U32> seen("seen", 0);
        k.long_loop("round", 0, most_rounds, 1, [&](U32) {
            k.long_loop("poll", 0, polls_of_a_round, 1, [&](U32) {
                seen = counters.load_atomic(word);
                k.break_if(seen.get() >= workgroups);
            });
            k.break_if(seen.get() >= workgroups);
            k.break_if(alarm.load_atomic(0) != 0);
        });
        k.when(seen.get() < workgroups, [&] { alarm.increment(0); });
        k.acquire();
    });
    k.buffer_barrier();
}

void signal(Kernel& k, Words counters, U32 word) {
    k.buffer_barrier();
    k.when(k.thread() == 0 && as_signed(word) >= 0, [&] { counters.increment(word); });
}

}  // namespace

Chain::Chain(graph::Graph& graph, int counters, const graph::Tensor& alarm)
    : counters_(graph.temporary(Type::I32, counters, words_of_a_counter)), alarm_(alarm) {}

bool Chain::can_take(const Launch& launch, const Capabilities& capabilities) {
    constexpr int own_arguments = 3;
    constexpr int for_folding = 3;
    const auto operands = std::ssize(launch.operands) + 2;
    return operands <= capabilities.max_bindings &&
           operands + std::ssize(launch.arguments) + own_arguments + for_folding <= Source::most_arguments;
}

Launch Chain::clearing() const {
    constexpr int threads = 128;
    LaunchBuilder builder("clear_counters");
    const Words counters(builder.bind("counters", {counters_, Operand::Access::Write}));
    const Argument count = builder.argument(counters_.rows);
    return builder.finish(1, threads, [=](Kernel& k) {
        k.loop("counter", k.thread(), count.in(k), threads, [&](U32 i) { counters.store(i * words_of_a_counter, 0); });
    });
}

// The link is in the arguments, so that one kernel serves the first layer, the last and all between.
void Chain::add(Launch& launch, const Link& link) const {
    // A barrier always comes before such a launch.
    for (Operand& operand : launch.operands) operand.settled |= launch.needs_idle_device;
    const auto is_settled = [&](int index) { return launch.operands[index].settled; };
    const bool starts_early = !launch.read_early.empty() && std::ranges::all_of(launch.read_early, is_settled);
    launch.key += " chained ";
    for (const Operand& operand : launch.operands) launch.key += operand.settled ? 's' : '-';
    const auto operand = static_cast<int>(launch.operands.size());
    const auto argument = static_cast<int>(launch.arguments.size());
    launch.operands.insert(launch.operands.end(),
                           {{counters_, Operand::Access::Update}, {alarm_, Operand::Access::Update}});
    launch.arguments.insert(launch.arguments.end(),
                            {static_cast<uint32_t>(link.awaits * words_of_a_counter), link.workgroups,
                             static_cast<uint32_t>(link.signals * words_of_a_counter)});
    launch.build = [=, build = std::move(launch.build)](Kernel& k) {
        const Words counters = k.operand(operand, "counters");
        const Words alarm = k.operand(operand + 1, "alarm");
        k.start_early([&] { await(k, counters, k.argument(argument), k.argument(argument + 1), alarm); });
        if (!starts_early) k.await_inputs();
        k.run_to_end([&] { build(k); });
        signal(k, counters, k.argument(argument + 2));
    };
}

}  // namespace millrace::gpu
