#include "formats/open.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/mapped_file.h"
#include "formats/convert/convert.h"
#include "formats/fetch.h"
#include "formats/hub/choice.h"
#include "formats/local_models.h"
#include "formats/mixes.h"
#include "formats/names.h"
#include "formats/store.h"

namespace millrace {
namespace {

using namespace formats;

/// A path that exists is never taken for a name on the hub, nor is the name of a GGUF file.
std::optional<HubName> hub_name(const std::string& model) {
    return os::exists(model) || model.ends_with(".gguf") ? std::nullopt : HubName::parse(model);
}

bool is_checkpoint(const std::string& model) {
    const auto is_weights = [](const std::string& name) { return name.contains(".safetensors"); };
    const std::vector<std::string> names = os::list_folder(model);
    return std::ranges::any_of(names, is_weights) ||
           (std::ranges::contains(names, "config.json") && list_ggufs(names).empty());
}

std::string only_gguf_in(const std::string& folder) {
    const std::vector<std::string> names = os::list_folder(folder);
    const std::string models = list_ggufs(names);
    require(!models.empty(), folder, " is a folder with neither safetensors nor a GGUF file");
    require(!models.contains(", "), folder, " holds several GGUF models; name the file of one: ", models);
    return cat(folder, '/', choose_gguf(names, "").paths.front());
}

/// What another program downloaded, unless Millrace has a copy of its own.
std::optional<std::string> foreign_path(const std::string& model) {
    const auto name = hub_name(model);
    if (os::exists(model) || (name && find_stored(name->repository, name->quant))) return std::nullopt;
    const std::optional<LocalModel> found = find_foreign(model);
    if (found && found->has_modelfile)
        notice("only the weights of Ollama's ", found->name, " are used, not the system message of its Modelfile");
    return found.transform([](const LocalModel& local) { return local.path; });
}

std::string locate(const std::string& model, const Progress& progress, const ModelCheck& header_check) {
    if (const auto path = foreign_path(model)) return *path;
    if (const auto name = hub_name(model)) return fetch(*name, header_check, progress);
    require(os::exists(model), "there is no file or folder '", model,
            "'; a model on the hub is named owner/name[:QUANT], and `millrace list` shows those on this computer");
    if (!os::is_folder(model)) return model;
    return is_checkpoint(model) ? convert_folder(model, progress) : only_gguf_in(model);
}

/// An empty file, as mktemp makes, holds nothing to lose.
void require_replaceable(const std::string& output) {
    if (!os::exists(output)) return;
    const os::MappedFile file(output);
    const std::string_view bytes(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
    require<UsageError>(bytes.empty() || bytes.starts_with("GGUF"), output,
                        " exists and is not a GGUF file; name another for the output");
}

GgufBuilder builder_for_output(const std::string& model, const std::string& output, const Progress& progress) {
    const std::string replaced = os::exists(output) ? os::real_path(output) : "";
    const auto spare = [&](const std::string& source) {
        require<UsageError>(!os::exists(source) || os::real_path(source) != replaced, output,
                            " is a file of the model itself; name another for the output");
    };
    if (is_checkpoint(model)) {
        for (const std::string& name : os::list_folder(model)) {
            if (!name.ends_with(".gguf")) spare(cat(model, '/', name));
        }
        return convert(model, os::name_of(os::real_path(model)));
    }
    const Gguf source = open_model(model, progress);
    std::ranges::for_each(source.shard_paths(), spare);
    return builder_of(source);
}

std::string beside(const std::string& path, decltype(choose_mmproj) choose) {
    const std::string folder = os::parent_of(path);
    const std::string name = os::exists(path) ? choose(os::list_folder(folder), os::name_of(path)) : "";
    return name.empty() ? "" : cat(folder, '/', name);
}

}  // namespace

Gguf open_model(const std::string& model, const Progress& progress, const ModelCheck& header_check) {
    return Gguf::open(locate(model, progress, header_check));
}

std::string pull_model(const std::string& model, const ModelChecks& checks, const Progress& progress) {
    try {
        if (const auto name = hub_name(model)) return fetch_latest(*name, checks, progress);
    } catch (const HubUnreachable& error) {
        const Gguf stored = open_model(model, progress);
        notice("using the copy on this computer, since ", error.what());
        return stored.path();
    }
    return open_model(model, progress).path();
}

std::string mmproj_beside(const std::string& path) { return beside(path, choose_mmproj); }
std::string assistant_beside(const std::string& path) { return beside(path, choose_assistant); }

void quantize_model(const std::string& model, const std::string& output, const std::string& mix,
                    const Progress& progress, int threads) {
    const std::string_view name = mix_name(mix);
    const GgufBuilder builder = builder_for_output(model, output, progress);
    require_replaceable(output);
    const auto is_rounded = [](const auto& entry) {
        return is_quantized(entry.second.type) && entry.second.type != Type::MXFP4;
    };
    if (name.contains('Q') && std::ranges::any_of(builder.tensors, is_rounded)) {
        notice(model, " is quantised already; its unquantised weights would give a better result");
    }
    write_gguf(builder, name, output, progress, threads);
}

}  // namespace millrace
