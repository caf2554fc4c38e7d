#include "text/jinja/budget.h"

namespace millrace::jinja {
namespace {

struct Account {
    bool is_bounded = false;
    int64_t steps = 0;
    int64_t most_steps = 0;
    int64_t bytes = 0;
    int64_t most_bytes = 0;
    int depth = 0;
};

thread_local Account account;

}  // namespace

Budget::Budget(int64_t input_bytes) {
    account = {.is_bounded = true,
               .most_steps = base_steps + steps_per_input_byte * input_bytes,
               .most_bytes = base_bytes + bytes_per_input_byte * input_bytes};
}

Budget::~Budget() { account = {}; }

void spend(size_t steps) {
    if (!account.is_bounded) return;
    account.steps += static_cast<int64_t>(steps);
    if (account.steps > account.most_steps) raise("it takes more than the limit of ", account.most_steps, " steps");
}

void need_room(size_t count, size_t size) {
    if (!account.is_bounded || size == 0) return;
    if (count > static_cast<size_t>(account.most_bytes - account.bytes) / size) {
        raise("it needs more than the limit of ", account.most_bytes >> 20, " MiB of memory");
    }
}

void Charge::add(size_t bytes) {
    if (!account.is_bounded) return;
    need_room(bytes);
    spend(1 + bytes / 512);
    bytes_ += bytes;
    account.bytes += static_cast<int64_t>(bytes);
}

Charge::~Charge() {
    if (bytes_ != 0) account.bytes -= static_cast<int64_t>(bytes_);
}

Nesting::Nesting() {
    if (account.depth >= deepest) raise("it nests more than ", deepest, " deep");
    spend(1);
    ++account.depth;
}

Nesting::~Nesting() { --account.depth; }

}  // namespace millrace::jinja
