#include "workgroup.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace millrace::simulator {
namespace {

using lang::Instruction;
using lang::Kind;
using lang::Op;

/// The threads that are running a block, in order.
using Threads = std::vector<uint32_t>;

class Workgroup {
public:
    Workgroup(Machine& machine, const Listing& listing, std::span<const std::span<Cell>> bindings,
              std::span<const uint32_t> arguments)
        : machine_(machine),
          listing_(listing),
          bindings_(bindings),
          arguments_(arguments),
          threads_(listing.signature.threads),
          lanes_(std::max(1, machine.capabilities.subgroup)),
          first_thread_(std::exchange(machine.threads, machine.threads + 3 * threads_)),
          barrier_(++machine.time),
          buffer_barrier_(machine.barrier),
          subgroup_barriers_(threads_),
          ended_(threads_),
          broke_(threads_) {
        machine.registers.resize(std::max(machine.registers.size(), listing.words));
        for (const lang::Memory& memory : listing.program.memories) shared_.emplace_back(memory.words);
    }

    void run(uint32_t group) {
        Threads all(threads_);
        std::ranges::iota(all, 0U);
        for (const int number : listing_.constants) {
            const auto [op, kind, detail, operands, hint, cached] = instruction(number);
            if (op == Op::Thread) {
                std::ranges::copy(all, values(number).begin());
            } else {
                std::ranges::fill(values(number), op == Op::Literal ? detail
                                                  : op == Op::Group ? group
                                                                    : arguments_[detail]);
            }
        }
        run_block(0, listing_.order.size(), all);
    }

private:
    const Instruction& instruction(int number) const { return listing_.program.instructions[number]; }

    std::span<uint32_t> values(int number) const {
        return std::span(machine_.registers)
            .subspan(listing_.registers[number].start, listing_.registers[number].words);
    }

    std::span<uint32_t> operand(int number, int index) const { return values(instruction(number).operands[index]); }

    void run_block(size_t place, size_t end, Threads active) {
        for (; place < end && !active.empty(); ++place) {
            const int number = listing_.order[place];
            const Op op = instruction(number).op;
            if (op == Op::If || op == Op::Loop) {
                place = op == Op::If ? branch(place, active) : loop(place, active);
                drop_ended(active);
            } else if (op == Op::Return) {
                for (const uint32_t thread : std::exchange(active, {})) ended_[thread] = true;
            } else if (op == Op::Break) {
                for (const uint32_t thread : std::exchange(active, {})) broke_[thread] = true;
            } else {
                step(number, active);
            }
        }
    }

    void drop_ended(Threads& active) const {
        std::erase_if(active, [&](uint32_t thread) { return ended_[thread] || broke_[thread]; });
    }

    /// This and `loop` return the place of their End.
    size_t branch(size_t place, const Threads& active) {
        const auto holds = operand(listing_.order[place], 0);
        Threads taking;
        Threads others;
        for (const uint32_t thread : active) (holds[thread] != 0 ? taking : others).push_back(thread);
        const size_t middle = listing_.block_ends[place];
        run_block(place + 1, middle, std::move(taking));
        if (instruction(listing_.order[middle]).op == Op::End) return middle;
        run_block(middle + 1, listing_.block_ends[middle], std::move(others));
        return listing_.block_ends[middle];
    }

    size_t loop(size_t place, Threads active) {
        constexpr int most_turns = 1 << 20;
        const int number = listing_.order[place];
        const auto index = values(number);
        const auto end = operand(number, 1);
        const auto stride = operand(number, 2);
        std::ranges::copy(operand(number, 0), index.begin());
        for (int turn = 0; turn < most_turns; ++turn) {
            std::erase_if(active, [&](uint32_t thread) { return ended_[thread] || index[thread] >= end[thread]; });
            if (active.empty()) return listing_.block_ends[place];
            run_block(place + 1, listing_.block_ends[place], active);
            std::erase_if(active, [&](uint32_t thread) { return std::exchange(broke_[thread], 0) != 0; });
            for (const uint32_t thread : active) index[thread] += stride[thread];
        }
        fail("loops without end");
    }

    void step(int number, const Threads& active) {
        const Instruction& now = instruction(number);
        switch (now.op) {
            case Op::Declare: return copy(operand(number, 0), values(number));
            case Op::Read: return copy(values(static_cast<int>(now.detail)), values(number));
            case Op::Assign: return assign(number, active);
            case Op::Component:
                return copy(operand(number, 0).subspan(now.detail * threads_, threads_), values(number));
            case Op::MakeVec4:
                for (int i = 0; i < 4; ++i) copy(operand(number, i), values(number).subspan(i * threads_));
                return;
            case Op::Load:
            case Op::LoadVec4: return load(number, active);
            case Op::Store:
            case Op::StoreVec4: return store(number, active);
            case Op::CounterRead:
            case Op::CounterAdd:
            case Op::CounterSet: return count(number, active);
            case Op::LoadMatrixRows:
            case Op::LoadMatrixColumns:
            case Op::StoreMatrixRows:
            case Op::StoreMatrixColumns:
                for (const uint32_t subgroup : whole_subgroups(active)) move_matrix(number, subgroup);
                return;
            case Op::MatrixLength:
                std::ranges::fill(values(number), machine_.liberties.operand_copies * machine_.capabilities.matrix->m *
                                                      machine_.capabilities.matrix->k / lanes_);
                return;
            case Op::MatrixMultiplyAdd:
                for (const uint32_t subgroup : whole_subgroups(active)) multiply_matrices(number, subgroup);
                return;
            case Op::FragmentMultiplyAdd:
            case Op::FragmentMultiplyAddHalves:
                for (const uint32_t subgroup : whole_subgroups(active)) multiply_fragments(number, subgroup * lanes_);
                return;
            case Op::ShuffleXor: return shuffle(number, active);
            case Op::AnyLane:
                for (const uint32_t subgroup : whole_subgroups(active)) {
                    const auto votes = operand(number, 0).subspan(subgroup * lanes_, lanes_);
                    std::ranges::fill(values(number).subspan(subgroup * lanes_, lanes_), std::ranges::max(votes));
                }
                return;
            case Op::Uniform:
                require(active.size() == threads_ && is_uniform(operand(number, 0)),
                        "takes a value for uniform that is not");
                return copy(operand(number, 0), values(number));
            case Op::Barrier:
                require(active.size() == threads_, "has a barrier that not all threads reach");
                barrier_ = ++machine_.time;
                return;
            case Op::LoadAtomic:
            case Op::Increment: return use_shared_word(number, active);
            case Op::Acquire: acquired_ = released_; return;
            case Op::BufferBarrier:
                require(active.size() == threads_, "has a barrier that not all threads reach");
                buffer_barrier_ = std::max(buffer_barrier_, acquired_);
                return;
            case Op::SubgroupBarrier:
                ++machine_.time;
                for (const uint32_t subgroup : whole_subgroups(active)) subgroup_barriers_[subgroup] = machine_.time;
                return;
            default: {
                std::array<const uint32_t*, 4> operands{};
                for (int i = 0; i < 4 && now.operands[i] >= 0; ++i) operands[i] = operand(number, i).data();
                return compute(now, instruction(now.operands[0]).kind, machine_.liberties, operands, values(number));
            }
        }
    }

    static void copy(std::span<const uint32_t> from, std::span<uint32_t> to) { std::ranges::copy(from, to.begin()); }

    static bool is_uniform(std::span<const uint32_t> words) {
        return std::ranges::adjacent_find(words, std::not_equal_to()) == words.end();
    }

    std::vector<uint32_t> whole_subgroups(const Threads& active) const {
        std::vector<uint32_t> subgroups;
        for (size_t i = 0; i < active.size(); i += lanes_) {
            require(active[i] % lanes_ == 0 && i + lanes_ <= active.size() &&
                        active[i + lanes_ - 1] == active[i] + lanes_ - 1,
                    "has a subgroup's operation that not all its lanes reach");
            subgroups.push_back(active[i] / lanes_);
        }
        return subgroups;
    }

    std::span<uint32_t> matrix_of(std::span<uint32_t> all, uint32_t subgroup) const {
        const size_t size = all.size() / (threads_ / lanes_);
        return all.subspan(subgroup * size, size);
    }

    void assign(int number, const Threads& active) const {
        const int variable = static_cast<int>(instruction(number).detail);
        const auto from = operand(number, 0);
        const auto to = values(variable);
        if (active.size() == threads_) return copy(from, to);
        if (is_matrix(instruction(variable).kind)) {
            for (const uint32_t subgroup : whole_subgroups(active))
                copy(matrix_of(from, subgroup), matrix_of(to, subgroup));
            return;
        }
        for (size_t first = 0; first < to.size(); first += threads_) {
            for (const uint32_t thread : active) to[first + thread] = from[first + thread];
        }
    }

    void shuffle(int number, const Threads& active) const {
        const auto own = operand(number, 0);
        const auto distance = operand(number, 1);
        const auto result = values(number);
        for (const uint32_t thread : active) {
            const uint32_t other = thread ^ distance[thread];
            const bool is_there = active.size() == threads_ || std::ranges::binary_search(active, other);
            result[thread] = distance[thread] < lanes_ && is_there ? own[other] : undefined;
        }
    }

    bool is_operand(uint32_t memory) const { return memory < listing_.signature.binding_of.size(); }

    /// `words` cells from element `index`, where an element is `unit` words.
    std::span<Cell> cells(uint32_t memory, uint32_t index, uint32_t unit, size_t words) {
        const auto all = is_operand(memory) ? bindings_[listing_.signature.binding_of[memory]] : shared_[memory];
        const uint32_t start = is_operand(memory) ? arguments_[memory] : 0;
        const size_t first = size_t{start / unit + index} * unit;
        if (start % unit != 0 || first + words > all.size()) {
            fail("reaches word ", first, " of ", listing_.program.memories[memory].name, ", which has ", all.size(),
                 " and starts at ", start);
        }
        return all.subspan(first, words);
    }

    /// A workgroup's barriers do not order its own accesses to buffers.
    Visitor visitor(uint32_t memory, uint32_t thread) const {
        const uint32_t subgroup = thread % threads_ / lanes_;
        const Touch now{machine_.time, first_thread_ + thread, subgroup};
        return is_operand(memory) ? Visitor{now, buffer_barrier_}
                                  : Visitor{now, barrier_, subgroup_barriers_[subgroup]};
    }

    void load(int number, const Threads& active) {
        const uint32_t memory = instruction(number).detail;
        const uint32_t words = instruction(number).op == Op::LoadVec4 ? 4 : 1;
        const auto index = operand(number, 0);
        const uint32_t offset = instruction(number).operands[1] >= 0 ? operand(number, 1)[0] : 0;
        const auto result = values(number);
        for (const uint32_t thread : active) {
            const Visitor reader = visitor(memory, thread);
            const auto from = cells(memory, index[thread] + offset, words, words);
            for (uint32_t i = 0; i < words; ++i) result[i * threads_ + thread] = from[i].read(reader);
        }
    }

    void store(int number, const Threads& active) {
        const uint32_t memory = instruction(number).detail;
        require(!is_operand(memory) || listing_.signature.writable[listing_.signature.binding_of[memory]],
                "writes to a binding that is read-only");
        const uint32_t words = instruction(number).op == Op::StoreVec4 ? 4 : 1;
        const auto index = operand(number, 0);
        const auto value = operand(number, 1);
        for (const uint32_t thread : active) {
            const Visitor writer = visitor(memory, thread);
            const auto to = cells(memory, index[thread], words, words);
            for (uint32_t i = 0; i < words; ++i) to[i].write(writer, value[i * threads_ + thread]);
        }
    }

    /// Additions are atomic among themselves, so they count as made by one thread, which no real one is.
    void count(int number, const Threads& active) {
        const auto [op, kind, memory, operands, hint, cached] = instruction(number);
        Cell& counter = shared_[memory][0];
        for (const uint32_t thread : active) {
            const Visitor who = visitor(memory, op == Op::CounterAdd ? threads_ : thread);
            const uint32_t before = op == Op::CounterSet ? 0 : counter.read(who);
            if (op != Op::CounterSet) values(number)[thread] = before;
            if (op != Op::CounterRead) counter.write(who, before + operand(number, 0)[thread]);
        }
    }

    /// Each poll sees only one increment more than the last, so a wait for too few leaves the rest unordered.
    void use_shared_word(int number, const Threads& active) {
        for (const uint32_t thread : active) {
            Cell& cell = cells(instruction(number).detail, operand(number, 0)[thread], 1, 1).front();
            const uint32_t count = cell.read(visitor(instruction(number).detail, thread));
            std::vector<uint32_t>& times = machine_.increments[&cell];
            require(count <= times.size(), "uses a counter that was not cleared");
            times.resize(count);
            if (instruction(number).op == Op::Increment) {
                times.push_back(++machine_.time);
                ++cell.bits;
                continue;
            }
            const uint32_t seen = values(number)[thread] = std::min(polls_++, count);
            if (seen > 0) released_ = std::max(released_, times[seen - 1]);
        }
    }

    /// No lane is promised an element, so loads and stores each count as made by a further thread of the subgroup.
    void move_matrix(int number, uint32_t subgroup) {
        const auto [op, result, memory, operands, hint, cached] = instruction(number);
        const bool stores = result == Kind::None;
        const Kind kind = stores ? Kind::MatrixSum : result;
        const bool by_rows = op == Op::LoadMatrixRows || op == Op::StoreMatrixRows;
        const auto [rows, columns] = extent_of(kind, *machine_.capabilities.matrix);
        const auto vec4 = operand(number, 0).subspan(subgroup * lanes_, lanes_);
        const auto stride = operand(number, 1).subspan(subgroup * lanes_, lanes_);
        require(is_uniform(vec4) && is_uniform(stride), "has lanes that differ on a matrix's place");
        const auto matrix = matrix_of(stores ? operand(number, 2) : values(number), subgroup);
        const Visitor who = visitor(memory, (stores ? 2 : 1) * threads_ + subgroup * lanes_);
        const int length = by_rows ? columns : rows;
        const int per_word = kind == Kind::MatrixSum ? 1 : 2;
        for (int line = 0; line < (by_rows ? rows : columns); ++line) {
            const auto words = cells(memory, vec4[0] + line * stride[0], 4, length / per_word);
            for (int i = 0; i < length; ++i) {
                uint32_t& element = matrix[by_rows ? line * columns + i : i * columns + line];
                if (stores) {
                    words[i].write(who, element);
                } else if (per_word == 1) {
                    element = words[i].read(who);
                } else {
                    element =
                        std::bit_cast<uint32_t>(half_value(words[i / 2].read(who) >> i % 2 * 16, machine_.liberties));
                }
            }
        }
    }

    void multiply_matrices(int number, uint32_t subgroup) const {
        const auto [m, n, k] = *machine_.capabilities.matrix;
        const auto a = matrix_of(operand(number, 0), subgroup);
        const auto b = matrix_of(operand(number, 1), subgroup);
        const auto sum = matrix_of(values(number), subgroup);
        copy(matrix_of(operand(number, 2), subgroup), sum);
        for (int row = 0; row < m; ++row) {
            for (int depth = 0; depth < k; ++depth) {
                const auto factor = std::bit_cast<float>(a[row * k + depth]);
                for (int column = 0; column < n; ++column) {
                    uint32_t& element = sum[row * n + column];
                    const float product = factor * std::bit_cast<float>(b[depth * n + column]);
                    element = std::bit_cast<uint32_t>(std::bit_cast<float>(element) + product);
                }
            }
        }
    }

    void multiply_fragments(int number, uint32_t first_lane) const {
        const Liberties& liberties = machine_.liberties;
        const uint32_t* a = operand(number, 0).data() + first_lane;
        const std::array b = {operand(number, 1).data() + first_lane, operand(number, 2).data() + first_lane};
        std::array<std::array<float, 16>, 16> rows{};
        std::array<std::array<float, 16>, 8> columns{};
        for (int depth = 0; depth < 16; ++depth) {
            const auto half = [&](uint32_t word) { return half_value(word >> depth % 2 * 16, liberties); };
            for (int row = 0; row < 16; ++row) {
                const int word = liberties.fragments.a[depth / 8 * 2 + row / 8];
                rows[row][depth] = half(a[word * threads_ + row % 8 * 4 + depth % 8 / 2]);
                if (row < 8) columns[row][depth] = half(b[depth / 8][row * 4 + depth % 8 / 2]);
            }
        }
        const uint32_t* before = operand(number, 3).data();
        uint32_t* after = values(number).data();
        const bool in_halves = instruction(number).op == Op::FragmentMultiplyAddHalves;
        for (int lane = 0; lane < 32; ++lane) {
            const auto at = [&](int word) { return word * threads_ + first_lane + lane; };
            std::array<uint32_t, 4> words{};
            for (int element = 0; element < 4; ++element) {
                const auto& row = rows[(liberties.reverses_rows ? 7 - lane / 4 : lane / 4) + element / 2 * 8];
                const int place = liberties.fragments.sums[element];
                const float first = in_halves ? half_value(before[at(place / 2)] >> place % 2 * 16, liberties)
                                              : std::bit_cast<float>(before[at(place)]);
                const float sum =
                    std::inner_product(row.begin(), row.end(), columns[lane % 4 * 2 + element % 2].begin(), first);
                words[in_halves ? place / 2 : place] |=
                    in_halves ? half_bits(sum, liberties) << place % 2 * 16 : std::bit_cast<uint32_t>(sum);
            }
            for (int word = 0; word < 4; ++word) after[at(word)] = words[word];
        }
    }

    Machine& machine_;
    const Listing& listing_;
    std::span<const std::span<Cell>> bindings_;
    std::span<const uint32_t> arguments_;
    uint32_t threads_;
    uint32_t lanes_;
    uint32_t first_thread_;
    uint32_t barrier_;
    uint32_t buffer_barrier_;  ///< accesses to buffers before this time are ordered before its own
    uint32_t released_ = 0;    ///< the time of the last increment that it has seen
    uint32_t acquired_ = 0;
    uint32_t polls_ = 0;
    std::vector<uint32_t> subgroup_barriers_;
    std::vector<bool> ended_;
    std::vector<uint8_t> broke_;  ///< out of the innermost loop
    std::vector<std::vector<Cell>> shared_;
};

}  // namespace

void run_workgroup(Machine& machine, const Listing& listing, std::span<const std::span<Cell>> bindings,
                   std::span<const uint32_t> arguments, uint32_t group) try {
    Workgroup(machine, listing, bindings, arguments).run(group);
} catch (const Error& error) {
    fail("kernel ", listing.signature.name, ", in workgroup ", group, " of ", listing.signature.threads, " threads, ",
         error.what());
}

}  // namespace millrace::simulator
