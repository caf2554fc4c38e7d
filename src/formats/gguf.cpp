#include "formats/gguf.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/numbers.h"
#include "formats/names.h"
#include "formats/sniffing.h"
#include "formats/variants.h"

namespace millrace {
namespace {

using Kind = Metadata::Kind;

constexpr uint64_t most_keys = 65536;
constexpr uint64_t most_tensors = 65536;
constexpr uint64_t most_shards = 1024;
constexpr uint64_t longest_name = 1024;
constexpr uint64_t longest_array = 1 << 22;
constexpr uint64_t largest_header = 64 << 20;
constexpr uint64_t largest_extent = INT32_MAX;
constexpr int64_t most_elements = int64_t{1} << 40;
constexpr int deepest_array = 4;

struct TruncatedHeader : Error {
    using Error::Error;
};

/// Reads a header from front to back, and knows what it is reading for the sake of its messages.
class Cursor {
public:
    Cursor(std::string_view path, std::string_view bytes) : path_(path), bytes_(bytes) {}

    template <class... Parts>
    void check(bool holds, const Parts&... parts) const {
        require(holds, path_, " is damaged: ", subject, ' ', parts...);
    }

    std::string_view take(uint64_t size) {
        check(size <= largest_header - position, "has a length of ", size,
              " bytes, which takes the header past the limit of 64 MiB");
        require<TruncatedHeader>(size <= bytes_.size() - position, path_, " is truncated: it ends at byte ",
                                 bytes_.size(), ", inside ", subject, "; download it again");
        position += size;
        return bytes_.substr(position - size, size);
    }

    template <class T>
    T number() {
        T value{};
        take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
        return value;
    }

    uint64_t count(std::string_view things, uint64_t limit) {
        const auto value = number<uint64_t>();
        check(value <= limit, "claims ", value, ' ', things, ", and the limit is ", limit);
        return value;
    }

    std::string_view name() { return take(count("bytes of name", longest_name)); }

    Metadata::Value value() {
        Metadata::Value result{.kind = kind()};
        result.is_array = result.kind == Kind::Array;
        if (result.is_array) {
            result.kind = kind();
            result.count = count("elements", longest_array);
        }
        const size_t start = position;
        skip(result.kind, result.count, 1);
        result.bytes = bytes_.substr(start, position - start);
        return result;
    }

    std::string subject = "the header";
    size_t position = 0;

private:
    Kind kind() {
        const auto code = number<uint32_t>();
        check(code <= static_cast<uint32_t>(Kind::F64), "has the unknown value type ", code);
        return static_cast<Kind>(code);
    }

    void skip(Kind element, uint64_t elements, int depth) {
        check(depth <= deepest_array, "nests arrays more than ", deepest_array, " deep");
        take(elements * size_of(element));
        for (uint64_t i = 0; element == Kind::Text && i < elements; ++i) take(number<uint64_t>());
        for (uint64_t i = 0; element == Kind::Array && i < elements; ++i) {
            const Kind inner = kind();
            skip(inner, count("elements", longest_array), depth + 1);
        }
    }

    std::string_view path_;
    std::string_view bytes_;
};

void check_magic(std::string_view path, std::string_view bytes) {
    if (!bytes.empty() && std::string_view("GGUF").starts_with(bytes.substr(0, 4))) return;
    refuse_other_formats(path, bytes);
    for (const char* magic : {"lmgg", "fmgg", "tjgg"}) {
        require(!bytes.starts_with(magic), path, " is in the old GGML format; get a GGUF file of this model");
    }
    require(bytes.size() < 10 || bytes.substr(4, 6) != std::string_view("\0\0\0\0{\"", 6), path,
            " is a safetensors file; name the folder that holds it, config.json and tokenizer.json");
    require(!bytes.starts_with("PK\3\4"), path, " is a zip archive or a PyTorch checkpoint, not a GGUF file");
    fail(path, " is not a GGUF file: it does not start with the magic bytes GGUF");
}

void check_version(std::string_view path, uint32_t version) {
    if (version == 2 || version == 3) return;
    const uint32_t swapped = std::byteswap(version);
    require(swapped == 0 || swapped > 3, path, " has big-endian byte order; get a little-endian file of this model");
    fail(path, " has GGUF version ", version, ", and versions 2 and 3 are supported");
}

bool is_known(Type type) {
    return type == Type::I32 || std::ranges::find(weight_types(), type, &TypeInfo::type) != weight_types().end();
}

[[noreturn]] void refuse_type(std::string_view tensor, uint32_t number) {
    const std::map<uint32_t, std::string_view> others{{9, "Q8_1"},  {15, "Q8_K"}, {24, "I8"},    {25, "I16"},
                                                      {27, "I64"},  {28, "F64"},  {34, "TQ1_0"}, {35, "TQ2_0"},
                                                      {41, "Q1_0"}, {42, "Q2_0"}};
    std::string supported;
    for (const TypeInfo& type : weight_types()) formats::add_to_list(supported, type.name);
    fail("the tensor ", printable(tensor), " has the ",
         others.contains(number) ? cat("unsupported type ", others.at(number)) : cat("unknown type ", number),
         "; the supported types are ", supported);
}

struct PlacedTensor {
    GgufTensor tensor;
    uint64_t offset = 0;
};

PlacedTensor read_tensor(Cursor& in) {
    GgufTensor tensor{.name = std::string(in.name())};
    in.subject = cat("the tensor ", printable(tensor.name));
    const auto rank = in.number<uint32_t>();
    in.check(rank <= tensor.extents.size(), "has ", rank, " dimensions, and the limit is 4");
    int64_t elements = 1;
    for (uint32_t axis = 0; axis < rank; ++axis) {
        const auto extent = static_cast<int64_t>(in.count("elements in a dimension", largest_extent));
        in.check(extent > 0, "has a dimension of zero");
        in.check(extent <= most_elements / elements, "has more than ", most_elements, " elements");
        tensor.extents[axis] = extent;
        elements *= extent;
    }
    tensor.type = static_cast<Type>(in.number<uint32_t>());
    if (is_known(tensor.type)) {
        const TypeInfo& type = info(tensor.type);
        in.check(tensor.extents[0] % type.block == 0, "has rows of ", tensor.extents[0], " elements, but a block of ",
                 type.name, " holds ", type.block);
    }
    return {std::move(tensor), in.number<uint64_t>()};
}

uint64_t alignment_of(std::string_view path, const Metadata& metadata) {
    const int64_t alignment = metadata.integer("general.alignment", 32);
    require(alignment >= 8 && alignment <= (1 << 30) && std::has_single_bit(static_cast<uint64_t>(alignment)), path,
            " is damaged: general.alignment is ", alignment, ", but must be a power of two of at least 8");
    return alignment;
}

void check_no_overlap(std::string_view path, std::vector<const GgufTensor*> tensors) {
    std::ranges::sort(tensors, {}, [](const GgufTensor* tensor) { return tensor->data.data(); });
    for (size_t i = 1; i < tensors.size(); ++i) {
        const GgufTensor& before = *tensors[i - 1];
        if (before.data.data() + before.data.size() <= tensors[i]->data.data()) continue;
        fail(path, " is damaged: the tensor ", printable(before.name), ", of ", describe(before.extents), ' ',
             info(before.type).name, ", overlaps ", printable(tensors[i]->name), "; a shape, type or offset is wrong");
    }
}

/// "-00002-of-00003", with `index` from 0.
std::string shard_mark(int index, int count) {
    const auto digits = [](int number) { return cat(100000 + number).substr(1); };
    return cat('-', digits(index + 1), "-of-", digits(count));
}

}  // namespace

/// One file.
struct Gguf::Shard {
    /// Reads only the header.
    Shard(std::string file_path, std::span<const std::byte> contents) : path(std::move(file_path)) { read(contents); }

    explicit Shard(std::string file_path) : path(std::move(file_path)), file(std::make_shared<os::MappedFile>(path)) {
        header =
            std::make_shared<os::Readable>(file->bytes().first(std::min<size_t>(file->bytes().size(), largest_header)));
        read(header->bytes());
        place(file->bytes());
        file->release(file->bytes().first(header_size));
    }

    void read(std::span<const std::byte> contents) {
        const std::string_view bytes(reinterpret_cast<const char*>(contents.data()), contents.size());
        check_magic(path, bytes);
        Cursor in(path, bytes);
        in.take(4);
        check_version(path, in.number<uint32_t>());
        const uint64_t tensor_count = in.count("tensors", most_tensors);
        const uint64_t key_count = in.count("metadata keys", most_keys);
        for (uint64_t i = 0; i < key_count; ++i) {
            in.subject = cat("metadata entry ", i + 1, " of ", key_count);
            const std::string_view key = in.name();
            in.subject = cat("the metadata key ", printable(key));
            in.check(!metadata.has(key), "appears twice");
            metadata.set(key, in.value());
        }
        for (uint64_t i = 0; i < tensor_count; ++i) {
            in.subject = cat("tensor entry ", i + 1, " of ", tensor_count);
            tensors.push_back(read_tensor(in));
        }
        header_size = in.position;
        count = std::max(1, metadata.integer_in("split.count", 0, most_shards, 1));
        index = metadata.integer_in("split.no", 0, count - 1, 0);
    }

    void place(std::span<const std::byte> contents) {
        const uint64_t alignment = alignment_of(path, metadata);
        const auto data = contents.subspan(std::min(contents.size(), round_up(header_size, alignment)));
        std::vector<const GgufTensor*> placed;
        for (auto& [tensor, offset] : tensors) {
            if (!is_known(tensor.type)) continue;
            const size_t size = bytes_of(tensor.type, tensor.elements());
            if (offset > data.size() || size > data.size() - offset) {
                fail(path, " is truncated or damaged: the tensor ", printable(tensor.name), ", of ", size,
                     " bytes at offset ", offset, ", lies past the end of the file (", contents.size(),
                     " bytes); download it again");
            }
            require(offset % alignment == 0, path, " is damaged: the tensor ", printable(tensor.name), " has offset ",
                    offset, ", which is no multiple of the alignment ", alignment);
            tensor.data = data.subspan(offset, size);
            placed.push_back(&tensor);
        }
        check_no_overlap(path, std::move(placed));
    }

    [[nodiscard]] std::string path_of_fellow(int other) const {
        const std::string mark = shard_mark(index, count);
        const size_t at = path.rfind(mark);
        require(at != std::string::npos, path, " is shard ", index + 1, " of ", count,
                ", and the other shards cannot be found because its name lacks ", mark, "; restore the name");
        const std::string fellow = std::string(path).replace(at, mark.size(), shard_mark(other, count));
        require(os::exists(fellow), "shard ", other + 1, " of ", count, " is missing: ", fellow,
                "; put all the shards in one folder");
        return fellow;
    }

    std::string path;
    std::shared_ptr<const os::MappedFile> file;
    std::shared_ptr<const os::Readable> header;
    Metadata metadata;
    std::vector<PlacedTensor> tensors;
    size_t header_size = 0;
    int index = 0;
    int count = 1;
};

std::string describe(const Extents& extents) {
    size_t rank = extents.size();
    while (rank > 1 && extents[rank - 1] == 1) --rank;
    std::string text = cat(extents[0]);
    for (size_t axis = 1; axis < rank; ++axis) text += cat(" x ", extents[axis]);
    return text;
}

Gguf Gguf::open(const std::string& path) {
    Gguf model;
    model.path_ = path;
    Shard named(path);
    if (named.count == 1) {
        model.add(named);
    } else {
        model.add_shards(named);
    }
    model.standardise();
    return model;
}

Gguf Gguf::from_bytes(std::string bytes, const std::string& name) {
    Gguf model;
    model.path_ = name;
    const auto kept = std::make_shared<const std::string>(std::move(bytes));
    model.bytes_ = kept;
    Shard shard(name, std::as_bytes(std::span(*kept)));
    shard.place(std::as_bytes(std::span(*kept)));
    require(shard.count == 1, name, " is one shard of ", shard.count);
    model.add(shard);
    model.standardise();
    return model;
}

std::optional<Gguf> Gguf::from_header(std::span<const std::byte> start, const std::string& name) try {
    Gguf model;
    model.path_ = name;
    Shard shard(name, start);
    model.add(shard);
    model.standardise();
    return model;
} catch (const TruncatedHeader&) {
    return std::nullopt;
}

void Gguf::standardise() {
    formats::standardise(metadata_, tensors_);
    positions_.clear();
    for (const GgufTensor& tensor : tensors_)
        require(positions_.emplace(tensor.name, positions_.size()).second, path_, " is damaged: the tensor ",
                printable(tensor.name), " appears under two names");
}

void Gguf::add(Shard& shard) {
    if (shard.index == 0) metadata_ = std::move(shard.metadata);
    if (shard.index == 0 && shard.header) bytes_ = shard.header;
    shard_paths_.push_back(shard.path);
    if (shard.file) files_.push_back(shard.file);
    for (auto& [tensor, offset] : shard.tensors) {
        require(!positions_.contains(tensor.name) && !unknown_types_.contains(tensor.name), shard.path,
                " is damaged: the tensor ", printable(tensor.name), " appears twice");
        if (is_known(tensor.type)) {
            positions_.emplace(tensor.name, tensors_.size());
            tensors_.push_back(std::move(tensor));
        } else {
            unknown_types_.emplace(tensor.name, static_cast<uint32_t>(tensor.type));
        }
    }
    require(tensors_.size() <= most_tensors, path_, " has more tensors than the limit of ", most_tensors);
}

void Gguf::add_shards(Shard& named) {
    for (int index = 0; index < named.count; ++index) {
        std::optional<Shard> fellow;
        Shard& shard = index == named.index ? named : fellow.emplace(named.path_of_fellow(index));
        require(shard.index == index && shard.count == named.count, shard.path, " holds shard ", shard.index + 1,
                " of ", shard.count, ", which is not what its name says; download it again");
        add(shard);
    }
    const auto found = static_cast<int64_t>(tensors_.size() + unknown_types_.size());
    const int64_t expected = metadata_.integer("split.tensors.count", found);
    require(found == expected, "the shards of ", path_, " hold ", found, " tensors in place of ", expected,
            "; they are not of one model");
}

void Gguf::require_known_types() const {
    if (!unknown_types_.empty()) refuse_type(unknown_types_.begin()->first, unknown_types_.begin()->second);
}

std::vector<std::string_view> Gguf::tensor_names() const {
    std::vector<std::string_view> names;
    names.reserve(positions_.size() + unknown_types_.size());
    for (const auto& [name, position] : positions_) names.emplace_back(name);
    for (const auto& [name, type] : unknown_types_) names.emplace_back(name);
    return names;
}

void Gguf::require_unchanged() const {
    for (const auto& file : files_) file->require_unchanged();
}

const GgufTensor* Gguf::find(std::string_view name) const {
    if (const auto unknown = unknown_types_.find(name); unknown != unknown_types_.end()) {
        refuse_type(name, unknown->second);
    }
    const auto found = positions_.find(name);
    return found == positions_.end() ? nullptr : &tensors_[found->second];
}

const GgufTensor& Gguf::tensor(std::string_view name) const {
    const GgufTensor* found = find(name);
    if (found == nullptr) fail("the tensor ", name, " is missing from ", path_);
    return *found;
}

const GgufTensor& Gguf::tensor(std::string_view name, std::initializer_list<int64_t> extents) const {
    const GgufTensor& found = tensor(name);
    Extents implied{1, 1, 1, 1};
    std::copy_n(extents.begin(), std::min(extents.size(), implied.size()), implied.begin());
    if (found.extents != implied) {
        fail(name, " is ", describe(found.extents), ", but the metadata implies ", describe(implied));
    }
    return found;
}

void Gguf::prefetch(std::span<const std::byte> data) const {
    for (const auto& file : files_) file->prefetch(data);
}

void Gguf::release(std::span<const std::byte> data) const {
    for (const auto& file : files_) file->release(data);
}

}  // namespace millrace
