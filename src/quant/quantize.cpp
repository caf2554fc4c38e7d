#include "quant/quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/half.h"
#include "quant/codes.h"
#include "quant/search.h"

namespace millrace::quant {
namespace {

template <uint16_t (*narrow)(float)>
void narrow_all(const float* values, int64_t count, float limit, std::byte* halves) {
    int fit = 1;
    for (int64_t i = 0; i < count; ++i) {
        const uint16_t bits = narrow(values[i]);
        std::memcpy(halves + 2 * i, &bits, sizeof(bits));
        fit &= static_cast<int>(std::abs(values[i]) <= limit);
    }
    require(fit != 0, unstorable_weight);
}

}  // namespace

bool can_quantize(Type type) {
    if (!is_quantized(type)) return type != Type::I32;
    return scheme(type).grid == nullptr && !scheme(type).float_scales;
}

void quantize(Type type, const float* values, int64_t count, std::byte* blocks) {
    require(can_quantize(type), "there is no quantiser for ", info(type).name);
    if (type == Type::F16) return narrow_all<to_f16>(values, count, 65504, blocks);
    if (type == Type::BF16) return narrow_all<to_bf16>(values, count, 0x1.FEp127F, blocks);
    if (type == Type::F32) {
        std::copy_n(reinterpret_cast<const std::byte*>(values), count * sizeof(float), blocks);
        return;
    }
    static const Search fastest = searches().front();
    fastest(type, values, count, blocks);
}

}  // namespace millrace::quant
