#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "formats/convert/reshape.h"
#include "formats/json_file.h"

namespace millrace::formats {

/// Renames a tensor. `from` has no "model." before it, and # for a layer's number and then an expert's. The ".weight"
/// or ".bias" after it is carried over. A layer's tensor gets "blk.N." before `to`; with no `to` it is dropped.
/// Every rule that matches makes a tensor.
struct Rule {
    std::string from;
    std::string to;
    Transform transform;
};

struct Conversion;

struct Family {
    std::string_view model_types;  ///< of config.json, with spaces between
    std::string_view architecture;
    void (*describe)(Conversion&);
    /// JSON objects: transformers' value for a key that is absent; the one value of a key that GGUF can express;
    /// another name of a key.
    std::string_view defaults = "{}";
    std::string_view fixed = "{}";
    std::string_view aliases = "{}";
};

std::span<const Family> families();

/// config.json, as its text model sees it.
class Config {
public:
    explicit Config(const std::string& folder);

    Field operator[](std::string_view key) const;

    /// A key that must be a positive integer of a sane size.
    [[nodiscard]] int64_t size(std::string_view key) const;
    [[nodiscard]] const Family& family() const { return *family_; }
    /// The name of its class if that classifies; else absent.
    [[nodiscard]] const Field& classifier() const { return classifier_; }

private:
    const Family* family_;
    std::vector<Field> layers_;  ///< the first that has a key gives it
    std::vector<Field> defaults_;
    Field aliases_;
    Field classifier_;
};

/// What a family makes of its configuration.
struct Conversion {
    explicit Conversion(const std::string& folder);

    /// Copy a key of config.json to a GGUF key, which is named without its architecture.
    void copy_size(std::string_view key, std::string_view config_key);
    void copy_real(std::string_view key, std::string_view config_key);

    void add(std::initializer_list<Rule> more) { rules.insert(rules.end(), more); }

    /// Adds a step to the rules that make `to`.
    void transform(std::string_view to, const Transform& step);

    Config config;
    std::string architecture;
    int layers;
    int prediction_layers = 0;  ///< that the checkpoint may hold after those, to predict further tokens
    /// Whether the tensors under "mtp.", if there are any, become one more layer, as in llama.cpp.
    bool keeps_mtp = false;
    Metadata keys;
    std::vector<Rule> rules;
    std::map<std::string, LazyTensor> made;  ///< tensors that the checkpoint does not hold
};

/// The parts that families share.
int64_t head_size(const Config& config);
void describe_stack(Conversion& c);
void describe_attention(Conversion& c, std::string_view module = "self_attn");
void describe_gated_mlp(Conversion& c);
void describe_expert_counts(Conversion& c);

/// The rotation's parameters for a kind of layer, from either generation of config.json.
struct Rotation {
    explicit Rotation(const Config& config, std::string_view layer_type = "full_attention");

    Field parameters;
    Field type;
    double base;
    double fraction;  ///< of a head that turns
};

/// Writes the keys, or the table of factors, for heads of which `turned` elements turn.
void describe_rotation(Conversion& c, const Rotation& rotation, int64_t turned);

/// For each layer, whether it is of full attention, by layer_types or else at the end of each `period` layers.
std::vector<bool> full_attention_layers(const Conversion& c, int64_t period);

/// The period with which layers of full attention come. Any other pattern is refused.
int64_t full_attention_period(const Conversion& c, int64_t fallback);

}  // namespace millrace::formats
