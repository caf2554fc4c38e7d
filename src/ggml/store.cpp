#include "ggml/store.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>

#include "base/error.h"
#include "base/numbers.h"
#include "compiler/footprint.h"
#include "kernels/gpu/packing.h"

namespace millrace::ggml {
namespace {

constexpr size_t address_alignment = size_t{1} << 16;
constexpr int words_a_row = 32;

/// 0 if it cannot be packed where it lies.
size_t room_to_pack(const DeviceInfo& device, const ggml_tensor& tensor) try {
    if (!is_packable(tensor)) return 0;
    const size_t packed = compiler::packed_bytes(device, shape_of(tensor));
    // A float tensor may as well be a state or an input, whose few rows would be padded to a whole tile for nothing.
    const bool worth_it = ggml_is_quantized(tensor.type) || packed <= ggml_nbytes(&tensor) / 4 * 5;
    return worth_it ? std::max(packed, ggml_nbytes(&tensor)) : 0;
} catch (const OutOfMemory&) {
    return 0;
}

}  // namespace

/// ggml numbers its types as GGUF does.
compiler::WeightSource shape_of(const ggml_tensor& tensor) {
    return {tensor.name, static_cast<Type>(tensor.type), static_cast<int>(ggml_nrows(&tensor)),
            static_cast<int>(tensor.ne[0]), static_cast<int>(tensor.ne[2])};
}

bool is_packable(const ggml_tensor& tensor) {
    return std::ranges::contains(weight_types(), static_cast<Type>(tensor.type), &TypeInfo::type) &&
           tensor.op == GGML_OP_NONE && tensor.view_src == nullptr && ggml_is_contiguous(&tensor) &&
           !ggml_is_empty(&tensor) && tensor.ne[3] == 1 && tensor.ne[0] <= INT_MAX && ggml_nrows(&tensor) <= INT_MAX;
}

size_t room_for(const DeviceInfo& device, const ggml_tensor& tensor) {
    return std::max(room_to_pack(device, tensor), ggml_nbytes(&tensor));
}

size_t largest_buffer(const DeviceInfo& device) {
    return device.capabilities.whole_bindings ? compiler::binding_limit(device) : device.capabilities.max_buffer;
}

Address Store::allocate(size_t bytes) {
    static std::atomic<Address> next = Address{1} << 44;
    const size_t rows = divide_up(std::max<size_t>(bytes, 1), 4 * words_a_row);
    require<OutOfMemory>(rows * 4 * words_a_row <= largest_buffer(device_->info()), "a buffer of ", bytes,
                         " bytes is more than ", device_->info().name, " allows (", largest_buffer(device_->info()),
                         ")");
    auto words = compiler::declare_resident(*device_, "a ggml buffer", Type::I32, static_cast<int>(rows), words_a_row);
    Range& range = words->pieces.front().range;
    range.buffer = device_->allocate(range.size);
    const Address base = next.fetch_add(round_up(range.size + 1, address_alignment));
    buffers_[base] = {std::move(words)};
    return base;
}

void Store::free(Address base) {
    const size_t size = compiler::whole(*buffers_.at(base).words).size;
    derived_.erase(derived_.lower_bound(base), derived_.lower_bound(base + size));
    buffers_.erase(base);
    ++removals_;
}

std::map<Address, Store::Allocation>::iterator Store::buffer_at(Address address) {
    const auto after = buffers_.upper_bound(address);
    require(after != buffers_.begin() &&
                address - std::prev(after)->first <= compiler::whole(*std::prev(after)->second.words).size,
            "a tensor is in no buffer of ", device_->info().name);
    return std::prev(after);
}

Range Store::range_of(Address address, size_t bytes) {
    const auto& [base, allocation] = *buffer_at(address);
    return {compiler::whole(*allocation.words).buffer, address - base, bytes};
}

void Store::release(Address address, size_t bytes, bool only_in_place) {
    auto entry = derived_.upper_bound(address);
    if (entry != derived_.begin()) --entry;
    while (entry != derived_.end() && entry->first < address + bytes) {
        const auto& [start, derived] = *entry;
        if (start + derived.room <= address || (only_in_place && !derived.in_place)) {
            ++entry;
            continue;
        }
        if (derived.in_place) {
            const std::vector<std::byte> original = unpacked(*derived.packed);
            put(start, original.data(), original.size());
        }
        entry = derived_.erase(entry);
        ++removals_;
    }
}

std::vector<std::byte> Store::unpacked(const graph::Resident& weight) {
    const size_t row_bytes = bytes_of(weight.type, weight.columns);
    std::vector<std::byte> original(weight.rows * row_bytes);
    for (const graph::Resident::Piece& piece : weight.pieces) {
        std::vector<std::byte> tiles(piece.range.size);
        device_->read(piece.range, tiles.data());
        device_->synchronize();
        for (const auto [row, rows, offset] : gpu::tiles_of(weight, piece))
            gpu::unpack_tile(weight.type, weight.columns, &tiles[offset], rows, &original[row * row_bytes]);
    }
    return original;
}

std::vector<std::byte> Store::fetch(Address source, size_t bytes) {
    const size_t before = source % 4;
    std::vector<std::byte> words(round_up(before + bytes, 4));
    device_->read(range_of(source - before, words.size()), words.data());
    device_->synchronize();
    words.erase(words.begin(), words.begin() + static_cast<ptrdiff_t>(before));
    words.resize(bytes);
    return words;
}

void Store::put(Address target, const std::byte* source, size_t bytes) {
    while (bytes > 0) {
        const size_t before = target % 4;
        const bool whole_words = before == 0 && bytes >= 4;
        const size_t done = whole_words ? bytes / 4 * 4 : std::min(bytes, 4 - before);
        if (whole_words) {
            device_->write(range_of(target, done), source);
        } else {
            std::vector<std::byte> word = fetch(target - before, 4);
            std::memcpy(&word[before], source, done);
            device_->write(range_of(target - before, 4), word.data());
        }
        target += done;
        source += done;
        bytes -= done;
    }
}

void Store::write(Address target, const void* source, size_t bytes) {
    release(target, bytes, false);
    put(target, static_cast<const std::byte*>(source), bytes);
}

void Store::fill(Address target, uint8_t value, size_t bytes) {
    const std::vector<uint8_t> chunk(std::min(bytes, size_t{8} << 20), value);
    for (size_t done = 0; done < bytes; done += chunk.size()) {
        write(target + done, chunk.data(), std::min(chunk.size(), bytes - done));
    }
}

void Store::read(Address source, void* target, size_t bytes) {
    if (bytes == 0) return;
    release(source, bytes, true);
    if ((source | bytes) % 4 == 0) return device_->read(range_of(source, bytes), target);
    std::memcpy(target, fetch(source, bytes).data(), bytes);
}

void Store::copy(Address source, Address target, size_t bytes) {
    if (bytes == 0) return;
    release(source, bytes, true);
    release(target, bytes, false);
    const bool apart = source + bytes <= target || target + bytes <= source;
    if ((source | target | bytes) % 4 == 0 && apart)
        return device_->copy(range_of(source, bytes), range_of(target, bytes));
    put(target, fetch(source, bytes).data(), bytes);
}

Store::Location Store::for_reading(Address address, size_t bytes) {
    release(address, bytes, true);
    const auto& [base, allocation] = *buffer_at(address);
    return {allocation.words, address - base};
}

Store::Location Store::for_writing(Address address, size_t bytes) {
    release(address, bytes, false);
    return for_reading(address, bytes);
}

Store::Derived& Store::derive(const ggml_tensor& tensor) {
    const Address address = address_of(tensor);
    const size_t bytes = ggml_nbytes(&tensor);
    release(address, bytes, false);
    std::vector<std::byte> original = fetch(address, bytes);
    ++additions_;
    return derived_[address] = {bytes, std::move(original)};
}

std::span<const std::byte> Store::constant(const ggml_tensor& tensor) {
    const auto known = derived_.find(address_of(tensor));
    if (known != derived_.end() && known->second.constant.size() == ggml_nbytes(&tensor)) return known->second.constant;
    return derive(tensor).constant;
}

compiler::SharedResident Store::packed(const ggml_tensor& tensor, bool allow_in_place) {
    const Address address = address_of(tensor);
    compiler::WeightSource source = shape_of(tensor);
    if (const auto known = derived_.find(address); known != derived_.end()) {
        const compiler::SharedResident& weight = known->second.packed;
        if (weight && (allow_in_place || !known->second.in_place) && weight->type == source.type &&
            weight->rows == source.rows && weight->columns == source.columns && weight->matrices == source.matrices) {
            return weight;
        }
    }
    Derived& derived = derive(tensor);
    const std::vector<std::byte> original = std::move(derived.constant);
    source.bytes = original;
    const compiler::SharedResident weight = compiler::declare_packed(*device_, source);
    const size_t room = allow_in_place && holds_weights(address) ? room_to_pack(device_->info(), tensor) : 0;
    derived.in_place = room > 0;
    derived.room = std::max(derived.room, room);
    Address next = address;
    for (graph::Resident::Piece& piece : weight->pieces) {
        const size_t size = piece.range.size;
        piece.range = derived.in_place ? range_of(next, size) : Range{device_->allocate(size), 0, size};
        next += round_up(size, compiler::value_alignment(device_->info()));
    }
    for (const graph::Resident::Piece& piece : weight->pieces) uploader_.add(*weight, piece, piece.range);
    uploader_.finish();
    weight->original = {};
    return derived.packed = weight;
}

}  // namespace millrace::ggml
