#include "base/cat.h"
#include "base/numbers.h"
#include "lang/dialect.h"

namespace millrace::lang {
namespace {

constexpr const char* plain_dot = R"(int dot4(uint a, uint b) {
    const ivec4 shifts = ivec4(24, 16, 8, 0);
    ivec4 products = (ivec4(a) << shifts >> 24) * (ivec4(b) << shifts >> 24);
    return products.x + products.y + products.z + products.w;
}
)";

constexpr const char* multiply_fragments = R"(uvec4 multiply_fragments(uvec4 a, uint b0, uint b1, uvec4 sums) {
    f16vec2 a0 = unpackFloat2x16(a.x), a1 = unpackFloat2x16(a.y), a2 = unpackFloat2x16(a.z), a3 = unpackFloat2x16(a.w);
    f16vec2 low = unpackFloat2x16(b0), high = unpackFloat2x16(b1);
    vec4 before = uintBitsToFloat(sums);
    MatrixA left;
    left[0] = a0.x; left[1] = a0.y; left[2] = a1.x; left[3] = a1.y;
    left[4] = a2.x; left[5] = a2.y; left[6] = a3.x; left[7] = a3.y;
    MatrixB right;
    right[0] = low.x; right[1] = low.y; right[2] = high.x; right[3] = high.y;
    MatrixSum sum;
    sum[0] = before.x; sum[1] = before.y; sum[2] = before.z; sum[3] = before.w;
    sum = coopMatMulAdd(left, right, sum);
    return floatBitsToUint(vec4(sum[0], sum[1], sum[2], sum[3]));
}
)";

class Glsl : public Spelling {
public:
    explicit Glsl(const Capabilities& capabilities) : capabilities_(capabilities) {}

    std::string type(Kind kind) const override {
        switch (kind) {
            case Kind::Bool: return "bool";
            case Kind::U32: return "uint";
            case Kind::I32: return "int";
            case Kind::F32: return "float";
            case Kind::Half2: return "f16vec2";
            case Kind::UVec4: return "uvec4";
            case Kind::MatrixA: return "MatrixA";
            case Kind::MatrixB: return "MatrixB";
            case Kind::MatrixSum: return "MatrixSum";
            default: return "void";
        }
    }

    const char* pattern(Op op, Kind /*kind*/) const override {
        switch (op) {
            // The operators &&, || and ?: would each become a branch.
            case Op::Both: return "all(bvec2($0, $1))";
            case Op::Either: return "any(bvec2($0, $1))";
            case Op::Select: return "mix($2, $1, $0)";
            case Op::Rsqrt: return "inversesqrt($0)";
            case Op::FloatBits: return "floatBitsToUint($0)";
            case Op::BitsFloat: return "uintBitsToFloat($0)";
            case Op::Reinterpret: return "$t($0)";
            case Op::LowHalf: return "unpackHalf2x16($0).x";
            case Op::HighHalf: return "unpackHalf2x16($0).y";
            case Op::PackHalves: return "packHalf2x16(vec2($0, $1))";
            case Op::Half2Bits: return "packFloat2x16($0)";
            case Op::BitsHalf2: return "unpackFloat2x16($0)";
            case Op::Dot4:
                // dotPacked4x8AccSatEXT would save the addition, but its saturation costs NVIDIA far more.

                return capabilities_.dot ? "(dotPacked4x8EXT(int($0), int($1)) + $2)" : "(dot4($0, $1) + $2)";
            case Op::ShuffleXor: return "subgroupShuffleXor($0, $1)";
            case Op::AnyLane: return "subgroupAny($0)";
            case Op::MatrixLength: return "uint($0.length())";
            case Op::MatrixMultiplyAdd: return "coopMatMulAdd($0, $1, $2)";
            case Op::LoadMatrixRows: return "coopMatLoad($r, $m, $0, $1, gl_CooperativeMatrixLayoutRowMajor)";
            case Op::LoadMatrixColumns: return "coopMatLoad($r, $m, $0, $1, gl_CooperativeMatrixLayoutColumnMajor)";
            case Op::StoreMatrixRows: return "coopMatStore($2, $m, $0, $1, gl_CooperativeMatrixLayoutRowMajor)";
            case Op::StoreMatrixColumns: return "coopMatStore($2, $m, $0, $1, gl_CooperativeMatrixLayoutColumnMajor)";
            case Op::CounterAdd: return "atomicAdd($m, $0)";
            case Op::Barrier: return "barrier()";
            case Op::SubgroupBarrier: return "subgroupBarrier()";
            default: return nullptr;
        }
    }

    std::string argument(int index) const override { return cat("argument", index); }

    const char* rolled() const override { return "[[dont_unroll]]"; }

    std::string word(const Storage& storage, const std::string& index) const override {
        if (storage.space == Memory::Space::Shared && storage.by_vec4) {
            return cat(matrix_array(storage), "[(", index, ") >> 2][(", index, ") & 3u]");
        }
        return cat(storage.name, '[', index, ']');
    }

    std::string vec4(const Storage& storage, const std::string& index) const override {
        return cat(matrix_array(storage), '[', index, ']');
    }

    std::string matrix_array(const Storage& storage) const override { return storage.name + "_vec4s"; }

    std::string opening(const Outline& outline) const override {
        std::string text = "#version 460\n" + extensions(outline);
        text += cat("layout(local_size_x = ", outline.signature.threads, ") in;\n");
        text += "layout(push_constant) uniform Arguments {";
        for (int i = 0; i < outline.arguments; ++i) text += cat(" uint ", argument(i), ';');
        text += " };\n";
        for (int i = 0; i < std::ssize(outline.storages); ++i) text += declaration(outline.storages[i], i);
        if (outline.ops.contains(Op::Dot4) && !capabilities_.dot) text += plain_dot;
        if (outline.uses_fragments()) text += multiply_fragments;
        // Vulkan does not tie a thread's number in the workgroup to its place in a subgroup.
        const std::string thread = outline.uses_subgroups()
                                       ? cat("gl_SubgroupID * ", capabilities_.subgroup, "u + gl_SubgroupInvocationID")
                                       : "gl_LocalInvocationID.x";
        return cat(text, "\nvoid main() {\n    uint thread = ", thread, ";\n",
                   "    uint group_x = gl_WorkGroupID.x;\n"
                   "    uint group_y = gl_WorkGroupID.y;\n");
    }

private:
    std::string extensions(const Outline& outline) const {
        std::string text;
        const auto enable = [&](const char* name) { text += cat("#extension GL_", name, " : require\n"); };
        enable("EXT_control_flow_attributes");
        const bool matrices = outline.uses_matrices();
        if (outline.uses_subgroups()) enable("KHR_shader_subgroup_shuffle");
        if (outline.ops.contains(Op::AnyLane)) enable("KHR_shader_subgroup_vote");
        if (outline.ops.contains(Op::Dot4) && capabilities_.dot) enable("EXT_integer_dot_product");
        if (matrices || outline.kinds.contains(Kind::Half2)) enable("EXT_shader_explicit_arithmetic_types_float16");
        if (!matrices) return text;
        enable("KHR_memory_scope_semantics");
        enable("KHR_cooperative_matrix");
        const auto define = [&](Kind kind, const char* element, int rows, int columns, const char* use) {
            text += cat("#define ", type(kind), " coopmat<", element, ", gl_ScopeSubgroup, ", rows, ", ", columns,
                        ", gl_MatrixUse", use, ">\n");
        };
        const auto [m, n, k] = outline.uses_fragments() ? fragment_shape : *capabilities_.matrix;
        define(Kind::MatrixA, "float16_t", m, k, "A");
        define(Kind::MatrixB, "float16_t", k, n, "B");
        define(Kind::MatrixSum, "float", m, n, "Accumulator");
        return text;
    }

    std::string declaration(const Storage& storage, int binding) const {
        if (storage.space == Memory::Space::Counter) return cat("shared uint ", storage.name, ";\n");
        if (storage.space == Memory::Space::Shared) {
            return storage.by_vec4
                       ? cat("shared uvec4 ", matrix_array(storage), '[', divide_up(storage.words, 4), "];\n")
                       : cat("shared uint ", storage.name, '[', storage.words, "];\n");
        }
        // Two views of a binding that is written must be known to alias.
        const bool both = storage.by_word && storage.by_vec4;
        const char* access = !storage.writable ? "readonly restrict " : both ? "" : "restrict ";
        const auto view = [&](const char* element, const std::string& name) {
            return cat("layout(binding = ", binding, ") ", access, "buffer Block_", name, " { ", element, ' ', name,
                       "[]; };\n");
        };
        return (storage.by_word || !storage.by_vec4 ? view("uint", storage.name) : "") +
               (storage.by_vec4 ? view("uvec4", matrix_array(storage)) : "");
    }

    const Capabilities& capabilities_;
};

}  // namespace

std::unique_ptr<Spelling> glsl(const Capabilities& capabilities) { return std::make_unique<Glsl>(capabilities); }

}  // namespace millrace::lang
