#include "formats/fetch.h"

#include <algorithm>

#include "base/log.h"
#include "base/mapped_file.h"
#include "base/os.h"
#include "base/platform.h"
#include "formats/convert/convert.h"
#include "formats/convert/vision.h"
#include "formats/hub/choice.h"
#include "formats/mixes.h"
#include "formats/store.h"

namespace millrace::formats {
namespace {

/// Bytes of a file that are fetched to judge it, and doubled until they hold its header. A smaller file is just
/// fetched.
constexpr uint64_t first_look = 2 << 20;

constexpr const char* encoder_file = "/mmproj.gguf";
constexpr const char* assistant_file = "/mtp-assistant.gguf";

std::string stamp_of(const RemoteFile& file) { return cat(file.path, ' ', file.digest, '\n'); }

/// Relative paths, with those in the folders that hold a model's shards.
std::vector<std::string> files_under(const std::string& folder) {
    std::vector<std::string> paths;
    for (const std::string& name : os::list_folder(folder)) {
        paths.push_back(name);
        for (const std::string& inner : os::list_folder(cat(folder, '/', name))) paths.push_back(cat(name, '/', inner));
    }
    // A link's blob may be gone.
    std::erase_if(paths, [&](const std::string& path) { return !os::exists(cat(folder, '/', path)); });
    return paths;
}

bool is_converted_from(std::string_view path) {
    return is_settings_file(path) || (path.ends_with(".safetensors") && !path.contains('/'));
}

/// A new converter's copy gets a folder of its own, so that the old one runs until the new one is whole.
StoredModel conversion_at(const std::string& source, const std::string& stamp) {
    return StoredModel::at(source, cat(stamp, "converter ", converter_version));
}

struct Wanted {
    std::string quant;  ///< empty for a checkpoint's own precision
    bool is_default = false;
    /// What a model must pass to replace the stored one of its quantisation. With none, that one stays, and is used.
    ModelCheck check;
};

std::optional<StoredModel> incumbent(const std::string& source, const Wanted& wanted, const std::string& quant) {
    if (wanted.check || quant.empty() || os::is_absolute(source)) return std::nullopt;
    return find_stored(source, quant);
}

/// `make` leaves the model whole in its folder, and sets its file.
void make_checked(StoredModel& model, const Wanted& wanted, const std::function<void(StoredModel&)>& make) {
    const bool is_new = !model.is_ready();
    if (is_new) {
        model.quant = wanted.quant;
        model.file.clear();
        model.save();
        try {
            make(model);
        } catch (const HubRefusal&) {
            model.drop_if_empty();
            throw;
        }
    }
    try {
        if (wanted.check) wanted.check(Gguf::open(model.path()));
    } catch (const Error& error) {
        if (!is_new) throw;
        model.drop();
        fail("the hub's ", model.name(), " cannot run, and was not stored: ", error.what());
    }
}

/// Makes the model unless it is there.
std::string keep(StoredModel model, const Wanted& wanted, const std::function<void(StoredModel&)>& make) {
    const auto earlier_default = find_stored(model.source, "");
    model = incumbent(model.source, wanted, wanted.quant).value_or(model);
    make_checked(model, wanted, make);
    // A checkpoint's own precision is known only now.
    if (const auto stored = incumbent(model.source, wanted, model.quant); stored && stored->folder != model.folder) {
        model.drop();
        model = *stored;
    }
    model.is_default = wanted.is_default || (earlier_default && earlier_default->quant == model.quant);
    model.publish();
    return model.path();
}

void write_converted(const GgufBuilder& builder, StoredModel& model, const Progress& progress) {
    write_gguf(builder, model.quant, model.folder + "/model.gguf", progress);
    model.quant = plan_types(builder, model.quant).name;
    model.converter = converter_version;
    model.file = "model.gguf";
}

/// An encoder that cannot be converted leaves a model that reads text.
void write_encoder(const std::string& checkpoint, const StoredModel& model, const Progress& progress) {
    std::optional<GgufBuilder> encoder;
    try {
        encoder = convert_vision(checkpoint);
    } catch (const Error& error) {
        notice("the model will take no images: ", error.what());
    }
    if (encoder) write_gguf(*encoder, "", model.folder + encoder_file, progress);
}

/// Fetches little more of a file than its header, and passes that to `judge`, unless the file is on this computer.
void judge_header(Repository& repository, const RemoteFile& file, const StoredModel& model, const ModelCheck& judge) {
    const std::string name = os::name_of(file.path);
    for (uint64_t size = first_look; size < 2 * std::max(file.size, first_look); size *= 2) {
        const std::optional<std::string> start = repository.download_start(file, cat(model.folder, '/', name), size);
        if (!start) return;
        try {
            if (const auto header = Gguf::from_header(os::MappedFile(*start).bytes(), printable(name)))
                return judge(*header);
        } catch (const Error& error) {
            model.drop();
            fail("the hub's ", model.name(), " cannot run, and was not downloaded: ", error.what());
        }
    }
}

/// Every shard's header comes before the bulk of any, so that a model that cannot run is refused within seconds.
void judge_headers(Repository& repository, const GgufChoice& choice, const StoredModel& model,
                   const ModelCheck& check) {
    const auto is_small = [&](const std::string& path) { return repository.find(path)->size <= first_look; };
    if (std::ranges::all_of(choice.paths, is_small)) return;
    for (const std::string& path : choice.paths) {
        judge_header(repository, *repository.find(path), model, [&](const Gguf& header) {
            if (check && path == choice.paths.front()) check(header);
            header.require_known_types();
        });
    }
}

std::string fetch_gguf(Repository& repository, const HubName& name, const GgufChoice& choice,
                       const std::vector<std::string>& paths, const ModelChecks& checks) {
    const RemoteFile* encoder = repository.find(choose_mmproj(paths, choice.paths.front()));
    const RemoteFile* assistant = repository.find(choose_assistant(paths, choice.paths.front()));
    const auto add_companions = [&](const std::string& path) {
        const std::string folder = os::parent_of(path);
        if (encoder != nullptr && !os::exists(folder + encoder_file))
            repository.download(*encoder, folder + encoder_file);
        if (assistant != nullptr && !os::exists(folder + assistant_file) && takes_assistant(Gguf::open(path)))
            repository.download(*assistant, folder + assistant_file);
    };
    std::string stamp;
    for (const std::string& path : choice.paths) stamp += stamp_of(*repository.find(path));
    std::string stored =
        keep(StoredModel::at(name.repository, stamp), {choice.quant, name.quant.empty(), checks.whole},
             [&](StoredModel& model) {
                 judge_headers(repository, choice, model, checks.header);
                 for (const std::string& path : choice.paths) {
                     repository.download(*repository.find(path), cat(model.folder, '/', os::name_of(path)));
                 }
                 add_companions(cat(model.folder, '/', os::name_of(choice.paths.front())));
                 model.file = os::name_of(choice.paths.front());
                 model.converter = 0;
             });
    // A model that was stored without them is not fetched again for them.
    add_companions(stored);
    return stored;
}

/// The small files come first, so that a model that cannot be converted is refused before its weights are fetched.
void download_checkpoint(Repository& repository, const std::string& folder, std::string_view model_name) {
    const RemoteFile* single = repository.find("model.safetensors");
    for (const RemoteFile& file : repository.files()) {
        const bool is_needless_index = single != nullptr && file.path.ends_with(".index.json");
        if (is_settings_file(file.path) && !is_needless_index) repository.download(file, cat(folder, '/', file.path));
    }
    try {
        check_settings(folder, model_name);
    } catch (const Error&) {
        os::remove(os::parent_of(folder));  // There is nothing to resume.
        throw;
    }
    for (const std::string& name : weight_files(folder)) {
        const RemoteFile* file = repository.find(name);
        require(file != nullptr, "the repository lacks ", printable(name));
        repository.download(*file, cat(folder, '/', name));
    }
}

std::string fetch_checkpoint(Repository& repository, const HubName& name, const ModelCheck& check,
                             const Progress& progress) {
    const std::string quant(name.quant.empty() ? "" : mix_name(name.quant));
    std::string stamp = quant;
    for (const RemoteFile& file : repository.files()) stamp += is_converted_from(file.path) ? stamp_of(file) : "";
    return keep(conversion_at(name.repository, stamp), {quant, quant.empty(), check}, [&](StoredModel& model) {
        const std::string folder = model.folder + "/checkpoint";
        download_checkpoint(repository, folder, os::name_of(name.repository));
        write_converted(convert(folder, os::name_of(name.repository)), model, progress);
        write_encoder(folder, model, progress);
        os::remove(folder);
    });
}

std::string fetch_locked(const HubName& name, const ModelChecks& checks, const Progress& progress) {
    Repository repository(name.repository, progress);
    std::vector<std::string> paths;
    for (const RemoteFile& file : repository.files()) paths.push_back(file.path);
    if (const GgufChoice choice = choose_gguf(paths, name.quant); !choice.paths.empty())
        return fetch_gguf(repository, name, choice, paths, checks);
    const auto has = [&](std::string_view path) { return repository.find(path) != nullptr; };
    if (has("config.json") && (has("model.safetensors") || has("model.safetensors.index.json"))) {
        require(has("tokenizer.json"), name.repository, " has no tokenizer.json; use a GGUF file of this model");
        return fetch_checkpoint(repository, name, checks.whole, progress);
    }
    const std::string others = list_ggufs(paths);
    require(!others.empty(), name.repository, " has neither GGUF files nor safetensors with a config.json");
    fail(name.repository, name.quant.empty() ? " has no usual quantisation" : " has no file for " + name.quant,
         "; put a part of one of these names after a colon: ", others);
}

/// Quantises the model that was converted at its own precision, which spares a second download.
std::string quantize_stored(const HubName& name, const StoredModel& whole, const Progress& progress) {
    const std::string quant(mix_name(name.quant));
    return keep(StoredModel::at(name.repository, whole.folder + quant), {quant}, [&](StoredModel& model) {
        write_converted(builder_of(Gguf::open(whole.path())), model, progress);
        model.converter = whole.converter;
        if (os::exists(whole.folder + encoder_file))
            write_gguf(builder_of(Gguf::open(whole.folder + encoder_file)), "", model.folder + encoder_file, progress);
    });
}

/// Whether the list of a commit's files, which Hugging Face's tools may keep, has settings that they did not fetch.
bool lacks_settings(const std::string& list_path, const std::vector<std::string>& paths) {
    const Field list = read_json(list_path);
    if (list["format_version"].integer(0) != 1) return false;
    return std::ranges::any_of(list["files"].entries(), [&](const Field& file) {
        const bool is_spare = file.key() == "special_tokens_map.json" || file.key().contains("processor") ||
                              file.key().ends_with(".index.json");
        return is_settings_file(file.key()) && !is_spare && !std::ranges::contains(paths, file.key());
    });
}

/// What Hugging Face's own tools fetched, if it is the model that `name` asks for.
std::optional<std::string> from_shared_cache(const HubName& name, const Progress& progress) {
    const std::string root = shared_cache_folder(name.repository);
    if (!os::exists(root + "/refs/main")) return std::nullopt;
    const std::string line = os::read_text(root + "/refs/main", 256);
    const std::string commit = line.substr(0, line.find('\n'));
    const std::string snapshot = cat(root, "/snapshots/", commit);
    const std::vector<std::string> paths = files_under(snapshot);
    const GgufChoice choice = choose_gguf(paths, name.quant);
    if (!choice.paths.empty()) return cat(snapshot, '/', choice.paths.front());
    const auto has = [&](std::string_view path) { return std::ranges::contains(paths, path); };
    // Those tools fetch only the files that they use, and without one of these the ends or the pooling may be lost.
    if (!has("generation_config.json") && !has("modules.json")) return std::nullopt;
    if (!has("config.json") || !has("tokenizer.json") || !std::ranges::all_of(weight_files(snapshot), has))
        return std::nullopt;
    if (lacks_settings(cat(root, "/trees/", commit, ".json"), paths)) return std::nullopt;
    const std::string quant(name.quant.empty() ? "" : mix_name(name.quant));
    return keep(conversion_at(name.repository, snapshot + quant), {quant, quant.empty()}, [&](StoredModel& model) {
        write_converted(convert(snapshot, os::name_of(name.repository)), model, progress);
        write_encoder(snapshot, model, progress);
    });
}

}  // namespace

std::string fetch_latest(const HubName& name, const ModelChecks& checks, const Progress& progress) {
    const os::FileLock lock(store_lock_path(name.repository), "fetching " + name.repository);
    return fetch_locked(name, checks, progress);
}

std::string fetch(const HubName& name, const ModelCheck& header_check, const Progress& progress) {
    if (const auto stored = find_stored(name.repository, name.quant)) return stored->path();
    const os::FileLock lock(store_lock_path(name.repository), "fetching " + name.repository);
    if (const auto stored = find_stored(name.repository, name.quant)) return stored->path();
    if (const auto whole = find_stored(name.repository, ""); whole && whole->converter != 0) {
        return quantize_stored(name, *whole, progress);
    }
    try {
        return fetch_locked(name, {.header = header_check}, progress);
    } catch (const HubUnreachable& error) {
        if (const auto path = from_shared_cache(name, progress)) return *path;
        fail(name.repository, name.quant.empty() ? "" : ":", name.quant, " is not on this computer, and ",
             error.what());
    } catch (const HubRefusal&) {
        if (const auto path = from_shared_cache(name, progress)) return *path;
        throw;
    }
}

std::string convert_folder(const std::string& folder, const Progress& progress) {
    const std::string source = os::real_path(folder);
    std::string stamp;
    for (const std::string& name : files_under(source)) {
        const std::string path = cat(source, '/', name);
        if (!is_converted_from(name)) continue;
        // Nix and `tar --mtime` give every file one modification time, and a link may lead to another file.
        stamp += cat(name, ' ', os::real_path(path), ' ', os::file_size(path), ' ', os::change_time(path), '\n');
    }
    if (const StoredModel model = conversion_at(source, stamp); model.is_ready()) return model.path();
    const GgufBuilder builder = convert(folder, os::name_of(source));
    const os::FileLock lock(store_lock_path(source), "converting " + source);
    return keep(conversion_at(source, stamp), {.is_default = true}, [&](StoredModel& model) {
        write_converted(builder, model, progress);
        write_encoder(folder, model, progress);
    });
}

}  // namespace millrace::formats
