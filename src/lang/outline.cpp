#include "lang/outline.h"

#include "base/error.h"
#include "base/numbers.h"

namespace millrace::lang {

Outline::Outline(const Program& program, const Schedule& schedule, const Signature& signature,
                 const Capabilities& capabilities)
    : signature(signature),
      capabilities(capabilities),
      arguments(static_cast<int>(signature.binding_of.size()) + signature.arguments + 3 * signature.folded) {
    for (const bool writable : signature.writable) storages.push_back({.writable = writable});
    int shared_bytes = 0;
    for (const Memory& memory : program.memories) {
        const bool operand = memory.space == Memory::Space::Operand;
        storage_of.push_back(operand ? signature.binding_of[storage_of.size()] : storages.size());
        if (!operand) storages.push_back({.space = memory.space, .words = memory.words});
        shared_bytes += round_up(memory.words * 4, 16);
    }
    require(shared_bytes <= capabilities.shared_bytes, "kernel ", signature.name, " needs ", shared_bytes,
            " bytes of workgroup memory, but the device has ", capabilities.shared_bytes);

    for (const int number : schedule.order) {
        const Instruction& instruction = program.instructions[number];
        const Op op = instruction.op;
        const auto storage = [&]() -> Storage& { return storages[storage_of[instruction.detail]]; };
        ops.insert(op);
        kinds.insert(instruction.kind);
        if (is_word_access(op)) storage().by_word = true;
        if (op == Op::Store) storage().stored_by_word = true;
        if (op == Op::LoadVec4 || op == Op::StoreVec4 || is_matrix_access(op)) storage().by_vec4 = true;
    }
    if (!is_chained()) return;
    check_early_accesses(program, schedule);
    for (size_t operand = 0; operand < signature.binding_of.size(); ++operand)
        storages[storage_of[operand]].unsettled |= !signature.settled[operand];
}

// Until its first buffer barrier, a kernel runs beside those that it depends on.
void Outline::check_early_accesses(const Program& program, const Schedule& schedule) const {
    for (const int number : schedule.order) {
        const Op op = program.instructions[number].op;
        const uint32_t memory = program.instructions[number].detail;
        if (op == Op::BufferBarrier) return;
        const bool is_access = op == Op::Load || op == Op::LoadVec4 || op == Op::Store || op == Op::StoreVec4;
        if ((!is_access && !is_matrix_access(op)) || memory >= signature.settled.size()) continue;
        require(!is_statement(op) && signature.settled[memory], "kernel ", signature.name, " uses ",
                program.memories[memory].name, " before it has waited for its inputs");
    }
}

Source Outline::source(std::string text) const {
    return {.name = signature.name,
            .text = std::move(text),
            .threads = signature.threads,
            .writable = signature.writable,
            .arguments = arguments,
            .uses_subgroups = uses_subgroups()};
}

}  // namespace millrace::lang
