#include "cli/speculation_flags.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "cli/progress_bar.h"
#include "engine/header.h"
#include "formats/open.h"
#include "models/model.h"

namespace millrace::cli {
namespace {

/// One look-up serves for all of llama.cpp's kinds.
constexpr std::array<std::string_view, 5> ngram_names{"ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod",
                                                      "ngram-cache"};

struct Choice {
    std::vector<std::string> types;
    std::string model;
};

void apply(const Choice& choice, engine::Speculation& speculation) {
    const auto names = [&](std::string_view type) { return std::ranges::contains(choice.types, type); };
    for (const std::string& type : choice.types) {
        require<UsageError>(
            std::ranges::contains(ngram_names, type) || type == "none" || type == "draft-simple" || type == "draft-mtp",
            "--spec-type has '", type, "', but takes none, ngram-simple, draft-simple and draft-mtp");
    }
    require<UsageError>(!names("draft-simple") || !choice.model.empty(),
                        "--spec-type draft-simple needs a model; name it with -md");
    if (!choice.types.empty()) {
        speculation.ngram = std::ranges::any_of(ngram_names, names);
        speculation.mtp = names("draft-mtp");
    }
    if (!choice.model.empty() && (choice.types.empty() || names("draft-simple") || names("draft-mtp"))) {
        speculation.model =
            std::make_shared<const Gguf>(open_model(choice.model, progress_bar(), engine::require_supported));
        const char* type = models::is_assistant(*speculation.model) ? "draft-mtp" : "draft-simple";
        require<UsageError>(choice.types.empty() || names(type), "-md names a drafter, but --spec-type does not have ",
                            type);
    } else {
        require<UsageError>(choice.model.empty() || names("none"),
                            "-md names a drafter, but --spec-type has neither draft-simple nor draft-mtp");
    }
    speculation.most_tokens = std::min(speculation.most_tokens, engine::max_draft);
}

}  // namespace

void add_speculation(Flags& flags, engine::Speculation& speculation) {
    const auto choice = std::make_shared<Choice>();
    flags.group("Speculative decoding");
    flags.add("--spec-type", choice->types, "The drafters: none, ngram-simple, draft-mtp, draft-simple");
    flags.add_path("-md,--spec-draft-model", choice->model, "A small model with the same vocabulary, or an assistant");
    flags.add("--spec-draft-n-max", speculation.most_tokens, "The most tokens in a draft", {0});
    flags.add("--draft-max", speculation.most_tokens, "The same, by its older name", {0});
    flags.after_parse([choice, &speculation] { apply(*choice, speculation); });
}

}  // namespace millrace::cli
