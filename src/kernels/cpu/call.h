#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "base/thread_pool.h"
#include "kernels/cpu/simd/simd.h"

namespace millrace::cpu {

/// An operand in host memory.
struct View {
    std::byte* data = nullptr;  ///< null if it is absent
    Type type = Type::F32;
    int rows = 0;
    int columns = 0;
    int64_t stride = 0;

    explicit operator bool() const { return data != nullptr; }
    bool operator==(const View&) const = default;

    template <class Element = float>
    Element* row(int64_t index) const {
        return reinterpret_cast<Element*>(data) + index * stride;
    }

    /// A row of I32 that holds a struct.
    template <class Fields>
    Fields fields(int64_t index) const {
        Fields value;
        std::memcpy(static_cast<void*>(&value), row<int32_t>(index), sizeof value);
        return value;
    }
};

/// All that a kernel is given. No output overlaps an input, but for a recurrent state and for the very same view in
/// an operator that works element by element.
struct Call {
    std::vector<View> in;
    std::vector<View> out;
    ThreadPool* pool;
    const Simd* simd;
    std::optional<PanelLayout> layout;  ///< of the first input, if it is packed
    int matrices = 1;

    /// Calls `body(row)` for each row, in tasks of enough elements to be worth another thread's while.
    template <class Body>
    void for_rows(int rows, int64_t columns, const Body& body) const {
        const int64_t batch = divide_up<int64_t>(16384, columns);
        pool->for_each(divide_up<int64_t>(rows, batch), [&](int64_t task) {
            const int64_t end = std::min<int64_t>((task + 1) * batch, rows);
            for (int64_t row = task * batch; row < end; ++row) body(static_cast<int>(row));
        });
    }
};

void run(const graph::GetRows& op, const Call& call);
void run(const graph::Copy& op, const Call& call);
void run(const graph::Unary& op, const Call& call);
void run(const graph::Binary& op, const Call& call);
void run(const graph::Norm& op, const Call& call);
void run(const graph::Rope& op, const Call& call);
void run(const graph::Hadamard& op, const Call& call);
void run(const graph::CacheWrite& op, const Call& call);
void run(const graph::Attention& op, const Call& call);
void run(const graph::Route& op, const Call& call);
void run(const graph::Combine& op, const Call& call);
void run(const graph::Convolve& op, const Call& call);
void run(const graph::Scan& op, const Call& call);
void run(const graph::DeltaRule& op, const Call& call);
void run(const graph::Adjust& op, const Call& call);
void run(const graph::Sample& op, const Call& call);

// These share one parallel loop among the calls; see can_share_loop.
void run(const graph::Matmul& op, std::span<const Call> calls);
void run(const graph::ExpertMatmul& op, std::span<const Call> calls);

}  // namespace millrace::cpu
