// The device multiplies random fragments once, in the driver's own order. The layout is the one that explains the
// result.
#include "check/fragment_probe.h"

#include <algorithm>
#include <random>

#include "base/half.h"
#include "lang/kernel.h"

namespace millrace::check {
namespace {

constexpr int lanes = 32;

/// What one lane passes and gets, as the kernel reads it.
struct Lane {
    std::array<uint32_t, 4> a;
    std::array<uint32_t, 4> b;  ///< the last two are unused
    std::array<float, 4> before;
    std::array<float, 4> after;
};
using Lanes = std::array<Lane, lanes>;

/// Small whole numbers, whose sums of products are exact even in halves.
Lanes random_lanes() {
    std::minstd_rand random(1);
    const auto number = [&] { return static_cast<float>(random() % 21) - 10; };
    Lanes all{};
    for (Lane& lane : all) {
        for (int i = 0; i < 8; ++i) {
            uint32_t& word = i < 4 ? lane.a[i] : lane.b[i - 4];
            word = to_f16(number());
            word |= uint32_t{to_f16(number())} << 16;
        }
        std::ranges::generate(lane.before, number);
    }
    return all;
}

/// The instruction has its four sums as the halves of two words.
lang::UVec4 multiply_in_halves(lang::UVec4 a, lang::UVec4 b, lang::UVec4 sums) {
    const auto pair = [&](int i) { return pack_halves(as_float(sums[i]), as_float(sums[i + 1])); };
    const auto halves = lang::apply<lang::UVec4>(lang::Op::FragmentMultiplyAddHalves, a, b[0], b[1],
                                                 lang::make_vec4(pair(0), pair(2), 0, 0));
    return lang::make_vec4(bits_of(low_half(halves[0])), bits_of(high_half(halves[0])), bits_of(low_half(halves[1])),
                           bits_of(high_half(halves[1])));
}

Lanes multiplied(Device& device, bool in_halves) {
    Lanes all = random_lanes();
    const lang::Signature signature{.name = "fragment_probe", .threads = lanes, .binding_of = {0}, .writable = {true}};
    const Source source =
        lang::print(device.info().dialect, device.info().capabilities, signature, [&](lang::Kernel& k) {
            const lang::Words words = k.operand(0, "lanes");
            const lang::U32 first = k.thread() * 4;
            const lang::UVec4 a = words.load_vec4(first);
            const lang::UVec4 b = words.load_vec4(first + 1);
            const lang::UVec4 sums = words.load_vec4(first + 2);
            words.store_vec4(first + 3,
                             in_halves ? multiply_in_halves(a, b, sums)
                                       : lang::apply<lang::UVec4>(lang::Op::FragmentMultiplyAdd, a, b[0], b[1], sums));
        });
    const Range range{device.allocate(sizeof(all)), 0, sizeof(all)};
    device.write(range, all.data());
    device.submit(device.record({{.pipeline = device.compile(source), .bindings = {range}, .arguments = {0}}}, false));
    device.read(range, all.data());
    device.synchronize();
    return all;
}

bool explains(const FragmentLayout& layout, const Lanes& all) {
    for (int lane = 0; lane < lanes; ++lane) {
        for (int element = 0; element < 4; ++element) {
            const int column = lane % 4 * 2 + element % 2;
            float sum = all[lane].before[layout.sums[element]];
            for (int depth = 0; depth < 16; ++depth) {
                const auto half = [&](uint32_t word) { return from_f16(word >> depth % 2 * 16); };
                sum += half(all[lane / 4 * 4 + depth % 8 / 2].a[layout.a[depth / 8 * 2 + element / 2]]) *
                       half(all[column * 4 + depth % 8 / 2].b[depth / 8]);
            }
            if (sum != all[lane].after[layout.sums[element]]) return false;
        }
    }
    return true;
}

std::optional<FragmentLayout> find_layout(const Lanes& all) {
    FragmentLayout layout;
    do {
        do {
            if (explains(layout, all)) return layout;
        } while (std::ranges::next_permutation(layout.sums).found);
    } while (std::ranges::next_permutation(layout.a).found);
    return std::nullopt;
}

/// The elements of a first operand that each lane holds.
int operand_length(Device& device) {
    const Capabilities& capabilities = device.info().capabilities;
    const MatrixShape shape = *capabilities.matrix;
    const lang::Signature signature{
        .name = "operand_probe", .threads = capabilities.subgroup, .binding_of = {0}, .writable = {true}};
    const Source source = lang::print(device.info().dialect, capabilities, signature, [&](lang::Kernel& k) {
        const lang::Words result = k.operand(0, "length");
        const lang::Words zeros = k.shared("zeros", shape.m * shape.k / 2);
        k.spread(shape.m * shape.k / 2, [&](lang::U32 word) { zeros.store(word, lang::U32(0)); });
        k.barrier();
        const auto operand = zeros.load_matrix<lang::MatrixA>(0, shape.k / 8, lang::Order::Rows);
        const lang::U32 length = lang::apply<lang::U32>(lang::Op::MatrixLength, operand);
        k.when(k.thread() == 0, [&] { result.store(0, length); });
    });
    std::array<int32_t, 4> words{};
    const Range range{device.allocate(sizeof(words)), 0, sizeof(words)};
    device.write(range, words.data());
    device.submit(device.record({{.pipeline = device.compile(source), .bindings = {range}, .arguments = {0}}}, false));
    device.read(range, words.data());
    device.synchronize();
    return words[0];
}

}  // namespace

void probe_fragments(Device& device) {
    Capabilities capabilities = device.info().capabilities;
    const auto offers = [&](MatrixUnit::Types types) {
        return std::ranges::contains(capabilities.matrix_units, MatrixUnit{fragment_shape, types});
    };
    if (capabilities.subgroup == lanes && offers(MatrixUnit::Types::F16IntoF32))
        capabilities.fragments = find_layout(multiplied(device, false));
    capabilities.half_sums = capabilities.fragments && offers(MatrixUnit::Types::F16IntoF16) &&
                             explains(*capabilities.fragments, multiplied(device, true));
    if (const auto shape = capabilities.matrix; shape && shape->k % 8 == 0 && !capabilities.fragments)
        capabilities.operand_copies =
            std::max(1, operand_length(device) * capabilities.subgroup / (shape->m * shape->k));
    device.refine(capabilities);
}

}  // namespace millrace::check
