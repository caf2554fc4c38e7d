#include "lang/program.h"

#include <algorithm>
#include <optional>

namespace millrace::lang {
namespace {

thread_local Program* current = nullptr;

std::optional<uint32_t> literal(int number) {
    const Instruction& instruction = current->instructions[number];
    return instruction.op == Op::Literal ? std::optional(instruction.detail) : std::nullopt;
}

/// Index arithmetic is written for the general case. Dropping its idle terms keeps the text readable.
std::optional<int> without_idle_term(Op op, int left, int right) {
    const auto a = literal(left);
    const auto b = literal(right);
    switch (op) {
        case Op::Add:
            if (a && b) return emit(Op::Literal, Kind::U32, {}, *a + *b);
            if (a == 0U) return right;
            [[fallthrough]];
        case Op::Subtract:
        case Op::Or:
        case Op::Xor:
        case Op::ShiftLeft:
        case Op::ShiftRight: return b == 0U ? std::optional(left) : std::nullopt;
        case Op::Multiply:
            if (a && b) return emit(Op::Literal, Kind::U32, {}, *a * *b);
            if (b == 0U) return right;
            [[fallthrough]];
        case Op::Divide: return b == 1U || a == 0U ? std::optional(left) : std::nullopt;
        case Op::Remainder: return b == 1U ? std::optional(emit(Op::Literal, Kind::U32)) : std::nullopt;
        default: return std::nullopt;
    }
}

}  // namespace

int emit(Op op, Kind kind, std::initializer_list<int> operands, uint32_t detail, const char* hint) {
    Instruction instruction{.op = op, .kind = kind, .detail = detail, .hint = hint};
    std::ranges::copy(operands, instruction.operands.begin());
    if (kind == Kind::U32 && operands.size() == 2) {
        if (const auto same = without_idle_term(op, instruction.operands[0], instruction.operands[1])) return *same;
    }
    current->instructions.push_back(instruction);
    return static_cast<int>(current->instructions.size()) - 1;
}

Building::Building(Program& program) { current = &program; }
Building::~Building() { current = nullptr; }

}  // namespace millrace::lang
