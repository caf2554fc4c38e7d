// What web/worker.js calls. Each call runs on a thread of its own, and reports to a JavaScript function.
#include <emscripten/bind.h>

#include <deque>
#include <map>
#include <thread>

#include "base/error.h"
#include "check/check.h"
#include "drivers/drivers.h"
#include "millrace/millrace.h"

namespace millrace::browser {
namespace {

using emscripten::val;

constexpr const char* gpu = "webgpu0";
/// How soon a reply that is no longer wanted stops.
constexpr double poll_seconds = 0.1;

millrace_model* model = nullptr;

void succeed(millrace_status status) { require(status == MILLRACE_OK, millrace_last_error()); }

val object(std::initializer_list<std::pair<const char*, val>> properties) {
    val made = val::object();
    for (const auto& [name, value] : properties) made.set(name, value);
    return made;
}

/// Reads a request's fields. A field that is absent leaves its default, and text lasts as long as the reader.
class Reader {
public:
    const char* text(const val& value) {
        if (value.isUndefined() || value.isNull()) return nullptr;
        const bool is_json = !value.isString();
        return texts_
            .emplace_back((is_json ? val::global("JSON").call<val>("stringify", value) : value).as<std::string>())
            .c_str();
    }

    std::vector<const char*> texts(const val& values) {
        std::vector<const char*> all;
        for (const val& value : items(values)) all.push_back(text(value));
        return all;
    }

    static std::vector<val> items(const val& values) {
        require<UsageError>(values.isUndefined() || values.isArray(), "a list was expected");
        return values.isUndefined() ? std::vector<val>() : emscripten::vecFromJSArray<val>(values);
    }

    template <class Number>
    static void number(const val& fields, const char* name, Number& into) {
        if (fields[name].isUndefined()) return;
        constexpr double most = std::is_same_v<Number, int64_t> ? UINT32_MAX : INT32_MAX;
        const bool is_number = fields[name].isNumber() || fields[name].isTrue() || fields[name].isFalse();
        const double value = is_number ? val::global("Number")(fields[name]).as<double>() : NAN;
        require<UsageError>(std::abs(value) <= most, name, " must be a number of at most ", static_cast<int64_t>(most));
        into = static_cast<Number>(value);
    }

private:
    std::deque<std::string> texts_;
};

void load(const val& request, const val& report) {
    Reader in;
    millrace_load_options options = millrace_default_load_options();
    options.devices = gpu;
    options.mmproj = "";
    options.context = 4096;
    options.sequences = 1;
    Reader::number(request, "context", options.context);
    Reader::number(request, "sequences", options.sequences);
    options.cache_type_k = options.cache_type_v = in.text(request["cacheType"]);
    val progress = report;
    options.user = &progress;
    options.progress = [](const char* task, uint64_t done, uint64_t total, void* user) {
        (*static_cast<val*>(user))(object({{"task", val(task)},
                                           {"done", val(static_cast<double>(done))},
                                           {"total", val(static_cast<double>(total))}}));
        return true;
    };
    succeed(millrace_load(in.text(request["path"]), &options, &model));
    millrace_model_info info;
    succeed(millrace_get_info(model, &info));
    report(object({{"context", val(info.context)}, {"embeds", val(info.embeds)}}));
}

val event_of(const millrace_event& event) {
    constexpr std::array reasons = {"", "end", "stop", "length", "context", "tool_calls"};
    switch (event.kind) {
        case MILLRACE_EVENT_TOOL_CALL:
            return object({{"type", val("tool_call")},
                           {"id", val(std::string(event.call.id))},
                           {"name", val(std::string(event.call.name))},
                           {"arguments", val(std::string(event.call.arguments))}});
        case MILLRACE_EVENT_FINISH:
            return object({{"type", val("finish")},
                           {"reason", val(reasons.at(event.finish))},
                           {"promptTokens", val(event.prompt_tokens)},
                           {"cachedTokens", val(event.cached_tokens)},
                           {"generatedTokens", val(event.generated_tokens)}});
        default:
            return object({{"type", val(event.kind == MILLRACE_EVENT_REASONING ? "reasoning" : "text")},
                           {"text", val(std::string(event.text, event.length))}});
    }
}

millrace_stream* start_chat(Reader& in, const val& request, const millrace_generate_options& options) {
    std::vector<millrace_message> messages;
    std::deque<std::vector<millrace_tool_call>> calls;
    for (const val& message : Reader::items(request["messages"])) {
        std::vector<millrace_tool_call>& own = calls.emplace_back();
        for (const val& call : Reader::items(message["toolCalls"]))
            own.push_back({in.text(call["id"]), in.text(call["name"]), in.text(call["arguments"])});
        messages.push_back({in.text(message["role"]), in.text(message["content"]), in.text(message["reasoning"]),
                            in.text(message["toolCallId"]), own.data(), own.size()});
    }
    const millrace_chat chat{messages.data(), messages.size(), in.text(request["tools"])};
    millrace_stream* stream = nullptr;
    succeed(millrace_stream_chat(model, &chat, &options, &stream));
    return stream;
}

millrace_stream* start_completion(const std::string& prompt, const millrace_generate_options& options) {
    int32_t* tokens = nullptr;
    size_t count = 0;
    succeed(millrace_tokenize(model, prompt.data(), prompt.size(), MILLRACE_ADD_SPECIAL, &tokens, &count));
    const std::unique_ptr<int32_t, decltype(&millrace_free)> owned(tokens, millrace_free);
    millrace_stream* stream = nullptr;
    succeed(millrace_stream_prompt(model, tokens, count, &options, &stream));
    return stream;
}

void generate(const val& request, const val& report) {
    Reader in;
    millrace_generate_options options = millrace_model_generate_options(model);
    Reader::number(request, "maxTokens", options.max_tokens);
    Reader::number(request, "temperature", options.temperature);
    Reader::number(request, "topK", options.top_k);
    Reader::number(request, "topP", options.top_p);
    Reader::number(request, "minP", options.min_p);
    Reader::number(request, "repeatPenalty", options.repeat_penalty);
    Reader::number(request, "seed", options.seed);
    Reader::number(request, "reasoning", options.reasoning);
    const std::vector<const char*> stops = in.texts(request["stop"]);
    options.stops = stops.data();
    options.stop_count = stops.size();
    options.json_schema = in.text(request["jsonSchema"]);
    const std::unique_ptr<millrace_stream, decltype(&millrace_stream_free)> stream(
        request["prompt"].isString() ? start_completion(request["prompt"].as<std::string>(), options)
                                     : start_chat(in, request, options),
        millrace_stream_free);
    while (!request["stopped"].as<bool>()) {
        const millrace_event* event = nullptr;
        succeed(millrace_stream_next(stream.get(), poll_seconds, &event));
        if (event == nullptr) continue;
        report(event_of(*event));
        if (event->kind == MILLRACE_EVENT_FINISH) return;
    }
}

void embed(const val& request, const val& report) {
    Reader in;
    const std::vector<const char*> texts = in.texts(request["texts"]);
    millrace_model_info info;
    succeed(millrace_get_info(model, &info));
    std::vector<float> all(texts.size() * info.width);
    succeed(millrace_embed(model, texts.data(), texts.size(), all.data(), all.size(), nullptr));
    for (size_t first = 0; first < all.size(); first += info.width)
        report(val(emscripten::typed_memory_view(info.width, &all[first])).call<val>("slice"));
}

void check_operators(const val& request, const val& report) {
    Registry registry = all_backends(1);
    check::Settings settings{.filter = request["filter"].as<std::string>(), .all_schedules = true};
    check::check_operators(*registry.open(gpu), settings, [&](const check::Outcome& outcome) {
        report(object({{"name", val(outcome.name)}, {"failure", val(outcome.failure)}}));
    });
}

/// `end` gets the message of a failure, or nothing.
void start(const std::string& name, val request, val report, val end) {
    static const std::map<std::string, void (*)(const val&, const val&)> calls{
        {"load", load}, {"generate", generate}, {"embed", embed}, {"check", check_operators}};
    std::thread([call = calls.at(name), request = std::move(request), report = std::move(report),
                 end = std::move(end)] {
        try {
            call(request, report);
            end();
        } catch (const std::exception& error) {
            end(std::string(error.what()));
        }
    }).detach();
}

}  // namespace

EMSCRIPTEN_BINDINGS(millrace) { emscripten::function("start", start); }

}  // namespace millrace::browser
