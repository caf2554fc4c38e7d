// CacheWrite and Attention: finding each row's KV slots, and sharing the work among threads.

#include <cmath>
#include <limits>

#include "base/error.h"
#include "kernels/cpu/call.h"
#include "kernels/cpu/scratch.h"

namespace millrace::cpu {

using namespace graph;

namespace {

/// With fewer queries for each cache head, too many lanes of a tile would idle.
constexpr int min_tile_queries = 16;

/// The pages of a row's run, which are checked to lie in the cache for the positions from `first` to `last`.
std::span<const int32_t> pages_of(const View& pages, int run, int first, int last, const View& cache) {
    require(run < pages.rows && first >= 0 && first <= last, "the pages have no positions ", first, " to ", last,
            " of run ", run);
    const std::span<const int32_t> own(pages.row<int32_t>(run), pages.columns);
    for (int index = first / page_size; index <= last / page_size; ++index) {
        const int64_t page = own[index & (pages.columns - 1)];
        const int used = std::min(page_size - 1, last - index * page_size);
        require(page >= 0 && page * page_size + used < cache.rows, "a cache of ", cache.rows, " KV slots has no page ",
                page);
    }
    return own;
}

class Attender {
public:
    Attender(const Attention& op, const Call& call)
        : op_(op), call_(call), q_(call.in[0]), y_(call.out[0]), shared_(op.heads / op.kv_heads) {}

    void run() {
        for (int row = 0, end = 0; row < q_.rows; row = end) {
            end = row + 1;
            if (place(row).run < 0) {
                std::fill_n(y_.row(row), y_.columns, 0.0F);
                continue;
            }
            while (end < q_.rows && continues(end)) ++end;
            add_rows(row, end - row);
        }
        // Later rows see more positions, so they go first.
        call_.pool->for_each(tiles_.size(), [&](int64_t i) { run_tile(tiles_[tiles_.size() - 1 - i]); });
        if (!lone_rows_.empty()) run_lone_rows();
    }

private:
    /// Queries are counted over the rows from `first_row`, and in each over the heads that share `kv_head`.
    struct Tile {
        int first_row;
        int kv_head;
        int first_query;
        int queries;
    };

    struct Split {
        int row;
        int first;
        int last;
    };

    RowInfo place(int row) const { return call_.in[3].fields<RowInfo>(row); }
    int first_of(int row) const { return op_.window > 0 ? std::max(0, place(row).position - op_.window + 1) : 0; }
    float sink(int head) const { return call_.in[5] ? call_.in[5].row(0)[head] : std::numeric_limits<float>::lowest(); }

    bool continues(int row) const {
        const RowInfo before = place(row - 1), now = place(row);
        return now.run == before.run && now.position == before.position + 1 && now.last >= before.last &&
               before.last >= before.position;
    }

    History history(int row, int first, int last) const {
        const View &keys = call_.in[1], &values = call_.in[2];
        return {&op_,        keys.row<uint16_t>(0), values.row<uint16_t>(0),
                keys.stride, values.stride,         pages_of(call_.in[4], place(row).run, first, last, keys)};
    }

    void add_rows(int first_row, int rows) {
        const int queries = rows * shared_;
        if (rows == 1 || queries < min_tile_queries) {
            for (int row = first_row; row < first_row + rows; ++row) lone_rows_.push_back(row);
            return;
        }
        for (int kv_head = 0; kv_head < op_.kv_heads; ++kv_head) {
            for (int query = 0; query < queries; query += max_queries) {
                tiles_.push_back({first_row, kv_head, query, std::min(max_queries, queries - query)});
            }
        }
    }

    void run_tile(const Tile& tile) const {
        Query queries[max_queries];
        for (int i = 0; i < tile.queries; ++i) {
            const int row = tile.first_row + (tile.first_query + i) / shared_;
            const int head = tile.kv_head * shared_ + (tile.first_query + i) % shared_;
            queries[i] = {q_.row(row) + head * op_.key_head, y_.row(row) + head * op_.value_head, first_of(row),
                          place(row).last, sink(head)};
        }
        const std::span used(queries, tile.queries);
        call_.simd->attend_many(history(tile.first_row, used.front().first, used.back().last), tile.kv_head, used);
    }

    void run_lone_rows() {
        std::vector<Split> splits;
        std::vector<size_t> starts;
        for (const int row : lone_rows_) {
            starts.push_back(splits.size());
            const int last = place(row).last;
            for (int first = first_of(row); first <= last; first = segment_end(first)) {
                splits.push_back({row, first, std::min(last, segment_end(first) - 1)});
            }
        }
        starts.push_back(splits.size());

        thread_local Scratch scratch;
        auto* memory = scratch.get<float>(splits.size() * partial_size());
        std::vector<Partial> partials(splits.size());
        call_.pool->for_each(splits.size(), [&](int64_t i) {
            const auto [row, first, last] = splits[i];
            partials[i] = partial_at(memory + i * partial_size());
            call_.simd->attend_one(history(row, first, last), q_.row(row), first, last, partials[i]);
        });
        const int64_t merged = int64_t{op_.value_head} * divide_up(splits.size(), lone_rows_.size());
        call_.for_rows(lone_rows_.size() * op_.heads, std::max<int64_t>(merged, 1), [&](int i) {
            const int lone = i / op_.heads, head = i % op_.heads;
            call_.simd->merge_segments(op_, std::span(partials).subspan(starts[lone], starts[lone + 1] - starts[lone]),
                                       head, sink(head), y_.row(lone_rows_[lone]) + head * op_.value_head);
        });
    }

    size_t partial_size() const { return round_up<size_t>(op_.heads * (padded_head(op_.value_head) + 2), 16); }

    Partial partial_at(float* sums) const {
        float* largest = sums + op_.heads * padded_head(op_.value_head);
        return {sums, largest, largest + op_.heads};
    }

    const Attention& op_;
    const Call& call_;
    const View& q_;
    const View& y_;
    int shared_;
    std::vector<Tile> tiles_;
    std::vector<int> lone_rows_;
};

}  // namespace

void run(const CacheWrite& op, const Call& call) {
    const View &x = call.in[0], &cache = call.out[0];
    const quant::CacheLayout layout{op.type, x.columns / op.head, op.head};
    call.for_rows(x.rows, x.columns, [&](int row) {
        const auto place = call.in[1].fields<RowInfo>(row);
        if (place.run < 0) return;
        const History history{.pages = pages_of(call.in[2], place.run, place.position, place.position, cache)};
        uint16_t* kv_slot = cache.row<uint16_t>(history.kv_slot(place.position));
        for (int head = 0; head < layout.heads; ++head) {
            const float* values = x.row(row) + head * op.head;
            if (!layout.quantized() && layout.padded() == op.head)
                call.simd->narrow(values, kv_slot + head * op.head, op.head);
            else
                layout.write(values, head, reinterpret_cast<std::byte*>(kv_slot));
        }
    });
}

void run(const Attention& op, const Call& call) {
    require(!call.in[6] && op.gguf_blocks == 0, "attention on ggml's cache runs only on GPUs");
    Attender(op, call).run();
}

}  // namespace millrace::cpu
