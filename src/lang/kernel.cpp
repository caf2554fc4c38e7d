#include "lang/kernel.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace millrace::lang {
namespace {

F32 combine_by_shuffles(F32 value, int lanes, Kernel::Combiner combine) {
    if (lanes == 1) return value;
    const F32 other = apply<F32>(Op::ShuffleXor, value, U32(lanes / 2));
    return combine_by_shuffles(combine(value, other), lanes / 2, combine);
}

/// Word i of the result is word order[i].
UVec4 gather(UVec4 words, const std::array<int, 4>& order) {
    if (std::ranges::is_sorted(order)) return words;
    return make_vec4(words[order[0]], words[order[1]], words[order[2]], words[order[3]]);
}

UVec4 scatter(UVec4 words, const std::array<int, 4>& order) {
    std::array<int, 4> inverse{};
    for (int i = 0; i < 4; ++i) inverse[order[i]] = i;
    return gather(words, inverse);
}

}  // namespace

Kernel::Kernel(Program& program, const Capabilities& capabilities, const Signature& signature)
    : program_(program), capabilities_(capabilities), signature_(signature) {
    program_.memories.resize(signature.binding_of.size(), {.space = Memory::Space::Operand, .name = "operand"});
}

U32 Kernel::argument(int index) const {
    require(index < signature_.arguments, "kernel ", signature_.name, " has no argument ", index);
    return U32::of(emit(Op::Argument, Kind::U32, {}, signature_.binding_of.size() + index));
}

Words Kernel::operand(int index, const char* name) {
    require(index < std::ssize(signature_.binding_of), "kernel ", signature_.name, " has no operand ", index);
    program_.memories[index].name = name;
    return Words(index);
}

Words Kernel::shared(const char* name, int words) {
    program_.memories.push_back({.space = Memory::Space::Shared, .name = name, .words = words});
    return Words(static_cast<int>(program_.memories.size()) - 1);
}

Counter Kernel::counter(const char* name) {
    program_.memories.push_back({.space = Memory::Space::Counter, .name = name, .words = 1});
    return Counter(static_cast<int>(program_.memories.size()) - 1);
}

void Kernel::when(Bool condition, const Body& then, const Body& otherwise) {
    emit(Op::If, Kind::None, {condition.number()});
    then();
    if (otherwise) {
        emit(Op::Else, Kind::None);
        otherwise();
    }
    emit(Op::End, Kind::None);
}

void Kernel::loop(const char* name, U32 begin, U32 end, U32 step, const LoopBody& body) {
    const int header = emit(Op::Loop, Kind::None, {begin.number(), end.number(), step.number()}, 0, name);
    body(U32::of(emit(Op::Index, Kind::U32, {}, header)));
    emit(Op::End, Kind::None);
}

void Kernel::long_loop(const char* name, U32 begin, U32 end, U32 step, const LoopBody& body) {
    const size_t header = program_.instructions.size();
    loop(name, begin, end, step, body);
    program_.instructions[header].detail = 1;
}

void Kernel::pin(const Body& body) { when(opaque(0) == 0, body); }

void Kernel::cached(const Body& body) {
    const size_t first = program_.instructions.size();
    body();
    for (Instruction& instruction : std::span(program_.instructions).subspan(first)) instruction.cached = true;
}

// The first argument is an offset in words, so its top bit is clear.
U32 Kernel::opaque(uint32_t value) const { return (U32::of(emit(Op::Argument, Kind::U32)) >> 31) + value; }

UVec4 Kernel::multiply_fragments(UVec4 a, U32 b0, U32 b1, UVec4 sums) const {
    const FragmentLayout& layout = capabilities_.fragments.value();
    const UVec4 result =
        apply<UVec4>(Op::FragmentMultiplyAdd, scatter(a, layout.a), b0, b1, scatter(sums, layout.sums));
    return gather(result, layout.sums);
}

// The instruction has its four sums as the halves of two words.
UVec4 Kernel::multiply_fragments_in_halves(std::span<const UVec4> a, std::span<const U32> b, UVec4 sums) const {
    const FragmentLayout& layout = capabilities_.fragments.value();
    std::vector<UVec4> chain{make_vec4(0, 0, 0, 0)};
    for (size_t i = 0; i < a.size(); ++i) {
        chain.push_back(
            apply<UVec4>(Op::FragmentMultiplyAddHalves, scatter(a[i], layout.a), b[2 * i], b[2 * i + 1], chain.back()));
    }
    const UVec4 halves = chain.back();
    const auto sum = [&](int i) {
        const U32 word = halves[layout.sums[i] / 2];
        return bits_of(as_float(sums[i]) + (layout.sums[i] % 2 == 0 ? low_half(word) : high_half(word)));
    };
    return make_vec4(sum(0), sum(1), sum(2), sum(3));
}

void Kernel::spread(int count, const LoopBody& body) {
    if (count == threads()) {
        body(thread());
    } else if (count < threads()) {
        when(thread() < count, [&] { body(thread()); });
    } else {
        const U32 begin = thread();
        const U32 end = count;
        const U32 step = threads();
        const size_t header = program_.instructions.size();
        loop("i", begin, end, step, body);
        program_.instructions[header].detail = 2;
    }
}

void Kernel::leave_if(Bool condition) {
    if (!open_exits_) return when(condition, [] { emit(Op::Return, Kind::None); });
    const auto count = [&](Op op) { return std::ranges::count(program_.instructions, op, &Instruction::op); };
    require(!is_early(), "kernel ", signature_.name, " leaves before it has waited for its inputs");
    require(count(Op::If) + count(Op::Loop) - count(Op::End) == *open_exits_, "kernel ", signature_.name,
            " leaves from within a branch or a loop");
    emit(Op::If, Kind::None, {(!condition).number()});
    ++*open_exits_;
}

void Kernel::run_to_end(const Body& body) {
    open_exits_ = 0;
    body();
    require(!is_early(), "kernel ", signature_.name, " never waits for its inputs");
    for (int left = std::exchange(open_exits_, std::nullopt).value_or(0); left > 0; --left) emit(Op::End, Kind::None);
}

void Kernel::break_if(Bool condition) {
    when(condition, [] { emit(Op::Break, Kind::None); });
}

void Kernel::await_inputs() {
    if (wait_) std::exchange(wait_, nullptr)();
}

std::vector<F32> Kernel::reduce(const std::vector<F32>& values, int lanes, Combiner combine) {
    require(std::has_single_bit(static_cast<unsigned>(lanes)) && threads() % lanes == 0, "kernel ", signature_.name,
            " reduces over ", lanes, " of ", threads(), " threads");
    int done = std::clamp(capabilities_.subgroup, 1, lanes);
    std::vector<F32> partial;
    partial.reserve(values.size());
    for (const F32& value : values) partial.push_back(combine_by_shuffles(value, done, combine));
    while (done < lanes) {
        const int factor = std::min(lanes / done, capabilities_.subgroup > 1 ? capabilities_.subgroup : 16);
        partial = combine_through_memory(partial, done, factor, combine);
        done *= factor;
    }
    return partial;
}

Words Kernel::reduction_memory(int words) {
    if (!reduction_memory_) {
        shared("reduction", 0);
        reduction_memory_ = static_cast<int>(program_.memories.size()) - 1;
    }
    int& size = program_.memories[*reduction_memory_].words;
    size = std::max(size, words);
    return Words(*reduction_memory_);
}

std::vector<F32> Kernel::exchange(const std::vector<F32>& values, int bit) {
    std::vector<F32> others;
    if (bit < capabilities_.subgroup) {
        for (const F32& value : values) others.push_back(apply<F32>(Op::ShuffleXor, value, U32(bit)));
        return others;
    }
    const int count = static_cast<int>(values.size());
    const int batch = std::clamp(reduction_bytes / 4 / threads(), 1, count);
    const Words memory = reduction_memory(batch * threads());
    for (int begin = 0; begin < count; begin += batch) {
        const int size = std::min(batch, count - begin);
        for (int i = 0; i < size; ++i) memory.store(thread() + i * threads(), values[begin + i]);
        barrier();
        for (int i = 0; i < size; ++i) others.push_back(memory.load_float((thread() ^ bit) + i * threads()));
        barrier();
    }
    return others;
}

/// From values that are combined over `done` threads, to `done * factor`.
std::vector<F32> Kernel::combine_through_memory(const std::vector<F32>& values, int done, int factor,
                                                Combiner combine) {
    const int slots = threads() / done;
    const int count = static_cast<int>(values.size());
    const int batch = std::clamp(reduction_bytes / 4 / slots, 1, count);
    const Words memory = reduction_memory(batch * slots);

    const U32 first = thread() / (done * factor) * factor;
    const std::function<F32(U32, int)> gather = [&](U32 at, int n) -> F32 {
        if (n == 1) return memory.load_float(at);
        const F32 left = gather(at, n / 2);
        return combine(left, gather(at + n / 2, n / 2));
    };
    std::vector<F32> combined;
    for (int begin = 0; begin < count; begin += batch) {
        const int size = std::min(batch, count - begin);
        const auto share = [&] {
            for (int i = 0; i < size; ++i) memory.store(thread() / done + i * slots, values[begin + i]);
        };
        done == 1 ? share() : when(thread() % done == 0, share);
        barrier();
        for (int i = 0; i < size; ++i) {
            const U32 at = first + i * slots;
            combined.push_back(capabilities_.subgroup > 1
                                   ? combine_by_shuffles(memory.load_float(at + thread() % factor), factor, combine)
                                   : gather(at, factor));
        }
        barrier();
    }
    return combined;
}

Program trace(const Capabilities& capabilities, const Signature& signature, const std::function<void(Kernel&)>& build) {
    Program program;
    const Building building(program);
    Kernel kernel(program, capabilities, signature);
    build(kernel);
    return program;
}

}  // namespace millrace::lang
