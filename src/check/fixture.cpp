#include "check/fixture.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/cat.h"
#include "base/half.h"
#include "base/numbers.h"
#include "compiler/shadow.h"
#include "graph/signature.h"
#include "quant/quantize.h"

namespace millrace::check {
namespace {

/// Scales a block of random bits so that its weights reach about `amplitude`.
void set_amplitude(Type type, float amplitude, std::byte* block) {
    if (type == Type::NVFP4) {
        // Its least scales, half of them subnormal, give about the usual amplitude.
        for (int i = 0; i < 4; ++i) block[i] &= std::byte{15};
        return;
    }
    const uint16_t factor = to_f16(amplitude / (type == Type::IQ1_S || type == Type::IQ1_M ? 12.0F : 200.0F));
    if (type != Type::IQ1_M) {
        std::memcpy(block, &factor, sizeof(factor));
        return;
    }
    for (int i = 0; i < 4; ++i)
        block[49 + 2 * i] = (block[49 + 2 * i] & std::byte{15}) | static_cast<std::byte>(factor >> 4 * i << 4);
}

}  // namespace

void Fixture::move_to(Device& device) {
    device_ = &device;
    graph.run_on(device);
}

int Fixture::below(int count) { return static_cast<int>(next() % count); }

float Fixture::uniform(float low, float high) {
    return low + (high - low) * static_cast<float>(next() >> 8) * 0x1p-24F;
}

std::vector<float> Fixture::uniform(size_t count, float low, float high) {
    std::vector<float> values(count);
    for (float& value : values) value = uniform(low, high);
    return values;
}

Tensor Fixture::resident(Type type, int rows, int columns, std::span<const std::byte> bytes) {
    const auto made = compiler::declare_resident(*device_, cat("operand ", contents_.size()), type, rows, columns);
    auto& [tensor, content] = contents_.emplace_back(graph.use(made), std::vector(bytes.begin(), bytes.end()));
    content.resize(made->pieces.front().range.size, std::byte{0xFF});
    return tensor;
}

Tensor Fixture::input(int rows, int columns, float low, float high) {
    return resident(Type::F32, rows, columns, uniform(static_cast<size_t>(rows) * columns, low, high));
}

Tensor Fixture::output(int rows, int columns, Type type) { return resident(type, rows, columns, {}); }

std::vector<std::byte> Fixture::random_weights(Type type, int rows, int columns, float gain) {
    const int64_t count = int64_t{rows} * columns;
    const float amplitude = gain * std::sqrt(3.0F / static_cast<float>(columns));
    std::vector<std::byte> bytes(bytes_of(type, count));
    if (!quant::can_quantize(type)) {
        // Any bits are a valid block of these types.
        for (std::byte& byte : bytes) byte = static_cast<std::byte>(next());
        for (size_t block = 0; block < bytes.size(); block += info(type).bytes)
            set_amplitude(type, uniform(0.5F, 1.5F) * amplitude, &bytes[block]);
        return bytes;
    }
    // Each 16 weights get a scale and a centre of their own, so that a kernel which mixes up scales or mins fails.
    std::vector<float> values(count);
    for (int64_t first = 0; first < count; first += 16) {
        const float spread = uniform(0.3F, 1.5F) * amplitude;
        const float centre = uniform(-0.3F, 0.3F) * amplitude;
        for (int64_t i = first; i < std::min(first + 16, count); ++i) values[i] = centre + uniform(-spread, spread);
    }
    quant::quantize(type, values.data(), count, bytes.data());
    return bytes;
}

Tensor Fixture::weight(Type type, int rows, int columns, int matrices, float gain) {
    // Quantising is slow, so a large weight repeats its first rows. Their number is prime, to match no tile.
    constexpr int distinct_rows = 251;
    const int all_rows = rows * matrices;
    std::vector<std::byte>& bytes =
        sources_.emplace_back(random_weights(type, std::min(all_rows, distinct_rows), columns, gain));
    const size_t period = bytes.size();
    bytes.resize(bytes_of(type, int64_t{all_rows} * columns));
    for (size_t at = period; at < bytes.size(); at += period) {
        std::memcpy(&bytes[at], bytes.data(), std::min(period, bytes.size() - at));
    }
    return weight(type, rows, columns, bytes, matrices);
}

Tensor Fixture::weight(Type type, int rows, int columns, std::span<const std::byte> bytes, int matrices) {
    compiler::Weights& weights = weights_.try_emplace(device_, *device_).first->second;
    return graph.use(
        weights.add_packed({cat("weight ", sources_.size()), type, rows * matrices, columns, matrices, bytes}));
}

Tensor Fixture::keep(const graph::Operator& op, const std::vector<Tensor>& inputs) {
    const graph::Signature signature = graph::signature_of(op, inputs, {});
    std::vector<Tensor> outputs;
    for (const graph::Shape& shape : signature.outputs) {
        if (signature.state < 0 || outputs.empty()) outputs.push_back(output(shape.rows, shape.columns, shape.type));
    }
    return graph.add(op, inputs, outputs).front();
}

void Fixture::load() {
    for (auto& [device, weights] : weights_) weights.load();
    for (const auto& [tensor, content] : contents_) {
        graph::Resident& resident = *graph.values()[tensor.value].resident;
        if (!resident.pieces.front().range.buffer) compiler::allocate(resident);
        resident.device->write(compiler::whole(resident), content.data());
    }
}

std::vector<std::byte> Fixture::read(const Tensor& tensor) const {
    const graph::Resident& resident = *tensor.resident();
    const Range range = compiler::whole(resident);
    std::vector<std::byte> bytes(range.size);
    resident.device->read(range, bytes.data());
    resident.device->synchronize();
    return bytes;
}

std::vector<Fixture::Comparison> Fixture::compare() const {
    compiler::Shadow shadow;
    for (const auto& [tensor, content] : contents_) shadow.image(tensor) = content;
    std::map<int, const graph::Node*> writers;
    for (const graph::Node& node : graph.nodes()) {
        shadow.run(node);
        for (const Tensor& output : node.outputs) writers[output.value] = &node;
    }
    std::vector<Comparison> comparisons;
    for (const auto& [tensor, content] : contents_) {
        const std::vector<std::byte> actual = read(tensor);
        const bool written = writers.contains(tensor.value);
        if (!written && actual == content) continue;
        const graph::Node& writer = written ? *writers[tensor.value] : graph::Node{};
        Comparison comparison{
            compiler::compare(writer, tensor, shadow.image(tensor).data(), actual.data(),
                              compiler::ExpectedNan::Untouched),
            cat(tensor.resident()->name, written ? cat(", from ", name_of(writer.op)) : ", an input")};
        if (!written) comparison.difference.worst = INFINITY;
        comparisons.push_back(std::move(comparison));
    }
    return comparisons;
}

Batch::Batch(Fixture& fixture, BatchShape shape) : fixture_(&fixture), shape_(std::move(shape)) {
    std::vector<graph::RowInfo> all_places;
    std::vector<graph::SequenceSpan> all_runs;
    std::vector<int> used_entries;
    slots_ = slot_of(0) + 1;
    for (const auto& [first, count, drafts] : shape_.stretches) {
        const auto run = static_cast<int>(all_runs.size());
        all_runs.push_back({rows, count, slot_of(run), first, drafts});
        for (int draft = drafts - 1; draft >= 0; --draft) all_runs.back().draft_slots[draft] = slots_++;
        for (int position = first; position < first + count; ++position) {
            all_places.push_back({position, run, shape_.encoder ? first + count - 1 : position, 0});
        }
        const int needed = std::min(shape_.pages, divide_up(first + count, graph::page_size));
        for (int page = 0; page < needed; ++page) used_entries.push_back(run * shape_.pages + page);
        rows += count;
        decoding = decoding && count == 1;
    }
    all_places.resize(rows + shape_.padding, {0, -1, 0, 0});
    all_runs.resize(all_runs.size() + (decoding ? shape_.padding : std::min(shape_.padding, 1)), {rows, 0, 0, 0});
    rows += shape_.padding;

    table_.assign(all_runs.size() * shape_.pages, INT32_MAX / 3);
    for (auto left = static_cast<int>(used_entries.size()); left > 0; --left) {
        std::swap(used_entries[fixture.below(left)], used_entries[left - 1]);
        table_[used_entries[left - 1]] = page_count_++;
    }
    const auto run_count = static_cast<int>(all_runs.size());
    row_info = fixture.resident(Type::I32, rows, 4, all_places);
    runs = fixture.resident(Type::I32, run_count, sizeof(graph::SequenceSpan) / 4, all_runs);
    pages = fixture.resident(Type::I32, run_count, shape_.pages, table_);
}

Tensor Batch::cache(int heads, int head, int window, bool through, Type type) const {
    // Rounding is slow, and a deep cache has millions of elements, so its rows are drawn from a few.
    constexpr int distinct_rows = 251;
    const quant::CacheLayout layout{type, heads, head};
    const size_t width = 4 * layout.row_words();
    std::vector<std::byte> drawn(width * distinct_rows);
    for (int i = 0; i < distinct_rows * heads; ++i)
        layout.write(fixture_->uniform(head, -1, 1).data(), i % heads, &drawn[i / heads * width]);
    std::vector<std::byte> kv_slots(width * page_count_ * graph::page_size, std::byte{0xFF});
    for (size_t run = 0; run < shape_.stretches.size(); ++run) {
        const auto [first, count, drafts] = shape_.stretches[run];
        const int oldest = window > 0 ? std::max(0, first - window + 1) : 0;
        for (int position = oldest; position < first + (through ? count : 0); ++position) {
            const int page = table_[run * shape_.pages + position / graph::page_size % shape_.pages];
            std::memcpy(&kv_slots[width * (page * graph::page_size + position % graph::page_size)],
                        &drawn[width * fixture_->below(distinct_rows)], width);
        }
    }
    return fixture_->resident(Type::F16, page_count_ * graph::page_size, static_cast<int>(width / 2), kv_slots);
}

Tensor Batch::state(int size) const {
    std::vector<float> values = fixture_->uniform(static_cast<size_t>(slots_) * size, -1, 1);
    for (size_t run = 0; run < shape_.stretches.size(); ++run) {
        if (shape_.stretches[run].first_position == 0) std::fill_n(&values[size * slot_of(run)], size, NAN);
    }
    return fixture_->resident(Type::F32, slots_, size, values);
}

}  // namespace millrace::check
