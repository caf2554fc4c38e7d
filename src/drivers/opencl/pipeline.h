#pragma once

#include "drivers/opencl/context.h"

namespace millrace::opencl {

class OpenClPipeline final : public Pipeline {
public:
    OpenClPipeline(const Context& context, const Source& source);

    /// Without its text.
    const Source& source() const { return source_; }

    /// An instance of the kernel, with arguments of its own.
    KernelHandle make_kernel() const;

private:
    Source source_;
    ProgramHandle program_;
};

}  // namespace millrace::opencl
