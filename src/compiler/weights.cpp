#include "compiler/weights.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/numbers.h"
#include "base/os.h"
#include "compiler/footprint.h"
#include "compiler/packed_file.h"
#include "compiler/uploader.h"
#include "drivers/cpu/cpu.h"
#include "kernels/cpu/kernels.h"

namespace millrace::compiler {
namespace {

size_t aligned_bytes(const DeviceInfo& device, const std::vector<graph::Resident::Piece>& pieces) {
    size_t bytes = 0;
    for (const auto& piece : pieces) bytes += round_up(piece.range.size, value_alignment(device));
    return bytes;
}

bool usable_in_place(const graph::Resident& weight) {
    return os::maps_files && weight.packed && is_host(*weight.device) && !cpu::needs_repacking(weight.type) &&
           !weight.pinned_for && reinterpret_cast<uintptr_t>(weight.original.data()) % 4 == 0;
}

void pack_on_host(const graph::Resident& weight) {
    const Range& range = weight.pieces.front().range;
    cpu::pack({weight.type, weight.rows, weight.columns, weight.matrices}, os::Readable(weight.original).data(),
              range.buffer->host() + range.offset, cpu::pool_of(*weight.device));
}

}  // namespace

size_t packed_bytes(const DeviceInfo& device, const WeightSource& source) {
    return aligned_bytes(device, pieces_of(device, source));
}

SharedResident Weights::add_packed(const WeightSource& source) {
    pending_.push_back({.resident = declare_packed(*device_, source), .pageable = source.pageable});
    return pending_.back().resident;
}

SharedResident Weights::add_plain(std::string name, Type type, int rows, int columns,
                                  std::span<const std::byte> bytes) {
    SharedResident resident = declare_resident(*device_, std::move(name), type, rows, columns);
    const size_t expected = resident->pieces.front().range.size;
    require(bytes.size() == expected, resident->name, " has ", bytes.size(), " bytes, but its shape needs ", expected);
    require_bindable(device_->info(), resident->name, expected);
    pending_.push_back({resident, {bytes.begin(), bytes.end()}});
    return resident;
}

size_t Weights::bytes() const {
    size_t total = 0;
    for (const Pending& weight : pending_) total += aligned_bytes(device_->info(), weight.resident->pieces);
    return total;
}

void Weights::page_from(std::string source) {
    paged_source_ = std::move(source);
    for (const Pending& pending : pending_) pending.resident->pinned_for = nullptr;
}

void Weights::map_all(const std::function<void(const graph::Resident&)>& done) {
    std::vector<graph::Resident*> repacked;
    for (Pending& pending : pending_) {
        graph::Resident& weight = *pending.resident;
        if (usable_in_place(weight)) {
            weight.pieces.front().range.buffer = cpu::wrap(weight.original);
            pending.mapped = true;
        } else if (!paged_source_.empty() && pending.pageable && cpu::needs_repacking(weight.type)) {
            repacked.push_back(&weight);
            pending.mapped = true;
        }
    }
    if (!repacked.empty()) map_packed_weights(repacked, paged_source_, os::cache_folder() + "/packed", done);
}

void Weights::allocate_all() {
    const DeviceInfo& device = device_->info();
    const size_t capacity = std::min(preferred_buffer, binding_limit(device));
    struct Shared {
        std::vector<graph::Resident*> residents;
        std::vector<Range*> ranges;
        size_t size = 0;
    };
    std::map<Device*, Shared> filling;  // by the GPU that it is pinned for
    const auto close = [&](Shared& shared) {
        if (shared.size == 0) return;
        if (is_host(*device_)) {
            allocate_on_host(shared.residents, shared.size);
        } else {
            const std::shared_ptr<Buffer> buffer = device_->allocate(shared.size);
            for (Range* range : shared.ranges) range->buffer = buffer;
        }
        shared = {};
    };
    for (const Pending& pending : pending_) {
        graph::Resident& weight = *pending.resident;
        if (pending.mapped) continue;
        Shared& shared = filling[weight.pinned_for];
        for (graph::Resident::Piece& piece : weight.pieces) {
            const size_t bytes = round_up(piece.range.size, value_alignment(device));
            if (shared.size + bytes > capacity) close(shared);
            piece.range.offset = std::exchange(shared.size, shared.size + bytes);
            shared.residents.push_back(&weight);
            shared.ranges.push_back(&piece.range);
        }
    }
    for (auto& [gpu, shared] : filling) close(shared);
}

void Weights::load(const std::function<void(size_t, size_t)>& progress,
                   const std::function<void(std::span<const std::byte>)>& release) {
    size_t total = 0;
    for (const Pending& weight : pending_) total += weight.plain.size() + weight.resident->original.size();
    size_t done = 0;
    map_all([&](const graph::Resident& weight) {
        if (release) release(weight.original);
        if (progress) progress(done += weight.original.size(), total);
    });
    allocate_all();

    ThreadPool pool(is_host(*device_) ? 1 : 0);
    Uploader uploader(*device_, pool);
    for (const auto& [weight, plain, pageable, mapped] : pending_) {
        if (mapped) continue;
        if (progress) progress(done, total);
        done += plain.size() + weight->original.size();
        if (!weight->packed) {
            device_->write(whole(*weight), plain.data());
        } else if (!is_host(*device_)) {
            for (const auto& piece : weight->pieces) uploader.add(*weight, piece, piece.range);
        } else {
            pack_on_host(*weight);
            if (release) release(weight->original);
        }
    }
    uploader.finish();
    device_->synchronize();
    if (release && !is_host(*device_)) {
        for (const Pending& weight : pending_) release(weight.resident->original);
    }
    pending_.clear();
    if (progress) progress(total, total);
}

}  // namespace millrace::compiler
