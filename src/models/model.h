#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string_view>

#include "formats/convert/reshape.h"
#include "models/adapters.h"
#include "models/classifier.h"
#include "models/keys.h"
#include "models/step.h"

namespace millrace::models {

class Network;

/// How a text's rows become one embedding, numbered as GGUF numbers them. A model with none generates text.
enum class Pooling { None, Mean, First, Last };

/// What a step needs of a multi-token prediction head.
enum class MtpWork { CacheOnly, Whole };

/// What that head gives for each row. Both are absent after `CacheOnly`.
struct Prediction {
    Tensor hidden;  ///< in the place of the model's own, for the next token of a draft
    Tensor logits;
};

struct Architecture {
    std::string_view name;  ///< as in general.architecture
    /// From the tokens to the final hidden state of the wanted rows.
    Tensor (*body)(const Network& network);
    /// From that to the logits. Null for an encoder, whose rows all attend to each other.
    Tensor (*head)(const Network& network, const Tensor& hidden);
    /// See Model::predict_further. Null if it has no such head.
    Prediction (*mtp)(const Network& network, const Tensor& hidden, MtpWork work) = nullptr;
    bool mtp_is_in_file = false;  ///< and not in an assistant
};

/// A model file as the engine sees it. It holds nothing of any device. One thread builds its graphs at a time.
class Model {
public:
    /// Refuses an unknown architecture, with the list of those supported.
    explicit Model(Gguf opened, std::span<const std::string> adapter_paths = {});
    /// The encoder of images in an mmproj file. It has no vocabulary, and Vision builds its graphs.
    struct OfImages {};
    Model(Gguf opened, OfImages);
    /// The MTP head of `target` that has a file of its own.
    Model(Gguf opened, const Model& target);
    Model(const Model&) = delete;
    Model& operator=(const Model&) = delete;

    /// The first call finds whatever is missing, misshapen or unsupported in the file.
    Tensor hidden(StepBuilder& step) const;
    Tensor logits(StepBuilder& step) const;
    /// The logits of hidden states.
    Tensor head(StepBuilder& step, const Tensor& hidden) const;

    /// Whether it has a multi-token prediction head that can run, in its file or as its assistant.
    bool has_mtp() const;
    /// From each row's token and the hidden state of the token before it, predicts the token after. With `CacheOnly` it
    /// only writes the head's KV cache.
    Prediction predict_further(StepBuilder& step, const Tensor& hidden, MtpWork work) const;

    /// As Gguf::tensor. A tensor that no graph asks for in this way is refused, since it may change the mathematics.
    const GgufTensor& tensor(std::string_view name, std::initializer_list<int64_t> extents) const;
    /// For a tensor that the architecture is known not to need, whether or not the file has it.
    void skip(std::string_view name) const;

    /// Once all graphs were built: fails if a key or a tensor was not read that should have been.
    void refuse_ignored() const;

    /// `tensor` after `change`, copied once and kept. `label` tells it from others that are made of the same tensor.
    const GgufTensor& rearranged(const GgufTensor& tensor, std::string_view label,
                                 const formats::Transform& change) const;

    const Gguf file;
    const Architecture& architecture;
    const Keys keys;
    const int layers;  ///< that run: without those that only predict further tokens
    const int width;
    const int vocabulary;
    const int trained_context;
    const bool causal;
    const std::shared_ptr<const Classifier> classifier;  ///< of a reranker; else null
    const Pooling pooling;
    const Adapters adapters;
    /// Gemma 4's MTP head, or null. It has no KV cache, and attends to the model's.
    std::unique_ptr<const Model> assistant;

private:
    struct Gathered {
        GgufTensor tensor;
        std::vector<std::byte> bytes;
    };

    mutable std::map<std::string, Gathered> gathered_;
    mutable std::set<std::string, std::less<>> unread_;
};

/// The table in architectures.cpp.
std::span<const Architecture> architectures();
/// Its row for a file, or an Error that lists them.
const Architecture& architecture_of(const Gguf& file);
/// Whether the file is only the MTP head of another.
bool is_assistant(const Gguf& file);

}  // namespace millrace::models
