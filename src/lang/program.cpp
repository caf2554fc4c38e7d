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

/// The operands of an unnamed sum of words whose second is a literal.
struct Offset {
    int rest;
    int literal;
};

std::optional<Offset> as_offset(int number) {
    const auto [op, kind, detail, operands, hint, cached] = current->instructions[number];
    if (op != Op::Add || kind != Kind::U32 || hint != nullptr || !literal(operands[1])) return std::nullopt;
    return Offset{operands[0], operands[1]};
}

/// Moves a literal term to the outside of a sum, where a driver can make it part of a load's address. Loads that differ
/// only in it then share a register.
std::optional<int> with_literal_last(Op op, int left, int right) {
    if (op != Op::Add && !(op == Op::Multiply && literal(right))) return std::nullopt;
    const auto apply = [](Op applied, int a, int b) { return emit(applied, Kind::U32, {a, b}); };
    if (op == Op::Add && literal(left)) return apply(op, right, left);
    if (const auto sum = as_offset(left)) {
        const auto [rest, term] = *sum;
        if (op == Op::Multiply) {
            const int scaled = apply(op, rest, right);
            return apply(Op::Add, scaled, apply(op, term, right));
        }
        return literal(right) ? apply(op, rest, apply(op, term, right)) : apply(op, apply(op, rest, right), term);
    }
    if (const auto sum = as_offset(right)) return apply(op, apply(op, left, sum->rest), sum->literal);
    return std::nullopt;
}

}  // namespace

int emit(Op op, Kind kind, std::initializer_list<int> operands, uint32_t detail, const char* hint) {
    Instruction instruction{.op = op, .kind = kind, .detail = detail, .hint = hint};
    std::ranges::copy(operands, instruction.operands.begin());
    if (kind == Kind::U32 && operands.size() == 2) {
        if (const auto same = without_idle_term(op, instruction.operands[0], instruction.operands[1])) return *same;
        if (const auto moved = with_literal_last(op, instruction.operands[0], instruction.operands[1])) return *moved;
    }
    if (op == Op::Load || op == Op::LoadVec4) {
        if (const auto sum = as_offset(instruction.operands[0]))
            instruction.operands = {sum->rest, sum->literal, -1, -1};
    }
    current->instructions.push_back(instruction);
    return static_cast<int>(current->instructions.size()) - 1;
}

Building::Building(Program& program) { current = &program; }
Building::~Building() { current = nullptr; }

uint64_t fingerprint(const Program& program) {
    uint64_t hash = 0;
    const auto add = [&](uint32_t word) { hash = std::rotl(hash ^ word, 29) * 0x9E3779B97F4A7C15U; };
    for (const Memory& memory : program.memories) add(memory.words);
    for (const Instruction& instruction : program.instructions) {
        add(static_cast<uint32_t>(instruction.op) << 8 | static_cast<uint32_t>(instruction.kind));
        add(instruction.detail);
        add(instruction.cached ? 1 : 0);
        for (const int operand : instruction.operands) add(operand);
    }
    return hash;
}

}  // namespace millrace::lang
