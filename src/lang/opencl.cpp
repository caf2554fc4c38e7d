#include "base/cat.h"
#include "base/numbers.h"
#include "lang/dialect.h"

namespace millrace::lang {
namespace {

constexpr const char* plain_dot = R"(int dot4(uint a, uint b, int sum) {
    int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + products.x + products.y + products.z + products.w;
}
)";

constexpr const char* khronos_dot = R"(int dot4(uint a, uint b, int sum) { return sum + dot_4x8packed_ss_int(a, b); }
)";

constexpr const char* khronos_shuffle = R"(#define shuffle_xor sub_group_shuffle_xor
)";

constexpr const char* ptx_dot = R"(int dot4(uint a, uint b, int sum) {
    __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
)";

constexpr const char* ptx_shuffle = R"(float shuffle_xor(float value, uint lanes) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+f"(value) : "r"(lanes));
    return value;
}
)";

// C99's aliasing rules hold, so a compiler may assume that a pointer to halves never reaches a plain integer. Nothing
// may be declared a half, but any type may be reached as bytes.
constexpr const char* plain_halves = R"(typedef union { uint word; uchar4 bytes; } halves;
float from_half(ushort bits) {
    halves pair;
    pair.bytes = as_uchar4((uint)bits);
    return vload_half(0, (const __private half*)&pair);
}
uint pack_halves(float low, float high) {
    halves pair;
    vstore_half2_rte((float2)(low, high), 0, (__private half*)&pair);
    return as_uint(pair.bytes);
}
)";

constexpr const char* ptx_halves = R"(float from_half(ushort bits) {
    float value;
    __asm__("{ .reg .f16 h; mov.b16 h, %1; cvt.f32.f16 %0, h; }" : "=f"(value) : "h"(bits));
    return value;
}
uint pack_halves(float low, float high) {
    uint word;
    __asm__("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(word) : "f"(low), "f"(high));
    return word;
}
)";

// A pair of halves is held in a word.
constexpr const char* ptx_pairs = R"(uint add_pairs(uint a, uint b) {
    __asm__("add.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
uint multiply_pairs(uint a, uint b) {
    __asm__("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
uint fma_pairs(uint a, uint b, uint c) {
    __asm__("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
)";

constexpr const char* ptx_fragments = R"(uint4 multiply_fragments(uint4 a, uint b0, uint b1, uint4 sums) {
    float x = as_float(sums.x), y = as_float(sums.y), z = as_float(sums.z), w = as_float(sums.w);
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    return as_uint4((float4)(x, y, z, w));
}
uint4 multiply_fragments_in_halves(uint4 a, uint b0, uint b1, uint4 sums) {
    uint x = sums.x, y = sums.y;
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
                     "{%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
                     : "+r"(x), "+r"(y)
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    return (uint4)(x, y, 0, 0);
}
bool any_lane(uint holds) {
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; vote.sync.any.pred p, p, 0xffffffff; "
                     "selp.u32 %0, 1, 0, p; }" : "+r"(holds));
    return holds != 0;
}
)";

class OpenCl : public Spelling {
public:
    OpenCl(const Capabilities& capabilities, bool ptx) : capabilities_(capabilities), ptx_(ptx) {}

    std::string type(Kind kind) const override {
        switch (kind) {
            case Kind::Bool: return "bool";
            case Kind::U32:
            case Kind::Half2: return "uint";
            case Kind::I32: return "int";
            case Kind::F32: return "float";
            default: return "uint4";
        }
    }

    const char* pattern(Op op, Kind kind) const override {
        switch (op) {
            case Op::Both: return "($0 & $1)";
            case Op::Either: return "($0 | $1)";
            case Op::Min: return kind == Kind::F32 ? "fmin($0, $1)" : nullptr;
            case Op::Max: return kind == Kind::F32 ? "fmax($0, $1)" : nullptr;
            case Op::Abs: return "fabs($0)";
            // Where the hardware has no fused form, fma() is emulated at great cost; the compiler contracts this.
            case Op::Fma: return kind == Kind::Half2 ? "fma_pairs($0, $1, $2)" : "($0 * $1 + $2)";
            case Op::Add: return kind == Kind::Half2 ? "add_pairs($0, $1)" : nullptr;
            case Op::Multiply: return kind == Kind::Half2 ? "multiply_pairs($0, $1)" : nullptr;
            case Op::Exp2: return ptx_ ? "native_exp2($0)" : nullptr;
            case Op::Exp: return ptx_ ? "native_exp($0)" : nullptr;
            case Op::Sin: return ptx_ ? "native_sin($0)" : nullptr;
            case Op::Cos: return ptx_ ? "native_cos($0)" : nullptr;
            case Op::Convert: return "convert_$t($0)";
            case Op::FloatBits:
            case Op::Half2Bits:
            case Op::BitsHalf2:
            case Op::BitsFloat:
            case Op::Reinterpret: return "as_$t($0)";
            case Op::LowHalf: return "from_half((ushort)$0)";
            case Op::HighHalf: return "from_half((ushort)($0 >> 16))";
            case Op::PackHalves: return "pack_halves($0, $1)";
            case Op::Dot4: return "dot4($0, $1, $2)";
            case Op::MakeVec4: return "((uint4)($0, $1, $2, $3))";
            case Op::ShuffleXor: return "shuffle_xor($0, $1)";
            case Op::AnyLane: return "any_lane($0)";
            case Op::CounterAdd: return "atomic_add(&$m, $0)";
            case Op::Barrier: return "barrier(CLK_LOCAL_MEM_FENCE)";
            default: return nullptr;
        }
    }

    std::string argument(int index) const override { return cat("argument", index); }

    const char* rolled() const override { return "#pragma unroll 1"; }
    /// Otherwise PoCL lets the first thread decide for all the conditions that follow the branch's last barrier.
    bool closes_branches() const override { return !ptx_; }
    /// Otherwise, between such a branch's barriers, PoCL 3.1 stores where a condition on the index forbids it.
    bool counts_alike() const override { return !ptx_; }

    /// A sum of 32 bits might wrap, and so could not be done on the pointer.
    std::string before_offset(const std::string& index) const override {
        return ptx_ ? cat("(long)(int)(", index, ')') : index;
    }

    std::string word(const Storage& storage, const std::string& index) const override {
        return cat(storage.name, '[', index, ']');
    }

    std::string vec4(const Storage& storage, const std::string& index) const override {
        return cat("((", space(storage), " words4*)", storage.name, ")[", index, ']');
    }

    std::string opening(const Outline& outline) const override {
        const auto uses = [&](Op op) { return outline.ops.contains(op); };
        std::string text = "typedef uint4 __attribute__((may_alias)) words4;\n";
        if (uses(Op::Dot4)) text += !capabilities_.dot ? plain_dot : ptx_ ? ptx_dot : khronos_dot;
        if (uses(Op::ShuffleXor)) text += ptx_ ? ptx_shuffle : khronos_shuffle;
        if (outline.kinds.contains(Kind::Half2)) text += ptx_pairs;
        if (outline.uses_fragments()) text += ptx_fragments;
        if (uses(Op::LowHalf) || uses(Op::HighHalf) || uses(Op::PackHalves)) text += ptx_ ? ptx_halves : plain_halves;
        if (uses(Op::ShuffleXor) && !ptx_) {
            text += cat("#ifdef cl_intel_required_subgroup_size\n__attribute__((intel_reqd_sub_group_size(",
                        capabilities_.subgroup, ")))\n#endif");
        }
        text += cat("\n__kernel __attribute__((reqd_work_group_size(", outline.signature.threads, ", 1, 1)))\n",
                    "void entry(");
        std::string arrays;
        for (const Storage& storage : outline.storages) {
            if (storage.space == Memory::Space::Operand) {
                text += cat(space(storage), " uint* restrict ", storage.name, ",\n           ");
            } else if (storage.space == Memory::Space::Counter) {
                arrays += cat("    volatile __local uint ", storage.name, ";\n");
            } else {
                arrays += cat("    __local uint ", storage.name, '[', round_up(storage.words, 4),
                              "] __attribute__((aligned(16)));\n");
            }
        }
        for (int i = 0; i < outline.arguments; ++i) text += cat(i == 0 ? "" : ", ", "uint ", argument(i));
        return cat(text, ") {\n", arrays,
                   "    uint thread = get_local_id(0);\n"
                   "    uint group_x = get_group_id(0);\n"
                   "    uint group_y = get_group_id(1);\n");
    }

private:
    static const char* space(const Storage& storage) {
        if (storage.space != Memory::Space::Operand) return "__local";
        return storage.writable ? "__global" : "const __global";
    }

    const Capabilities& capabilities_;
    bool ptx_;
};

}  // namespace

std::unique_ptr<Spelling> opencl(const Capabilities& capabilities, bool ptx) {
    return std::make_unique<OpenCl>(capabilities, ptx);
}

}  // namespace millrace::lang
