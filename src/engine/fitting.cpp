#include "engine/fitting.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/numbers.h"
#include "drivers/mpi/mpi.h"
#include "engine/placement.h"
#include "engine/speculation/sizing.h"

namespace millrace::engine {
namespace {

using graph::page_size;
using models::Pooling;

constexpr int largest_default_context = 32768;
/// Layers go to the CPU before the default context falls below this.
constexpr int smallest_default_context = 4096;
constexpr int context_grain = 256;
/// With a table on the host, no step can be queued ahead. Tables larger than this go there before the context shrinks,
/// and always if they hold inputs for each layer, which take gigabytes.
constexpr double large_table_share = 0.2;

/// The rows of a step, where the options leave that open. A larger step lets a GPU's matmuls fill it better, and
/// spreads the uploads of streamed weights over more tokens.
constexpr int usual_rows = 512;
constexpr std::array larger_steps = {8192, 6144, 4096, 3072, 2048, 1024};
constexpr int most_rows_unstreamed = 2048;
/// Streamed steps get this many rows even at the cost of weights or context, if that takes a small share of the GPU.
constexpr int reserved_rows = 4096;
constexpr double reserved_share = 1.0 / 8;

size_t mebibytes(size_t bytes) { return divide_up(bytes, size_t{1} << 20); }

void check(const Options& options) {
    const auto within = [](const char* name, int value, int least, int most) {
        require<UsageError>(value >= least && value <= most, name, " is ", value, ", not between ", least, " and ",
                            most);
    };
    within("the context", options.context, 0, max_context);
    within("the number of sequences", options.sequences, 1, max_sequences);
    within("the number of kept sequences", options.kept_sequences, -1, max_sequences);
    within("the batch size", options.batch, 0, max_batch);
}

Pooling pooling_of(const models::Model& model, const Options& options) {
    if (options.all_logits) return Pooling::None;
    if (options.pooling == "mean") return Pooling::Mean;
    if (options.pooling == "cls") return Pooling::First;
    if (options.pooling == "last") return Pooling::Last;
    require<UsageError>(options.pooling != "rank" || model.classifier != nullptr, model.file.path(),
                        " is not a reranker");
    require<UsageError>(options.pooling.empty() || options.pooling == "rank", "the pooling '", options.pooling,
                        "' is not mean, cls, last or rank");
    require(model.causal || model.pooling != Pooling::None, model.file.path(),
            " is an encoder that names no pooling; choose one with --pooling");
    return model.pooling;
}

/// The first of `least` to `most` for which `holds` is true, or `most` + 1. It must be true for all after that too.
template <class Predicate>
int first_where(int least, int most, const Predicate& holds) {
    for (int end = most + 1; least < end;) {
        const int middle = least + (end - least) / 2;
        if (holds(middle))
            end = middle;
        else
            least = middle + 1;
    }
    return least;
}

Survey survey_of(const models::Model& model, Device& cpu, Pooling pooling, const Options& options) {
    const std::vector<Device*> on_cpu(model.layers, &cpu);
    const Capacity least{.context = 1,
                         .sequence_limit = 1,
                         .pages = 1,
                         .samples = false,
                         .pooling = pooling,
                         .key_type = options.key_type,
                         .value_type = options.value_type};
    return Workspace(model, {{on_cpu, on_cpu}, least}).survey();
}

/// What the search varies.
struct Trial {
    int context = 0;
    int rows = 0;
    int spill = 0;
    bool may_page = false;  ///< the CPU's weights, and its KV cache may take memory that is in use now
};

class Fitter {
public:
    Fitter(const models::Model& model, Devices& devices, const Options& options, const models::ImageTraits& images)
        : model_(model),
          images_(images),
          devices_(devices),
          host_(devices.pool()->find("cpu")),
          options_(options),
          pooling_(pooling_of(model, options)),
          survey_(survey_of(model, devices.cpu(), pooling_, options)),
          placer_(survey_, devices, options) {}

    std::unique_ptr<Workspace> fit() {
        const int most = options_.context > 0 ? options_.context : default_context();
        const int rows = options_.batch > 0 ? options_.batch : std::min(usual_rows, options_.batch_limit);
        Trial trial{.context = most, .rows = rows};
        const bool has_layer_tables = model_.file.find("per_layer_token_embd.weight") != nullptr;
        if (has_layer_tables && placer_.table_share() > large_table_share) trial.spill = placer_.table_steps();
        std::unique_ptr<Workspace> workspace = attempt(trial);
        if (!workspace && options_.whole) fail<OutOfMemory>(shortage_);
        const bool is_short = !workspace || (options_.context == 0 && !attempt_with_reserve(trial));
        if (is_short && !options_.whole) workspace = fit_in_less(trial);
        for (const int larger : rows_to_try(trial, streams(trial) ? max_batch : most_rows_unstreamed)) {
            Trial wider = trial;
            wider.rows = larger;
            wider.may_page = workspace->layout().paged && !options_.paged;
            if (auto roomier = attempt(wider)) return roomier;
        }
        return workspace;
    }

    int default_context() const {
        if (!model_.causal) return std::min(model_.trained_context, max_batch);
        const int64_t useful = int64_t{model_.trained_context} * options_.sequences;
        return static_cast<int>(std::min<int64_t>(useful, largest_default_context));
    }

private:
    bool streams(const Trial& trial) const {
        return placer_.place(trial.context, trial.spill).stream_through != nullptr;
    }

    /// Gives up context, and then moves weights to the CPU. Leaves in `trial` what it settled on.
    std::unique_ptr<Workspace> fit_in_less(Trial& trial) {
        const int most = trial.context;
        const int least = options_.context > 0 ? most : std::min(most, smallest_default_context);
        trial.context = least;
        trial.may_page = true;
        if (streams(trial) || placer_.table_share() > large_table_share) trial.spill = placer_.table_steps();
        if (attempt(trial)) {
            if (streams(trial)) reserve_rows(trial);
        } else {
            // What a buffer cannot hold, more devices or fewer layers do not mend: that is the user's to choose.
            if (past_binding_limit_ && options_.context > 0) fail<OutOfMemory>(shortage_);
            if (options_.devices.empty() && devices_.first_gpu() != nullptr) devices_.add_peers();
            spill(trial);
        }
        const auto with_context = [&](int grains) {
            return Trial{std::min(most, least + grains * context_grain), trial.rows, trial.spill, grains == 0};
        };
        const int too_many = first_where(1, divide_up(most - least, context_grain),
                                         [&](int grains) { return !attempt(with_context(grains)); });
        trial = with_context(too_many - 1);
        auto workspace = attempt(trial);
        if (!workspace) fail<OutOfMemory>(shortage_);
        return workspace;
    }

    void spill(Trial& trial) {
        const auto least_spill = [&](Trial tried) {
            return first_where(tried.spill, placer_.most_spill(), [&](int steps) {
                tried.spill = steps;
                return attempt(tried) != nullptr;
            });
        };
        trial.spill = least_spill(trial);
        if (trial.spill > placer_.most_spill()) fail<OutOfMemory>(shortage_);
        if (!streams(trial)) return;
        Trial wider = trial;
        wider.rows = affordable_rows(trial);
        if (wider.rows == trial.rows) return;
        wider.spill = least_spill(wider);
        if (wider.spill < placer_.most_spill()) trial = wider;
    }

    /// Those above the trial's, the largest first.
    std::vector<int> rows_to_try(const Trial& trial, int most) const {
        const Device* gpu = devices_.first_gpu();
        if (options_.batch > 0 || options_.all_logits || !model_.causal || gpu == nullptr) return {};
        const Placement placement = placer_.place(trial.context, trial.spill);
        const bool on_cpu = !placement.stream_through && std::ranges::contains(placement.layers, &devices_.cpu());
        if (on_cpu || gpu->info().kind == DeviceKind::Software) return {};
        std::vector<int> counts;
        for (const int step : larger_steps) {
            const int rows = std::min({step, most, options_.batch_limit, trial.context});
            if (rows > trial.rows && !std::ranges::contains(counts, rows)) counts.push_back(rows);
        }
        return counts;
    }

    /// The most rows, up to `reserved_rows`, that cost the streaming GPU no more than its reserved share.
    int affordable_rows(const Trial& trial) {
        const Placement placement = placer_.place(trial.context, trial.spill);
        Device& gpu = *placement.stream_through;
        const auto bytes_at = [&](int rows) {
            const auto workspace = declare(placement, trial.context, rows, false);
            return workspace ? static_cast<double>(workspace->footprint(gpu).total()) : HUGE_VAL;
        };
        const std::vector<int> counts = rows_to_try(trial, reserved_rows);
        if (counts.empty()) return trial.rows;
        const double most = bytes_at(trial.rows) + reserved_share * static_cast<double>(devices_.budget(gpu));
        const auto found = std::ranges::find_if(counts, [&](int rows) { return bytes_at(rows) <= most; });
        return found == counts.end() ? trial.rows : *found;
    }

    /// As many of the affordable rows as fit with nothing more spilled.
    void reserve_rows(Trial& trial) {
        for (const int rows : rows_to_try(trial, affordable_rows(trial))) {
            if (!attempt({trial.context, rows, trial.spill, trial.may_page})) continue;
            trial.rows = rows;
            return;
        }
    }

    /// Whether the trial fits with the rows that streaming would reserve.
    bool attempt_with_reserve(const Trial& trial) {
        return !streams(trial) || attempt({trial.context, affordable_rows(trial), trial.spill});
    }

    /// Null, with the reason in `shortage_`, if it does not fit.
    std::unique_ptr<Workspace> attempt(const Trial& trial) {
        const Placement placement = placer_.place(trial.context, trial.spill);
        std::unique_ptr<Workspace> workspace =
            declare(placement, trial.context, trial.rows, trial.spill > placer_.table_steps());
        past_binding_limit_ = !workspace;
        if (!workspace) return nullptr;
        const auto holds = [&](std::string_view memory, size_t needed, size_t room) {
            if (needed > room) {
                shortage_ = cat("a context of ", trial.context, " needs ", mebibytes(needed), " MiB of ", memory,
                                ", which has ", room >> 20, " MiB; lower -c or -np");
            }
            return needed <= room;
        };
        size_t on_cpu = 0;
        size_t borrowed = 0;
        for (Device* device : placement.devices()) {
            const Footprint footprint = workspace->footprint(*device);
            size_t needed = footprint.total();
            size_t room = devices_.budget(*device);
            if (is_cpu(*device) && (options_.paged || (trial.may_page && needed > room))) {
                workspace->page_weights();
                needed -= footprint.weights;
                if (trial.may_page) room = host_.total_memory;
            }
            if (!holds(footprint.device, needed, room)) return nullptr;
            if (is_cpu(*device)) {
                on_cpu = needed;
            } else {
                borrowed += borrowed_from_host(device->info(), needed);
            }
        }
        if (borrowed > 0 && !holds("the host's memory", borrowed + on_cpu, devices_.budget(devices_.cpu())))
            return nullptr;
        return workspace;
    }

    /// A GPU that is not a card uses the host's memory, and its driver may not count what others hold of that. A part
    /// may be set aside for it at boot: where the driver does not tell, what exceeds the host's whole memory must be.
    size_t borrowed_from_host(const DeviceInfo& gpu, size_t bytes) const {
        if (gpu.kind == DeviceKind::Discrete || mpi::is_remote(gpu)) return 0;
        const size_t beyond_host = gpu.total_memory - std::min(gpu.total_memory, host_.total_memory);
        return bytes - std::min(bytes, std::max(gpu.carved_out_memory, beyond_host));
    }

    /// Takes fewer rows a step until the temporaries are within the binding limit.
    std::unique_ptr<Workspace> declare(const Placement& placement, int context, int rows, bool spilled) {
        for (;; rows = row_bucket_within(rows / 2)) {
            const Capacity capacity = capacity_for(placement, context, rows);
            try {
                return std::make_unique<Workspace>(model_, ModelLayout{placement, capacity, spilled});
            } catch (const OutOfMemory& error) {
                shortage_ = error.what();
                if (rows == 1 || capacity.rows > rows) return nullptr;
            }
        }
    }

    Capacity capacity_for(const Placement& placement, int context, int rows) const {
        const std::vector<Device*> devices = placement.devices();
        const bool embeds = pooling_ != Pooling::None;
        Capacity capacity{.context = context,
                          .window = survey_.window,
                          .recurrent = survey_.state_bytes > 0,
                          .causal = model_.causal,
                          .exact_rows = devices.size() == 1 && is_cpu(*devices[0]),
                          .samples = !embeds && !options_.all_logits,
                          .pooling = pooling_,
                          .key_type = options_.key_type,
                          .value_type = options_.value_type,
                          .deterministic = options_.deterministic};
        // Only one who asks for a long context for a single sequence goes past what the model was trained for.
        const bool may_extend = options_.sequences == 1 && model_.causal;
        const int extension = may_extend ? options_.longest_extension : 0;
        capacity.sequence_limit = std::min(context, std::max(model_.trained_context, extension));
        if (!model_.causal) capacity.sequence_limit = std::min(capacity.sequence_limit, max_batch);

        const size_t output_bytes = sizeof(float) * (embeds ? model_.width : model_.vocabulary);
        const size_t bindable = placement.output().info().capabilities.max_binding / output_bytes;
        const int most_outputs = row_bucket_within(static_cast<int64_t>(std::min<size_t>(bindable, max_batch)));
        capacity.sequences = std::min(options_.sequences, most_outputs);
        capacity.rows =
            std::max({rows, capacity.sequences + images_.whole_rows, model_.causal ? 1 : capacity.sequence_limit});
        capacity.outputs = std::min(capacity.rows, most_outputs);
        capacity.images = images_;
        if (capacity.samples) size_for_sampling(capacity, model_, survey_.state_bytes, options_.speculation);
        add_pages(capacity);
        return capacity;
    }

    void add_pages(Capacity& capacity) const {
        const auto slots_with = [&](int kept_by_default) {
            if (!capacity.samples) return capacity.sequences;
            return capacity.sequences + (options_.kept_sequences < 0 ? kept_by_default : options_.kept_sequences);
        };
        // Each running sequence can keep a checkpoint, and there is room for one's second and for a finished one.
        const int stateful_slots = slots_with(capacity.sequences + 2);
        const int context_pages = divide_up(capacity.context, page_size);
        // A step's rows and the window before them, wherever they start in a page.
        const int ring_pages = divide_up(capacity.window + capacity.rows, page_size) + 1;
        if (capacity.window > 0 && model_.causal && int64_t{ring_pages} * stateful_slots < context_pages)
            capacity.ring_pages = ring_pages;
        capacity.slots = capacity.stateful() ? stateful_slots : capacity.sequences;
        capacity.pages = context_pages + capacity.sequences;
    }

    const models::Model& model_;
    models::ImageTraits images_;
    Devices& devices_;
    DeviceInfo host_;
    const Options& options_;
    Pooling pooling_;
    Survey survey_;
    Placer placer_;
    std::string shortage_;
    bool past_binding_limit_ = false;
};

std::string describe_parts(const Placement& placement, Device* device) {
    const auto layers = std::ranges::count(placement.layers, device);
    int experts = 0;
    for (size_t layer = 0; layer < placement.layers.size(); layer++)
        experts += placement.experts[layer] == device && placement.layers[layer] != device ? 1 : 0;
    std::string parts = cat(layers, " of ", placement.layers.size(), " layers");
    if (experts > 0) parts += cat(" and the experts of ", experts);
    const auto apart = std::ranges::count_if(
        placement.weights, [&](const auto& entry) { return entry.second == device && !entry.first.contains("_exps"); });
    if (apart > 0) parts += cat(", ", apart, apart == 1 ? " more matrix" : " more matrices");
    if (placement.stream_through == device) parts += ", and long prompts through the CPU's weights";
    return parts;
}

}  // namespace

std::unique_ptr<Workspace> fit(const models::Model& model, Devices& devices, const Options& options,
                               const models::ImageTraits& images) {
    check(options);
    Fitter fitter(model, devices, options, images);
    std::unique_ptr<Workspace> workspace = fitter.fit();
    const int context = workspace->layout().capacity.context;
    const bool is_cut = options.context == 0 && context < fitter.default_context();
    if (is_cut && !options.quiet && !is_quantized(options.key_type) && !is_quantized(options.value_type)) {
        Options smaller = options;
        smaller.key_type = smaller.value_type = Type::Q8_0;
        const int longer = Fitter(model, devices, smaller, images).fit()->layout().capacity.context;
        if (longer > context)
            notice("memory limits the context to ", context, " tokens; -ctk q8_0 -ctv q8_0 would give ", longer);
    }
    return workspace;
}

std::vector<std::string> describe(const Workspace& workspace) {
    const ModelLayout& layout = workspace.layout();
    std::vector<std::string> lines;
    if (layout.spilled) lines.emplace_back("the model does not fit in GPU memory, so a part of it runs on the CPU");
    if (layout.capacity.assisted) lines.emplace_back("the model drafts with its assistant");
    if (layout.paged) lines.emplace_back("the CPU's weights are paged from the disk");
    for (Device* device : layout.placement.devices()) {
        const Footprint footprint = workspace.footprint(*device);
        lines.push_back(cat(footprint.device, " (", device->info().description,
                            "): ", describe_parts(layout.placement, device), "; ", mebibytes(footprint.weights),
                            " MiB of weights, ", mebibytes(footprint.cache), " of cache, ",
                            mebibytes(footprint.scratch), " of scratch"));
    }
    const Capacity& capacity = layout.capacity;
    lines.push_back(cat("context: ", capacity.sequence_limit, " tokens"));
    if (capacity.sequences > 1 && capacity.samples)
        lines.back() +=
            cat(", in a cache of ", capacity.context, " that up to ", capacity.sequences, " sequences share");
    return lines;
}

Estimate estimate_memory(const Gguf& file, const Options& options) {
    const models::Model model(file);
    Devices devices(options);
    const std::unique_ptr<Workspace> workspace = fit(model, devices, options);
    Estimate estimate{.context = workspace->layout().capacity.context};
    for (Device* device : workspace->layout().placement.devices())
        estimate.devices.push_back(workspace->footprint(*device));
    return estimate;
}

}  // namespace millrace::engine
