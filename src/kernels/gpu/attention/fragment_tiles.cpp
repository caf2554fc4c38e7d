#include "kernels/gpu/attention/fragment_tiles.h"

namespace millrace::gpu {
namespace {

using Side = FragmentGeometry::Side;
constexpr int lanes = FragmentGeometry::lanes;
/// Those of a block of 16 KV slots that lane 4g + t multiplies by their weights, from 2t.
constexpr std::array value_slots = {0, 1, 8, 9};

/// All threads share out a tile's loads, each `together` KV slots at a time.
Side staged_side(const FragmentAttentionSchedule& schedule, int head, const quant::CacheLayout& layout, int together) {
    Side side{.span = KvCache::widest_span(layout), .chunks = divide_up(head, 32 * schedule.slices)};
    side.vec4s = 4 * side.chunks * schedule.slices;
    side.loads = together * divide_up(schedule.kv_slots / together * side.spans(), schedule.threads());
    return side;
}

/// A latent cache's values are the last columns of its keys, so one load serves both.
Side staged_keys(const FragmentAttentionSchedule& schedule, const graph::Attention& op) {
    Side keys = staged_side(schedule, op.key_head, op.key_layout(), 1);
    const Side values = staged_side(schedule, op.value_head, op.value_layout(), 4);
    const int first = op.value_layout().skipped / keys.span;
    if (first == 0 || !schedule.fetches_both() || first + values.spans() > keys.spans()) return keys;
    keys.first_shared = first;
    keys.shared = values.spans();
    keys.loads = divide_up(schedule.kv_slots * keys.loaded_spans(), schedule.threads());
    return keys;
}

/// So many lanes take adjacent spans of a KV slot.
Side direct_side(const FragmentAttentionSchedule& schedule, int head, const quant::CacheLayout& layout, int across) {
    const int widest = KvCache::widest_span(layout);
    const int span = head % (across * widest) == 0 ? widest : 8;
    const int chunks = round_up(head, across * span) / 32;
    return {span, chunks, 4 * chunks, schedule.kv_slots * chunks / span};
}

/// The vec4 of halves of a head that is staged at `place`. The first of every span come first, so that adjacent threads
/// store to different banks.
U32 staged_at(const Side& side, U32 place) {
    return side.span == 8 ? place : place % side.spans() * (side.span / 8) + place / side.spans();
}

/// A word of the cache pairs two columns, and one of a fragment two KV slots.
UVec4 transposed(const std::array<U32, 4>& slots) {
    const auto lows = [&](int slot) { return (slots[slot] & 0xffffU) | slots[slot + 1] << 16; };
    const auto highs = [&](int slot) { return slots[slot] >> 16 | (slots[slot + 1] & 0xffff0000U); };
    return make_vec4(lows(0), lows(2), highs(0), highs(2));
}

/// A KV slot of the tile, and a span of the head.
using Item = std::array<U32, 2>;

/// A thread's loads of a tile's keys, or of its values.
class Fetched {
public:
    Fetched(const FragmentTiles::Setting& setting, const char* name, const KvCache& cache, const Side& side)
        : setting_(setting), cache_(cache), side_(side) {
        for (int i = 0; i < side.loads; ++i) words_.push_back(setting.k.vars<U32>(name, cache.words(side.span), 0));
    }

    /// A slot that no line attends to may hold NaN, which no weight would cancel, so the nearest that one does stands
    /// in for it.
    void fetch(const FragmentTiles::Place& place, const std::function<Item(int load)>& item_of) {
        const auto [begin, end] = setting_.span;
        const U32 tile = place.position;
        const U32 first_slot = Pages::kv_slot(place.page, tile);
        const auto load = [&](const std::function<U32(U32)>& bounded) {
            for (int i = 0; i < side_.loads; ++i) {
                const auto [slot, index] = item_of(i);
                assign(words_[i],
                       cache_.fetch(first_slot + bounded(slot), setting_.kv_head, index, side_.span, side_.spans()));
            }
        };
        const int last = setting_.schedule.kv_slots - 1;
        const bool overshoots = side_.loads * setting_.k.threads() > (last + 1) * side_.loaded_spans();
        setting_.k.when(
            tile >= begin && tile + last < end,
            [&] { load([&](U32 slot) { return overshoots ? min(slot, last) : slot; }); },
            [&] {
                const U32 low = max(begin, tile) - tile;
                const U32 high = min(end - 1 - tile, last);
                load([&](U32 slot) { return min(max(slot, low), high); });
            });
    }

    /// Of a load that fetched span `index`.
    std::vector<UVec4> halves(int load, U32 index) const {
        return cache_.halves(setting_.k, values_of(words_[load]), index, side_.span, side_.spans());
    }

private:
    const FragmentTiles::Setting& setting_;
    const KvCache& cache_;
    const Side& side_;
    std::vector<std::vector<Var<U32>>> words_;
};

class FetchingTiles : public FragmentTiles {
public:
    explicit FetchingTiles(const Setting& setting)
        : setting_(setting),
          k_(setting.k),
          geometry_(setting.geometry),
          g_(k_.thread() % lanes / 4),
          t_(k_.thread() % 4),
          keys_(setting_, "keys", setting.context.keys, geometry_.keys),
          values_(setting_, "values", setting.context.values, geometry_.values) {}

    void fetch_keys(const Place& place) final {
        keys_.fetch(place, [&](int load) { return key_item(load); });
    }

    void fetch_values(const Place& place) final {
        values_.fetch(place, [&](int load) {
            const auto [block, index] = value_item(load / 4);
            return Item{block * 16 + t_ * 2 + value_slots[load % 4], index};
        });
    }

protected:
    virtual Item key_item(int turn) const = 0;
    /// The block of 16 KV slots, and the span, of which this thread loads the four slots that lane t multiplies.
    virtual Item value_item(int turn) const = 0;

    /// For each pair of a turn's columns.
    std::vector<UVec4> value_fragments(int turn) const {
        std::vector<std::vector<UVec4>> slots(4);
        for (int i = 0; i < 4; ++i) append(slots[i], values_.halves(4 * turn + i, value_item(turn)[1]));
        std::vector<UVec4> fragments;
        for (int pair = 0; pair < geometry_.values.span / 2; ++pair) {
            const auto word = [&](int slot) { return slots[slot][pair / 4][pair % 4]; };
            fragments.push_back(transposed({word(0), word(1), word(2), word(3)}));
        }
        return fragments;
    }

    Setting setting_;
    Kernel& k_;
    const FragmentGeometry& geometry_;
    U32 g_;
    U32 t_;
    Fetched keys_;
    Fetched values_;
};

/// Subgroups that take different lines share a tile through workgroup memory.
class StagedTiles final : public FetchingTiles {
public:
    using FetchingTiles::FetchingTiles;

    void stage_keys() override {
        for (int turn = 0; turn < geometry_.keys.loads; ++turn) {
            const auto [slot, index] = key_item(turn);
            const int reach = divide_up((turn + 1) * k_.threads(), geometry_.keys.loaded_spans());
            when_below(k_, slot, setting_.schedule.kv_slots, reach,
                       [&] { store_keys(geometry_.keys_before(slot) + index, keys_.halves(turn, index)); });
        }
        if (geometry_.keys.shared == 0) return;
        each_value_turn([&](int turn, U32 block, U32 index) {
            const U32 first = geometry_.keys_before(block * 16 + t_ * 2) + index + geometry_.keys.first_shared;
            for (int i = 0; i < 4; ++i)
                store_keys(first + geometry_.keys_before(value_slots[i]), values_.halves(4 * turn + i, index));
        });
    }

    /// Word j of a chunk's vec4 v becomes its vec4 8 (j % 2) + 4 (j / 2) + v, which leaves each lane four adjacent
    /// columns of the result.
    void stage_values() override {
        each_value_turn([&](int turn, U32 block, U32 index) {
            const std::vector<UVec4> fragments = value_fragments(turn);
            for (size_t pair = 0; pair < fragments.size(); ++pair) {
                const U32 vec4 = index + pair / 4 * geometry_.values.spans();
                const U32 at = (block * 4 + t_) * geometry_.value_line + vec4 / 4 * 16 + vec4 % 4;
                setting_.memory.store_vec4(at + (geometry_.first_value + pair % 2 * 8 + pair % 4 / 2 * 4),
                                           fragments[pair]);
            }
        });
    }

    UVec4 keys(int n, int chunk) const override {
        const U32 at = geometry_.keys_before(g_) + setting_.slice * (4 * geometry_.keys.chunks) + t_;
        return setting_.memory.load_vec4(at + (geometry_.keys_before(8 * n) + 4 * chunk));
    }

    UVec4 values(int block, int n) const override {
        const U32 at = t_ * geometry_.value_line + setting_.slice * (16 * geometry_.values.chunks) + g_;
        return setting_.memory.load_vec4(at + (geometry_.first_value + 4 * block * geometry_.value_line + 4 * n));
    }

private:
    /// `index + turn * count`, divided by `width`, and the remainder; as a sum with a literal, where it can be.
    static Item split(U32 index, int turn, int count, int width) {
        if (count % width == 0) return {index / width + turn * count / width, index % width};
        if (width % count == 0) return {U32(turn * count / width), index + turn * count % width};
        return {(index + turn * count) / width, (index + turn * count) % width};
    }

    void store_keys(U32 at, const std::vector<UVec4>& vec4s) {
        for (size_t i = 0; i < vec4s.size(); ++i) setting_.memory.store_vec4(at + i * geometry_.keys.spans(), vec4s[i]);
    }

    void each_value_turn(const std::function<void(int turn, U32 block, U32 index)>& body) {
        for (int turn = 0; turn < geometry_.values.loads / 4; ++turn) {
            const auto [block, index] = value_item(turn);
            const int reach = divide_up((turn + 1) * k_.threads(), 4 * geometry_.values.spans());
            when_below(k_, block, setting_.schedule.kv_slots / 16, reach, [&] { body(turn, block, index); });
        }
    }

    Item key_item(int turn) const override {
        const Side& keys = geometry_.keys;
        const auto [slot, index] = split(k_.thread(), turn, k_.threads(), keys.loaded_spans());
        if (keys.shared == 0 || keys.loaded_spans() == keys.first_shared) return {slot, index};
        return {slot, select(index < keys.first_shared, index, index + keys.shared)};
    }

    Item value_item(int turn) const override {
        return split(k_.thread() / 4, turn, k_.threads() / 4, geometry_.values.spans());
    }
};

/// A subgroup that works alone shares nothing, so each lane loads what it multiplies.
class DirectTiles final : public FetchingTiles {
public:
    using FetchingTiles::FetchingTiles;

    void stage_keys() override {
        for (int turn = 0; turn < geometry_.keys.loads; ++turn)
            append(key_fragments_, keys_.halves(turn, key_item(turn)[1]));
    }

    void stage_values() override {
        for (int turn = 0; turn < geometry_.values.loads / 4; ++turn) append(value_fragments_, value_fragments(turn));
    }

    UVec4 keys(int n, int chunk) const override { return key_fragments_[n * geometry_.keys.chunks + chunk]; }

    UVec4 values(int block, int n) const override {
        return value_fragments_[2 * block * geometry_.values.chunks + n / 2];
    }

private:
    Item key_item(int turn) const override {
        const int turns = 8 * geometry_.keys.chunks / geometry_.keys.span;
        return {g_ + turn / turns * 8, t_ + turn % turns * 4};
    }

    Item value_item(int turn) const override {
        const int turns = 4 * geometry_.values.chunks / geometry_.values.span;
        return {U32(turn / turns), g_ + turn % turns * 8};
    }

    std::vector<UVec4> key_fragments_;
    std::vector<UVec4> value_fragments_;
};

}  // namespace

FragmentGeometry::FragmentGeometry(const FragmentAttentionSchedule& schedule, const graph::Attention& op)
    : direct(schedule.direct),
      threads(schedule.threads()),
      keys(direct ? direct_side(schedule, op.key_head, op.key_layout(), 4) : staged_keys(schedule, op)),
      values(direct ? direct_side(schedule, op.value_head, op.value_layout(), 8)
                    : staged_side(schedule, op.value_head, op.value_layout(), 4)),
      key_line(keys.vec4s | 4),
      value_line(4 * values.vec4s + 2),
      score_fragments(schedule.fragments * schedule.kv_slots / 8),
      first_value(direct ? 0 : keys_before(schedule.kv_slots)),
      first_score(direct ? 0 : first_value + schedule.kv_slots / 4 * value_line),
      vec4s(first_score + (direct || schedule.slices > 1 ? threads * score_fragments : 0)) {}

U32 FragmentGeometry::query_vec4(U32 slice, U32 t, int half) const {
    if (!direct) return staged_at(keys, slice * (4 * keys.chunks) + t + half / 2 * 4) * 2 + half % 2;
    const int adjacent = keys.span / 4;
    return t * adjacent + (half / adjacent * 4 * adjacent + half % adjacent);
}

U32 FragmentGeometry::output_vec4(U32 slice, U32 t, int chunk, int odd) const {
    if (!direct) return staged_at(values, slice * (4 * values.chunks) + t % 2 * 2 + (chunk * 4 + odd)) * 2 + t / 2;
    const int adjacent = values.span / 4;
    return t * (2 * adjacent) + ((chunk / adjacent * 8 + odd) * adjacent + chunk % adjacent);
}

std::unique_ptr<FragmentTiles> FragmentTiles::make(const Setting& setting) {
    if (setting.geometry.direct) return std::make_unique<DirectTiles>(setting);
    return std::make_unique<StagedTiles>(setting);
}

}  // namespace millrace::gpu
