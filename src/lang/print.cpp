#include "lang/print.h"

#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <utility>

#include "base/error.h"
#include "lang/dialect.h"
#include "lang/kernel.h"
#include "lang/spirv/spirv.h"

namespace millrace::lang {
namespace {

constexpr size_t longest_inline = 90;

/// Besides those of `Spelling`, $m is a memory.
const char* shared_pattern(Op op) {
    switch (op) {
        case Op::Add: return "($0 + $1)";
        case Op::Subtract: return "($0 - $1)";
        case Op::Multiply: return "($0 * $1)";
        case Op::Divide: return "($0 / $1)";
        case Op::Remainder: return "($0 % $1)";
        case Op::Negate: return "(-$0)";
        case Op::And: return "($0 & $1)";
        case Op::Or: return "($0 | $1)";
        case Op::Xor: return "($0 ^ $1)";
        case Op::Not: return "(~$0)";
        case Op::ShiftLeft: return "($0 << $1)";
        case Op::ShiftRight: return "($0 >> $1)";
        case Op::Less: return "($0 < $1)";
        case Op::LessEqual: return "($0 <= $1)";
        case Op::Equal: return "($0 == $1)";
        case Op::NotEqual: return "($0 != $1)";
        case Op::Both: return "($0 && $1)";
        case Op::Either: return "($0 || $1)";
        case Op::Opposite: return "(!$0)";
        case Op::Select: return "($0 ? $1 : $2)";
        case Op::Min: return "min($0, $1)";
        case Op::Max: return "max($0, $1)";
        case Op::Abs: return "abs($0)";
        case Op::Fma: return "fma($0, $1, $2)";
        case Op::Exp: return "exp($0)";
        case Op::Exp2: return "exp2($0)";
        case Op::FragmentMultiplyAdd: return "multiply_fragments($0, $1, $2, $3)";
        case Op::FragmentMultiplyAddHalves: return "multiply_fragments_in_halves($0, $1, $2, $3)";
        case Op::Log: return "log($0)";
        case Op::Sqrt: return "sqrt($0)";
        case Op::Rsqrt: return "rsqrt($0)";
        case Op::Sin: return "sin($0)";
        case Op::Cos: return "cos($0)";
        case Op::Convert: return "$t($0)";
        case Op::MakeVec4: return "$t($0, $1, $2, $3)";
        case Op::CounterRead: return "$m";
        case Op::CounterSet: return "$m = $0";
        case Op::Uniform: return "$0";
        case Op::Return: return "return";
        default: fail("this language lacks operation ", static_cast<int>(op), " of the kernel language");
    }
}

/// Text that starts with a parenthesis is wholly inside it.
std::string bare(const std::string& text) { return text.starts_with('(') ? text.substr(1, text.size() - 2) : text; }

std::string float_literal(float value) {
    require(std::isfinite(value), "a kernel's literal must be finite");
    std::array<char, 32> digits{};
    std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
    text += text.find_first_of(".e") == std::string::npos ? ".0f" : "f";
    return text.starts_with('-') ? cat('(', text, ')') : text;
}

std::string unsigned_literal(uint32_t value) {
    if (value < 1U << 20) return cat(value, 'u');
    std::array<char, 8> digits{};
    return cat(
        "0x",
        std::string_view(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr),
        'u');
}

class Printer {
public:
    Printer(const Program& program, const Spelling& spelling, const Capabilities& capabilities,
            const Signature& signature)
        : program_(program),
          spelling_(spelling),
          schedule_(schedule(program)),
          outline_(program, schedule_, signature, capabilities),
          texts_(program.instructions.size()) {
        name_memories();
    }

    Source run() {
        text_ = spelling_.opening(outline_);
        open_body();
        for (const int number : schedule_.order) print(number);
        return outline_.source(text_ + "}\n");
    }

private:
    /// The suffix keeps a name apart from others and from every language's reserved words.
    std::string fresh_name(const std::string& hint) { return cat(hint, '_', names_[hint]++); }

    void name_memories() {
        for (const Memory& memory : program_.memories) {
            const std::string name = fresh_name(memory.name);
            Storage& storage = outline_.storages[outline_.storage_of[starts_.size()]];
            if (storage.name.empty()) storage.name = name;
            starts_.push_back(memory.space == Memory::Space::Operand ? name + "_start" : "");
        }
    }

    Storage& storage(const Instruction& instruction) {
        return outline_.storages[outline_.storage_of[instruction.detail]];
    }

    void open_body() {
        if (outline_.signature.folded) {
            define(Kind::U32, "group_id",
                   cat(spelling_.argument(outline_.arguments - 3), " + group_y * ",
                       spelling_.argument(outline_.arguments - 2), " + group_x"));
            line(cat("if (group_id >= ", spelling_.argument(outline_.arguments - 1), ") { return; }"));
        } else {
            define(Kind::U32, "group_id", "group_x");
        }
        for (int i = 0; i < std::ssize(outline_.signature.binding_of); ++i) {
            define(Kind::U32, starts_[i], spelling_.argument(i));
        }
    }

    void line(const std::string& text) { text_ += cat(std::string(4 * depth_, ' '), text, '\n'); }

    void define(Kind kind, const std::string& name, const std::string& value, bool variable = false) {
        line(cat(spelling_.declare(kind, name, variable), " = ", bare(value), ';'));
    }

    const std::string& operand(const Instruction& instruction, int index) const {
        return texts_[instruction.operands[index]];
    }

    /// The first operand, counted from the start of the binding.
    std::string address(const Instruction& instruction, bool vec4s) const {
        const std::string& start = starts_[instruction.detail];
        const bool has_offset =
            (instruction.op == Op::Load || instruction.op == Op::LoadVec4) && instruction.operands[1] >= 0;
        const std::string offset = has_offset ? " + " + operand(instruction, 1) : "";
        if (start.empty()) return has_offset ? operand(instruction, 0) + offset : bare(operand(instruction, 0));
        const std::string index = cat(start, vec4s ? " / 4u + " : " + ", operand(instruction, 0));
        return has_offset ? spelling_.before_offset(index) + offset : index;
    }

    std::string word_of_vec4(const Instruction& instruction, int component) {
        return spelling_.word(storage(instruction), cat("(", address(instruction, true), ") * 4u + ", component, 'u'));
    }

    std::string expand(const Instruction& instruction) {
        const char* pattern = spelling_.pattern(instruction.op, instruction.kind);
        std::string text;
        for (const char* at = pattern != nullptr ? pattern : shared_pattern(instruction.op); *at != 0; ++at) {
            if (*at != '$') {
                text += *at;
                continue;
            }
            const bool after_opening = text.ends_with(", ") || (text.ends_with('(') && text.size() > 1);
            const bool alone = after_opening && (at[2] == ',' || at[2] == ')');
            switch (*++at) {
                case 't': text += spelling_.type(instruction.kind); break;
                case 'm': text += storage(instruction).name; break;
                default: {
                    const std::string& value = operand(instruction, *at - '0');
                    text += alone ? bare(value) : value;
                }
            }
        }
        return text;
    }

    std::string literal(const Instruction& instruction) const {
        if (instruction.kind == Kind::U32) return unsigned_literal(instruction.detail);
        if (instruction.kind == Kind::I32) {
            const auto value = static_cast<int32_t>(instruction.detail);
            return value < 0 ? cat('(', value, ')') : cat(value);
        }
        return float_literal(std::bit_cast<float>(instruction.detail));
    }

    std::string expression(const Instruction& instruction) {
        switch (instruction.op) {
            case Op::Literal: return literal(instruction);
            case Op::Thread: return "thread";
            case Op::Group: return "group_id";
            case Op::Argument: return spelling_.argument(static_cast<int>(instruction.detail));
            case Op::Index:
            case Op::Read: return texts_[instruction.detail];
            case Op::Component: return cat(operand(instruction, 0), '.', "xyzw"[instruction.detail]);
            case Op::Load: return spelling_.word(storage(instruction), address(instruction, false));
            case Op::LoadVec4: {
                const std::string whole = spelling_.vec4(storage(instruction), address(instruction, true));
                if (!whole.empty()) return whole.starts_with('(') ? cat('(', whole, ')') : whole;
                return cat(spelling_.type(Kind::UVec4), '(', word_of_vec4(instruction, 0), ", ",
                           word_of_vec4(instruction, 1), ", ", word_of_vec4(instruction, 2), ", ",
                           word_of_vec4(instruction, 3), ')');
            }
            default: return expand(instruction);
        }
    }

    std::string name_for(const Instruction& instruction) {
        if (instruction.hint != nullptr) return fresh_name(instruction.hint);
        const bool loaded = instruction.op == Op::Load || instruction.op == Op::LoadVec4;
        return fresh_name(loaded ? program_.memories[instruction.detail].name : "t");
    }

    void print_value(int number) {
        const Instruction& instruction = program_.instructions[number];
        const std::string value = expression(instruction);
        // A component of a parenthesised vec4 would break the rule of `bare`.
        const bool fits = value.size() <= longest_inline && instruction.op != Op::MakeVec4;
        texts_[number] = schedule_.inlinable[number] && fits ? value : name_for(instruction);
        if (texts_[number] != value) define(instruction.kind, texts_[number], value);
    }

    void store_vec4(const Instruction& instruction) {
        const std::string whole = spelling_.vec4(storage(instruction), address(instruction, true));
        if (!whole.empty()) {
            line(cat(whole, " = ", bare(operand(instruction, 1)), ';'));
            return;
        }
        for (int i = 0; i < 4; ++i) {
            line(cat(word_of_vec4(instruction, i), " = ", operand(instruction, 1), '.', "xyzw"[i], ';'));
        }
    }

    /// Follows the blocks that are open, and closes those branches that the dialect wants closed.
    void track_barriers(Op op) {
        if (op == Op::If || op == Op::Loop) blocks_.push_back({.is_branch = op == Op::If});
        if (op == Op::Barrier || op == Op::Return) {
            for (Block& block : blocks_) block.all_meet = op == Op::Barrier;
        }
        if (op != Op::Else && op != Op::End) return;
        if (std::exchange(blocks_.back().all_meet, false) && blocks_.back().is_branch) {
            line(cat(spelling_.pattern(Op::Barrier, Kind::None), ';'));
        }
        if (op == Op::End) blocks_.pop_back();
    }

    void open_loop(int number) {
        const Instruction& instruction = program_.instructions[number];
        const auto value = [&](int index) { return bare(operand(instruction, index)); };
        const std::string& index = texts_[number] = name_for(instruction);
        const bool alike = instruction.detail == 2 && spelling_.counts_alike();
        const std::string counter = alike ? index + "_round" : index;
        if (instruction.detail == 1 && spelling_.rolled() != nullptr) line(spelling_.rolled());
        line(cat("for (", spelling_.declare(Kind::U32, counter, true), " = ", alike ? "0u" : value(0), "; ", counter,
                 " < ", value(1), "; ", counter, " += ", value(2), ") {"));
        ++depth_;
        if (!alike) return;
        line(cat(spelling_.declare(Kind::U32, index, false), " = ", counter, " + ", value(0), ';'));
        line(cat("if (", index, " >= ", value(1), ") continue;"));
    }

    void print(int number) {
        const Instruction& instruction = program_.instructions[number];
        if (spelling_.closes_branches()) track_barriers(instruction.op);
        const auto value = [&](int index) { return bare(operand(instruction, index)); };
        switch (instruction.op) {
            case Op::Declare:
                texts_[number] = name_for(instruction);
                define(instruction.kind, texts_[number], operand(instruction, 0), true);
                break;
            case Op::Assign: line(cat(texts_[instruction.detail], " = ", value(0), ';')); break;
            case Op::Store:
                line(cat(spelling_.word(storage(instruction), address(instruction, false)), " = ", value(1), ';'));
                break;
            case Op::StoreVec4: store_vec4(instruction); break;
            case Op::If:
                line(cat("if (", value(0), ") {"));
                ++depth_;
                break;
            case Op::Else:
                --depth_;
                line("} else {");
                ++depth_;
                break;
            case Op::Loop: open_loop(number); break;
            case Op::End:
                --depth_;
                line("}");
                break;
            default: instruction.kind == Kind::None ? line(expand(instruction) + ';') : print_value(number);
        }
    }

    struct Block {
        bool is_branch = false;
        bool all_meet = false;  ///< it holds a barrier, and no thread has left since
    };

    const Program& program_;
    const Spelling& spelling_;
    Schedule schedule_;
    Outline outline_;
    std::vector<std::string> starts_;  ///< for each memory: the name of an operand's offset
    std::vector<std::string> texts_;   ///< for each instruction: how others refer to it
    std::map<std::string, int> names_;
    std::vector<Block> blocks_;
    std::string text_;
    size_t depth_ = 1;
};

std::unique_ptr<Spelling> spelling_of(Dialect dialect, const Capabilities& capabilities) {
    switch (dialect) {
        case Dialect::Wgsl: return wgsl(capabilities);
        case Dialect::OpenCl: return opencl(capabilities, false);
        case Dialect::OpenClPtx: return opencl(capabilities, true);
        default: fail("the CPU runs no printed kernels");
    }
}

}  // namespace

std::string Spelling::declare(Kind kind, const std::string& name, bool /*variable*/) const {
    return cat(type(kind), ' ', name);
}

Source print(Dialect dialect, const Capabilities& capabilities, const Signature& signature,
             const std::function<void(Kernel&)>& build) {
    require(signature.threads <= capabilities.max_threads, "kernel ", signature.name, " needs ", signature.threads,
            " threads, but the device has ", capabilities.max_threads);
    const Program program = trace(capabilities, signature, build);
    if (dialect == Dialect::SpirV) return print_spirv(program, capabilities, signature);
    return Printer(program, *spelling_of(dialect, capabilities), capabilities, signature).run();
}

}  // namespace millrace::lang
