#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "device/capabilities.h"
#include "lang/print.h"
#include "lang/value.h"

namespace millrace::lang {

enum class Order { Rows, Columns };

/// An operand or a workgroup array. A load happens where it is written. UVec4 i is words 4i to 4i + 3; an operand
/// that is accessed by vec4s must start at a multiple of 16 bytes, and its binding must end at one.
class Words {
public:
    explicit Words(int memory) : memory_(memory) {}

    U32 load(U32 word) const { return U32::of(emit(Op::Load, Kind::U32, {word.number()}, memory_)); }
    F32 load_float(U32 word) const { return as_float(load(word)); }
    UVec4 load_vec4(U32 vec4) const { return UVec4::of(emit(Op::LoadVec4, Kind::UVec4, {vec4.number()}, memory_)); }
    void store(U32 word, U32 value) const { emit(Op::Store, Kind::None, {word.number(), value.number()}, memory_); }
    void store(U32 word, F32 value) const { store(word, bits_of(value)); }
    void store_vec4(U32 vec4, UVec4 value) const {
        emit(Op::StoreVec4, Kind::None, {vec4.number(), value.number()}, memory_);
    }

    // A word that workgroups share. These need Capabilities::chains.

    U32 load_atomic(U32 word) const { return U32::of(emit(Op::LoadAtomic, Kind::U32, {word.number()}, memory_)); }
    /// It releases what this thread has written to operands, or has seen written.
    void increment(U32 word) const { emit(Op::Increment, Kind::None, {word.number()}, memory_); }

    /// The whole subgroup calls these alike. `stride` is in vec4s, from one row, or column, to the next.
    template <class Matrix>
    Matrix load_matrix(U32 vec4, U32 stride, Order order) const {
        const Op op = order == Order::Rows ? Op::LoadMatrixRows : Op::LoadMatrixColumns;
        return Matrix::of(emit(op, Matrix::kind, {vec4.number(), stride.number()}, memory_));
    }
    void store_matrix(U32 vec4, U32 stride, Order order, MatrixSum value) const {
        const Op op = order == Order::Rows ? Op::StoreMatrixRows : Op::StoreMatrixColumns;
        emit(op, Kind::None, {vec4.number(), stride.number(), value.number()}, memory_);
    }

private:
    int memory_;
};

/// An atomic word of the workgroup.
class Counter {
public:
    explicit Counter(int memory) : memory_(memory) {}

    void set(U32 value) const { emit(Op::CounterSet, Kind::None, {value.number()}, memory_); }
    U32 get() const { return U32::of(emit(Op::CounterRead, Kind::U32, {}, memory_)); }
    /// Returns what it held before.
    U32 add(U32 value) const { return U32::of(emit(Op::CounterAdd, Kind::U32, {value.number()}, memory_)); }

private:
    int memory_;
};

/// A kernel being written: C++ runs now and decides what the kernel is; values and these calls become its text.
class Kernel {
public:
    using Body = std::function<void()>;
    using LoopBody = std::function<void(U32)>;
    using Combiner = F32 (*)(F32, F32);

    Kernel(Program& program, const Capabilities& capabilities, const Signature& signature);

    const Capabilities& capabilities() const { return capabilities_; }
    int threads() const { return signature_.threads; }
    U32 thread() const { return U32::of(emit(Op::Thread, Kind::U32)); }
    U32 group_id() const { return U32::of(emit(Op::Group, Kind::U32)); }
    U32 argument(int index) const;
    bool is_early() const { return wait_ != nullptr; }
    /// `name` shows in the text.
    Words operand(int index, const char* name);

    Words shared(const char* name, int words);
    Counter counter(const char* name);

    /// Names a value in the text.
    template <class T>
    T let(const char* name, T value) {
        program_.instructions[value.number()].hint = name;
        return value;
    }

    template <class T>
    std::vector<Var<T>> vars(const char* name, int count, T first) {
        std::vector<Var<T>> all;
        all.reserve(count);
        for (int i = 0; i < count; ++i) all.emplace_back(name, first);
        return all;
    }

    void when(Bool condition, const Body& then, const Body& otherwise = {});
    void loop(const char* name, U32 begin, U32 end, U32 step, const LoopBody& body);
    /// A loop that the driver is asked not to unroll. Unrolling a long body only fills the instruction cache, and lets
    /// the loads for the next turn slide down to their use.
    void long_loop(const char* name, U32 begin, U32 end, U32 step, const LoopBody& body);
    /// Keeps the loads that `body` assigns to variables from sliding down to their use, by a branch that is always
    /// taken.
    void pin(const Body& body);
    /// In a chain, a load of what another kernel wrote bypasses the compute unit's cache. Those in `body` need not.
    /// Their addresses must differ from turn to turn of a long loop that has several, so that no compiler can move them
    /// out.
    void cached(const Body& body);
    /// A constant that the driver must hold in a register, where an instruction has room for only one literal.
    U32 opaque(uint32_t value) const;
    /// Shares out 0 to count - 1 among the workgroup's threads.
    void spread(int count, const LoopBody& body);
    /// Ends the thread. With a barrier still to come, the condition must be the same for the whole workgroup.
    void leave_if(Bool condition);
    /// In `body`, a thread that leaves goes on after it. It may not leave from within a branch or a loop.
    void run_to_end(const Body& body);

    // These four need Capabilities::chains.

    /// Ends the innermost loop.
    void break_if(Bool condition);
    /// From here on the thread sees what was released by the increments that it has seen.
    void acquire() { emit(Op::Acquire, Kind::None); }
    /// As `barrier`, for the accesses to operands.
    void buffer_barrier() { emit(Op::BufferBarrier, Kind::None); }
    /// Declares that the kernel may start before those that it depends on have ended, and how it waits for them.
    void start_early(Body wait) { wait_ = std::move(wait); }

    /// sums + a x b on the tensor cores, for halves a [16, 16] and b [16, 8] and floats sums [16, 8]. Needs
    /// Capabilities::fragments, and the whole subgroup calls it. Each lane holds a fragment of each. In lane 4g + t:
    ///   a     word i is row g + 8 (i % 2), columns 2t + 8 (i / 2) and the next;
    ///   b     word i is column g, rows 2t + 8i and the next;
    ///   sums  word i is row g + 8 (i / 2), column 2t + i % 2.
    UVec4 multiply_fragments(UVec4 a, U32 b0, U32 b1, UVec4 sums) const;

    /// sums + a[0] x b[0, 1] + a[1] x b[2, 3] + ..., where the tensor cores add the products in halves, which must not
    /// overflow. Needs Capabilities::half_sums.
    UVec4 multiply_fragments_in_halves(std::span<const UVec4> a, std::span<const U32> b, UVec4 sums) const;

    /// Whether it holds in any lane. Needs Capabilities::fragments, and the whole subgroup calls it.
    Bool any_lane(Bool condition) const { return apply<Bool>(Op::AnyLane, condition); }

    // Every thread of the workgroup must reach the calls below.

    /// Orders accesses to workgroup arrays.
    void barrier() { emit(Op::Barrier, Kind::None); }
    /// Ends the time in which the kernel `is_early`. Until then it writes no operand, and reads only settled ones.
    void await_inputs();
    /// As `barrier`, within each subgroup alone. Needs Capabilities::matrix.
    void subgroup_barrier() { emit(Op::SubgroupBarrier, Kind::None); }
    /// Declares a value, which came through workgroup or writable memory, the same in all threads, so that it may
    /// decide whether a barrier is reached.
    U32 uniform(U32 value) { return U32::of(emit(Op::Uniform, Kind::U32, {value.number()})); }
    /// Combines each value over aligned teams of `lanes` threads, a power of two; all get the same bits. It uses
    /// shuffles as far as the subgroup reaches and, beyond that, barriers and up to `reduction_bytes` of workgroup
    /// memory.
    std::vector<F32> reduce(const std::vector<F32>& values, int lanes, Combiner combine);
    /// The values of the thread whose number differs by `bit`, a power of two. It works as `reduce` does.
    std::vector<F32> exchange(const std::vector<F32>& values, int bit);
    F32 lane_sum(F32 value, int lanes) { return reduce({value}, lanes, add)[0]; }
    F32 lane_max(F32 value, int lanes) { return reduce({value}, lanes, larger)[0]; }
    F32 workgroup_sum(F32 value) { return lane_sum(value, threads()); }
    F32 workgroup_max(F32 value) { return lane_max(value, threads()); }

    static F32 add(F32 a, F32 b) { return a + b; }
    static F32 larger(F32 a, F32 b) { return max(a, b); }
    static constexpr int reduction_bytes = 4096;

private:
    Words reduction_memory(int words);
    std::vector<F32> combine_through_memory(const std::vector<F32>& values, int done, int factor, Combiner combine);

    Program& program_;
    const Capabilities& capabilities_;
    const Signature& signature_;
    std::optional<int> reduction_memory_;
    Body wait_;
    std::optional<int> open_exits_;  ///< in `run_to_end`: the branches that stand for leaving
};

/// Runs `build`, and returns what it made.
Program trace(const Capabilities& capabilities, const Signature& signature, const std::function<void(Kernel&)>& build);

}  // namespace millrace::lang
