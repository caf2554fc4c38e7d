// The bit layouts are compared with llama.cpp's in tests/e2e/test_quantize.py.
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>
#include <vector>

#include "base/error.h"
#include "base/half.h"
#include "quant/codes.h"
#include "quant/quantize.h"
#include "quant/search.h"

namespace millrace::quant {
namespace {

std::vector<float> round_trip(Type type, const std::vector<float>& values) {
    std::vector<std::byte> blocks(bytes_of(type, std::ssize(values)));
    quantize(type, values.data(), std::ssize(values), blocks.data());
    std::vector<float> result(values.size());
    dequantize(type, blocks.data(), std::ssize(values), result.data());
    return result;
}

double relative_error(Type type, const std::vector<float>& values) {
    const std::vector<float> result = round_trip(type, values);
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < values.size(); ++i) {
        error += std::pow(result[i] - values[i], 2);
        size += std::pow(values[i], 2);
    }
    return std::sqrt(error / size);
}

TEST(Half, ConvertsAsTheCompilerDoes) {
    for (uint32_t bits = 0; bits < 0x10000; ++bits) {
        const auto exact = static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)));
        ASSERT_EQ(std::isnan(from_f16(bits)), std::isnan(exact));
        if (std::isnan(exact)) continue;
        ASSERT_EQ(std::bit_cast<uint32_t>(from_f16(bits)), std::bit_cast<uint32_t>(exact));
        const float tie = (exact + from_f16(bits + 1)) / 2;
        for (const float value : {exact, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie), exact * 3}) {
            if (std::isnan(value)) continue;
            ASSERT_EQ(to_f16(value), std::bit_cast<uint16_t>(static_cast<_Float16>(value))) << value;
        }
    }
    EXPECT_EQ(from_bf16(to_bf16(1 + 0x1p-8F)), 1);
    EXPECT_EQ(from_bf16(to_bf16(1 + 0x3p-8F)), 1 + 0x1p-6F);
}

TEST(Unpack, KeepsWithinItsSchemeOnRandomBytes) {
    std::mt19937 random(1);
    for (const TypeInfo& type : weight_types()) {
        for (int trial = 0; is_quantized(type.type) && trial < 50; ++trial) {
            std::vector<std::byte> blocks(bytes_of(type.type, 256));
            for (std::byte& byte : blocks) byte = static_cast<std::byte>(random());
            Codes codes;
            unpack(type.type, blocks.data(), 256, codes);
            const Scheme& format = scheme(type.type);
            for (const uint8_t code : codes.codes) ASSERT_LT(code, 1 << format.code_bits) << type.name;
            for (int span = 0; format.scale_span == 32 && span < 16; span += 2) {
                ASSERT_EQ(codes.scales[span], codes.scales[span + 1]) << type.name;
                ASSERT_EQ(codes.mins[span], codes.mins[span + 1]) << type.name;
            }
            ASSERT_TRUE(format.has_mins || codes.min_factor[0] == 0) << type.name;
        }
    }
}

TEST(Grids, TheBackEndsFieldsHoldTheSameWeightsInATenthMoreAtMost) {
    std::mt19937 random(3);
    for (const TypeInfo& type : weight_types()) {
        if (!is_quantized(type.type) || scheme(type.type).grid == nullptr) continue;
        const Scheme& format = scheme(type.type);
        const GridFields fields(format);
        EXPECT_LE(2 + 32 * fields.words + fields.high_bits + fields.scale_bits, 1.1 * type.bytes) << type.name;
        for (int trial = 0; trial < 50; ++trial) {
            std::vector<std::byte> block(type.bytes);
            for (std::byte& byte : block) byte = static_cast<std::byte>(random());
            Codes codes;
            unpack(type.type, block.data(), 256, codes);
            if (!std::isfinite(codes.factor[0])) continue;
            std::vector<float> expected(256);
            std::vector<float> found(256);
            dequantize(type.type, block.data(), 256, expected.data());
            for (int group = 0; group < 8; ++group)
                expand_grid_group(format, grid_group(format, codes, group), codes.unit * codes.factor[0],
                                  &found[32 * group]);
            ASSERT_EQ(found, expected) << type.name;
        }
    }
}

TEST(Quantize, HasTheErrorThatItsBitsAllow) {
    using enum Type;
    const std::map<Type, double> bounds{{F32, 0},        {F16, 0.0003}, {BF16, 0.002}, {Q8_0, 0.006},
                                        {Q6_K, 0.018},   {Q5_K, 0.037}, {Q5_1, 0.036}, {Q5_0, 0.043},
                                        {Q4_K, 0.073},   {Q4_1, 0.073}, {Q4_0, 0.086}, {IQ4_NL, 0.077},
                                        {IQ4_XS, 0.078}, {MXFP4, 0.12}, {Q3_K, 0.152}, {Q2_K, 0.28}};
    std::mt19937 random(2);
    std::normal_distribution<float> normal(0, 0.02F);
    for (const TypeInfo& type : weight_types()) {
        ASSERT_EQ(can_quantize(type.type), bounds.contains(type.type)) << type.name;
        if (!can_quantize(type.type)) continue;
        std::vector<float> values(64 * 256 + 3 * type.block);
        for (float& value : values) value = normal(random);
        EXPECT_LE(relative_error(type.type, values), bounds.at(type.type)) << type.name;
    }
}

TEST(Quantize, GivesABlockTheSameBytesBesideAnyOthersAndOnEachInstructionSet) {
    std::mt19937 random(4);
    std::student_t_distribution<float> heavy_tails(3);
    for (const TypeInfo& type : weight_types()) {
        if (!can_quantize(type.type) || !is_quantized(type.type)) continue;
        const size_t count = 17 + random() % 40;
        std::vector<float> values;
        std::vector<std::byte> alone(count * type.bytes);
        for (size_t block = 0; block < count; ++block) {
            const float size = std::ldexp(1.0F, -static_cast<int>(random() % 20));
            const float offset = static_cast<float>(random() % 3) * 4 - 4;
            for (int i = 0; i < type.block; ++i) values.push_back(size * (offset + heavy_tails(random)));
            quantize(type.type, &values[block * type.block], type.block, &alone[block * type.bytes]);
        }
        for (const Search search : searches()) {
            std::vector<std::byte> together(alone.size());
            search(type.type, values.data(), std::ssize(values), together.data());
            EXPECT_EQ(together, alone) << type.name;
        }
    }
}

TEST(Quantize, KeepsZerosConstantsAndOutliers) {
    for (const TypeInfo& type : weight_types()) {
        if (!can_quantize(type.type)) continue;
        std::vector<float> values(256);
        EXPECT_EQ(round_trip(type.type, values), values) << type.name;
        values[77] = -300;
        EXPECT_LT(relative_error(type.type, values), 0.16) << type.name;
        for (const float constant : {0.75F, -0.75F}) {
            EXPECT_LT(relative_error(type.type, std::vector(256, constant)), 0.02) << type.name << ' ' << constant;
        }
        for (const float tiny : round_trip(type.type, std::vector(256, 1e-38F))) ASSERT_LT(std::abs(tiny), 1e-20);
    }
}

TEST(Quantize, RefusesWhatItCannotHold) {
    for (const Type type : {Type::F16, Type::Q8_0, Type::Q4_1, Type::Q4_K, Type::Q6_K, Type::IQ4_XS}) {
        for (const float bad : {NAN, INFINITY, 1e12F}) {
            std::vector<float> values(256, 1);
            values[5] = bad;
            EXPECT_THROW(round_trip(type, values), Error) << info(type).name << ' ' << bad;
        }
    }
}

}  // namespace
}  // namespace millrace::quant
