#include <array>
#include <bit>
#include <cmath>

#include "base/cat.h"
#include "check/cases.h"
#include "graph/ops.h"

namespace millrace::check {
namespace {

using graph::Binary;
using graph::Unary;

void add_lookups(Cases& cases) {
    for (const Type type : {Type::F16, Type::Q5_0, Type::Q6_K}) {
        cases.emplace_back(cat("get_rows ", info(type).name), tolerance::f32, [type](Fixture& f) {
            const Tensor ids = f.resident(Type::I32, 8, 1, std::vector{69, 0, -2, 33, graph::no_token, 70, -1, 33});
            const Tensor earlier = f.resident(Type::I32, 2, 1, std::vector{graph::no_token, 41});
            f.keep(graph::GetRows{},
                   {f.weight(type, 70, 3 * info(type).block + (is_quantized(type) ? 0 : 34)), ids, earlier});
        });
    }
    cases.emplace_back("get_rows of a plain table", tolerance::exact, [](Fixture& f) {
        f.keep(graph::GetRows{},
               {f.input(17, 45).slice_columns(2, 41), f.resident(Type::I32, 3, 1, std::vector{16, 0, 5})});
    });
}

void add_elementwise(Cases& cases) {
    cases.emplace_back("copy between odd views", tolerance::exact, [](Fixture& f) {
        copy_to(f.input(17, 301).slice_columns(3, 290), f.output(19, 295).slice_rows(1, 17).slice_columns(1, 290));
        f.keep(graph::Copy{}, {f.resident(Type::I32, 1, 4, std::vector{1, -1, 0x7F800001, INT32_MIN})});
    });
    cases.emplace_back("copy onto itself, shifted", tolerance::exact, [](Fixture& f) {
        const Tensor x = f.input(9, 700);
        copy_to(x.slice_rows(0, 8), x.slice_rows(1, 8));
    });
    cases.emplace_back("unary, each kind, up to 70,000", tolerance::f32, [](Fixture& f) {
        using enum Unary::Kind;
        std::vector<float> values = f.uniform(3 * 131, -6, 6);
        for (int i = 0; i < 131; ++i) values[131 + i] *= 20, values[2 * 131 + i] *= 12000;
        const Tensor x = f.resident(Type::F32, 3, 131, values);
        for (const Unary op :
             {Unary{Affine, 0.3F, -2}, Unary{Silu, 1.702F}, Unary{Sigmoid}, Unary{GeluTanh}, Unary{GeluErf},
              Unary{Relu}, Unary{ReluSquared}, Unary{Softcap, 30}, Unary{Clamp, -1, 7}}) {
            f.keep(op, {x});
        }
    });
    cases.emplace_back("binary, each kind of repetition", tolerance::f32, [](Fixture& f) {
        const Tensor x = (f.input(17, 67) + f.input(1, 67)) * f.input(17, 1) + f.input(1, 1);
        f.keep(Binary{Binary::Kind::Multiply}, {x, f.input(17, 67, 1, 2)});
    });
    cases.emplace_back("binary in place, on interleaved views", tolerance::f32, [](Fixture& f) {
        const Tensor both = f.input(8, 200);
        const Tensor gate = both.slice_columns(0, 100);
        f.graph.add(Binary{Binary::Kind::Multiply}, {silu(gate), both.slice_columns(100, 100)}, {gate});
    });
}

void add_norms(Cases& cases) {
    cases.emplace_back("norm of a long row near 70,000", tolerance::f32, [](Fixture& f) {
        f.keep(graph::Norm{5003, 1e-5F}, {f.input(1, 5003, -70000, 70000), f.input(1, 5003, 0.5F, 1.5F)});
    });
    cases.emplace_back("norm of each head, where epsilon counts", tolerance::f32, [](Fixture& f) {
        f.keep(graph::Norm{40, 1e-5F}, {f.input(17, 130, -0.01F, 0.01F).slice_columns(10, 120), f.input(1, 40)});
    });
    cases.emplace_back("norm, centred, far from zero", 30 * tolerance::f32, [](Fixture& f) {
        f.keep(graph::Norm{384, 1e-12F, 1},
               {f.input(3, 384, 29, 31) + f.input(3, 384), f.input(1, 384), f.input(1, 384)});
    });
    cases.emplace_back("norm in groups, after a gate", tolerance::f32, [](Fixture& f) {
        f.keep(graph::Norm{96, 1e-5F}, {f.input(3, 192) * silu(f.input(3, 192)), f.input(1, 192)});
    });
}

/// Rows with neither, with a mask, with changes and with both.
void adjust_case(Fixture& f) {
    constexpr int rows = 4;
    constexpr int vocabulary = 4003;
    std::vector<graph::AdjustmentIndex> index(rows);
    std::vector<uint32_t> data{0};
    for (int row = 0; row < rows; ++row) {
        if (row % 2 == 1) {
            index[row].mask = static_cast<int32_t>(data.size());
            for (int id = 0; id < vocabulary; id += 32) data.push_back(graph::mix(f.below(INT32_MAX)));
        }
        index[row].first_change = static_cast<int32_t>(data.size());
        for (int id = vocabulary - 1; id >= 0 && row >= 2; id -= 3, ++index[row].changes) {
            const graph::LogitChange change{id, f.uniform(0.5F, 2), id % 11 == 0 ? -INFINITY : f.uniform(-2, 2)};
            data.append_range(std::bit_cast<std::array<uint32_t, 3>>(change));
        }
    }
    const Tensor adjusted = adjust(f.input(rows, vocabulary, -5, 5), f.resident(Type::I32, rows, 4, index),
                                   f.resident(Type::I32, 1, static_cast<int>(data.size()), data));
    f.keep(Unary{Unary::Kind::Clamp, -20, 20}, {adjusted});
}

void add_sampling(Cases& cases) {
    cases.emplace_back("adjust with masks, penalties and bans", tolerance::f32, adjust_case);
    cases.emplace_back("sample greedily, with ties, masks and NaN", tolerance::exact, [](Fixture& f) {
        constexpr size_t vocabulary = 5003;
        std::vector<float> logits = f.uniform(6 * vocabulary, -9, -1);
        logits[4000] = logits[77] = logits[5002] = -0.5F;
        logits[vocabulary + 5002] = 3;
        logits[2 * vocabulary + 2500] = NAN;
        logits[3 * vocabulary + 1] = INFINITY;
        std::fill_n(&logits[4 * vocabulary], 2 * vocabulary - 1, -INFINITY);
        f.keep(graph::Sample{}, {f.resident(Type::F32, 6, vocabulary, logits), sampling_rows(f, 6, {{0, 0, 1, 0, 1}})});
    });
    const std::vector<graph::Sampling> settings = {
        {0.8F, 40, 0.95F, 0.05F, 7}, {1, 0, 1, 0, 8},       {5, 3, 1, 0, 9},  {9, 0, 0.3F, 0, 10},
        {7, 0, 1, 0.4F, 11},         {4, 700, 0.6F, 0, 12}, {2, 1, 1, 0, 13}, {3, 9999, 0, 0, 14}};
    for (const auto& [rows, vocabulary] : {std::pair{70, 1001}, {1, 50021}}) {
        cases.emplace_back(cat("sample ", rows, " x ", vocabulary, " with top-k, top-p and min-p"), tolerance::exact,
                           [=](Fixture& f) {
                               std::vector<float> logits(static_cast<size_t>(rows) * vocabulary);
                               for (float& logit : logits) logit = f.uniform(-3, 3) * f.uniform(0, 3);
                               for (size_t i = 0; i < logits.size(); i += 7) logits[i] = -INFINITY;
                               const Tensor x = f.resident(Type::F32, rows, vocabulary, logits);
                               f.keep(graph::Sample{}, {x, sampling_rows(f, rows, settings)});
                           });
    }
}

}  // namespace

Tensor sampling_rows(Fixture& fixture, int rows, const std::vector<graph::Sampling>& settings) {
    std::vector<graph::Sampling> all(rows);
    for (int row = 0; row < rows; ++row) {
        all[row] = settings[row % settings.size()];
        all[row].counter = row;
    }
    return fixture.resident(Type::I32, rows, sizeof(graph::Sampling) / 4, all);
}

Case nan_case() {
    return {"NaN through a feed-forward network, a soft cap and the KV cache", tolerance::half, [](Fixture& f) {
                constexpr int width = 64;
                std::vector<float> values = f.uniform(width, -1, 1);
                values[0] = NAN;
                const Tensor x = f.resident(Type::F32, 1, width, values);
                const Tensor hidden = silu(matmul(f.weight(Type::Q8_0, width, width), x));
                // All of it becomes NaN, so it must not start so.
                const Tensor product = f.resident(Type::F32, 1, width, std::vector<float>(width));
                f.graph.add(graph::Matmul{}, {f.weight(Type::Q8_0, width, width), hidden}, {product});
                f.keep(Unary{Unary::Kind::Softcap, 30}, {x});
                const Tensor row_info = f.resident(Type::I32, 1, 4, std::vector<int32_t>(4));
                f.graph.add(graph::CacheWrite{width}, {x, row_info, f.resident(Type::I32, 1, 1, std::vector{0})},
                            {f.output(graph::page_size, width, Type::F16)});
            }};
}

void add_row_cases(Cases& cases) {
    cases.push_back(nan_case());
    add_lookups(cases);
    add_elementwise(cases);
    add_norms(cases);
    add_sampling(cases);
}

}  // namespace millrace::check
