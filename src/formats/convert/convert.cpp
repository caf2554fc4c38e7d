#include "formats/convert/convert.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "formats/convert/checkpoint.h"
#include "formats/convert/family.h"
#include "formats/convert/retrieval.h"
#include "formats/convert/vocabulary.h"
#include "formats/mixes.h"
#include "formats/names.h"

namespace millrace::formats {
namespace {

constexpr int64_t most_tokens = 1 << 22;

/// A checkpoint's name for a tensor, in the form of a rule.
struct TensorName {
    explicit TensorName(std::string_view name) {
        constexpr std::array<std::string_view, 7> wrappers{"transformer", "model", "language_model", "text_model",
                                                           "backbone",    "bert",  "roberta"};
        for (std::string_view part : split(name, '.')) {
            if (pattern.empty() && std::ranges::contains(wrappers, part)) continue;
            int number = 0;
            const auto [end, error] = std::from_chars(part.begin(), part.end(), number);
            if (error == std::errc() && end == part.end() && number >= 0) {
                numbers.push_back(number);
                part = "#";
            }
            if (part == "gamma") part = "weight";
            if (part == "beta") part = "bias";
            pattern.append(pattern.empty() ? "" : ".").append(part);
        }
    }

    /// Towers for images and sound, and heads that serve only training or building.
    [[nodiscard]] bool is_beside_text_model() const {
        constexpr std::array parts{"vis",        "audio_", "embed_vision", "embed_audio", "multi_modal_projector",
                                   "connector.", "mtp.",   "cls."};
        return std::ranges::any_of(parts, [&](const char* part) { return pattern.starts_with(part); });
    }

    [[nodiscard]] bool matches(const Rule& rule) const {
        if (!pattern.starts_with(rule.from)) return false;
        const std::string_view suffix = std::string_view(pattern).substr(rule.from.size());
        return suffix.empty() || suffix == ".weight" || suffix == ".bias";
    }

    [[nodiscard]] std::string renamed(const Rule& rule) const {
        const bool has_ending = rule.to.contains('.') && !rule.to.starts_with("cls.");
        const std::string suffix = has_ending ? "" : pattern.substr(rule.from.size());
        return cat(numbers.empty() ? "" : cat("blk.", numbers[0], '.'), rule.to, suffix);
    }

    std::string pattern;
    std::vector<int> numbers;  ///< the layer, and then the expert
};

/// Tensors by their GGUF name and their expert, which is -1 for one that is whole.
using Pieces = std::map<std::string, std::map<int, LazyTensor>>;

/// Counts the MTP head as the last layer, if the family keeps it and the checkpoint has it.
void settle_mtp(Conversion& conversion, const Checkpoint& checkpoint) {
    const auto is_projection = [](const auto& entry) { return TensorName(entry.first).pattern == "mtp.fc.weight"; };
    conversion.keeps_mtp = conversion.keeps_mtp && std::ranges::any_of(checkpoint.tensors(), is_projection);
    if (!conversion.keeps_mtp) return;
    conversion.keys.set_integer("block_count", ++conversion.layers);
    conversion.keys.set_integer("nextn_predict_layers", 1);
}

TensorName name_in(const Conversion& conversion, std::string_view name) {
    TensorName given(name);
    if (!conversion.keeps_mtp || !given.pattern.starts_with("mtp.")) return given;
    const std::string_view prefix = name.contains("mtp.layers.0.") ? "mtp.layers.0." : "mtp.";
    return TensorName(cat("layers.", conversion.layers - 1, '.', name.substr(name.find(prefix) + prefix.size())));
}

void apply_rules(const Conversion& conversion, const Checkpoint& checkpoint, const SafeTensor& tensor, Pieces& pieces) {
    const TensorName name = name_in(conversion, tensor.name);
    const int beyond = name.numbers.empty() ? -1 : name.numbers[0] - conversion.layers;
    if (name.is_beside_text_model() || (beyond >= 0 && beyond < conversion.prediction_layers)) return;
    bool known = false;
    for (const Rule& rule : conversion.rules) {
        if (!name.matches(rule)) continue;
        known = true;
        if (rule.to.empty()) continue;
        require(name.numbers.empty() || name.numbers[0] < conversion.layers, "config.json has only ", conversion.layers,
                " layers");
        const LazyTensor source = checkpoint.open(tensor);
        const int expert = name.numbers.size() > 1 ? name.numbers[1] : -1;
        require(pieces[name.renamed(rule)].emplace(expert, rule.transform ? rule.transform(source) : source).second,
                "another tensor has the same meaning");
    }
    require(known, "the architecture ", conversion.architecture, " has no place for it");
}

LazyTensor join(const std::string& name, std::map<int, LazyTensor>& pieces) {
    if (pieces.size() == 1 && pieces.contains(-1)) return pieces[-1];
    std::vector<LazyTensor> experts;
    for (auto& [expert, matrix] : pieces) {
        require(expert == std::ssize(experts), "expert ", experts.size(), " of ", name, " is missing");
        experts.push_back(std::move(matrix));
    }
    return stack(std::move(experts));
}

std::map<std::string, LazyTensor> convert_tensors(const Conversion& conversion, const Checkpoint& checkpoint) {
    Pieces pieces;
    for (const auto& [name, tensor] : checkpoint.tensors()) {
        try {
            apply_rules(conversion, checkpoint, tensor, pieces);
        } catch (const Error& error) {
            fail("cannot convert the tensor ", printable(name), ": ", error.what());
        }
    }
    std::map<std::string, LazyTensor> tensors = conversion.made;
    for (auto& [name, parts] : pieces) {
        const LazyTensor tensor = join(name, parts);
        tensors[name] = is_weight_matrix(name, tensor.rows()) ? tensor : from_values(values_of(tensor), tensor.extents);
    }
    require(tensors.contains("token_embd.weight"), "the checkpoint lacks the tokens' embeddings");
    return tensors;
}

bool are_equal(const LazyTensor& first, const LazyTensor& second) {
    if (first.type != second.type || first.extents != second.extents) return false;
    std::vector<std::byte> one(first.row_bytes());
    std::vector<std::byte> other(one.size());
    for (int64_t row = 0; row < first.rows() && one == other; ++row) {
        first.read(row, one.data());
        second.read(row, other.data());
    }
    return one == other;
}

/// In GGUF, a model with no head of its own uses its embeddings.
void settle_head(const Conversion& conversion, std::map<std::string, LazyTensor>& tensors) {
    const auto head = tensors.find("output.weight");
    const bool embeds = conversion.keys.has("pooling_type");
    if (head == tensors.end()) {
        require(embeds || conversion.config["tie_word_embeddings"].flag(true),
                "the checkpoint lacks lm_head.weight, and config.json does not tie it to the embeddings");
    } else if (embeds || are_equal(head->second, tensors.at("token_embd.weight"))) {
        tensors.erase(head);
    }
}

/// The settings that the model's maker samples with.
void convert_sampling(const std::string& folder, Metadata& out) {
    const Field settings = read_json(folder + "/generation_config.json");
    const auto copy = [&](std::string_view key, const Field& value, double least, double most) {
        if (value) out.set_real(cat("general.sampling.", key), value.real(least, most, 0));
    };
    copy("temp", settings["temperature"], 0, 1000);
    copy("top_p", settings["top_p"], 0, 1);
    copy("min_p", settings["min_p"], 0, 1);
    copy("penalty_repeat", settings["repetition_penalty"], 0.001, 1000);
    if (const Field top_k = settings["top_k"])
        out.set_integer("general.sampling.top_k", std::max<int64_t>(0, top_k.integer(-1, INT32_MAX)));
}

}  // namespace

bool is_settings_file(std::string_view path) {
    constexpr std::array<std::string_view, 13> names{"config.json",
                                                     "preprocessor_config.json",
                                                     "processor_config.json",
                                                     "generation_config.json",
                                                     "tokenizer.json",
                                                     "tokenizer_config.json",
                                                     "special_tokens_map.json",
                                                     "chat_template.jinja",
                                                     "chat_template.json",
                                                     "modules.json",
                                                     "config_sentence_transformers.json",
                                                     "sentence_bert_config.json",
                                                     "model.safetensors.index.json"};
    constexpr std::array of_modules{"_Pooling/config.json", "_Dense/config.json", "_Dense/model.safetensors"};
    return std::ranges::contains(names, path) ||
           std::ranges::any_of(of_modules, [&](const char* end) { return path.ends_with(end); });
}

void check_settings(const std::string& folder, std::string_view name) {
    Conversion conversion(folder);
    describe_retrieval(folder, name, conversion);
    Metadata unused;
    convert_sampling(folder, unused);
    const Field size = conversion.config["vocab_size"];
    if (size) convert_tokenizer(folder, conversion.config, size.integer(1, most_tokens), unused);
}

GgufBuilder convert(const std::string& folder, std::string_view name) {
    Conversion conversion(folder);
    describe_retrieval(folder, name, conversion);
    const Checkpoint checkpoint(folder);
    settle_mtp(conversion, checkpoint);
    GgufBuilder builder{.tensors = convert_tensors(conversion, checkpoint), .sources = checkpoint.files()};
    const int64_t tokens = builder.tensors.at("token_embd.weight").rows();
    require(tokens <= most_tokens, "the model embeds ", tokens, " tokens, and the limit is ", most_tokens);
    conversion.keys.set_integer("vocab_size", tokens);

    builder.metadata.set_text("general.architecture", conversion.architecture);
    builder.metadata.set_text("general.name", name);
    builder.metadata.set_text("general.type", "model");
    for (const auto& [key, value] : conversion.keys.values())
        builder.metadata.set(cat(conversion.architecture, '.', key), value);
    convert_tokenizer(folder, conversion.config, tokens, builder.metadata);
    convert_sampling(folder, builder.metadata);
    add_yes_or_no_head(conversion, builder);
    settle_head(conversion, builder.tensors);
    return builder;
}

}  // namespace millrace::formats
