#pragma once

#include <bit>
#include <cstdint>

// Written with selects, so that loops over them vectorise: without F16C a cast of _Float16 is a library call.
namespace millrace {

inline float from_f16(uint16_t bits) {
    constexpr uint32_t bias = (127 - 15) << 23;
    const int32_t magnitude = bits & 0x7FFF;
    const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13) + (magnitude >= 0x7C00 ? 2 * bias : bias);
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | ((bits & 0x8000U) << 16));
}

/// Rounds to the nearest, ties to even.
inline uint16_t to_f16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7FFFFFFF;
    // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
    const uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
    const uint32_t beyond = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    return static_cast<uint16_t>((magnitude < 0x47800000 ? finite : beyond) | ((bits >> 16) & 0x8000));
}

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

/// Rounds a finite value to the nearest, ties to even.
inline uint16_t to_bf16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

}  // namespace millrace
