#include "models/model.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/parse.h"
#include "models/architectures.h"

namespace millrace::models {
namespace {

constexpr Architecture image_encoder{"clip", nullptr, nullptr};
constexpr Architecture gemma4_assistant{"gemma4-assistant", nullptr, nullptr};
constexpr int rank_pooling = 4;
constexpr int max_layers = 1024;
constexpr int max_trained_context = 1 << 30;

int layers_of(const Keys& keys) {
    const int blocks = keys.within("block_count", 1, max_layers);
    return blocks - (keys.has("nextn_predict_layers") ? keys.within("nextn_predict_layers", 0, blocks - 1) : 0);
}

int vocabulary_of(const Gguf& file) {
    const int64_t rows = file.tensor("token_embd.weight").extents[1];
    require(rows <= max_extent, "token_embd.weight has ", rows, " rows, past the limit of ", max_extent);
    return static_cast<int>(rows);
}

/// llama.cpp's converter leaves pooling_type out of some rerankers' files.
std::shared_ptr<const Classifier> classifier_of(const Gguf& file, const Keys& keys, int width, bool causal) {
    const int pooling = keys.has("pooling_type") ? keys.within("pooling_type", 0, rank_pooling) : 0;
    const bool ranks = pooling == rank_pooling || (pooling == 0 && file.find("cls.output.weight") != nullptr);
    return ranks ? std::make_shared<const Classifier>(file, keys, width, causal) : nullptr;
}

Pooling pooling_of(const Model& model) {
    constexpr std::string_view key = "classifier.pooling_type";
    if (!model.classifier) return static_cast<Pooling>(model.keys.count("pooling_type", 0));
    if (model.keys.has(key)) return static_cast<Pooling>(model.keys.within(key, 1, static_cast<int>(Pooling::Last)));
    // ModernBERT's rerankers pool in either of two ways, and llama.cpp's converter does not record which.
    if (model.architecture.name == "modern-bert") return Pooling::None;
    return model.causal ? Pooling::Last : Pooling::First;
}

/// Whether a tensor is of an encoder for images or sound, or of the blocks past `layers`, which predict further tokens.
bool is_another_part(std::string_view name, int layers, int blocks) {
    constexpr std::array parts{"v.", "a.", "mm.", "mtp.", "model.vision_tower.", "model.audio_tower."};
    if (std::ranges::any_of(parts, [&](const char* part) { return name.starts_with(part); })) return true;
    constexpr std::string_view block = "blk.";
    int index = -1;
    if (name.starts_with(block)) parse_number(name.substr(block.size()), index);
    return index >= layers && index < blocks;
}

}  // namespace

bool is_assistant(const Gguf& file) { return file.architecture() == gemma4_assistant.name; }

const Architecture& architecture_of(const Gguf& file) {
    require(!is_assistant(file), file.path(),
            " only drafts for a Gemma 4 model; run that model, and name this with -md");
    std::string supported;
    for (const Architecture& architecture : architectures()) {
        if (architecture.name == file.architecture()) return architecture;
        supported += cat(supported.empty() ? "" : ", ", architecture.name);
    }
    fail(file.path(), " has the architecture '", printable(file.architecture()),
         "', which is not supported; these are: ", supported);
}

Model::Model(Gguf opened, std::span<const std::string> adapter_paths)
    : file(std::move(opened)),
      architecture(architecture_of(file)),
      keys(file),
      layers(layers_of(keys)),
      width(keys.count("embedding_length")),
      vocabulary(vocabulary_of(file)),
      trained_context(keys.within("context_length", 1, max_trained_context)),
      causal(keys.flag("attention.causal", architecture.head != nullptr)),
      classifier(classifier_of(file, keys, width, causal)),
      pooling(pooling_of(*this)),
      adapters(file, adapter_paths) {
    const int blocks = keys.count("block_count");
    for (const std::string_view name : file.tensor_names())
        if (!is_another_part(name, layers, blocks)) unread_.emplace(name);
}

Model::Model(Gguf opened, OfImages)
    : file(std::move(opened)),
      architecture(image_encoder),
      keys(file, "vision."),
      layers(layers_of(keys)),
      width(keys.count("embedding_length")),
      vocabulary(0),
      trained_context(0),
      causal(false),
      pooling(Pooling::None),
      adapters(file, {}) {
    for (const std::string_view name : file.tensor_names())
        if (!name.starts_with("a.") && !name.starts_with("mm.a.")) unread_.emplace(name);
}

Model::Model(Gguf opened, const Model& target)
    : file(std::move(opened)),
      architecture(gemma4_assistant),
      keys(file),
      layers(keys.within("block_count", 1, max_layers)),
      width(keys.count("embedding_length")),
      vocabulary(vocabulary_of(file)),
      trained_context(target.trained_context),
      causal(true),
      pooling(Pooling::None),
      adapters(file, {}) {
    require<UsageError>(is_assistant(file) && target.architecture.name == "gemma4" && vocabulary == target.vocabulary &&
                            keys.count("embedding_length_out") == target.width,
                        file.path(), " is not an assistant of ", target.file.path());
    // Those tensors only shorten the list of tokens to score, and here all are scored.
    for (const std::string_view name : file.tensor_names())
        if (!name.starts_with("masked_embd")) unread_.emplace(name);
    for (const char* key : {"nextn_predict_layers", "attention.shared_kv_layers", "final_logit_softcapping"})
        keys.accept(key);
}

const GgufTensor& Model::tensor(std::string_view name, std::initializer_list<int64_t> extents) const {
    skip(name);
    return file.tensor(name, extents);
}

void Model::skip(std::string_view name) const {
    if (const auto found = unread_.find(name); found != unread_.end()) unread_.erase(found);
}

void Model::refuse_ignored() const {
    keys.refuse_ignored();
    adapters.refuse_ignored();
    if (unread_.empty()) return;
    fail(file.path(), " has the tensor ", printable(*unread_.begin()), ", which the architecture ", architecture.name,
         " does not read, and without which its results could be wrong");
}

Tensor Model::hidden(StepBuilder& step) const {
    const Tensor hidden = architecture.body(Network(*this, step));
    // These concern only the logits, or a classifier's scores.
    for (const char* head : {"output", "cls", "cls.norm", "cls.output"})
        for (const char* ending : {".weight", ".bias"}) skip(cat(head, ending));
    keys.accept("logit_scale");
    keys.accept("final_logit_softcapping");
    refuse_ignored();
    return hidden;
}

Tensor Model::logits(StepBuilder& step) const {
    const Tensor logits = head(step, architecture.body(Network(*this, step)));
    refuse_ignored();
    return logits;
}

Tensor Model::head(StepBuilder& step, const Tensor& hidden) const {
    require(architecture.head != nullptr && causal, file.path(), " is an encoder, which gives no logits");
    return architecture.head(Network(*this, step), hidden);
}

bool Model::has_mtp() const {
    const bool has_block = file.find(cat("blk.", layers, ".nextn.eh_proj.weight")) != nullptr;
    return assistant || (has_block && architecture.mtp_is_in_file);
}

Prediction Model::predict_further(StepBuilder& step, const Tensor& hidden, MtpWork work) const {
    return architecture.mtp(Network(*this, step), hidden, work);
}

const GgufTensor& Model::rearranged(const GgufTensor& tensor, std::string_view label,
                                    const formats::Transform& change) const {
    const std::string name = cat(tensor.name, "'s ", label);
    auto& [result, bytes] = gathered_[name];
    if (!result.data.empty()) return result;
    const os::Readable original(tensor.data);
    const formats::LazyTensor changed =
        change(formats::view_rows(tensor.type, tensor.extents, original.data(), nullptr));
    const size_t row_bytes = changed.row_bytes();
    bytes.resize(changed.rows() * row_bytes);
    for (int64_t row = 0; row < changed.rows(); ++row) changed.read(row, &bytes[row * row_bytes]);
    file.release(tensor.data);
    result = {name, changed.type, changed.extents, bytes};
    return result;
}

}  // namespace millrace::models
