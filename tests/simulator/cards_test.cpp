// The kernels on kinds of card that no software driver resembles.

#include <gtest/gtest.h>

#include <map>

#include "base/cat.h"
#include "base/half.h"
#include "base/os.h"
#include "card.h"
#include "check/cases.h"
#include "check/first_use.h"
#include "check/fragment_probe.h"

namespace millrace::simulator {
namespace {

constexpr int kibibyte = 1024;

struct Kind {
    std::string name;
    int threads;
    int shared_bytes;
    int compute_units;
    int subgroup;
    std::optional<MatrixShape> matrix;
    std::optional<FragmentLayout> fragments;  ///< how its driver keeps them

    Capabilities capabilities() const {
        const std::vector<MatrixUnit> units{{fragment_shape}, {fragment_shape, MatrixUnit::Types::F16IntoF16}};
        return {.max_threads = threads,
                .shared_bytes = shared_bytes,
                .compute_units = compute_units,
                .subgroup = subgroup,
                .f16 = true,
                .dot = true,
                .chains = fragments.has_value(),
                .matrix_units = fragments ? units : std::vector<MatrixUnit>{},
                .matrix = matrix};
    }

    std::shared_ptr<Device> open(const Capabilities& capabilities, Liberties liberties = {}) const {
        liberties.fragments = fragments.value_or(FragmentLayout{});
        const auto card = open_card(capabilities, liberties);
        check::probe_fragments(*card);
        return card;
    }
};

void PrintTo(const Kind& kind, std::ostream* out) { *out << kind.name; }  // NOLINT(readability-identifier-naming)

const std::vector<Kind>& kinds() {
    static const std::vector<Kind> all = {
        {"Lanes64", 1024, 32 * kibibyte, 8, 64},
        {"Lanes64Matrices16x16x16", 1024, 64 * kibibyte, 3, 64, MatrixShape{16, 16, 16}},
        {"Lanes32Matrices16x16x16", 1024, 48 * kibibyte, 2, 32, MatrixShape{16, 16, 16}},
        {"Lanes32Matrices8x16x16", 1024, 64 * kibibyte, 0, 32, MatrixShape{8, 16, 16}},
        {"Lanes16Matrices8x8x16In16KiB", 512, 16 * kibibyte, 5, 16, MatrixShape{8, 8, 16}},
        {"Lanes16Matrices16x32x32", 384, 32 * kibibyte, 4, 16, MatrixShape{16, 32, 32}},
        {"Lanes128Matrices64x64x16", 1024, 16 * kibibyte, 2, 128, MatrixShape{64, 64, 16}},
        {"FragmentsByRows", 1024, 48 * kibibyte, 4, 32, std::nullopt, FragmentLayout{.a = {0, 2, 1, 3}}},
        {"FragmentsShuffledIn32KiB", 256, 32 * kibibyte, 40, 32, std::nullopt,
         FragmentLayout{{1, 3, 0, 2}, {2, 0, 3, 1}}},
        {"NoSubgroupsAnd128Threads", 128, 16 * kibibyte, 1, 0}};
    return all;
}

void expect_pass(const check::Outcome& outcome) { EXPECT_EQ(outcome.failure, "") << outcome.name; }

using Cards = testing::TestWithParam<Kind>;
INSTANTIATE_TEST_SUITE_P(, Cards, testing::ValuesIn(kinds()), [](const auto& info) { return info.param.name; });

TEST_P(Cards, OperatorsMatchTheReference) {
    const auto card = GetParam().open(GetParam().capabilities(), {.truncates_halves = true});
    EXPECT_EQ(card->info().capabilities.fragments, GetParam().fragments);
    EXPECT_EQ(card->info().capabilities.half_sums, GetParam().fragments.has_value());
    EXPECT_EQ(check::check_operators(*card, {.all_schedules = true}, expect_pass), 0);
}

TEST(Fragments, ALayoutThatDoesNotSuitLeavesTheOtherSchedules) {
    const Kind kind{"", 1024, 48 * kibibyte, 2, 32, MatrixShape{16, 16, 16}, FragmentLayout{}};
    const auto card = kind.open(kind.capabilities(), {.reverses_rows = true});
    EXPECT_FALSE(card->info().capabilities.fragments);
    EXPECT_EQ(check::check_operators(*card, {"several prompts"}, expect_pass), 0);
}

TEST(Fragments, TiledAttentionGivesWayWhereItsOperandsWouldSpill) {
    const auto is_tiled = [](int copies, int head) {
        const Kind kind{"", 1024, 64 * kibibyte, 2, 32, MatrixShape{16, 16, 16}};
        const auto card = kind.open(kind.capabilities(), {.operand_copies = copies});
        EXPECT_EQ(card->info().capabilities.operand_copies, copies);
        std::string chosen;
        const gpu::ChooseSchedule note = [&](const gpu::Problem& /*problem*/, std::span<const std::string> names) {
            chosen = names[0];
            return 0;
        };
        compiler::Executor executor({.schedules = [&](const DeviceInfo&) { return gpu::ChooseSchedule(note); }});
        expect_pass(check::run_case(check::attention_case("a prompt", {2, 1, head}, {{{30, 70}}}), *card, executor));
        return chosen.starts_with("tiled");
    };
    EXPECT_TRUE(is_tiled(1, 256));
    EXPECT_TRUE(is_tiled(2, 128));
    EXPECT_FALSE(is_tiled(2, 256));
}

TEST(Fragments, DeterministicMatmulsGiveARowTheSameBitsAmongAnyNumberOfRows) {
    const Kind kind{"", 1024, 48 * kibibyte, 6, 32, std::nullopt, FragmentLayout{}};
    const auto card = kind.open(kind.capabilities());
    for (const auto& [type, outputs, inputs] : {std::tuple{Type::Q4_K, 70, 2816}, {Type::Q8_0, 900, 864}}) {
        const auto first_row = [&](int rows) {
            check::Fixture f(*card);
            const graph::Tensor weight = f.weight(type, outputs, inputs);
            const graph::Tensor y = f.keep(graph::Matmul{}, {weight, f.input(rows, inputs)});
            f.load();
            compiler::Executor({.deterministic = true}).run(f.graph);
            std::vector<std::byte> bytes = f.read(y);
            bytes.resize(4 * outputs);
            return bytes;
        };
        const std::vector<std::byte> alone = first_row(1);
        for (const int rows : {12, 30, 50, 130}) EXPECT_TRUE(first_row(rows) == alone) << rows << " rows";
    }
}

TEST(Fragments, DeterministicMatmulsGiveAThinMatrixBesideAWideOneTheSameBits) {
    const Kind kind{"", 1024, 48 * kibibyte, 6, 32, std::nullopt, FragmentLayout{}};
    const auto card = kind.open(kind.capabilities());
    const auto first_row = [&](int rows) {
        check::Fixture f(*card);
        const graph::Tensor wide = f.weight(Type::Q8_0, 900, 1024);
        const graph::Tensor thin = f.weight(Type::Q8_0, 16, 1024);
        const graph::Tensor x = f.input(rows, 1024);
        f.keep(graph::Matmul{}, {wide, x});
        const graph::Tensor y = f.keep(graph::Matmul{}, {thin, x});
        f.load();
        compiler::Executor({.deterministic = true}).run(f.graph);
        std::vector<std::byte> bytes = f.read(y);
        bytes.resize(size_t{4} * y.columns);
        return bytes;
    };
    EXPECT_TRUE(first_row(1) == first_row(50));
}

TEST(Fragments, DeterministicAttentionGivesTheSameBitsUnderAnyBoundOnTheDepth) {
    const Kind kind{"", 1024, 48 * kibibyte, 6, 32, std::nullopt, FragmentLayout{}};
    const auto card = kind.open(kind.capabilities());
    for (const int depth : {190, 500, 1100, 2400}) {
        const auto result = [&](int pages) {
            const check::Case which = check::attention_case("", {2, 1, 64}, {{{depth, 3}}, 0, pages}, {.sinks = true});
            check::Fixture f(*card);
            which.build(f);
            f.load();
            compiler::Executor({.deterministic = true}).run(f.graph);
            expect_pass(check::judge(f, which.tolerance));
            return f.read(f.graph.nodes().back().outputs.front());
        };
        const int fewest = divide_up(depth + 3, graph::page_size);
        EXPECT_TRUE(result(std::bit_ceil<unsigned>(fewest)) == result(128)) << depth;
    }
}

TEST(Fragments, SumsInHalvesAreTakenOnlyWhereFasterAndCannotOverflow) {
    constexpr int rows = 128, outputs = 256, inputs = 512;
    const std::vector<uint16_t> weights(outputs * inputs, to_f16(65504));
    const Kind kind{"", 1024, 48 * kibibyte, 2, 32, std::nullopt, FragmentLayout{}};
    for (const bool is_faster : {false, true}) {
        Capabilities capabilities = kind.capabilities();
        capabilities.half_sums_are_faster = is_faster;
        const auto card = kind.open(capabilities);
        check::Fixture f(*card);
        std::vector<float> x(rows * inputs, 70000);
        x[inputs] = 1e12F;
        f.keep(graph::Matmul{}, {f.weight(Type::F16, outputs, inputs, std::as_bytes(std::span(weights))),
                                 f.resident(Type::F32, rows, inputs, x)});
        f.load();
        const gpu::ChooseSchedule note = [&](const gpu::Problem& /*problem*/, std::span<const std::string> names) {
            EXPECT_EQ(names[0].starts_with("half-sums"), is_faster) << names[0];
            return 0;
        };
        compiler::Executor({.schedules = [&](const DeviceInfo&) { return gpu::ChooseSchedule(note); }}).run(f.graph);
        expect_pass(check::judge(f, check::tolerance::matmul));
    }
}

check::Case random_case(check::Fixture& dice) {
    const auto one_of = [&](std::initializer_list<int> values) { return values.begin()[dice.below(values.size())]; };
    const int rows = one_of({1, 1, 2, 4, 8, 12, 16, 24, 32, 64});
    const Type type = weight_types()[dice.below(weight_types().size())].type;
    switch (dice.below(4)) {
        case 0: return check::matmul_case(type, 1 + dice.below(300), 256 * one_of({1, 3, 6, 8, 16, 19, 56}), rows);
        case 1: return check::feed_forward_case(Type::Q4_K, 256 * one_of({1, 2}), 256 * one_of({1, 3}), rows);
        case 2:
            return check::experts_case(Type::Q8_0, 32 * one_of({1, 3, 8}), one_of({10, 16, 60}),
                                       one_of({1, 2, 4, 6, 8, 10}), rows);
        default: {
            const int cache_heads = one_of({1, 2});
            const check::Heads heads{cache_heads * one_of({1, 2, 3, 4, 7, 8, 16}), cache_heads,
                                     one_of({32, 64, 80, 96, 128, 256, 512})};
            check::BatchShape shape{.pages = one_of({4, 8, 32})};
            const bool decoding = dice.below(2) == 0;
            for (int run = 0; run < (decoding ? std::min(rows, 4) : 1); ++run) {
                shape.stretches.push_back({dice.below(decoding ? 64 * shape.pages : 190), decoding ? 1 : rows});
            }
            return check::attention_case(cat(rows, decoding ? " decoding" : " rows"), heads, shape,
                                         {.head_norm = dice.below(2) == 0});
        }
    }
}

/// --gtest_repeat goes on to further seeds.
TEST_P(Cards, RandomShapesMatchTheReference) {
    static uint32_t seed = 1;
    for (int trial = 0; trial < 8; ++trial, ++seed) {
        Capabilities capabilities = GetParam().capabilities();
        const auto plain = open_card({});
        check::Fixture dice(*plain, seed);
        capabilities.compute_units = 1 << dice.below(8);
        compiler::Executor executor({.poison = true});
        SCOPED_TRACE(cat("seed ", seed, ", ", capabilities.compute_units, " units"));
        const auto card = GetParam().open(capabilities);
        expect_pass(check::run_case(random_case(dice), *card, executor));
    }
}

TEST(FirstUse, ACardThatFlushesSubnormalHalvesIsFoundOutAndThenRight) {
    const std::string folder = testing::TempDir() + "millrace-simulated-verdicts";
    for (const Kind& kind : {kinds()[0], kinds()[1]}) {
        os::remove(folder);
        const auto open = [&](const Disabled& disabled) {
            return open_card(without(kind.capabilities(), disabled), {.flushes_halves = true});
        };
        const auto card = check::open_checked(open, {}, folder);
        EXPECT_TRUE(card->info().capabilities.flushes_halves);
        EXPECT_EQ(card->info().capabilities.subgroup, kind.subgroup);
        EXPECT_EQ(check::check_operators(*card, {"subnormal"}, expect_pass), 0);
    }
    os::remove(folder);
}

}  // namespace
}  // namespace millrace::simulator
