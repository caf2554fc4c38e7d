#include "engine/runner.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/host.h"
#include "base/log.h"
#include "check/schedules.h"
#include "engine/fitting.h"
#include "formats/open.h"
#include "text/tokenizer.h"

namespace millrace::engine {
namespace {

compiler::Options compiler_options(const Options& options, const Placement& placement) {
    return {.replay = options.replay,
            .profile = options.profile,
            .verify = options.verify,
            .poison = options.poison,
            .trace = options.trace,
            .dump_kernels = options.dump_kernels,
            .schedules = check::tuned_schedules,
            .deterministic = options.deterministic,
            .stream_through = placement.stream_through,
            .stream_rows = placement.stream_rows};
}

/// Token ids must mean the same to both, or no draft would be accepted. Padding at the end may differ.
void require_same_vocabulary(const Gguf& draft, const Gguf& target) {
    const Tokenizer drafts(draft.metadata());
    const Tokenizer targets(target.metadata());
    for (Token token = 0; token < std::min(drafts.size(), targets.size()); token++) {
        require<UsageError>(
            !drafts.is_ordinary(token) || !targets.is_ordinary(token) || drafts.bytes(token) == targets.bytes(token),
            "the draft model ", draft.path(), " has another vocabulary than ", target.path(), ": they differ at token ",
            token);
    }
}

bool may_draft(const Options& options) {
    return options.speculation.most_tokens > 0 && !options.all_logits && options.pooling.empty();
}

/// What `with` gives, or if that fails what `without` does, and then the reason is told after `loss`.
std::unique_ptr<Workspace> if_possible(const std::function<std::unique_ptr<Workspace>()>& with,
                                       const std::function<std::unique_ptr<Workspace>()>& without,
                                       const char* loss) try {
    return with();
} catch (const Error& error) {
    std::unique_ptr<Workspace> workspace = without();
    notice(loss, error.what());
    return workspace;
}

/// Larger steps would take memory from the model itself.
constexpr int most_draft_rows = 512;

/// It is loaded first, so that the model itself is fitted into what is left.
std::unique_ptr<Runner> load_draft(const Gguf& target, Options options) {
    const std::shared_ptr<const Gguf> file = std::exchange(options.speculation.model, nullptr);
    if (!file || models::is_assistant(*file) || !may_draft(options)) return nullptr;
    require_same_vocabulary(*file, target);
    options.speculation.ngram = true;
    options.speculation.mtp = false;
    options.kept_sequences = 0;
    options.cpu_expert_layers = 0;
    options.overrides.clear();
    options.adapters.clear();
    options.sees_images = false;
    options.batch_limit = std::min(options.batch_limit, most_draft_rows);
    options.trace.clear();
    auto draft = std::make_unique<Runner>(*file, options);
    require<UsageError>(draft->capacity().samples, "the draft model ", file->path(), " cannot generate text");
    return draft;
}

Options beside(Runner* draft, Options options) {
    if (draft != nullptr) options.pool = draft->devices().pool();
    return options;
}

/// By default a few times the cache on the devices, so that a small model does not hoard memory.
size_t cache_ram_for(const Workspace& workspace, const Options& options) {
    constexpr size_t least = size_t{256} << 20;
    constexpr size_t most = size_t{8} << 30;
    if (options.cache_ram >= 0) return static_cast<size_t>(options.cache_ram) << 20;
    if (options.kept_sequences == 0) return 0;
    size_t on_devices = 0;
    for (Device* device : workspace.layout().placement.devices()) on_devices += workspace.footprint(*device).cache;
    return std::min(std::clamp(8 * on_devices, least, most), os::memory_status().available / 4);
}

}  // namespace

Flight::~Flight() {
    try {
        wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost device writes nothing more
    }
}

bool Flight::finished() { return pending_on_ == nullptr || pending_on_->finished(*event_); }

void Flight::wait() {
    if (Device* device = std::exchange(pending_on_, nullptr)) device->wait(event_ ? *event_ : device->signal());
}

Runner::Runner(const Gguf& file, const Options& options)
    : model_(file, adapter_paths(options)),
      adapter_scales_(model_.adapters, options),
      draft_(load_draft(file, options)),
      devices_(beside(draft_.get(), options)),
      workspace_(fit_with_assistant(options)),
      executor_(compiler_options(options, workspace_->layout().placement)),
      most_programs_(std::max(options.plans, 1)) {
    // Unpadded steps come in so many shapes that rare ones would go on filling memory, and they compile no kernels.
    constexpr int most_exact_plans = 32;
    if (capacity().exact_rows) most_programs_ = std::min(most_programs_, most_exact_plans);
    const std::vector<Device*> used = workspace_->layout().placement.devices();
    queues_ahead_ = used.size() == 1 && !is_cpu(*used[0]);
    prepares_ahead_ = capacity().samples && std::ranges::any_of(used, [](const Device* device) {
                          return device->info().kind <= DeviceKind::Integrated;
                      });
    executor_.reserve(workspace_->arena());
    workspace_->load(options.progress);
    model_.file.require_unchanged();
    if (options.poison) workspace_->poison();
    cache_ram_ = cache_ram_for(*workspace_, options);

    if (!options.quiet || workspace_->layout().spilled)
        for (const std::string& line : describe(*workspace_)) notice(line);
    if (capacity().sequence_limit > model_.trained_context)
        notice("the model was trained for a context of ", model_.trained_context, " tokens, and may ramble past it");
}

void Runner::open_vision(const std::string& path, const Options& options) {
    auto vision = std::make_shared<const models::Vision>(Gguf::open(path), model_, options.image_tokens);
    Options own = options;
    Device* gpu = options.encoder_on_gpu && options.gpu_layers != 0 ? devices_.first_gpu() : nullptr;
    own.devices = {gpu != nullptr ? gpu->info().name : "cpu"};
    own.pool = devices_.pool();
    image_encoder_ = std::make_unique<ImageEncoder>(vision, std::move(own));
    vision_ = std::move(vision);
}

/// An assistant that the user did not name never keeps the model from loading.
std::unique_ptr<Workspace> Runner::fit_with_assistant(const Options& options) {
    const Speculation& speculation = options.speculation;
    if (!may_draft(options) || draft_) return fit_with_images(options);
    if (speculation.model) {
        model_.assistant = std::make_unique<models::Model>(*speculation.model, model_);
        return fit_with_images(options);
    }
    const bool may_have_one = speculation.mtp && takes_assistant(model_.file);
    const std::string path = may_have_one ? assistant_beside(model_.file.path()) : "";
    if (path.empty()) return fit_with_images(options);
    const auto with = [&] {
        model_.assistant = std::make_unique<models::Model>(Gguf::open(path), model_);
        return fit_with_images(options);
    };
    const auto without = [&] {
        model_.assistant.reset();
        return fit_with_images(options);
    };
    return if_possible(with, without, "the model runs without its assistant: ");
}

/// An encoder that the user did not name never keeps the text model from loading.
std::unique_ptr<Workspace> Runner::fit_with_images(const Options& options) {
    const bool generates = model_.pooling == models::Pooling::None && options.pooling.empty() && !options.all_logits;
    if (!generates || !options.sees_images) return fit(model_, devices_, options);
    const std::string path = options.mmproj.empty() ? mmproj_beside(model_.file.path()) : options.mmproj;
    if (path.empty()) return fit(model_, devices_, options);
    const auto with = [&] {
        open_vision(path, options);
        return fit(model_, devices_, options, vision_->traits);
    };
    const auto without = [&] {
        image_encoder_.reset();
        vision_.reset();
        return fit(model_, devices_, options);
    };
    return options.mmproj.empty() ? if_possible(with, without, "the model takes no images: ") : with();
}

Shape Runner::shape_for(const Batch& batch, Stage stage) const {
    Shape shape = shape_of(batch, capacity(), stage);
    shape.adapted = adapter_scales_.in(batch) || (capacity().deterministic && model_.adapters.rank() > 0);
    return shape;
}

void Runner::precompile(const Shape& shape) {
    if (anticipated_.insert(shape).second && !programs_.contains(shape)) executor_.precompile(workspace_->build(shape));
}

bool Runner::try_prepare(Shape shape) {
    shape.adapted = adapter_scales_.by_default() && shape.stage != Stage::Sampler;
    precompile(shape);
    if (executor_.is_precompiling()) return false;
    executor_.prepare(program_for(shape));
    return true;
}

void Runner::anticipate(const Batch& batch) {
    // About the tokens that a fast card generates while a shape is compiled.
    constexpr int lead = 256;
    if (!prepares_ahead_) return;
    const Shape now = shape_for(batch);
    const int depth = std::ranges::max(batch | std::views::transform(&BatchEntry::end));
    const bool is_adjusted =
        std::ranges::any_of(batch, [](const BatchEntry& run) { return run.adjusted || run.reads; });
    for (const int coming : {depth, depth + lead}) {
        std::vector<Shape> shapes = reply_shapes(capacity(), coming, is_adjusted);
        if (now.decoding) shapes.emplace_back(now).pages = shapes.front().pages;
        for (Shape& shape : shapes) {
            shape.adapted = now.adapted && shape.stage != Stage::Sampler;
            precompile(shape);
        }
    }
}

compiler::Program& Runner::program_for(const Shape& shape) {
    auto found = programs_.find(shape);
    if (found == programs_.end()) {
        make_room_for(shape);
        found = programs_.emplace(shape, KeptProgram{workspace_->build(shape)}).first;
    }
    found->second.last_use = ++steps_;
    return found->second.program;
}

void Runner::make_room_for(const Shape& shape) {
    const auto drop_oldest = [this](auto&& among) {
        const auto oldest = std::ranges::min_element(among, {}, [](auto& entry) { return entry.second.last_use; });
        programs_.erase(Shape(oldest->first));
    };
    auto one_offs = std::views::filter(programs_, [this](auto& entry) { return is_one_off(entry.first, capacity()); });
    if (is_one_off(shape, capacity()) && std::ranges::distance(one_offs) >= most_one_off_plans)
        drop_oldest(one_offs);
    else if (std::ssize(programs_) >= most_programs_)
        drop_oldest(programs_);
}

std::unique_ptr<Flight> Runner::submit(const Batch& batch, Stage stage) {
    std::unique_ptr<Flight> flight = begin(batch, stage);
    finish(*flight, batch);
    return flight;
}

std::unique_ptr<Flight> Runner::begin(const Batch& batch, Stage stage) {
    auto flight = std::make_unique<Flight>();
    const Shape& shape = flight->shape_ = shape_for(batch, stage);
    compiler::Program& program = program_for(shape);
    flight->first_outputs_ = write_parameters(batch, shape, capacity(), parameters_);
    workspace_->write_parameters(parameters_);
    if (shape.adapted && adapter_scales_.update(batch, shape.rows))
        workspace_->write_adapter_scales(adapter_scales_.table());
    if (shape.has_images) workspace_->write_image_rows(batch, shape);
    executor_.run(program);
    // The CPU reads weights where they lie in the file, which another program may overwrite.
    if (!queues_ahead_) model_.file.require_unchanged();
    if (std::ranges::any_of(batch, &BatchEntry::adjusted)) {
        flight->pending_on_ = workspace_->outputs().values->device;
        flight->event_ = flight->pending_on_->signal();
    }
    return flight;
}

void Runner::finish(Flight& flight, const Batch& batch) {
    if (flight.shape_.keeps_values && capacity().samples) {
        write_sampler_parameters(batch, flight.shape_, flight.first_outputs_, parameters_);
        workspace_->write_sampler_parameters(parameters_);
        executor_.run(program_for(sampler_for(flight.shape_)));
    }
    read_results(batch, flight);
}

void Runner::read_results(const Batch& batch, Flight& flight) {
    const Shape& shape = flight.shape_;
    flight.event_.reset();
    const Workspace::Outputs& outputs = workspace_->outputs();
    Device& device = *outputs.values->device;
    flight.pending_on_ = &device;
    if (capacity().samples) {
        flight.tokens_.resize(shape.outputs);
        device.read(compiler::rows_of(*outputs.tokens, 0, shape.outputs), flight.tokens_.data());
    }
    flight.values_.resize(batch.size());
    for (int run = 0; run < std::ssize(batch); run++) {
        if (!batch[run].reads || batch[run].wanted == 0) continue;
        const Range rows = compiler::rows_of(*outputs.values, flight.output(run), batch[run].wanted);
        flight.values_[run].resize(rows.size / sizeof(float));
        device.read(rows, flight.values_[run].data());
    }
    flight.event_ = device.signal();
}

}  // namespace millrace::engine
