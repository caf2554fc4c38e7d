// Highway includes this file again for each instruction set, and with it the -inl.h files, which therefore have no
// include guards. They are one translation unit because Highway's headers cost more to compile than they do.

#include "kernels/cpu/simd/simd.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "base/error.h"
#include "base/os.h"
#include "base/platform.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/scratch.h"

#define HWY_DISABLED_TARGETS \
    (~(HWY_AVX3_DL | HWY_AVX2 | HWY_SSE2 | HWY_NEON_BF16 | HWY_NEON | HWY_NEON_WITHOUT_AES | HWY_EMU128))
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/simd.cpp"
#include <hwy/foreach_target.h>
// It must come after foreach_target.h.
#include <hwy/contrib/math/math-inl.h>

// For the loops whose arrays must become registers. Instrumented, they would take minutes to compile.
#if HWY_IS_SANITIZER
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

HWY_BEFORE_NAMESPACE();
namespace millrace::cpu::HWY_NAMESPACE {
namespace {

// Each uses those before it.
// clang-format off
#include "kernels/cpu/simd/vectors-inl.h"
#include "kernels/cpu/simd/rows-inl.h"
#include "kernels/cpu/simd/float_matmul-inl.h"
#include "kernels/cpu/simd/attention-inl.h"
#include "kernels/cpu/simd/recurrent-inl.h"
// clang-format on

namespace usual {
constexpr bool has_vnni = HWY_TARGET == HWY_AVX3_DL;
#include "kernels/cpu/simd/table-inl.h"
}  // namespace usual

// Highway has no target for AVX2 with VNNI.
#if HWY_TARGET == HWY_AVX2
namespace with_vnni {
constexpr bool has_vnni = true;
#include "kernels/cpu/simd/table-inl.h"
}  // namespace with_vnni
#endif

}  // namespace
}  // namespace millrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace millrace::cpu {
namespace {

struct Choice {
    std::string_view name;
    const Simd* table;
};

std::vector<Choice> choices() {
    std::vector<Choice> found;
#if HWY_TARGETS & HWY_AVX3_DL
    if (__builtin_cpu_supports("x86-64-v4") && __builtin_cpu_supports("avx512vnni") &&
        __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") &&
        __builtin_cpu_supports("avx512bitalg") && __builtin_cpu_supports("avx512vpopcntdq") &&
        __builtin_cpu_supports("gfni")) {
        found.push_back({"avx512", &N_AVX3_DL::usual::table});
    }
#endif
#if HWY_TARGETS & HWY_AVX2
    if (__builtin_cpu_supports("x86-64-v3")) {
        if (__builtin_cpu_supports("avxvnni")) found.push_back({"avxvnni", &N_AVX2::with_vnni::table});
        found.push_back({"avx2", &N_AVX2::usual::table});
    }
#endif
#if HWY_TARGETS & HWY_NEON_BF16
    if (os::arm_features().i8mm) found.push_back({"i8mm", &N_NEON_BF16::usual::table});
#endif
#if HWY_TARGETS & HWY_NEON
    if (os::arm_features().dotprod) found.push_back({"dotprod", &N_NEON::usual::table});
#endif
    found.push_back({"baseline", &HWY_STATIC_DISPATCH(usual::table)});
    return found;
}

}  // namespace

// Intel's prefetcher keeps only a few reads in flight in each page: eight streams draw 1.4 times as much as one on Ice
// Lake. On Zen 5 they draw 0.8 times as much.
int weight_streams() {
#if HWY_ARCH_X86
    if (__builtin_cpu_is("amd")) return 1;
#endif
    return most_weight_streams;
}

std::vector<std::string_view> instruction_sets() {
    std::vector<std::string_view> names;
    for (const Choice& choice : choices()) names.push_back(choice.name);
    return names;
}

const Simd& simd_for(std::string_view instruction_set) {
    static const std::string preferred = os::environment("MILLRACE_CPU").value_or("");
    if (instruction_set.empty()) instruction_set = preferred;
    for (const Choice& choice : choices()) {
        if (instruction_set.empty() || choice.name == instruction_set) return *choice.table;
    }
    fail<UsageError>("this processor does not have the instruction set ", instruction_set);
}

}  // namespace millrace::cpu
#endif
