#include "quant/codes.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/half.h"
#include "quant/grids.h"

namespace millrace::quant {
namespace {

struct NamedScheme {
    Type type;
    Scheme scheme;
};

constexpr auto schemes = std::to_array<NamedScheme>({
    {Type::Q4_K, {4, 0, nullptr, 32, true}},
    {Type::Q6_K, {6, 32, nullptr, 16, false}},
    {Type::Q8_0, {8, 128, nullptr, 32, false}},
    {Type::Q4_0, {4, 8, nullptr, 32, false}},
    {Type::Q4_1, {4, 0, nullptr, 32, true}},
    {Type::Q5_0, {5, 16, nullptr, 32, false}},
    {Type::Q5_1, {5, 0, nullptr, 32, true}},
    {Type::Q2_K, {2, 0, nullptr, 16, true}},
    {Type::Q3_K, {3, 4, nullptr, 16, false}},
    {Type::Q5_K, {5, 0, nullptr, 32, true}},
    {Type::IQ3_XXS, {4, 0, iq3_xxs_values.data(), 32, false, &iq3_xxs_grid}},
    {Type::IQ3_S, {4, 0, iq3_s_values.data(), 32, false, &iq3_s_grid}},
    {Type::IQ2_XXS, {4, 0, iq2_values.data(), 32, false, &iq2_xxs_grid}},
    {Type::IQ2_XS, {4, 0, iq2_values.data(), 16, false, &iq2_xs_grid}},
    {Type::IQ2_S, {4, 0, iq2_values.data(), 16, false, &iq2_s_grid}},
    {Type::IQ1_S, {4, 0, iq1_values.data(), 32, false, &iq1_grid}},
    {Type::IQ1_M, {4, 0, iq1_values.data(), 16, false, &iq1_grid}},
    {Type::NVFP4, {4, 0, mxfp4_values.data(), 16, false, nullptr, true}},
    {Type::IQ4_NL, {4, 0, iq4_values.data(), 32, false}},
    {Type::IQ4_XS, {4, 0, iq4_values.data(), 32, false}},
    {Type::MXFP4, {4, 0, mxfp4_values.data(), 32, false}},
});

template <float (*widen)(uint16_t)>
void widen_all(const std::byte* halves, int64_t count, float* out) {
    for (int64_t i = 0; i < count; ++i) {
        uint16_t bits = 0;
        std::memcpy(&bits, halves + 2 * i, sizeof(bits));
        out[i] = widen(bits);
    }
}

void expand(const Codes& in, const Scheme& format, int block, int count, float* out) {
    std::array<int16_t, 256> values;
    if (format.table != nullptr) {
        for (int i = 0; i < count; ++i) values[i] = int16_t{format.table[in.codes[i]]};
    } else {
        for (int i = 0; i < count; ++i) values[i] = static_cast<int16_t>(in.codes[i] - format.zero);
    }
    for (int span = 0; span < count / 16; ++span) {
        const int b = span * 16 / block;
        const float scale = in.unit * in.factor[b] * format.scale_value(in.scales[span]);
        const float min = in.min_factor[b] * in.mins[span];
#pragma omp simd
        for (int i = 16 * span; i < 16 * span + 16; ++i) out[i] = scale * values[i] - min;
    }
}

}  // namespace

float Scheme::scale_value(int8_t scale) const {
    return float_scales ? 256 * from_f16(static_cast<uint16_t>(scale << 7)) : static_cast<float>(scale);
}

const Scheme& scheme(Type type) {
    for (const NamedScheme& named : schemes) {
        if (named.type == type) return named.scheme;
    }
    fail(info(type).name, " is not a quantised type");
}

void dequantize(Type type, const std::byte* blocks, int64_t count, float* out) {
    if (type == Type::F16) return widen_all<from_f16>(blocks, count, out);
    if (type == Type::BF16) return widen_all<from_bf16>(blocks, count, out);
    if (type == Type::F32) {
        std::copy_n(blocks, count * sizeof(float), reinterpret_cast<std::byte*>(out));
        return;
    }
    const Scheme& format = scheme(type);
    const size_t stride = bytes_of(type, 256);
    Codes codes;
    for (int64_t done = 0; done < count; done += 256, blocks += stride) {
        const int part = static_cast<int>(std::min<int64_t>(256, count - done));
        unpack(type, blocks, part, codes);
        expand(codes, format, info(type).block, part, out + done);
    }
}

}  // namespace millrace::quant
