#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/progress.h"
#include "quant/type.h"

namespace millrace {
class Gguf;
class Registry;
}  // namespace millrace

namespace millrace::engine {

constexpr int max_context = 1 << 24;
constexpr int max_sequences = 512;
constexpr int max_batch = 8192;
constexpr int max_draft = 31;

/// Which drafters guess the next tokens, for the model to verify several in one step.
struct Speculation {
    bool ngram = true;  ///< looks the last tokens up in the prompt and the reply
    bool mtp = true;    ///< the model's own multi-token prediction head, if it has one
    /// A small model with the same vocabulary, which takes the head's place, or Gemma 4's assistant, which is its head.
    std::shared_ptr<const Gguf> model;
    int most_tokens = 15;       ///< in one draft; 0 turns all speculation off
    bool fixed_length = false;  ///< every draft has `most_tokens`, whether or not that pays
};

/// A LoRA adapter: a GGUF file or a PEFT folder.
struct Adapter {
    std::string path;
    float scale = 1;  ///< for a request that names none
};

class DevicePool;

/// Places the weights whose names match a regular expression.
struct TensorOverride {
    std::string pattern;
    std::string device;
};

/// How to load a model.
struct Options {
    /// The layers are split over these, in order. None: the best real GPU, else the CPU.
    std::vector<std::string> devices;
    std::vector<int> shares;    ///< of the layers, for each of `devices`. None: by free memory.
    int gpu_layers = -1;        ///< the most layers on GPUs; -1: all that fit
    int cpu_expert_layers = 0;  ///< the experts of this many first layers stay on the CPU
    std::string disable;        ///< capabilities to do without: "matrix,dot"
    int threads = 0;            ///< of the CPU; 0: one for each core
    std::vector<TensorOverride> overrides;
    size_t gpu_memory = 0;  ///< the most bytes of each GPU; 0: all that is free
    bool paged = false;     ///< the CPU's weights are paged from a file even if they fit in memory
    bool whole = false;     ///< it is OutOfMemory if the model would have to be spilled, paged or given less context
    /// Devices that other models use too. Its own threads, `disable`, `gpu_memory` and back ends count.
    std::shared_ptr<DevicePool> pool;

    int context = 0;  ///< KV slots in the cache, which all sequences share; 0: the most that fit, up to 32,768
    /// A lone sequence may pass what the model was trained for, as far as this and `context` go.
    int longest_extension = max_context;
    Type key_type = Type::F16;  ///< of the KV cache: F16, Q8_0 or Q4_0
    Type value_type = Type::F16;
    /// A sequence's logits have the same bits whatever else is in its steps. On the CPU alone they always do.
    bool deterministic = false;
    int sequences = 1;  ///< that run at once
    /// Checkpoints of a hybrid or sliding-window model that stay on the device. -1: two more than `sequences`.
    int kept_sequences = -1;
    int batch = 0;  ///< the most rows in a step; 0: what suits the devices and their memory, up to `batch_limit`
    int batch_limit = max_batch;
    int queue = 256;          ///< requests that may wait for their turn
    bool all_logits = false;  ///< makes room to read the logits of every row
    std::string pooling;      ///< "mean", "cls" or "last", in place of the model's own; it makes any model an embedder
    /// An mmproj file with the image encoder. Empty: the one beside the model, if there is one that can run.
    std::string mmproj;
    bool sees_images = false;    ///< whether an encoder is looked for at all
    bool encoder_on_gpu = true;  ///< where there is room
    int image_tokens = 0;        ///< the most for an image of varying size; 0: the model's own limit
    int cache_ram = -1;  ///< MiB for prefixes that left the device; -1: an amount that suits the model and the host
    Speculation speculation;
    std::vector<Adapter> adapters;

    bool replay = true;
    int plans = 128;  ///< compiled steps that are kept
    bool profile = false;
    bool verify = false;
    bool poison = false;  ///< fills the caches with NaN at load, and scratch memory before each step
    std::string trace;
    std::string dump_kernels;

    bool quiet = false;  ///< no notice of the devices and the context, unless a part did not fit
    Progress progress;
    /// In place of the machine's, with "cpu" among them. Their fast paths are trusted without a check.
    std::function<Registry()> backends;
};

}  // namespace millrace::engine
