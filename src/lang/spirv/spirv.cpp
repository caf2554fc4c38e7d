#include "lang/spirv/spirv.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "lang/spirv/arithmetic.h"

namespace millrace::lang {
namespace spirv {
namespace {

// Memory semantics.
constexpr uint32_t of_arrays =
    uint32_t{spv::MemorySemanticsAcquireReleaseMask} | spv::MemorySemanticsWorkgroupMemoryMask;
constexpr uint32_t of_buffers = uint32_t{spv::MemorySemanticsAcquireReleaseMask} |
                                spv::MemorySemanticsUniformMemoryMask | spv::MemorySemanticsMakeAvailableMask |
                                spv::MemorySemanticsMakeVisibleMask;
constexpr uint32_t acquiring = uint32_t{spv::MemorySemanticsAcquireMask} | spv::MemorySemanticsUniformMemoryMask |
                               spv::MemorySemanticsMakeVisibleMask;
constexpr uint32_t releasing = uint32_t{spv::MemorySemanticsReleaseMask} | spv::MemorySemanticsUniformMemoryMask |
                               spv::MemorySemanticsMakeAvailableMask;

/// A storage's variables: its array of words and its array of vec4s, either of which may be absent.
struct Views {
    spv::StorageClass storage = spv::StorageClassWorkgroup;
    Id words = 0;
    Id vec4s = 0;
    bool unsettled = false;  ///< as in Storage
};

/// A branch or a loop that is open.
struct Construct {
    Id end = 0;
    Id otherwise = 0;  ///< of a branch, until it begins
    const Instruction* loop = nullptr;
    Id header = 0;
    Id next_round = 0;
    Id counter = 0;
};

class Printer {
public:
    Printer(const Program& program, const Capabilities& capabilities, const Signature& signature)
        : program_(program),
          schedule_(schedule(program)),
          outline_(program, schedule_, signature, capabilities),
          ids_(program.instructions.size()) {}

    Source run() {
        if (outline_.uses_subgroups()) builder_.need(spv::CapabilityGroupNonUniformShuffle);
        if (outline_.uses_matrices()) {
            builder_.need(spv::CapabilityCooperativeMatrixKHR, "SPV_KHR_cooperative_matrix");
            builder_.need(spv::CapabilityVulkanMemoryModel);
        }
        if (outline_.is_chained()) builder_.need(spv::CapabilityVulkanMemoryModel);
        for (const Storage& storage : outline_.storages) views_.push_back(declare(storage));
        load_arguments();
        load_place();
        for (const int number : schedule_.order) ids_[number] = print(program_.instructions[number]);
        return outline_.source(builder_.finish(outline_.signature.threads));
    }

private:
    Id type(Kind kind) { return math_.type(kind); }
    Id word(uint32_t value) { return math_.word(value); }
    Id add(Id a, Id b) { return math_.on_words(spv::OpIAdd, {a, b}); }
    Id multiply(Id a, Id b) { return math_.on_words(spv::OpIMul, {a, b}); }
    Id compare(spv::Op op, Id a, Id b) { return builder_.value(op, type(Kind::Bool), {a, b}); }

    Views declare(const Storage& storage) {
        if (storage.space == Memory::Space::Counter)
            return {.words = builder_.variable(spv::StorageClassWorkgroup, type(Kind::U32))};
        if (storage.space == Memory::Space::Shared) {
            const auto array = [&](Kind kind, int length) {
                return builder_.variable(spv::StorageClassWorkgroup,
                                         builder_.type(spv::OpTypeArray, {type(kind), word(length)}));
            };
            if (storage.by_vec4) return {.vec4s = array(Kind::UVec4, divide_up(storage.words, 4))};
            return {.words = array(Kind::U32, storage.words)};
        }
        const auto view = [&](Kind kind, uint32_t bytes) {
            const Id buffer = builder_.variable(spv::StorageClassStorageBuffer,
                                                builder_.block({builder_.runtime_array(type(kind), bytes)}));
            builder_.decorate(buffer, spv::DecorationDescriptorSet, {0});
            builder_.decorate(buffer, spv::DecorationBinding, {static_cast<uint32_t>(views_.size())});
            if (!storage.writable && !storage.unsettled) builder_.decorate(buffer, spv::DecorationNonWritable);
            const bool aliases = storage.writable && storage.by_word && storage.by_vec4;
            builder_.decorate(buffer, aliases ? spv::DecorationAliased : spv::DecorationRestrict);
            return buffer;
        };
        return {.storage = spv::StorageClassStorageBuffer,
                .words = storage.by_word ? view(Kind::U32, 4) : 0,
                .vec4s = storage.by_vec4 ? view(Kind::UVec4, 16) : 0,
                .unsettled = storage.unsettled};
    }

    void load_arguments() {
        const Id block = builder_.block(Operands(outline_.arguments, type(Kind::U32)));
        const Id all = builder_.variable(spv::StorageClassPushConstant, block);
        const Id pointer = builder_.pointer(spv::StorageClassPushConstant, type(Kind::U32));
        for (int i = 0; i < outline_.arguments; ++i) {
            const Id argument = builder_.value(spv::OpAccessChain, pointer, {all, word(i)});
            arguments_.push_back(math_.on_words(spv::OpLoad, {argument}));
        }
    }

    Id built_in(spv::BuiltIn name, Id type) {
        const Id input = builder_.variable(spv::StorageClassInput, type);
        builder_.decorate(input, spv::DecorationBuiltIn, {name});
        return builder_.value(spv::OpLoad, type, {input});
    }

    void load_place() {
        const Id number = type(Kind::U32);
        const Id triple = builder_.type(spv::OpTypeVector, {number, 3});
        const auto axis = [&](Id place, uint32_t i) { return math_.on_words(spv::OpCompositeExtract, {place, i}); };
        if (outline_.uses_subgroups()) {
            // Vulkan does not tie a thread's number in the workgroup to its place in a subgroup.
            const Id subgroup = built_in(spv::BuiltInSubgroupId, number);
            const Id first = multiply(subgroup, word(outline_.capabilities.subgroup));
            thread_ = add(first, built_in(spv::BuiltInSubgroupLocalInvocationId, number));
        } else {
            thread_ = axis(built_in(spv::BuiltInLocalInvocationId, triple), 0);
        }
        const Id grid = built_in(spv::BuiltInWorkgroupId, triple);
        group_ = axis(grid, 0);
        if (!outline_.signature.folded) return;
        const auto from_end = arguments_.end();
        group_ = add(add(from_end[-3], multiply(axis(grid, 1), from_end[-2])), group_);
        open_branch(compare(spv::OpUGreaterThanEqual, group_, from_end[-1]));
        leave();
        close();
    }

    const Views& views(const Instruction& instruction) const { return views_[outline_.storage_of[instruction.detail]]; }
    Id operand(const Instruction& instruction, int index) const { return ids_[instruction.operands[index]]; }

    /// A pointer to the word or the vec4 that the first operand numbers.
    Id address(const Instruction& instruction) {
        const Op op = instruction.op;
        const Views& target = views(instruction);
        const bool is_word = is_word_access(op);
        const bool is_buffer = target.storage == spv::StorageClassStorageBuffer;
        const auto quarter = [&](Id words) { return math_.on_words(spv::OpShiftRightLogical, {words, word(2)}); };
        Id index = operand(instruction, 0);
        if (is_buffer)
            index = add(is_word ? arguments_[instruction.detail] : quarter(arguments_[instruction.detail]), index);
        if ((op == Op::Load || op == Op::LoadVec4) && instruction.operands[1] >= 0)
            index = add(index, operand(instruction, 1));
        Operands chain{is_word ? target.words : target.vec4s, index};
        if (chain[0] == 0) chain = {target.vec4s, quarter(index), math_.on_words(spv::OpBitwiseAnd, {index, word(3)})};
        if (is_buffer) chain.insert(chain.begin() + 1, word(0));
        const Id element = type(is_word ? Kind::U32 : Kind::UVec4);
        return builder_.value(spv::OpAccessChain, builder_.pointer(target.storage, element), chain);
    }

    /// Under Vulkan's memory model, a barrier orders only the accesses that say so. For what a kernel of a chain reads,
    /// that should do. But NVIDIA's compiler moves such a load before the wait unless the load itself is coherent.
    Operands with_access(const Instruction& instruction, Operands operands, uint32_t direction) {
        const Views& target = views(instruction);
        const bool is_array = target.storage == spv::StorageClassWorkgroup;
        const bool is_chained = !is_array && (is_statement(instruction.op) ? outline_.is_chained() : target.unsettled);
        if (is_chained && instruction.cached) {
            operands.push_back(spv::MemoryAccessNonPrivatePointerMask);
        } else if (is_chained || (is_array && builder_.has_vulkan_memory_model())) {
            operands.push_back(direction | spv::MemoryAccessNonPrivatePointerMask);
            operands.push_back(word(is_array ? spv::ScopeWorkgroup : spv::ScopeQueueFamily));
        }
        return operands;
    }

    Id load(const Instruction& instruction, spv::Op op, Operands operands) {
        return builder_.value(op, type(instruction.kind),
                              with_access(instruction, std::move(operands), spv::MemoryAccessMakePointerVisibleMask));
    }

    void store(const Instruction& instruction, spv::Op op, Operands operands) {
        builder_.statement(op,
                           with_access(instruction, std::move(operands), spv::MemoryAccessMakePointerAvailableMask));
    }

    Id layout_of(Op op) {
        const bool by_rows = op == Op::LoadMatrixRows || op == Op::StoreMatrixRows;
        return word(by_rows ? spv::CooperativeMatrixLayoutRowMajorKHR : spv::CooperativeMatrixLayoutColumnMajorKHR);
    }

    void barrier(spv::Scope scope, uint32_t semantics) {
        builder_.statement(spv::OpControlBarrier, {word(scope), word(scope), word(semantics)});
    }

    void break_loop() {
        builder_.statement(spv::OpBranch, {std::ranges::find_last_if(open_, &Construct::loop).front().end});
        has_left_ = true;
    }

    void leave() {
        builder_.statement(spv::OpReturn);
        has_left_ = true;
    }

    /// Ends the current block with a jump to `target`, and begins the block `next`.
    void jump(Id target, Id next) {
        if (!std::exchange(has_left_, false)) builder_.statement(spv::OpBranch, {target});
        builder_.statement(spv::OpLabel, {next});
    }

    void enter_if(Id condition, Id otherwise) {
        const Id then = builder_.fresh();
        builder_.statement(spv::OpBranchConditional, {condition, then, otherwise});
        builder_.statement(spv::OpLabel, {then});
    }

    void open_branch(Id condition) {
        const Construct branch{.end = builder_.fresh(), .otherwise = builder_.fresh()};
        builder_.statement(spv::OpSelectionMerge, {branch.end, spv::SelectionControlMaskNone});
        enter_if(condition, branch.otherwise);
        open_.push_back(branch);
    }

    void begin_otherwise() { jump(open_.back().end, std::exchange(open_.back().otherwise, 0)); }

    Id local(Kind kind, Id first) {
        const Id variable = builder_.variable(spv::StorageClassFunction, type(kind));
        builder_.statement(spv::OpStore, {variable, first});
        return variable;
    }

    /// Returns the loop's index.
    Id open_loop(const Instruction& instruction) {
        const Construct loop{.end = builder_.fresh(),
                             .loop = &instruction,
                             .header = builder_.fresh(),
                             .next_round = builder_.fresh(),
                             .counter = local(Kind::U32, operand(instruction, 0))};
        jump(loop.header, loop.header);
        const uint32_t control = instruction.detail == 1 ? spv::LoopControlDontUnrollMask : spv::LoopControlMaskNone;
        builder_.statement(spv::OpLoopMerge, {loop.end, loop.next_round, control});
        const Id test = builder_.fresh();
        jump(test, test);
        const Id index = math_.on_words(spv::OpLoad, {loop.counter});
        enter_if(compare(spv::OpULessThan, index, operand(instruction, 1)), loop.end);
        open_.push_back(loop);
        return index;
    }

    void close() {
        const Construct& last = open_.back();
        if (last.otherwise != 0) begin_otherwise();
        if (last.loop != nullptr) {
            jump(last.next_round, last.next_round);
            const Id index = math_.on_words(spv::OpLoad, {last.counter});
            builder_.statement(spv::OpStore, {last.counter, add(index, operand(*last.loop, 2))});
        }
        jump(last.loop != nullptr ? last.header : last.end, last.end);
        open_.pop_back();
    }

    Id compute(const Instruction& instruction) {
        Operands operands;
        for (const int number : instruction.operands) {
            if (number >= 0) operands.push_back(ids_[number]);
        }
        return math_.apply(instruction, program_.instructions[instruction.operands[0]].kind, operands);
    }

    /// Returns what later instructions refer to.
    Id print(const Instruction& instruction) {
        const auto value = [&](int index) { return operand(instruction, index); };
        const Op op = instruction.op;
        switch (op) {
            case Op::Literal: return math_.literal(instruction.kind, instruction.detail);
            case Op::Thread: return thread_;
            case Op::Group: return group_;
            case Op::Argument: return arguments_[instruction.detail];
            case Op::Index: return ids_[instruction.detail];
            case Op::Uniform: return value(0);
            case Op::Declare: return local(instruction.kind, value(0));
            case Op::Read: return builder_.value(spv::OpLoad, type(instruction.kind), {ids_[instruction.detail]});
            case Op::Load:
            case Op::LoadVec4: return load(instruction, spv::OpLoad, {address(instruction)});
            case Op::LoadMatrixRows:
            case Op::LoadMatrixColumns:
                return load(instruction, spv::OpCooperativeMatrixLoadKHR,
                            {address(instruction), layout_of(op), value(1)});
            case Op::ShuffleXor:
                return builder_.value(spv::OpGroupNonUniformShuffleXor, type(instruction.kind),
                                      {word(spv::ScopeSubgroup), value(0), value(1)});
            case Op::AnyLane:
                builder_.need(spv::CapabilityGroupNonUniformVote);
                return builder_.value(spv::OpGroupNonUniformAny, type(Kind::Bool),
                                      {word(spv::ScopeSubgroup), value(0)});
            case Op::CounterRead: return load(instruction, spv::OpLoad, {views(instruction).words});
            case Op::CounterAdd:
                return math_.on_words(spv::OpAtomicIAdd, {views(instruction).words, word(spv::ScopeWorkgroup),
                                                          word(spv::MemorySemanticsMaskNone), value(0)});
            case Op::Loop: return open_loop(instruction);
            case Op::Assign: builder_.statement(spv::OpStore, {ids_[instruction.detail], value(0)}); break;
            case Op::CounterSet: store(instruction, spv::OpStore, {views(instruction).words, value(0)}); break;
            case Op::Store:
            case Op::StoreVec4: store(instruction, spv::OpStore, {address(instruction), value(1)}); break;
            case Op::StoreMatrixRows:
            case Op::StoreMatrixColumns:
                store(instruction, spv::OpCooperativeMatrixStoreKHR,
                      {address(instruction), value(2), layout_of(op), value(1)});
                break;
            case Op::If: open_branch(value(0)); break;
            case Op::Else: begin_otherwise(); break;
            case Op::End: close(); break;
            case Op::Break: break_loop(); break;
            case Op::Barrier: barrier(spv::ScopeWorkgroup, of_arrays); break;
            case Op::SubgroupBarrier: barrier(spv::ScopeSubgroup, of_arrays); break;
            case Op::BufferBarrier: barrier(spv::ScopeWorkgroup, of_buffers); break;
            case Op::Acquire:
                builder_.statement(spv::OpMemoryBarrier, {word(spv::ScopeQueueFamily), word(acquiring)});
                break;
            case Op::LoadAtomic:
                return math_.on_words(spv::OpAtomicLoad, {address(instruction), word(spv::ScopeQueueFamily),
                                                          word(spv::MemorySemanticsMaskNone)});
            case Op::Increment:
                return math_.on_words(spv::OpAtomicIIncrement,
                                      {address(instruction), word(spv::ScopeQueueFamily), word(releasing)});
            case Op::Return: leave(); break;
            default: return compute(instruction);
        }
        return 0;
    }

    const Program& program_;
    Schedule schedule_;
    Outline outline_;
    Builder builder_;
    Arithmetic math_{builder_, outline_};
    std::vector<Id> ids_;       ///< for each instruction
    std::vector<Views> views_;  ///< for each storage
    std::vector<Id> arguments_;
    Id thread_ = 0;
    Id group_ = 0;
    std::vector<Construct> open_;
    bool has_left_ = false;  ///< the current block has ended in a return or a break
};

}  // namespace
}  // namespace spirv

Source print_spirv(const Program& program, const Capabilities& capabilities, const Signature& signature) {
    return spirv::Printer(program, capabilities, signature).run();
}

}  // namespace millrace::lang
