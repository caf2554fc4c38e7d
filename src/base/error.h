#pragma once

#include <stdexcept>

#include "base/cat.h"

namespace millrace {

/// A failure whose text is one line that names the cause and, where there is one, the mend.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

/// The caller is at fault: a wrong flag, field or size.
struct UsageError : Error {
    using Error::Error;
};

struct OutOfMemory : Error {
    using Error::Error;
};

/// The device and all its buffers are gone. It can be opened again.
struct DeviceLost : Error {
    using Error::Error;
};

template <class Kind = Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
    throw Kind(cat(parts...));
}

template <class Kind = Error, class... Parts>
void require(bool holds, const Parts&... parts) {
    if (!holds) [[unlikely]]
        fail<Kind>(parts...);
}

}  // namespace millrace
