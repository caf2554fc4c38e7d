#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "formats/gguf.h"

namespace millrace::models {

/// A model's LoRA adapters, stacked along their ranks, so that two small matmuls apply all of them to a matrix. Between
/// the two, each row is multiplied by its own request's scales, so one batch may mix any choices of adapters.
class Adapters {
public:
    /// An adapter that does not change this matrix has zeros in its ranks. Both are F16, but beside a quantised matrix
    /// `down` is Q8_0, so that the two share their rounded activations and a kernel.
    struct Stacked {
        GgufTensor down;
        GgufTensor up;
    };

    Adapters(const Gguf& base, std::span<const std::string> paths);

    /// Of all together; 0 if there are none.
    int rank() const { return ends_.empty() ? 0 : ends_.back(); }
    /// Writes each adapter's scale to each of its ranks.
    void spread(std::span<const float> scales, std::span<float> ranks) const;

    /// Null if no adapter changes the tensor of this name.
    const Stacked* find(std::string_view name) const;
    bool holds(const GgufTensor& tensor) const;
    /// Once a graph is built: fails if it passed over a matrix that one changes.
    void refuse_ignored() const;

private:
    struct Entry {
        Stacked stacked;
        std::vector<std::byte> down;
        std::vector<std::byte> up;
        std::string path;  ///< of one adapter that has it
        mutable bool used = false;
    };

    std::vector<int> ends_;  ///< of each adapter's ranks
    std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace millrace::models
