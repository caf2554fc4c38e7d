#include <cmath>

#include "base/cat.h"
#include "check/cases.h"
#include "graph/ops.h"

namespace millrace::check {
namespace {

constexpr graph::Binary add{graph::Binary::Kind::Add};

/// Gate and up err independently, and their product's heavy tails double the error of rounding it for the third.
constexpr double gated_tolerance = 3 * tolerance::matmul;

Tensor normalized(Fixture& f, const Tensor& x) { return rms_norm(x, f.input(1, x.columns, 0.5F, 1.5F), 1e-5F); }

/// Each type meets one row, and a prompt. Small batches differ only in their schedule, so a few types stand for all.
void add_types(Cases& cases) {
    for (const TypeInfo& type : weight_types()) {
        const int inputs = type.block == 256 ? 768 : type.block > 1 ? 11 * type.block : 203;
        cases.push_back(matmul_case(type.type, 71, inputs, 1));
        cases.push_back(matmul_case(type.type, 71, inputs, 70));
    }
    cases.push_back(matmul_case(Type::Q4_K, 130, 512, 3));
    cases.push_back(matmul_case(Type::Q6_K, 33, 256, 8));
    cases.push_back(matmul_case(Type::Q5_1, 97, 96, 17));
    cases.push_back(matmul_case(Type::F16, 37, 50, 3));
    cases.push_back(matmul_case(Type::Q4_K, 40, 8448, 1));
    cases.push_back(matmul_case(Type::Q8_0, 4133, 64, 1));
    cases.push_back(matmul_case(Type::Q4_K, 290, 256, 260));
    cases.push_back(small_scales_case(Type::Q4_K, 1));
    cases.push_back(small_scales_case(Type::Q8_0, 70));
}

void add_large_activations(Cases& cases) {
    for (const auto& [type, rows] : {std::pair{Type::Q4_K, 1}, {Type::Q4_K, 70}, {Type::F16, 70}}) {
        cases.emplace_back(
            cat("matmul ", info(type).name, " near 70,000, ", rows, " rows"), tolerance::matmul, [=](Fixture& f) {
                // Every other row is tiny, and must not drown.
                const int inputs = is_quantized(type) ? 768 : 203;
                std::vector<float> x = f.uniform(static_cast<size_t>(rows) * inputs, -70000, 70000);
                for (size_t i = 0; i < x.size(); ++i) x[i] *= i / inputs % 2 == 0 ? 1 : 1e-9F;
                f.keep(graph::Matmul{}, {f.weight(type, 71, inputs), f.resident(Type::F32, rows, inputs, x)});
            });
    }
}

void add_fused(Cases& cases) {
    for (const int rows : {1, 17}) {
        cases.emplace_back(
            cat("matmul of q, k and v after a norm, with bias, ", rows, " rows"), 2 * tolerance::matmul,
            [rows](Fixture& f) {
                const Tensor x = normalized(f, f.input(rows, 256));
                for (const auto& [type, outputs] : {std::pair{Type::Q4_K, 120}, {Type::Q4_K, 40}, {Type::Q6_K, 40}}) {
                    f.keep(add, {matmul(f.weight(type, outputs, 256), x), f.input(1, outputs)});
                }
            });
    }
    cases.emplace_back("matmul of three types, with rows long enough to stage a codebook", tolerance::matmul,
                       [](Fixture& f) {
                           const Tensor x = f.input(1, 8192);
                           for (const Type type : {Type::IQ2_XXS, Type::Q4_K, Type::IQ1_S})
                               f.keep(graph::Matmul{}, {f.weight(type, 20, 8192), x});
                       });
    cases.push_back(feed_forward_case(Type::IQ3_XXS, 512, 256, 1));
    cases.push_back(feed_forward_case(Type::Q4_K, 256, 512, 1));
    cases.push_back(feed_forward_case(Type::Q8_0, 96, 160, 8));
    cases.push_back(feed_forward_case(Type::Q4_K, 256, 512, 70));
    cases.emplace_back("matmul with gate and up in one weight, and GELU", 2 * tolerance::matmul, [](Fixture& f) {
        const Tensor both = matmul(f.weight(Type::Q4_0, 90, 64), f.input(1, 64));
        f.keep(graph::Binary{graph::Binary::Kind::Multiply},
               {gelu_tanh(both.slice_columns(0, 45)), both.slice_columns(45, 45)});
    });
    cases.emplace_back("matmul after a Hadamard transform", tolerance::matmul, [](Fixture& f) {
        for (const auto& [width, rows] : {std::pair{128, 1}, {32, 3}, {64, 40}})
            f.keep(graph::Matmul{},
                   {f.weight(Type::Q8_0, 40, 3 * width), hadamard(f.input(rows, 3 * width), width, width)});
    });
    cases.emplace_back("matmul, scaled, onto its residual in place", tolerance::matmul, [](Fixture& f) {
        const Tensor x = f.input(3, 96, -0.1F, 0.1F);
        f.graph.add(add, {x, matmul(f.weight(Type::Q5_0, 96, 160), f.input(3, 160)) * 0.22F}, {x});
    });
    cases.emplace_back("matmul from an odd view onto that view", tolerance::matmul, [](Fixture& f) {
        const Tensor x = f.input(3, 71).slice_columns(5, 64);
        f.graph.add(graph::Matmul{}, {f.weight(Type::Q8_0, 64, 64), x}, {x});
    });
    cases.emplace_back("matmul of the output head, capped, then sample", 2 * tolerance::matmul, [](Fixture& f) {
        const Tensor logits = matmul(f.weight(Type::Q6_K, 203, 256), normalized(f, f.input(1, 256)));
        const Tensor capped = f.keep(graph::Unary{graph::Unary::Kind::Softcap, 30}, {logits});
        f.keep(graph::Sample{}, {capped, sampling_rows(f, 1, {{0, 0, 1, 0, 1}})});
    });
}

void add_experts(Cases& cases) {
    cases.emplace_back("route with ties, among all", tolerance::f32, [](Fixture& f) {
        std::vector<float> logits = f.uniform(3 * 60, -4, 4);
        logits[50] = logits[7] = logits[31] = 5;
        f.keep(graph::Route{4, 0}, {f.resident(Type::F32, 3, 60, logits)});
    });
    cases.emplace_back("route by sigmoid with a bias, and by groups", tolerance::f32, [](Fixture& f) {
        const Tensor logits = f.input(5, 60, -4, 4);
        f.keep(graph::Route{.used = 4, .normalized = 0, .sigmoid = 1}, {logits, f.input(1, 60)});
        f.keep(graph::Route{.used = 8, .sigmoid = 1, .scale = 2.5F, .groups = 6, .groups_used = 2},
               {logits, f.input(1, 60)});
        f.keep(graph::Route{.used = 6, .normalized = 0, .scale = 16, .groups = 10, .groups_used = 3}, {logits});
    });
    for (const int rows : {1, 9}) {
        cases.emplace_back(cat("expert_matmul with a matrix for each head, between views, ", rows, " rows"),
                           tolerance::matmul, [rows](Fixture& f) {
                               const Tensor heads = f.resident(Type::I32, 1, 3, std::vector{0, 1, 2}).repeat_rows(rows);
                               f.graph.add(
                                   graph::ExpertMatmul{},
                                   {f.weight(Type::Q8_0, 40, 32, 3), f.input(3 * rows, 48).slice_columns(0, 32), heads},
                                   {f.input(3 * rows, 56).slice_columns(16, 40)});
                           });
    }
    cases.emplace_back("route 10 of 512, and combine", tolerance::f32, [](Fixture& f) {
        const graph::Routing routing = route(f.input(17, 512, -8, 8), 10);
        f.keep(graph::Combine{}, {f.input(170, 45), routing.weights});
    });
    for (const auto& [type, rows] : {std::pair{Type::Q4_K, 1}, {Type::Q8_0, 3}, {Type::Q4_K, 70}}) {
        cases.push_back(experts_case(type, type == Type::Q4_K ? 256 : 96, 5, 2, rows));
    }
    for (const int rows : {1, 70}) {
        cases.emplace_back(cat("expert_matmul MXFP4 with bias, unevenly routed, ", rows, " rows"), tolerance::matmul,
                           [rows](Fixture& f) {
                               std::vector<int32_t> ids;
                               for (int row = 0; row < rows; ++row)
                                   ids.insert(ids.end(), {6, f.below(3), 4 + row / 69});
                               f.keep(graph::ExpertMatmul{}, {f.weight(Type::MXFP4, 45, 96, 7), f.input(rows, 96),
                                                              f.resident(Type::I32, rows, 3, ids), f.input(7, 45)});
                           });
    }
    cases.emplace_back(
        "expert_matmul MXFP4 with bias, combined onto a residual", 2 * tolerance::matmul, [](Fixture& f) {
            const auto [ids, weights] = route(f.input(2, 7, -2, 2), 3);
            const Tensor results =
                expert_matmul(f.weight(Type::MXFP4, 45, 192, 7), f.input(6, 192), ids, f.input(7, 45, -9, 9));
            f.keep(add, {f.input(2, 45), combine(results, weights)});
        });
}

}  // namespace

Case matmul_case(Type type, int outputs, int inputs, int rows) {
    return {cat("matmul ", info(type).name, ' ', outputs, " x ", inputs, ", ", rows, " rows"), tolerance::matmul,
            [=](Fixture& f) { f.keep(graph::Matmul{}, {f.weight(type, outputs, inputs), f.input(rows, inputs)}); }};
}

Case small_scales_case(Type type, int rows) {
    return {cat("matmul ", info(type).name, " with subnormal scales, ", rows, " rows"), tolerance::matmul,
            [=](Fixture& f) { f.keep(graph::Matmul{}, {f.weight(type, 70, 512, 1, 0.04F), f.input(rows, 512)}); }};
}

Case feed_forward_case(Type type, int width, int hidden, int rows) {
    return {cat("matmul ", info(type).name, " in a gated feed-forward, ", rows, " rows"), gated_tolerance,
            [=](Fixture& f) {
                // The residual is small, so as not to hide the matmuls' error.
                const Tensor x = f.input(rows, width, -0.1F, 0.1F);
                const Tensor input = normalized(f, x);
                const Tensor gate = matmul(f.weight(type, hidden, width), input);
                const Tensor up = matmul(f.weight(type, hidden, width), input);
                f.keep(add, {x, matmul(f.weight(type, width, hidden), silu(gate) * up)});
            }};
}

Case chain_case(int width) {
    constexpr int stages = 16;
    // The stages' errors are independent, so they grow as the root of their number.
    return {cat("matmul in a chain of ", stages), std::sqrt(stages) * tolerance::matmul, [=](Fixture& f) {
                const Tensor weight = f.weight(Type::Q8_0, width, width);
                Tensor x = f.input(1, width);
                for (int stage = 1; stage < stages; ++stage) x = matmul(weight, rms_norm(x, {}, 1e-5F));
                f.keep(graph::Matmul{}, {weight, x});
            }};
}

Case experts_case(Type type, int width, int experts, int used, int rows) {
    return {cat("expert_matmul ", info(type).name, " in a whole layer, ", rows, " rows"), gated_tolerance,
            [=](Fixture& f) {
                const Tensor x = f.input(rows, width, -0.1F, 0.1F);
                const Tensor input = normalized(f, x);
                const auto [ids, weights] = route(f.input(rows, experts, -2, 2), used);
                const Tensor gate = expert_matmul(f.weight(type, width, width, experts), input, ids);
                const Tensor up = expert_matmul(f.weight(type, width, width, experts), input, ids);
                const Tensor down = expert_matmul(f.weight(type, width, width, experts), silu(gate) * up, ids);
                f.keep(add, {x, combine(down, weights)});
            }};
}

void add_matmul_cases(Cases& cases) {
    add_types(cases);
    add_large_activations(cases);
    add_fused(cases);
    add_experts(cases);
    cases.push_back(chain_case(256));
}

}  // namespace millrace::check
