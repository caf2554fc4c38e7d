#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formats/gguf.h"
#include "graph/ops.h"

namespace millrace::models {

using graph::Tensor;

struct CacheShape {
    int kv_heads = 0;
    int key_head = 0;
    int value_head = 0;
    int window = 0;  ///< 0: the whole context. An encoder's rows see as far ahead as they see back.
    /// There is one head, whose values are the last columns of its keys and have no cache of their own.
    bool latent = false;
};

/// One layer's attention cache, with the operands that say where this step's rows are in it.
struct Cache {
    Tensor keys;
    Tensor values;
    Tensor row_info;
    Tensor pages;
    Type key_type;
    Type value_type;
};

/// What RoPE turns rows by.
struct Positions {
    Tensor table;         ///< I32 [rows, 4]
    bool differ = false;  ///< its first three columns are a row's time, height and width; else the first serves for all
};

/// What stands in for tokens in the rows of an image.
struct ImageRows {
    Tensor is_text;   ///< [rows, 1]: 1 or 0
    Tensor features;  ///< [rows, a multiple of the width]: embeddings, then what the first layers add; 0 for text
};

/// The engine's side of a graph that is being built. An architecture asks for a weight, a cache or a state where it
/// uses it, and the engine makes it at the first request, on the device of the part that was entered last. So what a
/// model needs is known by building its graph, and every graph of a model must ask for the same things.
class StepBuilder {
public:
    /// The assistant lies with the output head, and the names of its weights are apart from the model's.
    enum class Part { Input, Layer, Experts, Output, Assistant };

    virtual ~StepBuilder() = default;

    virtual void enter(Part part, int layer = 0) = 0;

    /// The weight of a matmul, or a table. A third extent counts experts.
    virtual Tensor packed(const GgufTensor& tensor) = 0;
    /// `compute` runs only if the device does not have `name` yet. For I32, the floats carry the integers' bits.
    virtual Tensor constant(const std::string& name, Type type, int rows, int columns,
                            const std::function<std::vector<float>()>& compute) = 0;

    /// Layers that name the same `layer` share a cache.
    virtual Cache cache(int layer, const CacheShape& shape) = 0;
    /// F32 [slots, size].
    virtual Tensor state(const std::string& name, int size) = 0;

    /// The row of `table` for each of the step's tokens.
    virtual Tensor look_up(const Tensor& table) = 0;
    /// As graph/node.h describes them. The first column of `row_info` serves as ids into a table of positions.
    virtual Tensor row_info() = 0;
    virtual Tensor runs() = 0;
    virtual Positions positions() = 0;
    /// Absent if the step has no such row.
    virtual ImageRows image_rows() = 0;
    /// The most tokens that one sequence may have.
    virtual int context() const = 0;
    /// I32 [rows, 1]: 1 for the rows of the second text of a pair, else 0.
    virtual Tensor segments() = 0;
    /// F32 [rows, Adapters::rank()], as Adapters::spread fills each row. Absent if no row of the step uses an adapter.
    virtual Tensor adapter_scales() = 0;
    /// Whether each run is one row.
    virtual bool decoding() const = 0;

    /// Those rows of `x` whose results are wanted. What follows it may not mix rows.
    virtual Tensor wanted_rows(const Tensor& x) = 0;
};

}  // namespace millrace::models
