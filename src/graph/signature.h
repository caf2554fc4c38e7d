#pragma once

#include <cstddef>
#include <vector>

#include "graph/node.h"

namespace millrace::graph {

struct Shape {
    Type type;
    int rows;
    int columns;
};

/// What follows from an operator and its inputs.
struct Signature {
    size_t inputs = 0;  ///< with the optional ones
    std::vector<Shape> outputs;
    int state = -1;  ///< the input that is also the second output
    Tensor anchor;   ///< the weight, cache or state on whose device the operator runs, if it has one
};

/// Checks the operands, and throws an Error that names the operator, the operand and both values. `outputs` may have
/// absent ones, or stop short.
Signature signature_of(const Operator& op, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);

}  // namespace millrace::graph
