// Generating and embedding.
#include <algorithm>

#include "capi/boundary.h"
#include "text/tokenizer.h"

using namespace millrace;
using namespace millrace::capi;

namespace {

static_assert(static_cast<int>(engine::Finish::End) == MILLRACE_FINISH_END &&
              static_cast<int>(engine::Finish::Stop) == MILLRACE_FINISH_STOP &&
              static_cast<int>(engine::Finish::Length) == MILLRACE_FINISH_LENGTH &&
              static_cast<int>(engine::Finish::Context) == MILLRACE_FINISH_CONTEXT);

/// Leaving by an exception destroys the reply, which frees its place in the engine.
template <class Take>
void follow(engine::Reply reply, const millrace_cancel* cancel, const Take& take) {
    constexpr double cancel_latency = 0.02;
    while (!reply.done()) {
        require<Cancelled>(cancel == nullptr || !cancel->is_set, "the request was cancelled");
        if (const auto update = reply.next(cancel != nullptr ? cancel_latency : -1)) take(*update);
    }
}

void add_options(const millrace_generate_options& from, engine::Request& request) {
    require<UsageError>(from.seed >= -1 && from.seed <= UINT32_MAX, "seed is ", from.seed, ", but must be from -1 to ",
                        UINT32_MAX);
    request.max_tokens = from.max_tokens;
    request.sampling = {.temperature = from.temperature,
                        .top_k = from.top_k,
                        .top_p = from.top_p,
                        .min_p = from.min_p,
                        .repeat_penalty = from.repeat_penalty,
                        .frequency_penalty = from.frequency_penalty,
                        .presence_penalty = from.presence_penalty};
    if (from.seed >= 0) request.sampling.seed = static_cast<uint32_t>(from.seed);
    for (const char* stop : array_of(from.stops, from.stop_count, "stops"))
        request.stops.emplace_back(given(stop, "a stop"));
}

void generate(millrace_model& model, engine::Request request, const millrace_generate_options* options,
              millrace_on_piece on_piece, void* user) {
    given(on_piece, "on_piece");
    const millrace_generate_options chosen = options != nullptr ? *options : millrace_default_generate_options();
    add_options(chosen, request);
    follow(model.scheduler.generate(std::move(request)), chosen.cancel, [&](const engine::Update& update) {
        const millrace_piece piece{update.token,           update.text.c_str(),
                                   update.text.size(),     static_cast<millrace_finish>(update.finish),
                                   update.prompt_tokens,   update.cached_tokens,
                                   update.generated_tokens};
        require<Cancelled>(on_piece(&piece, user), "the reply was cancelled");
    });
}

}  // namespace

millrace_generate_options millrace_default_generate_options() {
    const engine::Sampling usual;
    return {.max_tokens = -1,
            .temperature = usual.temperature,
            .top_k = usual.top_k,
            .top_p = usual.top_p,
            .min_p = usual.min_p,
            .repeat_penalty = usual.repeat_penalty,
            .seed = -1};
}

millrace_status millrace_generate(millrace_model* model, const int32_t* prompt, size_t count,
                                  const millrace_generate_options* options, millrace_on_piece on_piece, void* user) {
    return guarded([&] {
        const std::span tokens = array_of(prompt, count, "prompt");
        engine::Request request;
        request.prompts.emplace_back(tokens.begin(), tokens.end());
        generate(*given(model, "model"), std::move(request), options, on_piece, user);
    });
}

millrace_status millrace_reply(millrace_model* model, const millrace_chat* chat,
                               const millrace_generate_options* options, millrace_on_piece on_piece, void* user) {
    return guarded([&] {
        engine::Request request{.prompts = {given(model, "model")->encode(*given(chat, "chat"))}, .starts_turn = true};
        generate(*model, std::move(request), options, on_piece, user);
    });
}

millrace_status millrace_embed(millrace_model* model, const char* const* texts, size_t count, float* embeddings,
                               size_t capacity, const millrace_cancel* cancel) {
    return guarded([&] {
        engine::Scheduler& scheduler = given(model, "model")->scheduler;
        const size_t width = scheduler.info().width;
        const std::span room = array_of(embeddings, capacity, "embeddings");
        require<UsageError>(count <= capacity / width, "capacity is ", capacity, ", but ", count, " embeddings of ",
                            width, " floats need more");
        std::vector<std::vector<Token>> encoded;
        for (const char* text : array_of(texts, count, "texts"))
            encoded.push_back(scheduler.tokenizer().encode(given(text, "a text")));
        if (encoded.empty()) return;
        follow(scheduler.embed(std::move(encoded)), cancel, [&](const engine::Update& update) {
            std::ranges::copy(update.embedding, room.subspan(update.index * width).begin());
        });
    });
}
