#pragma once

#include "compiler/plan.h"

namespace millrace::compiler {

/// The buffers that all plans keep their temporaries in.
class Arena {
public:
    bool holds(const ArenaSize& size) const;
    /// Replaces the buffers that are too small.
    void grow(const ArenaSize& size);
    /// Fills with NaN the part that `size` uses.
    void poison(const ArenaSize& size);

    /// A piece of one of the plan's values. It has no buffer if the value was fused away.
    Range locate(const Plan& plan, int value, int piece = 0) const;
    /// From the view's first element to its last.
    Range locate(const Plan& plan, const graph::Tensor& tensor, int piece = 0) const;

private:
    size_t size_of(Device* device, size_t buffer) const;

    std::map<Device*, std::vector<std::shared_ptr<Buffer>>> buffers_;
};

}  // namespace millrace::compiler
