#include "engine/header.h"

#include <climits>

#include "base/error.h"
#include "models/model.h"
#include "text/tokenizer.h"

namespace millrace::engine {

void require_supported(const Gguf& header) {
    if (models::is_assistant(header)) return;
    models::architecture_of(header);
    const Tokenizer tokenizer(header.metadata());
}

Sampling default_sampling(const Gguf& header) {
    const Metadata& metadata = header.metadata();
    const auto read_real = [&](std::string_view name, float& value, float least, float most) {
        const std::string key = cat("general.sampling.", name);
        value = metadata.real(key, value);
        require(value >= least && value <= most, key, " is ", value, ", but must be from ", least, " to ", most);
    };
    Sampling sampling;
    read_real("temp", sampling.temperature, 0, 1000);
    read_real("top_p", sampling.top_p, 0, 1);
    read_real("min_p", sampling.min_p, 0, 1);
    read_real("penalty_repeat", sampling.repeat_penalty, 0.001F, 1000);
    sampling.top_k = std::max(0, metadata.integer_in("general.sampling.top_k", -1, INT_MAX, sampling.top_k));
    sampling.repeat_window =
        metadata.integer_in("general.sampling.penalty_last_n", -1, INT_MAX, sampling.repeat_window);
    return sampling;
}

}  // namespace millrace::engine
