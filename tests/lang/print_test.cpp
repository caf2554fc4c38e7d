#include <gtest/gtest.h>

#include "base/error.h"
#include "lang/kernel.h"

namespace millrace::lang {
namespace {

static_assert(!std::is_copy_assignable_v<F32> && !std::is_copy_constructible_v<Var<F32>>);
static_assert(!std::is_constructible_v<bool, Bool> && !std::is_convertible_v<int, F32>);

using Build = std::function<void(Kernel&)>;

std::string text_of(const Build& build, Dialect dialect = Dialect::OpenCl, const Capabilities& capabilities = {}) {
    const Signature signature{.name = "test", .threads = 64, .binding_of = {0, 1}, .writable = {false, true}};
    return print(dialect, capabilities, signature, build).text;
}

bool comes_before(const std::string& text, const std::string& first, const std::string& second) {
    return text.contains(second) && text.find(first) < text.find(second);
}

TEST(Print, TheOrderInWhichArgumentsWereEvaluatedDoesNotShow) {
    const auto sum = [](bool left_first) {
        return [=](Kernel& k) {
            const Words x = k.operand(0, "x");
            const F32 first = x.load_float(left_first ? 1 : 2);
            const F32 second = x.load_float(left_first ? 2 : 1);
            k.operand(1, "y").store(0, left_first ? first - second : second - first);
        };
    };
    for (const Dialect dialect : {Dialect::SpirV, Dialect::Wgsl, Dialect::OpenCl}) {
        EXPECT_EQ(text_of(sum(true), dialect), text_of(sum(false), dialect));
    }
}

TEST(Print, ALoadStaysBeforeALaterStore) {
    const std::string text = text_of([](Kernel& k) {
        const Words y = k.operand(1, "y");
        const U32 old = y.load(5);
        y.store(5, U32(7));
        y.store(6, old);
    });
    EXPECT_TRUE(comes_before(text, "= y_0[y_0_start + 5u]", "y_0[y_0_start + 5u] = 7u")) << text;
}

TEST(Print, AVariableIsReadWhereItsValueIsTaken) {
    const std::string text = text_of([](Kernel& k) {
        Var<U32> count("count", k.thread());
        const U32 before = k.let("before", count.get());
        count += 1;
        k.operand(1, "y").store(before, count.get());
    });
    EXPECT_TRUE(comes_before(text, "uint before_0 = count_0;", "count_0 = count_0 + 1u;")) << text;
    EXPECT_TRUE(text.contains("y_0[y_0_start + before_0] = count_0;")) << text;
}

TEST(Print, ALoopsBoundIsTakenOnce) {
    const std::string text = text_of([](Kernel& k) {
        Var<U32> count("count", 3);
        k.loop("i", 0, k.let("bound", count.get()), 1, [&](U32 /*i*/) { count += 1; });
    });
    EXPECT_TRUE(text.contains("i_0 < bound_0;")) << text;
}

TEST(Print, OptionalFeaturesAppearOnlyWhereTheDeviceHasThem) {
    const Build build = [](Kernel& k) {
        const U32 word = k.operand(0, "x").load(k.thread());
        k.operand(1, "y").store(0, k.workgroup_sum(to_float(dot4(word, word, 0))));
    };
    const Capabilities rich{.subgroup = 32, .dot = true};
    const std::string plain = text_of(build, Dialect::Wgsl);
    const std::string fast = text_of(build, Dialect::Wgsl, rich);
    EXPECT_FALSE(plain.contains("subgroup") || plain.contains("Packed")) << plain;
    EXPECT_TRUE(fast.contains("subgroupShuffleXor") && fast.contains("Packed")) << fast;
    EXPECT_FALSE(text_of(build, Dialect::SpirV).contains("SPV_KHR_integer_dot_product"));
    EXPECT_TRUE(text_of(build, Dialect::SpirV, rich).contains("SPV_KHR_integer_dot_product"));
}

TEST(Print, WgslNeverWritesOneWordOfAVector) {
    const auto storing = [](bool word) {
        return [=](Kernel& k) {
            const Words y = k.operand(1, "y");
            y.store_vec4(0, k.operand(0, "x").load_vec4(0));
            if (word) y.store(9, U32(1));
        };
    };
    EXPECT_TRUE(text_of(storing(false), Dialect::Wgsl).contains("y_0: array<vec4<u32>>"));
    EXPECT_TRUE(text_of(storing(true), Dialect::Wgsl).contains("y_0: array<u32>"));
}

TEST(Print, TooMuchWorkgroupMemoryIsRefused) {
    EXPECT_NO_THROW(text_of([](Kernel& k) { k.shared("all", 4096); }));
    EXPECT_THROW(text_of([](Kernel& k) { k.shared("more", 4097); }), Error);
}

}  // namespace
}  // namespace millrace::lang
