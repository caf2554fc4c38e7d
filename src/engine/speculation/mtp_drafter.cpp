#include <algorithm>

#include "engine/sequence.h"
#include "engine/speculation/drafter.h"

namespace millrace::engine {
namespace {

/// Each of the model's steps fills the KV cache that the head reads, and leaves the last hidden state in the sequence's
/// slot, so the head has nothing to catch up on and shares the prefix cache.
class MtpDrafter final : public Drafter {
public:
    explicit MtpDrafter(Runner& target) : Drafter(target) {}

    /// An output head is about an eighth of a model of this kind. However narrow a layer is, it has as many kernels.
    double cost() const override {
        constexpr double output_head = 0.125;
        const models::Model& model = runner_.model();
        if (!model.assistant) return 1.0 / model.layers + output_head;
        const double narrowing = 1.0 * model.assistant->width / model.width;
        return std::max(narrowing, 0.5) * model.assistant->layers / model.layers + narrowing * output_head;
    }

    void propose(std::vector<Order> orders) override {
        std::ranges::stable_sort(orders, std::greater{}, &Order::tokens);
        for (int run = 0; run < std::ssize(orders); run++)
            runner_.workspace().recall_hidden_state(orders[run].job->sequence->slot, run);
        run_steps(orders, Stage::MtpHead, runner_.model().vocabulary);
    }

private:
    BatchEntry rows_for(const Job& job, int ahead, Token last) override {
        BatchEntry row = mtp_row(runner_.capacity(), *job.sequence, ahead, last);
        if (!runner_.capacity().assisted) row.images = job.images();
        return row;
    }
};

}  // namespace

BatchEntry mtp_row(const Capacity& capacity, const Sequence& sequence, int ahead, Token last) {
    // An assistant writes no keys. For a whole draft it sees what the sequence's last row saw, from one position on.
    const int position = sequence.length() + (capacity.assisted ? -1 : ahead);
    return {.slot = sequence.slot, .pages = sequence.pages, .position = position, .tokens = {last}};
}

std::unique_ptr<Drafter> make_mtp_drafter(Runner& target) { return std::make_unique<MtpDrafter>(target); }

}  // namespace millrace::engine
