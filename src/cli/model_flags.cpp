#include "cli/model_flags.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <limits>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "base/terminal.h"
#include "cli/adapter_flags.h"
#include "cli/input.h"
#include "cli/progress_bar.h"
#include "drivers/drivers.h"
#include "engine/header.h"
#include "engine/runner.h"
#include "formats/hub/choice.h"
#include "formats/hub/repository.h"
#include "formats/names.h"
#include "formats/open.h"
#include "quant/kv_cache.h"

namespace millrace::cli {
namespace {

int parse_gpu_layers(const std::string& text) {
    if (text == "auto" || text == "all") return -1;
    int layers = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), layers);
    require<UsageError>(error == std::errc() && end == text.data() + text.size() && layers >= -1, "-ngl is '", text,
                        "', but must be a number of layers, auto or all");
    return layers;
}

/// Any proportions, with commas or slashes between them, in thousandths.
std::vector<int> parse_shares(std::string list) {
    constexpr double largest = 1e6;
    std::ranges::replace(list, '/', ',');
    std::vector<int> shares;
    for (const std::string_view text : formats::split(list, ',')) {
        const std::optional<double> share = parse_number(text);
        require<UsageError>(share && *share >= 0 && *share <= largest, "--tensor-split has '", text,
                            "', but a share must be a number from 0 to a million");
        shares.push_back(static_cast<int>(std::ceil(*share * 1000)));
    }
    return shares;
}

/// A number of bytes with K, M, G or T after it, which are powers of 1024, as in 12G, 7.5GiB or 800MB.
size_t parse_gpu_memory(const std::string& text) {
    constexpr std::string_view units = "kmgt";
    const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
    const std::optional<double> number = parse_number(std::string_view(text).substr(0, digits));
    const std::string unit = formats::lower_case(text.substr(digits));
    const size_t power = unit.empty() ? units.npos : units.find(unit.front());
    const bool is_unit = power != units.npos && (unit.size() == 1 || unit.substr(1) == "b" || unit.substr(1) == "ib");
    const double bytes = number && is_unit ? std::ldexp(*number, 10 * static_cast<int>(power + 1)) : 0;
    require<UsageError>(bytes >= 1 && bytes < 0x1p60, "--gpu-memory is '", text,
                        "', but must be a size with its unit, such as 12G or 7500M");
    return static_cast<size_t>(bytes);
}

/// PATTERN=DEVICE, or several with commas between them. A pattern may hold commas too.
std::vector<engine::TensorOverride> parse_overrides(std::string_view list) {
    std::vector<engine::TensorOverride> overrides;
    do {
        const size_t equals = list.find('=');
        const size_t end = std::min(list.find(',', equals), list.size());
        require<UsageError>(equals != list.npos && equals > 0 && end > equals + 1, "-ot has '", list,
                            "', but takes PATTERN=DEVICE, such as exps=CPU");
        overrides.push_back({std::string(list.substr(0, equals)),
                             formats::lower_case(std::string(list.substr(equals + 1, end - equals - 1)))});
        list.remove_prefix(std::min(end + 1, list.size()));
    } while (!list.empty());
    return overrides;
}

}  // namespace

ModelFlags::ModelFlags(Flags& flags, engine::Options& options, bool needs_model) : options_(options) {
    flags.know_llama_flags();
    flags.after_parse([this] { complete(); });
    flags.group("Model and devices");
    flags.add_model(model_, needs_model);
    flags.add("-dev,--device", options.devices,
              "The devices that share the layers, as `devices` names them; by default the best real GPU, else the CPU");
    flags.add_action(
        "-ts,--tensor-split", [&options](const std::string& list) { options.shares = parse_shares(list); },
        "Each device's share of the layers, such as 3,1; by default by free memory");
    flags.add_choice("-sm,--split-mode", split_mode_, {"none", "layer", "row", "tensor"},
                     "With none only the GPU of -mg is used, and otherwise GPUs share the layers");
    flags.add("-mg,--main-gpu", main_gpu_, "With -sm none, the GPU: 0 is the best", {0});
    flags.add("-ngl,--n-gpu-layers,--gpu-layers", gpu_layers_, "The most layers on GPUs");
    flags.add("-cmoe,--cpu-moe", cpu_experts_, "Keep all experts on the CPU");
    flags.add("-ncmoe,--n-cpu-moe", options.cpu_expert_layers, "Keep the experts of the first N layers on the CPU",
              {0});
    flags.add_repeated("-ot,--override-tensor", overrides_,
                       "PATTERN=DEVICE: place the matrices whose names match this regular expression");
    flags.add_action(
        "--gpu-memory", [&options](const std::string& size) { options.gpu_memory = parse_gpu_memory(size); },
        "Use at most this much of each GPU, such as 12G");
    flags.add("--mmap", options.paged, "Page the CPU's weights from a file that processes share, even if they fit");
    flags.add("-t,--threads", options.threads, "The CPU's threads; 0 for one a core", {-1, 1024});
    flags.add("-b,--batch-size", batch_, "Feed this many tokens at a time, in steps of at most -ub", {1});
    flags.add("-ub,--ubatch-size", options.batch, "The most tokens in one step; 0 for what suits the devices", {0});
    flags.add_choice("-ctk,--cache-type-k", key_type_, {"f16", "q8_0", "q4_0"}, "The type of the KV cache's keys");
    flags.add_choice("-ctv,--cache-type-v", value_type_, {"f16", "q8_0", "q4_0"}, "The type of its values");
    flags.add("--deterministic", options.deterministic,
              "On a GPU, give the same bits whatever the batch, the prefix cache and speculation");
    add_adapter_flags(flags, options);
    add_hub_flags(flags);

    flags.group("Diagnosis");
    flags.add("--disable", options.disable, "Do without any of: matrix, dot, subgroup, f16, chain, limits, all");
    flags.add("--no-replay", no_replay_, "Record every step afresh");
    flags.add("--profile", options.profile, "Time each kernel against its floor");
    flags.add_path("--trace", options.trace, "Write a Perfetto trace to this file");
    flags.add("--verify", options.verify, "Compare each step with the reference, and name the first that differs");
    flags.add_path("--dump-kernels", options.dump_kernels, "Write the kernels' source to this folder");
    flags.add("-q,--quiet", options.quiet, "Do not report the devices, the context and the speed");
}

void ModelFlags::add_hub_flags(Flags& flags) {
    flags.group("The hub");
    flags.add("-hff,--hf-file", hub_file_, "The repository's GGUF file, in place of a QUANT");
    flags.add_action(
        "-hft,--hf-token", [](const std::string& token) { os::set_environment("HF_TOKEN", token); },
        "The hub's token; $HF_TOKEN keeps it out of the list of processes");
    flags.add("--offline", offline_, "Use only what is on this computer");
}

/// In llama.cpp, -ts and -mg count all the GPUs unless --device names some.
void ModelFlags::choose_devices() {
    std::vector<std::string>& devices = options_.devices;
    for (std::string& name : devices) name = formats::lower_case(name);
    if (devices == std::vector<std::string>{"none"}) devices = {"cpu"};
    if (split_mode_ == "row" || split_mode_ == "tensor")
        notice("--split-mode ", split_mode_, " has no effect: Millrace shares a model among GPUs by layer");
    const bool is_single = split_mode_ == "none";
    if (devices.empty() && (is_single || !options_.shares.empty())) {
        for (const DeviceInfo& device : all_backends().preferred()) {
            if (device.kind != DeviceKind::Cpu || devices.empty()) devices.push_back(device.name);
        }
        require<UsageError>(is_single || options_.shares.size() <= devices.size(), "--tensor-split has ",
                            options_.shares.size(),
                            " numbers, but this computer has fewer GPUs; see `millrace devices`");
        if (!is_single) devices.resize(options_.shares.size());
    }
    if (!is_single) return;
    require<UsageError>(main_gpu_ < std::ssize(devices), "--main-gpu is ", main_gpu_, ", but the last is ",
                        devices.size() - 1);
    devices = {devices[main_gpu_]};
    options_.shares.clear();
}

void ModelFlags::complete() {
    if (offline_) os::set_environment("HF_HUB_OFFLINE", "1");
    if (!hub_file_.empty()) {
        const auto name = formats::HubName::parse(model_);
        require<UsageError>(name.has_value(), "--hf-file needs a repository, as in -hf owner/name");
        model_ = cat(name->repository, ':', formats::model_stem(os::name_of(hub_file_)));
    }
    options_.gpu_layers = parse_gpu_layers(gpu_layers_);
    if (cpu_experts_) options_.cpu_expert_layers = std::numeric_limits<int>::max();
    for (const std::string& list : overrides_) options_.overrides.append_range(parse_overrides(list));
    options_.batch_limit = std::min(batch_, engine::max_batch);
    options_.batch = std::min(options_.batch, options_.batch_limit);
    options_.threads = std::max(options_.threads, 0);
    choose_devices();
    options_.key_type = quant::cache_type_named(key_type_);
    options_.value_type = quant::cache_type_named(value_type_);
    options_.replay = !no_replay_;
    options_.progress = progress_bar();
    // A wrong word should not wait for a download.
    parse_disabled(options_.disable);
}

Gguf ModelFlags::open() const { return open_model(model_, options_.progress, engine::require_supported); }

void ModelFlags::report(engine::Runner& runner) const {
    if (options_.profile) std::fputs(runner.executor().profile().c_str(), stderr);
    runner.executor().write_trace();
}

void add_context(Flags& flags, engine::Options& options) {
    flags.add("-c,--ctx-size", options.context, "Tokens in the cache; 0 for the most that fit, up to 32,768",
              {0, engine::max_context});
}

void add_cache_ram(Flags& flags, engine::Options& options) {
    flags.group("Prefix cache");
    flags.add("-cram,--cache-ram", options.cache_ram,
              "MiB of RAM for prefixes that left the device; 0 for none, -1 for an amount that suits the model", {-1});
}

void add_image_encoder(Flags& flags, engine::Options& options) {
    const auto is_off = std::make_shared<std::array<bool, 2>>();
    flags.group("Images");
    flags.add_path("-mm,--mmproj", options.mmproj,
                   "The image encoder's GGUF file; by default the one beside the model");
    flags.add("--no-mmproj", (*is_off)[0], "Take no images");
    flags.add("--no-mmproj-offload", (*is_off)[1], "Run the image encoder on the CPU");
    flags.add("--image-max-tokens", options.image_tokens, "The most tokens for an image, where its size varies",
              {1, 4096});
    flags.after_parse([&options, is_off] {
        options.sees_images = !(*is_off)[0];
        options.encoder_on_gpu = !(*is_off)[1];
    });
}

void add_pooling(Flags& flags, engine::Options& options) {
    flags.add_choice("--pooling", options.pooling, {"mean", "cls", "last", "rank"},
                     "Embed with this pooling, not the model's own");
}

}  // namespace millrace::cli
