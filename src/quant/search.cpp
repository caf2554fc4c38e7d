// Highway includes this file again for each instruction set, and with it search-inl.h.

#include "quant/search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <span>

#include "base/error.h"
#include "base/half.h"
#include "quant/pack.h"

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128))
#define HWY_TARGET_INCLUDE "quant/search.cpp"
#include <hwy/foreach_target.h>
// It must come after foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace millrace::quant::HWY_NAMESPACE {
namespace {
#include "quant/search-inl.h"
}  // namespace
}  // namespace millrace::quant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace millrace::quant {

std::vector<Search> searches() {
    std::vector<Search> found;
#if HWY_TARGETS & HWY_AVX3
    if (__builtin_cpu_supports("x86-64-v4")) found.push_back(N_AVX3::search);
#endif
#if HWY_TARGETS & HWY_AVX2
    if (__builtin_cpu_supports("x86-64-v3")) found.push_back(N_AVX2::search);
#endif
    found.push_back(HWY_STATIC_DISPATCH(search));
    return found;
}

}  // namespace millrace::quant
#endif
