#pragma once

#include "kernels/gpu/attention/kv_cache.h"
#include "kernels/gpu/operators.h"

namespace millrace::gpu {

/// The fields of a graph::RowInfo.
struct RowInfos {
    View view;

    U32 position(U32 row) const { return view.word(row, 0); }
    U32 run(U32 row) const { return view.word(row, 1); }
    U32 last(U32 row) const { return view.word(row, 2); }
    Bool is_uneven(U32 row) const { return view.word(row, 3) != 0; }
    static Bool padding(U32 run) { return as_signed(run) < 0; }
};

/// A page table, whose width is an argument so that one kernel serves every depth.
class Pages {
public:
    Pages() = default;
    Pages(LaunchBuilder& builder, const Tensor& pages)
        : operand_(builder.bind("pages", {.tensor = pages})),
          stride_(builder.argument(static_cast<uint32_t>(pages.stride))),
          mask_(builder.argument(pages.columns - 1)) {}

    int operand() const { return operand_; }
    U32 page(const Kernel& k, U32 run, U32 position) const {
        return Words(operand_).load(run * stride_.in(k) + (position / graph::page_size & mask_.in(k)));
    }
    /// The cache's row.
    static U32 kv_slot(U32 page, U32 position) { return page * graph::page_size + position % graph::page_size; }
    U32 kv_slot(const Kernel& k, U32 run, U32 position) const { return kv_slot(page(k, run, position), position); }

private:
    int operand_ = -1;
    Argument stride_;
    Argument mask_;
};

/// Normalises and turns heads. A team of `lanes` threads takes one, each thread `span` adjacent columns of it.
class HeadReader {
public:
    HeadReader() = default;
    HeadReader(LaunchBuilder& builder, const Heads& heads);

    struct Slice {
        std::vector<F32> values;  ///< zero past the head's end; not yet divided by the norm
        F32 squares;              ///< this thread's share of the norm
    };
    Slice read(U32 row, U32 head, U32 lane, int span) const;
    bool normalized() const { return heads_.epsilon.has_value(); }
    /// What to multiply the values by, given the sum of the squares over the run.
    F32 scale(F32 squares) const;

    /// The columns that a thread takes, an even number, so that at most `threads` cover a head of `size`.
    static int span_for(int size, int threads) { return std::max(2, power_above(divide_up(size, threads))); }

private:
    Heads heads_;
    View x_;
    View weight_;
    View steps_;
    RowInfos row_info_;
};

}  // namespace millrace::gpu
