#include "reference/reference.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/half.h"
#include "quant/codes.h"
#include "reference/operands.h"

namespace millrace::reference {

double Input::operator()(int64_t row, int64_t column) const {
    if (tensor_.type == Type::F32) return as<float>(row, column);
    if (tensor_.type == Type::I32) return as<int32_t>(row, column);
    uint16_t bits = 0;
    std::memcpy(&bits, data_ + (row * tensor_.stride + column) * sizeof bits, sizeof bits);
    return from_f16(bits);
}

std::vector<double> Input::row(int64_t index) const {
    const graph::Resident* resident = tensor_.resident();
    if (resident && resident->packed) {
        const size_t row_bytes = bytes_of(tensor_.type, columns);
        require(resident->original.size() >= (index + 1) * row_bytes, "the reference needs the file's layout of ",
                resident->name);
        std::vector<float> weights(columns);
        quant::dequantize(tensor_.type, resident->original.data() + index * row_bytes, columns, weights.data());
        return {weights.begin(), weights.end()};
    }
    std::vector<double> values(columns);
    for (int column = 0; column < columns; ++column) values[column] = (*this)(index, column);
    return values;
}

void Output::set(int64_t row, int64_t column, double value) {
    const auto rounded = static_cast<float>(value);
    if (tensor_.type == Type::F16) {
        constexpr float largest = 65504;
        set_bits(row, column, to_f16(std::clamp(rounded, -largest, largest)));
    } else {
        set_bits(row, column, std::bit_cast<uint32_t>(rounded));
    }
}

void Output::set_bits(int64_t row, int64_t column, uint32_t bits) {
    require(row >= 0 && row < tensor_.rows, "the reference would write row ", row, " of ", tensor_.rows);
    writes_.push_back({row * tensor_.stride + column, bits, info(tensor_.type).bytes});
}

void Output::set_zero() {
    for (int row = 0; row < tensor_.rows; ++row) {
        for (int column = 0; column < tensor_.columns; ++column) set_bits(row, column, 0);
    }
}

void Output::commit() const {
    for (const Write& write : writes_) std::memcpy(data_ + write.element * write.size, &write.bits, write.size);
}

void run(const graph::Node& node, std::span<std::byte* const> inputs, std::span<std::byte* const> outputs) {
    require(inputs.size() == node.inputs.size() && outputs.size() == node.outputs.size(), name_of(node.op),
            ": the reference needs an address for each operand");
    std::vector<Input> in;
    std::vector<Output> out;
    in.reserve(inputs.size());
    out.reserve(outputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) in.emplace_back(node.inputs[i], inputs[i]);
    for (size_t i = 0; i < outputs.size(); ++i) out.emplace_back(node.outputs[i], outputs[i]);
    std::visit([&](const auto& op) { compute(op, in, out); }, node.op);
    for (const Output& output : out) output.commit();
}

}  // namespace millrace::reference
