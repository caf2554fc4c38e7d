#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "engine/adapter_scales.h"
#include "engine/devices.h"
#include "engine/image_encoder.h"
#include "engine/workspace.h"

namespace millrace::engine {

/// A step that was queued on the devices. It must not outlive its runner.
class Flight {
public:
    Flight() = default;
    Flight(const Flight&) = delete;
    Flight& operator=(const Flight&) = delete;
    /// Waits, since the device may still write to it.
    ~Flight();

    bool finished();
    void wait();

    /// For `earlier_token`, in the next step. Runs are numbered as in the batch.
    int output(int run) const { return first_outputs_[run]; }
    /// After `wait`. It is graph::no_token if the logits were not finite.
    Token token(int run) const { return tokens_[output(run)]; }
    std::span<const Token> tokens(int run, int wanted) const { return std::span(tokens_).subspan(output(run), wanted); }
    /// After `wait`, of a run that reads: a row for each wanted one.
    std::span<const float> values(int run) const { return values_[run]; }

private:
    friend class Runner;

    Shape shape_;
    Device* pending_on_ = nullptr;
    std::optional<Event> event_;
    std::vector<int> first_outputs_;
    std::vector<Token> tokens_;
    std::vector<std::vector<float>> values_;
};

/// Plans that a runner keeps of the shapes that are unlikely to come again.
constexpr int most_one_off_plans = 8;

/// A model loaded onto its devices, which runs batches. One thread uses it at a time.
class Runner {
public:
    Runner(const Gguf& file, const Options& options);

    const models::Model& model() const { return model_; }
    const Capacity& capacity() const { return workspace_->layout().capacity; }
    Devices& devices() { return devices_; }
    Workspace& workspace() { return *workspace_; }
    compiler::Executor& executor() { return executor_; }
    /// The draft model, or null.
    Runner* draft() { return draft_.get(); }
    /// Both are null for a model that takes no images.
    const models::Vision* vision() const { return vision_.get(); }
    ImageEncoder* image_encoder() { return image_encoder_.get(); }
    /// Bytes for prefixes that leave the device.
    size_t cache_ram() const { return cache_ram_; }
    bool streams_weights() const { return workspace_->layout().placement.stream_through != nullptr; }

    /// Whether `submit` returns while the device works, and takes `earlier_token`.
    bool queues_ahead() const { return queues_ahead_; }
    /// Whether it generates text on a real GPU, whose kernels are worth compiling before they are needed.
    bool prepares_ahead() const { return prepares_ahead_; }

    /// One write of the parameters, one submission, and a read of the results.
    std::unique_ptr<Flight> submit(const Batch& batch, Stage stage = Stage::Model);
    /// The same in two halves, between which an adjusted batch may change, and the flight is finished once its logits
    /// are. No other step may come between them.
    std::unique_ptr<Flight> begin(const Batch& batch, Stage stage = Stage::Model);
    void finish(Flight& flight, const Batch& batch);
    /// Whether a batch of this shape has run before, so that `submit` will be quick.
    bool is_prepared(const Batch& batch) const { return programs_.contains(shape_for(batch)); }
    /// Has its kernels compiled in the background, and is false until they are. Then it records it, and runs nothing.
    bool try_prepare(Shape shape);
    /// On a GPU, has the kernels compiled in the background that the replies of this batch will soon need.
    void anticipate(const Batch& batch);

private:
    std::unique_ptr<Workspace> fit_with_assistant(const Options& options);
    std::unique_ptr<Workspace> fit_with_images(const Options& options);
    void open_vision(const std::string& path, const Options& options);
    Shape shape_for(const Batch& batch, Stage stage = Stage::Model) const;
    compiler::Program& program_for(const Shape& shape);
    void precompile(const Shape& shape);
    void make_room_for(const Shape& shape);
    void read_results(const Batch& batch, Flight& flight);

    struct KeptProgram {
        compiler::Program program;
        uint64_t last_use = 0;
    };

    models::Model model_;
    AdapterScales adapter_scales_;
    std::unique_ptr<Runner> draft_;
    Devices devices_;
    std::shared_ptr<const models::Vision> vision_;
    std::unique_ptr<ImageEncoder> image_encoder_;
    std::unique_ptr<Workspace> workspace_;
    compiler::Executor executor_;
    int most_programs_;
    bool queues_ahead_ = false;
    bool prepares_ahead_ = false;
    size_t cache_ram_ = 0;
    std::map<Shape, KeptProgram> programs_;
    std::set<Shape> anticipated_;
    uint64_t steps_ = 0;
    std::vector<int32_t> parameters_;
};

}  // namespace millrace::engine
