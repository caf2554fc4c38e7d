#include "card.h"

#include <algorithm>
#include <cstring>

#include "device/checks.h"
#include "workgroup.h"

namespace millrace::simulator {
namespace {

struct Cells final : Buffer {
    explicit Cells(size_t bytes) : cells(bytes / 4) {}
    size_t size() const override { return 4 * cells.size(); }

    std::vector<Cell> cells;
};

struct Commands final : Recording {
    explicit Commands(std::vector<Command> given) : commands(std::move(given)) {}
    std::vector<double> seconds() override { fail("a simulated card has no clock"); }

    std::vector<Command> commands;
};

std::span<Cell> cells_of(const Range& range) {
    check_range(range);
    return std::span(static_cast<Cells&>(*range.buffer).cells).subspan(range.offset / 4, range.size / 4);
}

class Card final : public Device {
public:
    Card(const Capabilities& capabilities, Liberties liberties)
        : info_{.name = "simulated", .dialect = Dialect::SpirV, .capabilities = capabilities},
          machine_{capabilities, liberties} {}

    const DeviceInfo& info() const override { return info_; }

    std::shared_ptr<Buffer> allocate(size_t bytes) override {
        check_allocation(info_, bytes);
        return std::make_shared<Cells>(bytes);
    }

    std::shared_ptr<Pipeline> compile(const Source& source) override {
        check_source(info_, source);
        return take_listing();
    }

    std::shared_ptr<Recording> record(std::vector<Command> commands, bool /*timed*/) override {
        return std::make_shared<Commands>(std::move(commands));
    }

    void write(const Range& target, const void* source) override {
        const auto cells = cells_of(target);
        for (size_t i = 0; i < cells.size(); ++i)
            std::memcpy(&cells[i].bits, static_cast<const char*>(source) + 4 * i, 4);
    }

    void read(const Range& source, void* target) override {
        const auto cells = cells_of(source);
        for (size_t i = 0; i < cells.size(); ++i) std::memcpy(static_cast<char*>(target) + 4 * i, &cells[i].bits, 4);
    }

    void copy(const Range& source, const Range& target) override {
        check_copy(source, target);
        std::ranges::copy(cells_of(source), cells_of(target).begin());
    }

    void submit(const std::shared_ptr<Recording>& recording) override {
        const std::vector<Command>& commands = static_cast<Commands&>(*recording).commands;
        for (const Command& command : commands) {
            if (command.barrier || &command == commands.data()) {
                machine_.barrier = ++machine_.time;
                machine_.threads = 0;
            }
            dispatch(command);
        }
    }

    std::shared_ptr<Buffer> alarm() override {
        const auto word = std::make_shared<Cells>(16);
        word->cells.front().bits = 0;
        return word;
    }

    Event signal() override { return 0; }
    void wait(Event /*event*/) override {}
    bool finished(Event /*event*/) override { return true; }

private:
    void dispatch(const Command& command) {
        const auto& listing = static_cast<const Listing&>(*command.pipeline);
        check_dispatch(info_, listing.source, command);
        std::vector<std::span<Cell>> bindings(command.bindings.size());
        std::ranges::transform(command.bindings, bindings.begin(), cells_of);
        const bool folded = listing.signature.folded;
        const uint32_t first = folded ? command.arguments.end()[-3] : 0;
        const uint32_t end = folded ? command.arguments.back() : command.groups_x;
        for (uint32_t group = first; group < end; ++group)
            run_workgroup(machine_, listing, bindings, command.arguments, group);
    }

    DeviceInfo info_;
    Machine machine_;
};

}  // namespace

std::shared_ptr<Device> open_card(const Capabilities& capabilities, Liberties liberties) {
    return std::make_shared<Card>(capabilities, liberties);
}

}  // namespace millrace::simulator
