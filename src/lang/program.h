#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

/// The untyped form of a kernel: what `Kernel` writes and the printer reads.
namespace millrace::lang {

enum class Kind : uint8_t { None, Bool, U32, I32, F32, Half2, UVec4, MatrixA, MatrixB, MatrixSum };

// clang-format off
enum class Op : uint8_t {
    // Values that cost nothing to name again.
    Literal, Thread, Group, Argument, Index,
    // Pure values.
    Add, Subtract, Multiply, Divide, Remainder, Negate, And, Or, Xor, Not, ShiftLeft, ShiftRight,
    Less, LessEqual, Equal, NotEqual, Both, Either, Opposite, Select,
    Min, Max, Abs, Fma, Exp, Exp2, Log, Sqrt, Rsqrt, Sin, Cos,
    Convert, FloatBits, BitsFloat, Reinterpret, LowHalf, HighHalf, PackHalves, Half2Bits, BitsHalf2,
    Dot4, MakeVec4, Component, MatrixLength, MatrixMultiplyAdd, FragmentMultiplyAdd, FragmentMultiplyAddHalves,
    // Values that depend on when they are taken.
    Read, Load, LoadVec4, LoadMatrixRows, LoadMatrixColumns, ShuffleXor, AnyLane, CounterRead, LoadAtomic,
    // Statements. The first two also give a value.
    CounterAdd, Uniform, CounterSet, Declare, Assign, Store, StoreVec4, StoreMatrixRows, StoreMatrixColumns,
    If, Else, Loop, End, Break, Barrier, SubgroupBarrier, Return,
    Increment, Acquire, BufferBarrier,
};
// clang-format on

constexpr bool is_atom(Op op) { return op <= Op::Index; }
constexpr bool is_statement(Op op) { return op >= Op::CounterAdd; }

struct Instruction {
    Op op;
    Kind kind = Kind::None;
    /// A literal's bits, or the number of an argument, a component, a memory or a variable's declaration.
    /// For a loop, 1 if it should stay rolled, and 2 if it starts at the thread and strides by the workgroup.
    uint32_t detail = 0;
    /// A load may have a second: a literal that is added to its index.
    std::array<int, 4> operands = {-1, -1, -1, -1};
    const char* hint = nullptr;
    bool cached = false;  ///< see Kernel::cached
};

/// Words that a kernel can address: one of its operands, or an array or counter of its workgroup.
struct Memory {
    enum class Space { Operand, Shared, Counter };
    Space space;
    std::string name;
    int words = 0;
};

struct Program {
    std::vector<Instruction> instructions;
    std::vector<Memory> memories;  ///< operands first
};

/// A hash of all that the program does.
uint64_t fingerprint(const Program& program);

/// Appends to the program that this thread is building, and returns the instruction's number.
int emit(Op op, Kind kind, std::initializer_list<int> operands = {}, uint32_t detail = 0, const char* hint = nullptr);

/// Points `emit` at a program while it lives.
class Building {
public:
    explicit Building(Program& program);
    Building(const Building&) = delete;
    Building& operator=(const Building&) = delete;
    ~Building();
};

}  // namespace millrace::lang
