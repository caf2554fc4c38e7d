#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "compiler/difference.h"
#include "compiler/executor.h"
#include "compiler/weights.h"

namespace millrace::check {

using graph::Tensor;

/// A graph with seeded random operands, which can be run on its devices and compared with the reference.
class Fixture {
public:
    explicit Fixture(Device& device, uint32_t seed = 1) : graph(device), device_(&device), state_(graph::mix(seed)) {}

    /// Where operands are made and operators run from now on.
    void move_to(Device& device);

    /// In [0, count).
    int below(int count);
    float uniform(float low, float high);
    std::vector<float> uniform(size_t count, float low, float high);

    /// A resident with these bytes.
    Tensor resident(Type type, int rows, int columns, std::span<const std::byte> bytes);
    template <class Element>
    Tensor resident(Type type, int rows, int columns, const std::vector<Element>& elements) {
        return resident(type, rows, columns, std::as_bytes(std::span(elements)));
    }
    /// Uniform in [low, high).
    Tensor input(int rows, int columns, float low = -1, float high = 1);
    /// A resident full of NaN.
    Tensor output(int rows, int columns, Type type = Type::F32);
    /// Packed, and scaled so that a matmul is about as large as its input. `rows` are those of each matrix.
    Tensor weight(Type type, int rows, int columns, int matrices = 1, float gain = 1);
    /// The bytes must outlive the fixture.
    Tensor weight(Type type, int rows, int columns, std::span<const std::byte> bytes, int matrices = 1);

    /// Adds an operator whose results are new outputs, and returns the first.
    Tensor keep(const graph::Operator& op, const std::vector<Tensor>& inputs);

    /// Gives the residents their memory, if they have none, and their first contents.
    void load();
    /// What a resident holds on its device now.
    std::vector<std::byte> read(const Tensor& tensor) const;

    struct Comparison {
        compiler::Difference difference;
        std::string where;
    };
    /// Of each plain resident after one run: those that the graph does not write must be as they were.
    std::vector<Comparison> compare() const;

    graph::Graph graph;

private:
    uint32_t next() { return graph::mix(state_ += 0x9E3779B9U); }
    std::vector<std::byte> random_weights(Type type, int rows, int columns, float gain);

    Device* device_;
    uint32_t state_;
    std::map<Device*, compiler::Weights> weights_;
    std::deque<std::vector<std::byte>> sources_;
    std::vector<std::pair<Tensor, std::vector<std::byte>>> contents_;
};

/// Rows of one sequence at consecutive positions.
struct Stretch {
    int first_position = 0;
    int rows = 1;
    int drafts = 0;  ///< of those
};

struct BatchShape {
    std::vector<Stretch> stretches;
    int padding = 0;  ///< rows
    int pages = 2;    ///< in each run's table
    bool encoder = false;
};

/// A step's parameters, with pages and slots in a shuffled order, and nonsense wherever nothing should look.
class Batch {
public:
    Batch(Fixture& fixture, BatchShape shape);

    /// Holds the positions that the rows attend to, up to the batch or `through` it, and NaN elsewhere.
    Tensor cache(int heads, int head, int window, bool through, Type type = Type::F16) const;
    /// Holds NaN in the slots of runs that start at position 0.
    Tensor state(int size) const;

    int rows = 0;
    bool decoding = true;
    Tensor row_info;
    Tensor runs;
    Tensor pages;

private:
    int slot_of(size_t run) const { return static_cast<int>(shape_.stretches.size() - run); }

    Fixture* fixture_;
    BatchShape shape_;
    std::vector<int32_t> table_;
    int page_count_ = 1;
    int slots_ = 0;
};

}  // namespace millrace::check
