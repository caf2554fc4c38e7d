#include "ggml/session.h"

#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "base/error.h"
#include "ggml/operators.h"
#include "support/devices.h"
#include "support/faulty_device.h"

namespace millrace::test {
namespace {

using Bytes = std::vector<std::byte>;

/// A ggml graph that ggml's own CPU back end computes, and that is then moved to a session as ggml's allocator would.
class Scene {
public:
    explicit Scene(ggml::Session& session) : session_(session) {}
    Scene(const Scene&) = delete;
    Scene& operator=(const Scene&) = delete;
    ~Scene() { ggml_free(c); }

    ggml_tensor* input(ggml_type type, std::vector<int64_t> extents, float low = -1, float high = 1) {
        ggml_tensor* tensor = ggml_new_tensor(c, type, static_cast<int>(extents.size()), extents.data());
        std::vector<float> values(ggml_nelements(tensor));
        for (float& value : values) value = std::uniform_real_distribution(low, high)(random_);
        ggml_quantize_chunk(type, values.data(), tensor->data, 0, ggml_nrows(tensor), tensor->ne[0], nullptr);
        return tensor;
    }

    ggml_tensor* weight(ggml_type type, const std::vector<int64_t>& extents) {
        const float limit = std::sqrt(3.0F / static_cast<float>(extents[0]));
        return weights_.emplace_back(input(type, extents, -limit, limit));
    }

    template <class Integer>
    ggml_tensor* integers(const std::vector<Integer>& values) {
        ggml_tensor* tensor =
            ggml_new_tensor_1d(c, sizeof(Integer) == 8 ? GGML_TYPE_I64 : GGML_TYPE_I32, values.size());
        std::ranges::copy(values, static_cast<Integer*>(tensor->data));
        return tensor;
    }

    void expand(ggml_tensor* tensor) const { ggml_build_forward_expand(graph_, tensor); }

    /// Uploads the inputs, notes what the CPU makes of them, and points every tensor to the device.
    void finish(ggml_tensor* result) {
        expand(result_ = result);
        const DeviceInfo& device = session_.device().info();
        std::map<ggml_tensor*, ggml::Address> addresses;
        for (ggml_tensor* tensor = ggml_get_first_tensor(c); tensor != nullptr;
             tensor = ggml_get_next_tensor(c, tensor)) {
            if (tensor->view_src != nullptr) {
                addresses[tensor] = addresses.at(tensor->view_src) + tensor->view_offs;
                continue;
            }
            const ggml::Address address = addresses[tensor] =
                session_.store().allocate(ggml::room_for(device, *tensor));
            if (std::ranges::contains(weights_, tensor)) session_.store().hold_weights(address);
            if (tensor->op == GGML_OP_NONE) session_.store().write(address, tensor->data, ggml_nbytes(tensor));
        }
        ASSERT_EQ(ggml_graph_compute_with_ctx(c, graph_, 1), GGML_STATUS_SUCCESS);
        for (const auto& [tensor, address] : addresses) {
            const auto* host = static_cast<const std::byte*>(tensor->data);
            on_cpu[tensor].assign(host, host + ggml_nbytes(tensor));
            tensor->data = std::bit_cast<void*>(address);
        }
        const std::span all(ggml_graph_nodes(graph_), ggml_graph_n_nodes(graph_));
        for (ggml_tensor* node : all) {
            ggml::Node& counted = nodes.emplace_back(node, 0);
            for (const ggml_tensor* user : all) counted.uses += std::ranges::count(user->src, node);
        }
    }

    Bytes read(const ggml_tensor* tensor) {
        Bytes bytes(ggml_nbytes(tensor));
        session_.store().read(ggml::address_of(*tensor), bytes.data(), bytes.size());
        session_.device().synchronize();
        return bytes;
    }

    /// Of the result, relative to its root mean square.
    double error() {
        const Bytes bytes = read(result_);
        const auto* actual = reinterpret_cast<const float*>(bytes.data());
        const auto* expected = reinterpret_cast<const float*>(on_cpu.at(result_).data());
        double errors = 0;
        double squares = 0;
        for (int64_t i = 0; i < ggml_nelements(result_); ++i) {
            errors += std::pow(actual[i] - expected[i], 2);
            squares += std::pow(expected[i], 2);
        }
        return std::sqrt(errors / squares);
    }

    ggml_context* const c = ggml_init({size_t{32} << 20, nullptr, false});
    std::vector<ggml::Node> nodes;
    std::map<const ggml_tensor*, Bytes> on_cpu;

private:
    ggml::Session& session_;
    ggml_cgraph* graph_ = ggml_new_graph(c);
    ggml_tensor* result_ = nullptr;
    std::vector<ggml_tensor*> weights_;
    std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

/// Both sides round activations to int8, by 0.4 to 0.8% for each matmul, and a layer has up to three in a row.
constexpr double layer_tolerance = 0.03;

ggml_tensor* normalized(Scene& s, ggml_tensor* x) {
    return ggml_mul(s.c, ggml_rms_norm(s.c, x, 1e-5F), s.input(GGML_TYPE_F32, {x->ne[0]}, 0.5F, 1));
}

/// Two tokens join five in a cache of 16 KV slots.
ggml_tensor* attention_layer(Scene& s) {
    ggml_context* c = s.c;
    ggml_tensor* x = normalized(s, s.input(GGML_TYPE_F32, {256, 2}));
    ggml_tensor* positions = s.integers<int32_t>({5, 6});
    ggml_tensor* factors = s.input(GGML_TYPE_F32, {32}, 1, 4);
    const auto heads = [&](int count, bool turned) {
        ggml_tensor* rows =
            ggml_reshape_3d(c, ggml_mul_mat(c, s.weight(GGML_TYPE_Q4_K, {256, 64 * count}), x), 64, count, 2);
        return turned
                   ? ggml_rope_ext(c, rows, positions, factors, 64, GGML_ROPE_TYPE_NEOX, 512, 10000, 0.5F, 1, 1, 32, 1)
                   : rows;
    };
    ggml_tensor* kv_slots = s.integers<int64_t>({5, 6});
    const auto cached = [&](ggml_tensor* rows) {
        ggml_tensor* cache = s.input(GGML_TYPE_F16, {128, 16});
        s.expand(ggml_set_rows(c, cache, ggml_reshape_2d(c, rows, 128, 2), kv_slots));
        return ggml_permute(c, ggml_reshape_3d(c, cache, 64, 2, 16), 0, 2, 1, 3);
    };
    ggml_tensor* mask = ggml_new_tensor_2d(c, GGML_TYPE_F16, 16, 2);
    for (int i = 0; i < 32; ++i)
        static_cast<ggml_fp16_t*>(mask->data)[i] = ggml_fp32_to_fp16(i % 16 <= 5 + i / 16 ? 0 : -INFINITY);
    ggml_tensor* q = ggml_permute(c, heads(4, true), 0, 2, 1, 3);
    ggml_tensor* keys = cached(heads(2, true));
    ggml_tensor* mixed = ggml_flash_attn_ext(c, q, keys, cached(heads(2, false)), mask, 0.25F, 0, 0);
    return ggml_mul_mat(c, s.weight(GGML_TYPE_Q4_K, {256, 256}), ggml_reshape_2d(c, mixed, 256, 2));
}

ggml_tensor* expert_layer(Scene& s) {
    ggml_context* c = s.c;
    ggml_tensor* shares = ggml_soft_max(c, s.input(GGML_TYPE_F32, {5, 3}));
    ggml_tensor* ids = ggml_argsort_top_k(c, shares, 2);
    ggml_tensor* chosen = ggml_reshape_2d(c, ggml_get_rows(c, ggml_reshape_3d(c, shares, 1, 5, 3), ids), 2, 3);
    chosen = ggml_reshape_3d(c, ggml_div(c, chosen, ggml_sum_rows(c, chosen)), 1, 2, 3);
    const auto product = [&](ggml_tensor* x) {
        return ggml_mul_mat_id(c, s.weight(GGML_TYPE_Q8_0, {64, 64, 5}), x, ids);
    };
    ggml_tensor* x = s.input(GGML_TYPE_F32, {64, 1, 3});
    ggml_tensor* gate = product(x);
    ggml_tensor* y = ggml_mul(c, product(ggml_swiglu_split(c, gate, product(x))), chosen);
    return ggml_add(c, ggml_view_2d(c, y, 64, 3, y->nb[2], 0), ggml_view_2d(c, y, 64, 3, y->nb[2], y->nb[1]));
}

/// Two texts of three tokens, with x, B and C as views of the convolution's result.
ggml_tensor* mamba_layer(Scene& s) {
    ggml_context* c = s.c;
    ggml_tensor* window =
        ggml_concat(c, s.input(GGML_TYPE_F32, {3, 48, 2}), ggml_transpose(c, s.input(GGML_TYPE_F32, {48, 3, 2})), 0);
    ggml_tensor* mixed = ggml_silu(c, ggml_ssm_conv(c, window, s.input(GGML_TYPE_F32, {4, 48})));
    const auto part = [&](int width, int count, size_t first) {
        return ggml_view_4d(c, mixed, width, count, 3, 2, width * sizeof(float), mixed->nb[1], mixed->nb[2],
                            first * sizeof(float));
    };
    return ggml_ssm_scan(c, s.input(GGML_TYPE_F32, {16, 8, 2, 3}), part(8, 2, 0), s.input(GGML_TYPE_F32, {2, 3, 2}),
                         s.input(GGML_TYPE_F32, {1, 2}, -1, -0.1F), part(16, 1, 16), part(16, 1, 32),
                         s.integers<int32_t>({2, 0}));
}

class Ggml : public testing::Test {
protected:
    void SetUp() override {
        // WebGPU has the strictest rules for bindings, and ggml's tensors share buffers freely.
        if (!have_backend("webgpu")) return;
        device = std::make_shared<FaultyDevice>(open_device("webgpu"), Faults{.poison = true});
        session.emplace(device, compiler::Options{.poison = true}, 2);
    }

    const compiler::Counters& counters() const { return session->executor().counters(); }

    std::shared_ptr<FaultyDevice> device;
    std::optional<ggml::Session> session;
};

TEST_F(Ggml, LayersMatchGgmlsCpuWholeAndNodeByNode) {
    for (const auto layer : {attention_layer, expert_layer, mamba_layer}) {
        for (const bool whole : {true, false}) {
            Scene s(*session);
            s.finish(layer(s));
            const size_t step = whole ? s.nodes.size() : 1;
            for (size_t first = 0; first < s.nodes.size(); first += step) session->compute({&s.nodes[first], step});
            EXPECT_LT(s.error(), layer == mamba_layer ? 1e-5 : layer_tolerance) << whole;
        }
    }
}

TEST_F(Ggml, OnlyWhatNothingElseUsesIsFusedAway) {
    for (const bool wanted : {false, true}) {
        Scene s(*session);
        ggml_tensor* doubled = ggml_scale(s.c, s.input(GGML_TYPE_F32, {64}), 2);
        if (wanted) ggml_set_output(doubled);
        s.finish(ggml_relu(s.c, doubled));
        const uint64_t launches = counters().launches;
        session->compute(s.nodes);
        EXPECT_EQ(s.error(), 0);
        EXPECT_EQ(counters().launches - launches, wanted ? 2U : 1U);
        EXPECT_EQ(s.read(doubled) == s.on_cpu[doubled], wanted);
    }
}

TEST_F(Ggml, AnOutputMayLieOnAnInput) {
    Scene s(*session);
    ggml_tensor* x = s.input(GGML_TYPE_F32, {40, 40});
    ggml_tensor* sum = ggml_add(s.c, x, x);
    ggml_tensor* result = ggml_cont(s.c, ggml_transpose(s.c, x));
    s.expand(sum);
    s.finish(result);
    result->data = x->data;
    session->compute(s.nodes);
    EXPECT_EQ(s.error(), 0);
    EXPECT_EQ(s.read(sum), s.on_cpu[sum]);
    EXPECT_EQ(counters().copies, 1U);
}

TEST_F(Ggml, AGraphIsReplayedUntilAViewMovesAndOldOnesAreEvicted) {
    Scene s(*session);
    ggml_tensor* rows = s.input(GGML_TYPE_F32, {64, 3}, 0, 1);
    ggml_tensor* row = ggml_view_1d(s.c, rows, 64, 0);
    ggml_tensor* result = ggml_relu(s.c, row);
    s.finish(result);
    for (const size_t index : {0, 0, 1, 0, 2, 0, 1}) {
        row->view_offs = index * rows->nb[1];
        row->data = static_cast<char*>(rows->data) + row->view_offs;
        session->compute(s.nodes, 10 + index);
        EXPECT_TRUE(std::ranges::equal(s.read(result), std::span(s.on_cpu[rows]).subspan(row->view_offs, rows->nb[1])));
    }
    EXPECT_EQ(counters().recordings, 4U);
    EXPECT_TRUE(session->replay(11));
    EXPECT_FALSE(session->replay(12));
    EXPECT_FALSE(session->replay(0));
}

TEST_F(Ggml, AFreedBufferIsHeldByNoPlan) {
    Scene s(*session);
    ggml_tensor* x = s.input(GGML_TYPE_F32, {64});
    s.finish(ggml_relu(s.c, x));
    session->compute(s.nodes, 7);
    const size_t held = device->held_bytes();
    session->free(ggml::address_of(*x));
    device->synchronize();
    EXPECT_EQ(device->held_bytes(), held - 256);
    EXPECT_FALSE(session->replay(7));
    EXPECT_THROW(session->compute(s.nodes), Error);
}

TEST_F(Ggml, AWeightIsRepackedInPlaceYetKeepsItsLayoutAndMayChange) {
    Scene s(*session);
    ggml_tensor* weight = s.weight(GGML_TYPE_Q4_0, {32, 33});
    ggml_tensor* result = ggml_mul_mat(s.c, weight, s.input(GGML_TYPE_F32, {32}));
    s.finish(result);
    const int allocations = device->counts.allocations;
    session->compute(s.nodes);
    EXPECT_LT(s.error(), 0.01);
    EXPECT_EQ(device->counts.allocations, allocations);
    const Bytes before = s.read(result);
    EXPECT_EQ(s.read(weight), s.on_cpu[weight]);

    // The second row, which starts in the middle of a word, becomes a copy of the first.
    session->compute(s.nodes);
    session->store().write(ggml::address_of(*weight) + 18, s.on_cpu[weight].data(), 18);
    session->compute(s.nodes);
    Bytes expected = before;
    std::copy_n(before.begin(), 4, expected.begin() + 4);
    EXPECT_EQ(s.read(result), expected);
}

TEST_F(Ggml, AWeightOfAnyTypeComesBackFromItsPackedForm) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    for (const TypeInfo& type : weight_types()) {
        ggml_tensor tensor{.type = static_cast<ggml_type>(type.type), .ne = {512, 33, 2, 1}};
        const size_t row_bytes = bytes_of(type.type, 512);
        std::ranges::copy(
            std::array<size_t, 4>{static_cast<size_t>(type.bytes), row_bytes, 33 * row_bytes, 66 * row_bytes},
            tensor.nb);
        Bytes bytes(66 * row_bytes);
        // No scale may be NaN, have a sign that NVFP4 ignores, or be one of MXFP4's subnormals.
        for (size_t i = 0; i < bytes.size(); ++i) {
            const uint32_t finite = random() & (i / row_bytes % 2 == 0 ? 0xEF : 0xDF);
            const uint32_t usual = type.type == Type::NVFP4 && i % type.bytes < 4 ? finite & 0x7F : finite;
            bytes[i] = static_cast<std::byte>(type.type == Type::MXFP4 && i % type.bytes == 0 ? usual | 2 : usual);
        }
        ggml::Store& store = session->store();
        const ggml::Address address = store.allocate(ggml::room_for(device->info(), tensor));
        tensor.data = std::bit_cast<void*>(address);
        store.hold_weights(address);
        store.write(address, bytes.data(), bytes.size());
        EXPECT_TRUE(store.packed(tensor, true)->original.empty());
        Bytes read(bytes.size());
        store.read(address, read.data(), read.size());
        device->synchronize();
        EXPECT_TRUE(read == bytes) << type.name;
    }
}

TEST_F(Ggml, AttentionWritesAndReadsTheStreamsOfAQuantisedCache) {
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
        for (const int kv_slots : {64, 50}) {
            Scene s(*session);
            ggml_tensor* places = s.integers<int64_t>({5, 6, 7, kv_slots + 2, kv_slots + 3, kv_slots + 4});
            const auto cache = [&] {
                ggml_tensor* rows = s.input(type, {128, 2 * kv_slots});
                s.expand(ggml_set_rows(s.c, rows, s.input(GGML_TYPE_F32, {128, 6}), places));
                return ggml_view_4d(s.c, rows, 64, 41, 2, 2, rows->nb[1], rows->nb[1] / 2, kv_slots * rows->nb[1], 0);
            };
            ggml_tensor* mask = ggml_new_tensor_4d(s.c, GGML_TYPE_F16, 41, 3, 1, 2);
            for (int i = 0; i < 41 * 6; ++i)
                static_cast<ggml_fp16_t*>(mask->data)[i] = ggml_fp32_to_fp16(i % 41 > 9 && i % 5 > 0 ? -INFINITY : 0);
            ggml_tensor* keys = cache();
            ggml_tensor* queries = s.input(GGML_TYPE_F32, {64, 3, 4, 2});
            s.finish(ggml_flash_attn_ext(s.c, queries, keys, cache(), mask, 0.5F, 0, 0));
            session->compute(s.nodes);
            EXPECT_LT(s.error(), 0.01) << ggml_type_name(type) << ' ' << kv_slots;
        }
    }
}

TEST_F(Ggml, WhatIsNotSupportedIsSaidAndRefused) {
    Scene s(*session);
    ggml_tensor* sine = ggml_sin(s.c, s.input(GGML_TYPE_F32, {8}));
    EXPECT_FALSE(ggml::supports(device->info(), *sine));
    s.finish(sine);
    EXPECT_THROW(session->compute(s.nodes), Error);
}

}  // namespace
}  // namespace millrace::test
