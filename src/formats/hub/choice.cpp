#include "formats/hub/choice.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>

#include "formats/metadata.h"
#include "formats/names.h"

namespace millrace::formats {
namespace {

/// About four bits a weight serves most people best; after those, quality comes before size.
constexpr std::array usual_quants{"Q4_K_M", "Q4_K", "Q4_K_XL", "MXFP4",  "MXFP4_MOE", "Q4_K_S", "IQ4_XS", "IQ4_NL",
                                  "Q4_0",   "Q4_1", "Q5_K_M",  "Q5_K_S", "Q5_0",      "Q5_1",   "Q6_K",   "Q8_0",
                                  "BF16",   "F16",  "FP16",    "F32",    "Q3_K_L",    "Q3_K_M", "Q3_K_S", "Q2_K"};

/// A vision encoder, an importance matrix, or a drafter that only works beside the model.
bool is_companion(std::string_view name) {
    constexpr std::array starts{"IMATRIX", "MTP-", "EAGLE3-", "DFLASH-", "DSPARK-"};
    return name.contains("MMPROJ") ||
           std::ranges::any_of(starts, [&](const char* start) { return name.starts_with(start); });
}

/// Each model's files, by its stem. Where a model is there both in shards and merged, the merged file serves.
std::map<std::string, std::vector<std::string>> models_among(std::vector<std::string> paths) {
    std::ranges::sort(paths);
    std::map<std::string, std::vector<std::string>> models;
    for (const std::string& path : paths) {
        const std::string name = upper_case(split(path, '/').back());
        if (!name.ends_with(".GGUF") || is_companion(name)) continue;
        models[model_stem(path)].push_back(path);
    }
    for (auto& [stem, files] : models) {
        const auto merged =
            std::ranges::find(files, stem.size() + std::string_view(".gguf").size(), &std::string::size);
        if (merged != files.end()) files = {*merged};
    }
    return models;
}

/// As a whole word: F16 is not in BF16, nor Q2_K in Q2_K_L.
bool mentions(std::string_view stem, std::string_view quant) {
    const std::string name = '/' + upper_case(stem) + '/';
    for (size_t at = name.find(quant); at != std::string::npos; at = name.find(quant, at + 1)) {
        if (std::string_view("/-._").contains(name[at - 1]) &&
            std::string_view("/-.").contains(name[at + quant.size()]))
            return true;
    }
    return false;
}

/// A model's name without its folder and its quantisation, in capitals.
std::string base_name(const std::string& stem) {
    std::string name = upper_case(split(stem, '/').back());
    const size_t end = name.find_last_of("-.");
    const bool has_quant =
        end != std::string::npos &&
        std::ranges::any_of(std::array{"Q", "IQ", "TQ", "F", "BF", "MXFP", "NVFP"}, [&](std::string_view start) {
            return name.compare(end + 1, start.size(), start) == 0 &&
                   name.find_first_of("123456789", end) == end + 1 + start.size();
        });
    if (has_quant) name.resize(end);
    if (name.ends_with("-UD")) name.resize(name.size() - 3);
    return name;
}

/// Of the companions with `mark` in their name, at its start if it `leads`, those that are named for the model come
/// first, and then `quants`.
std::string choose_companion(const std::vector<std::string>& paths, const std::string& model, std::string_view mark,
                             bool leads, std::initializer_list<std::string_view> quants) {
    const std::string base = base_name(model_stem(model));
    // Another model of the same shape could load an encoder, and would see nonsense.
    const bool is_alone =
        std::ranges::all_of(models_among(paths), [&](const auto& other) { return base_name(other.first) == base; });
    std::set<std::tuple<bool, ptrdiff_t, std::string>> ranked;
    for (const std::string& path : paths) {
        std::string name = upper_case(split(path, '/').back());
        const size_t at = name.find(mark);
        if (at == std::string::npos || !name.ends_with(".GGUF") || (at > 0 && leads)) continue;
        const bool is_named = base_name(model_stem(name.erase(at == 0 ? 0 : at - 1, mark.size() + 1))) == base;
        const auto* quant = std::ranges::find_if(quants, [&](auto one) { return mentions(name, one); });
        if (is_named || is_alone) ranked.emplace(!is_named, quant - quants.begin(), path);
    }
    return ranked.empty() ? "" : std::get<std::string>(*ranked.begin());
}

}  // namespace

std::string model_stem(const std::string& path) {
    constexpr std::string_view mark = "-00001-of-00002";
    std::string stem = path.substr(0, path.rfind('.'));
    if (stem.size() > mark.size() && stem.rfind("-of-") == stem.size() - 9 && stem[stem.size() - mark.size()] == '-') {
        stem.resize(stem.size() - mark.size());
    }
    return stem;
}

GgufChoice choose_gguf(const std::vector<std::string>& paths, const std::string& quant) {
    const auto models = models_among(paths);
    const auto named = [&](const std::string& wanted) {
        GgufChoice choice{wanted};
        size_t shortest = SIZE_MAX;
        for (const auto& [stem, files] : models) {
            if (!mentions(stem, wanted) || stem.size() >= shortest) continue;
            shortest = stem.size();
            choice.paths = files;
        }
        return choice;
    };
    if (!quant.empty()) return named(quant);
    for (const char* usual : usual_quants) {
        if (GgufChoice choice = named(usual); !choice.paths.empty()) return choice;
    }
    return models.size() == 1 ? GgufChoice{"GGUF", models.begin()->second} : GgufChoice{};
}

std::string choose_mmproj(const std::vector<std::string>& paths, const std::string& model) {
    return choose_companion(paths, model, "MMPROJ", false, {"F16", "BF16"});
}

std::string choose_assistant(const std::vector<std::string>& paths, const std::string& model) {
    return choose_companion(paths, model, "MTP", true, {"Q8_0", "Q4_K_M", "Q4_0", "F16", "BF16"});
}

std::string list_ggufs(const std::vector<std::string>& paths) {
    std::string names;
    for (const auto& [stem, files] : models_among(paths)) add_to_list(names, split(stem, '/').back());
    return printable(names, 1000);
}

}  // namespace millrace::formats
