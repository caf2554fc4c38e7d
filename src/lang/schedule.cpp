#include "lang/schedule.h"

#include <algorithm>
#include <tuple>

namespace millrace::lang {
namespace {

struct Usage {
    int statement = 0;  ///< the first one at or after the instruction
    int rank = -1;      ///< when it was first needed
    int uses = 0;
    bool used_later = false;  ///< past `statement`, or by a loop's header, which is evaluated again and again
};

void visit(const Program& program, std::vector<Usage>& usage, int number, int& rank) {
    const Instruction& user = program.instructions[number];
    for (const int operand : user.operands) {
        if (operand < 0) continue;
        Usage& used = usage[operand];
        ++used.uses;
        used.used_later |= used.statement != usage[number].statement || user.op == Op::Loop;
        if (used.rank < 0) visit(program, usage, operand, rank);
    }
    usage[number].rank = rank++;
}

}  // namespace

Schedule schedule(const Program& program) {
    const int count = static_cast<int>(program.instructions.size());
    const auto op = [&](int number) { return program.instructions[number].op; };
    std::vector<Usage> usage(count);
    for (int number = count - 1, next = count; number >= 0; --number) {
        if (is_statement(op(number))) next = number;
        usage[number].statement = next;
    }
    for (int number = 0, rank = 0; number < count; ++number) {
        if (is_statement(op(number))) visit(program, usage, number, rank);
    }

    Schedule result{.inlinable = std::vector<bool>(count)};
    for (int number = 0; number < count; ++number) {
        const Usage& used = usage[number];
        if (used.rank < 0) continue;
        result.order.push_back(number);
        const bool pure_once = op(number) < Op::Read && used.uses == 1 && program.instructions[number].hint == nullptr;
        result.inlinable[number] = is_atom(op(number)) || (!used.used_later && (pure_once || op(number) == Op::Read));
    }
    std::ranges::sort(result.order, {}, [&](int number) {
        return std::tuple(usage[number].statement, is_statement(op(number)), usage[number].rank);
    });
    return result;
}

}  // namespace millrace::lang
