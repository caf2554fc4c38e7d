#pragma once

#include <gtest/gtest.h>

#include <ctime>
#include <string_view>

#include "base/error.h"

namespace millrace::test {

template <class Kind = Error, class Action>
testing::AssertionResult fails_with(std::string_view words, const Action& action) {
    try {
        action();
    } catch (const Kind& error) {
        if (std::string_view(error.what()).contains(words)) return testing::AssertionSuccess();
        return testing::AssertionFailure() << "the error is: " << error.what();
    }
    return testing::AssertionFailure() << "there is no error";
}

/// Of the processor, so that a busy machine does not change it much.
template <class Action>
double seconds_for(const Action& action) {
    const std::clock_t start = std::clock();
    action();
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

}  // namespace millrace::test
