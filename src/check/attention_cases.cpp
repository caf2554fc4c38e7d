#include <cmath>

#include "base/cat.h"
#include "check/cases.h"
#include "graph/ops.h"

namespace millrace::check {
namespace {

struct Projections {
    Tensor q;
    Tensor k;
    Tensor v;
};

/// The inputs of the attention that follows rope and the cache write.
std::vector<Tensor> attention_inputs(Fixture& f, const Batch& batch, Heads heads, AttentionExtras extras,
                                     Projections x) {
    const graph::Rope settings{heads.size, extras.adjacent_pairs ? 1 : heads.size / 2};
    const Tensor steps = rope_steps(f, heads.size / 2);
    for (Tensor* turned : {&x.q, &x.k}) {
        if (extras.head_norm) *turned = rms_norm(*turned, f.input(1, heads.size, 0.5F, 1.5F), 1e-6F);
        *turned = rope(*turned, batch.row_info, steps, settings);
    }
    const auto written = [&](const Tensor& rows) {
        const Tensor cache = batch.cache(heads.cache, heads.size, extras.window, false);
        return cache_write(cache, rows, batch.row_info, batch.pages, heads.size);
    };
    return {x.q,          written(x.k),
            written(x.v), batch.row_info,
            batch.pages,  extras.sinks ? f.input(1, heads.query, 0, 5) : Tensor{}};
}

graph::Attention settings_of(const Batch& batch, Heads heads, AttentionExtras extras) {
    // Scores then spread over several units, so that both the largest and the many small ones count.
    const float scale = 3 / std::sqrt(static_cast<float>(heads.size));
    return {heads.query, heads.cache,   heads.size,     heads.size,
            scale,       extras.window, extras.softcap, batch.decoding ? 1 : 0};
}

/// From the norm to the residual. A score's error is its size, about 3, times that of the matmuls.
Case layer_case(const std::string& what, Heads heads, const BatchShape& shape, AttentionExtras extras) {
    return {cat("attention in a whole layer, ", what), 4 * tolerance::matmul, [=](Fixture& f) {
                const Batch batch(f, shape);
                const Tensor x = f.input(batch.rows, 256, -0.05F, 0.05F);
                const Tensor input = rms_norm(x, f.input(1, 256, 0.4F, 0.8F), 1e-5F);
                const auto project = [&](Type type, int count) {
                    const Tensor product = matmul(f.weight(type, count * heads.size, 256), input);
                    return extras.head_norm ? product : product + f.input(1, product.columns, -0.3F, 0.3F);
                };
                const Projections projections{project(Type::Q4_K, heads.query), project(Type::Q4_K, heads.cache),
                                              project(Type::Q6_K, heads.cache)};
                const std::vector<Tensor> inputs = attention_inputs(f, batch, heads, extras, projections);
                const Tensor mixed = f.graph.add(settings_of(batch, heads, extras), inputs).front();
                f.keep(graph::Binary{graph::Binary::Kind::Add},
                       {x, matmul(f.weight(Type::Q4_K, 256, mixed.columns), mixed)});
            }};
}

/// One cache holds the keys, whose first columns turn and whose last are also the values.
Case latent_case(const std::string& what, int heads, const BatchShape& shape) {
    return {cat("attention to a latent cache, ", heads, " heads, ", what), tolerance::attention, [=](Fixture& f) {
                constexpr int turned = 64;
                constexpr int latent = 512;
                constexpr int size = turned + latent;
                const Batch batch(f, shape);
                const Tensor steps = rope_steps(f, turned / 2);
                const auto rows = [&](int count) {
                    return rope(f.input(batch.rows, count * size), batch.row_info, steps, {size, 1});
                };
                const Tensor q = rows(heads);
                const Tensor cache =
                    cache_write(batch.cache(1, size, 0, false), rows(1), batch.row_info, batch.pages, size);
                f.keep(graph::Attention{.heads = heads,
                                        .kv_heads = 1,
                                        .key_head = size,
                                        .value_head = latent,
                                        .scale = 0.125F,
                                        .decoding = batch.decoding,
                                        .latent = 1},
                       {q, cache, cache, batch.row_info, batch.pages});
            }};
}

/// Each element lies so near a code, at its block's scale, that no way of rounding takes it for another.
Tensor near_codes(Fixture& f, int rows, const quant::CacheLayout& layout) {
    std::vector<float> values;
    for (int head = 0; head < rows * layout.heads; ++head) {
        for (int first = 0; first < layout.head; first += layout.block) {
            const int count = std::min(layout.block, layout.head - first);
            const float scale = f.uniform(0.01F, 2) * (f.below(2) == 0 ? 1.0F : -1.0F);
            const int extreme = f.below(count);
            for (int i = 0; i < count; ++i) {
                const auto code = static_cast<float>(1 + f.below(2 * layout.zero() - 1) - layout.zero());
                values.push_back(scale * (i == extreme ? -layout.zero() : code + f.uniform(-0.1F, 0.1F)));
            }
        }
    }
    return f.resident(Type::F32, rows, layout.heads * layout.head, values);
}

Case quantized_case(const std::string& what, const graph::Attention& settings, const BatchShape& shape) {
    return {cat("attention to ", info(settings.key_type).name, " and ", info(settings.value_layout().type).name, ", ",
                what),
            tolerance::attention, [=](Fixture& f) {
                const Batch batch(f, shape);
                graph::Attention op = settings;
                op.scale = 3 / std::sqrt(static_cast<float>(op.key_head));
                op.decoding = batch.decoding;
                const Tensor q = hadamard(f.input(batch.rows, op.heads * op.key_head), op.key_head, 16);
                const Tensor keys = batch.cache(op.kv_heads, op.key_head, op.window, true, op.key_type);
                const Tensor values =
                    op.latent != 0 ? keys : batch.cache(op.kv_heads, op.value_head, op.window, true, op.value_type);
                f.keep(op, {q, keys, values, batch.row_info, batch.pages});
            }};
}

void add_quantized_caches(Cases& cases) {
    using enum Type;
    cases.emplace_back("hadamard of whole heads and of parts, alone and after rope", tolerance::half, [](Fixture& f) {
        const Batch batch(f, {{{9, 3}}});
        f.keep(graph::Hadamard{128, 128}, {rope(f.input(3, 384), batch.row_info, rope_steps(f, 64), {128, 64})});
        f.keep(graph::Hadamard{48, 16}, {f.input(5, 97).slice_columns(1, 96)});
        f.keep(graph::Hadamard{512, 512}, {f.input(2, 512)});
    });
    for (const Type type : {Q8_0, Q4_0}) {
        cases.emplace_back(cat("cache_write to ", info(type).name), tolerance::half, [type](Fixture& f) {
            const Batch batch(f, {{{60, 9}, {127, 5}}, 3});
            for (const auto& [heads, head] : {std::pair{2, 128}, {3, 80}, {1, 576}}) {
                cache_write(batch.cache(heads, head, 8, false, type), near_codes(f, batch.rows, {type, heads, head}),
                            batch.row_info, batch.pages, head, type);
            }
        });
    }
    cases.insert(
        cases.end(),
        {quantized_case("decoding deep", {8, 2, 128, 128, 0, 0, 0, 0, Q8_0, Q8_0}, {{{1100, 1}, {63, 1}}, 1, 32}),
         quantized_case("drafts, deep", {4, 1, 256, 256, 0, 0, 0, 0, Q4_0, Q8_0}, {{{300, 3}}, 0, 32}),
         quantized_case("decoding deep, small heads", {3, 1, 80, 80, 0, 0, 0, 0, Q8_0, Q4_0}, {{{300, 1}}, 0, 32}),
         quantized_case("decoding in a window", {3, 3, 80, 80, 0, 50, 0, 0, Q4_0, Q4_0}, {{{200, 1}}, 0, 4}),
         quantized_case("a prompt", {4, 2, 64, 64, 0, 0, 0, 0, Q8_0, Q4_0}, {{{30, 70}}}),
         quantized_case("prompts", {2, 1, 48, 48, 0, 0, 0, 0, Q4_0, F16}, {{{0, 20}, {70, 9}}, 3}),
         quantized_case("latent", {4, 1, 144, 128, 0, 0, 0, 0, Q8_0, Q8_0, 1}, {{{50, 19}}})});
}

void add_single_operators(Cases& cases) {
    cases.emplace_back("rope of part of each head, a million deep", tolerance::half, [](Fixture& f) {
        const Batch batch(f, {{{1'000'000, 2}, {0, 1}}});
        f.keep(graph::Rope{42, 20, 1.2F}, {f.input(3, 127).slice_columns(1, 126), batch.row_info, rope_steps(f, 11)});
        f.keep(graph::Rope{42, 1}, {f.input(3, 84), batch.row_info, rope_steps(f, 16)});
    });
    cases.emplace_back("rope along three axes", tolerance::half, [](Fixture& f) {
        const std::vector<int32_t> positions{5, 900, 31, 0, 77, 2, 4000, 0};
        std::vector<int32_t> steps(24);
        for (int pair = 0; pair < 12; ++pair) {
            steps[pair] = graph::rope_step(std::pow(0.6, pair));
            steps[12 + pair] = pair % 3;
        }
        f.keep(graph::Rope{24, 12},
               {f.input(2, 72), f.resident(Type::I32, 2, 4, positions), f.resident(Type::I32, 2, 12, steps)});
    });
    cases.emplace_back("cache_write of odd heads near 70,000", tolerance::half, [](Fixture& f) {
        const Batch batch(f, {{{60, 9}, {127, 5}}, 3});
        cache_write(batch.cache(3, 21, 8, false), f.input(17, 63, -70000, 70000), batch.row_info, batch.pages, 21);
    });
    cases.emplace_back("attention of an encoder, with keys wider than values", tolerance::attention, [](Fixture& f) {
        const Batch batch(f, {.stretches = {{0, 67}, {0, 1}, {0, 9}}, .padding = 3, .encoder = true});
        f.keep(graph::Attention{3, 3, 48, 32, 0.4F}, {f.input(batch.rows, 144), batch.cache(3, 48, 0, true),
                                                      batch.cache(3, 32, 0, true), batch.row_info, batch.pages});
    });
    // Halves hold these queries exactly, so only the softmax can err.
    cases.emplace_back("attention whose largest score grows by tens", tolerance::attention, [](Fixture& f) {
        const Batch batch(f, {{{700, 20}}, 0, 16});
        std::vector<float> queries = f.uniform(20 * 128, -12, 12);
        for (float& value : queries) value = std::round(value);
        f.keep(graph::Attention{2, 1, 64, 64, 1}, {f.resident(Type::F32, 20, 128, queries), batch.cache(1, 64, 0, true),
                                                   batch.cache(1, 64, 0, true), batch.row_info, batch.pages});
    });
    cases.emplace_back("attention with queries near 70,000", tolerance::attention, [](Fixture& f) {
        const Batch batch(f, {{{5, 40}}});
        f.keep(graph::Attention{2, 1, 64, 64, 5e-6F}, {f.input(40, 128, -70000, 70000), batch.cache(1, 64, 0, true),
                                                       batch.cache(1, 64, 0, true), batch.row_info, batch.pages});
    });
}

}  // namespace

Tensor rope_steps(Fixture& fixture, int pairs) {
    std::vector<int32_t> steps(pairs);
    for (int pair = 0; pair < pairs; ++pair) steps[pair] = graph::rope_step(std::pow(10000.0, -1.0 * pair / pairs));
    return fixture.resident(Type::I32, 1, pairs, steps);
}

Case attention_case(const std::string& what, Heads heads, const BatchShape& shape, AttentionExtras extras) {
    return {cat("attention ", heads.query, '/', heads.cache, " x ", heads.size, ", ", what), tolerance::attention,
            [=](Fixture& f) {
                const Batch batch(f, shape);
                const auto rows = [&](int count) { return f.input(batch.rows, count * heads.size); };
                const Projections projections{rows(heads.query), rows(heads.cache), rows(heads.cache)};
                f.keep(settings_of(batch, heads, extras), attention_inputs(f, batch, heads, extras, projections));
            }};
}

void add_attention_cases(Cases& cases) {
    add_single_operators(cases);
    add_quantized_caches(cases);
    const BatchShape deep{{{1900, 1}}, 0, 32};
    const BatchShape several{{{0, 1}, {63, 1}, {64, 1}, {1300, 1}, {200, 1}}, 3, 32};
    const BatchShape prompts{{{0, 37}, {90, 1}, {50, 27}}, 5};
    const AttentionExtras windowed{.window = 50, .softcap = 5, .sinks = true};
    cases.insert(cases.end(),
                 {attention_case("decoding", {4, 2, 64}, {{{100, 1}}}),
                  attention_case("decoding deep, with head norms", {8, 2, 128}, deep, {.head_norm = true}),
                  attention_case("decoding several, with sinks", {7, 1, 40}, several, {.sinks = true}),
                  attention_case("decoding in a window, capped", {2, 2, 256}, {{{700, 1}, {10, 1}}, 1}, windowed),
                  attention_case("a prompt", {4, 2, 64}, {{{30, 70}}}),
                  attention_case("several prompts, with head norms", {4, 1, 128}, prompts, {.head_norm = true}),
                  attention_case("a prompt, deep", {3, 1, 80}, {{{1500, 17}}, 0, 32}, {.adjacent_pairs = true}),
                  attention_case("prompts in a window, capped", {2, 1, 22}, {{{300, 66}, {0, 3}}, 1, 4}, windowed),
                  latent_case("decoding", 20, {{{300, 1}, {3, 1}}, 1, 8}),
                  latent_case("decoding deep", 16, {{{300, 1}}, 0, 32}),
                  latent_case("a prompt", 4, {{{50, 19}}}),
                  attention_case("a prompt", {4, 2, 256}, {{{100, 37}}, 0, 4}),
                  attention_case("a prompt", {8, 1, 512}, {{{70, 19}}}, {.head_norm = true}),
                  attention_case("drafts, deep", {4, 1, 128}, {{{1100, 4}, {500, 3}}, 1, 32}, {.sinks = true}),
                  layer_case("decoding", {4, 2, 64}, {{{70, 1}}}, {.adjacent_pairs = true}),
                  layer_case("decoding deep, with head norms", {2, 1, 128}, deep, {.head_norm = true}),
                  layer_case("decoding several", {4, 2, 64}, several, {}),
                  layer_case("a draft across two pages", {4, 2, 64}, {{{62, 4}}}, {.head_norm = true}),
                  layer_case("drafts in a window", {2, 1, 128}, {{{300, 1}, {0, 2}}, 1, 8}, windowed),
                  layer_case("several prompts", {4, 2, 64}, prompts, {.adjacent_pairs = true})});
}

}  // namespace millrace::check
