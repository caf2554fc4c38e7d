#pragma once

#include <set>
#include <string>
#include <vector>

#include "lang/print.h"
#include "lang/schedule.h"

namespace millrace::lang {

/// A binding, a workgroup array or a counter, and how the kernel uses it.
struct Storage {
    std::string name;
    Memory::Space space = Memory::Space::Operand;
    int words = 0;
    bool writable = true;
    bool by_word = false;
    bool by_vec4 = false;
    bool stored_by_word = false;
    bool unsettled = false;  ///< in a chain, another kernel may write it after this one has started
};

/// What a dialect needs to know to frame a kernel's body.
struct Outline {
    /// Fails if the device has too little workgroup memory.
    Outline(const Program& program, const Schedule& schedule, const Signature& signature,
            const Capabilities& capabilities);

    Source source(std::string text) const;

    const Signature& signature;
    const Capabilities& capabilities;
    std::vector<Storage> storages;   ///< bindings first
    std::vector<size_t> storage_of;  ///< for each of the program's memories
    int arguments = 0;
    std::set<Op> ops;
    std::set<Kind> kinds;

    bool uses_fragments() const {
        return ops.contains(Op::FragmentMultiplyAdd) || ops.contains(Op::FragmentMultiplyAddHalves);
    }
    bool uses_matrices() const {
        return uses_fragments() || kinds.contains(Kind::MatrixA) || kinds.contains(Kind::MatrixSum);
    }
    bool is_chained() const { return ops.contains(Op::BufferBarrier); }
    bool uses_subgroups() const { return uses_matrices() || ops.contains(Op::ShuffleXor); }

private:
    void check_early_accesses(const Program& program, const Schedule& schedule) const;
};

constexpr bool is_word_access(Op op) {
    return op == Op::Load || op == Op::Store || op == Op::LoadAtomic || op == Op::Increment;
}

constexpr bool is_matrix_access(Op op) {
    return op == Op::LoadMatrixRows || op == Op::LoadMatrixColumns || op == Op::StoreMatrixRows ||
           op == Op::StoreMatrixColumns;
}

}  // namespace millrace::lang
