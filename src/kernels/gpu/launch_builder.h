#pragma once

#include "base/cat.h"
#include "graph/graph.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/schedule.h"
#include "kernels/gpu/view.h"

namespace millrace::gpu {

using graph::Tensor;

/// A number that can change without changing the kernel's text.
struct Argument {
    int index = -1;
    U32 in(const Kernel& k) const { return k.argument(index); }
};

/// Gathers a launch's operands and arguments, and keys it by all that the kernel is told.
/// An absent tensor gives an absent view.
class LaunchBuilder {
public:
    explicit LaunchBuilder(std::string name) : launch_{.name = name, .key = std::move(name)} {}

    View read(const char* name, const Tensor& tensor) { return view(name, tensor, Operand::Access::Read); }
    View read_in_place(const char* name, const Tensor& tensor) {
        return view(name, tensor, Operand::Access::ReadInPlace);
    }
    View write(const char* name, const Tensor& tensor) { return view(name, tensor, Operand::Access::Write); }
    /// A cache or a state, of which the kernel touches a part; the kernel counts those bytes itself.
    View update(const char* name, const Tensor& tensor, bool written = true) {
        return view(name, tensor, written ? Operand::Access::Update : Operand::Access::Read, false);
    }
    /// The operand's number, for one whose shape the kernel's text does not depend on.
    int bind(const char* name, const Operand& operand);

    Argument argument(uint32_t value);

    /// Names what else the text depends on.
    template <class... Constants>
    void fix(const Constants&... constants) {
        ((launch_.key += cat(' ', constants)), ...);
    }

    void costs(double bytes, double flops) {
        launch_.bytes += bytes;
        launch_.flops += flops;
    }

    /// As in Launch. Absent operands may be among them.
    void read_early(std::initializer_list<int> operands) {
        for (const int operand : operands)
            if (operand >= 0) launch_.read_early.push_back(operand);
    }
    void start_on_idle_device() { launch_.needs_idle_device = true; }
    void at_worst(double times) { launch_.worst_case = times; }

    /// `build` runs later, if at all, so it captures by value.
    Launch finish(int64_t groups, int threads, std::function<void(Kernel&)> build);

private:
    View view(const char* name, const Tensor& tensor, Operand::Access access, bool whole = true);

    Launch launch_;
    std::vector<const char*> names_;
};

/// Where kernels are chosen: the device, the graph that takes their scratch space, and the launches so far.
struct Target {
    const Capabilities& capabilities;
    graph::Graph& graph;
    std::vector<Launch> launches;
    Policy policy;

    /// `others` lists every legal schedule, and runs only if someone else chooses. A schedule is a variant, and each of
    /// its types has a `name_of`.
    template <class Schedule, class List>
    Schedule choose(const Problem& problem, const Schedule& preferred, const List& others) const {
        if (!policy.choose || policy.deterministic) return preferred;
        std::vector<Schedule> schedules{preferred};
        const auto named = [](const auto& schedule) { return name_of(schedule); };
        std::vector<std::string> names{std::visit(named, preferred)};
        for (const Schedule& other : others()) {
            std::string name = std::visit(named, other);
            if (std::ranges::contains(names, name)) continue;
            schedules.push_back(other);
            names.push_back(std::move(name));
        }
        return schedules.at(policy.choose(problem, names));
    }

    /// The workgroup nearest to `wanted` that the device can run in whole subgroups; both are powers of two.
    int threads(int wanted) const {
        return std::min(std::max(wanted, capabilities.subgroup), power_below(capabilities.max_threads));
    }
    /// Where the API does not tell, a guess on the large side, since spare workgroups cost less than idle units.
    int compute_units() const { return capabilities.compute_units > 0 ? capabilities.compute_units : 64; }
    Tensor scratch(int rows, int columns) const { return graph.temporary(Type::F32, rows, columns); }
};

}  // namespace millrace::gpu
