#pragma once

#include <cstdint>

#include "base/error.h"

namespace millrace::simulator {

/// Stands for any value that an API leaves undefined. It is NaN as a float and as two halves, and far out of bounds as
/// an index.
constexpr uint32_t undefined = 0xFFFFFFFF;

/// Who touched a word, and when.
struct Touch {
    static constexpr uint32_t several = UINT32_MAX;

    uint32_t time = 0;
    uint32_t thread = several;
    uint32_t subgroup = several;
};

/// A thread that is about to touch memory, and the last barriers that order that memory for it.
struct Visitor {
    Touch now;
    uint32_t barrier = 0;
    uint32_t subgroup_barrier = 0;

    bool follows(const Touch& earlier) const {
        return earlier.time < barrier || earlier.thread == now.thread ||
               (earlier.subgroup == now.subgroup && earlier.time < subgroup_barrier);
    }
};

/// A word of memory that knows when its threads race. A real card may run them in any order.
class Cell {
public:
    uint32_t read(const Visitor& visitor) {
        if (!visitor.follows(written_)) fail("reads a word that another thread may not have written");
        if (visitor.follows(read_)) {
            read_ = visitor.now;
        } else {
            read_ = {.time = visitor.now.time,
                     .subgroup = read_.subgroup == visitor.now.subgroup ? read_.subgroup : Touch::several};
        }
        return bits;
    }

    void write(const Visitor& visitor, uint32_t value) {
        if (!visitor.follows(read_)) fail("overwrites a word that another thread may not have read");
        if (!visitor.follows(written_)) fail("writes a word that another thread also writes");
        bits = value;
        written_ = visitor.now;
    }

    uint32_t bits = undefined;

private:
    Touch written_;
    Touch read_;
};

}  // namespace millrace::simulator
