// The operators that know a row's place in its sequence.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/half.h"
#include "reference/operands.h"

namespace millrace::reference {

using namespace graph;

namespace {

int kv_slot_of(const Input& pages, int run, int position) {
    require(run < pages.rows && position >= 0, "the pages have no position ", position, " of run ", run);
    return pages.as<int32_t>(run, position / page_size % pages.columns) * page_size + position % page_size;
}

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

std::vector<double> slice(const Input& input, int row, int first, int count) {
    require(row >= 0 && row < input.rows, "the reference would read row ", row, " of ", input.rows);
    std::vector<double> values(count);
    for (int i = 0; i < count; ++i) values[i] = input(row, first + i);
    return values;
}

std::vector<double> cached(const Input& cache, const quant::CacheLayout& layout, int kv_slot, int head) {
    require(kv_slot >= 0 && kv_slot < cache.rows, "the reference would read row ", kv_slot, " of ", cache.rows);
    std::vector<float> values(layout.head - layout.skipped);
    layout.read(cache.bytes(kv_slot), head, values.data());
    return {values.begin(), values.end()};
}

std::vector<double> unit_length(std::vector<double> values, double epsilon) {
    const double length = std::sqrt(dot(values, values) + epsilon);
    for (double& value : values) value /= length;
    return values;
}

/// Calls `step(row, state)` for each row of each run. The state and the runs are the last two inputs.
template <class Step>
void recur(Inputs in, Outputs out, const Step& step) {
    const Input &states = in[in.size() - 2], &runs = in.back();
    out[0].set_zero();
    for (int i = 0; i < runs.rows; ++i) {
        const auto run = runs.as<SequenceSpan>(i);
        if (run.rows == 0) continue;
        std::vector<double> state = slice(states, run.slot, 0, states.columns);
        if (run.first_position == 0) std::ranges::fill(state, 0);
        const int sure = run.rows - run.drafts;
        for (int done = 1; done <= run.rows; ++done) {
            step(run.first_row + done - 1, std::span(state));
            if (done < sure) continue;
            const int slot = done == sure ? run.slot : run.draft_slots[done - sure - 1];
            for (int column = 0; column < states.columns; ++column) out[1].set(slot, column, state[column]);
        }
    }
}

/// One head's result for one row.
std::vector<double> attend(const Attention& op, Inputs in, int row, int head) {
    const Input &keys = in[1], &values = in[2], &pages = in[4], &sinks = in[5], &mask = in[6];
    const auto place = in[3].as<RowInfo>(row);
    std::vector<double> sum(op.value_head);
    if (place.run < 0) return sum;

    const int kv_head = head / (op.heads / op.kv_heads);
    const int first = mask ? place.position : op.window > 0 ? std::max(0, place.position - op.window + 1) : 0;
    const std::vector<double> q = slice(in[0], row, head * op.key_head, op.key_head);
    std::vector<double> scores;
    for (int position = first; position <= place.last; ++position) {
        const int kv_slot = kv_slot_of(pages, place.run, position);
        const double score = op.scale * dot(q, cached(keys, op.key_layout(), kv_slot, kv_head));
        scores.push_back(op.softcap > 0 ? op.softcap * std::tanh(score / op.softcap) : score);
        if (mask) scores.back() += from_f16(mask.as<uint32_t>(row, position / 2) >> position % 2 * 16);
    }
    if (sinks) scores.push_back(sinks(0, head));
    const std::vector<double> weights = softmax(scores);
    for (int position = first; position <= place.last; ++position) {
        const int kv_slot = kv_slot_of(pages, place.run, position);
        const std::vector<double> value = cached(values, op.value_layout(), kv_slot, kv_head);
        for (int i = 0; i < op.value_head; ++i) sum[i] += weights[position - first] * value[i];
    }
    return sum;
}

}  // namespace

void compute(const Rope& op, Inputs in, Outputs out) {
    const Input &x = in[0], &row_info = in[1], &steps = in[2];
    for (int row = 0; row < x.rows; ++row) {
        std::vector<double> values = x.row(row);
        for (int pair = 0; pair < steps.columns; ++pair) {
            const auto position = row_info.as<uint32_t>(row, steps.rows > 1 ? steps.as<int32_t>(1, pair) : 0);
            const double angle = std::ldexp(position * steps.as<uint32_t>(0, pair), -32) * 2 * std::numbers::pi;
            const double cosine = std::cos(angle) * op.magnitude, sine = std::sin(angle) * op.magnitude;
            for (int i = op.distance == 1 ? 2 * pair : pair; i < x.columns; i += op.head) {
                const double a = values[i], b = values[i + op.distance];
                values[i] = a * cosine - b * sine;
                values[i + op.distance] = a * sine + b * cosine;
            }
        }
        for (int i = 0; i < x.columns; ++i) out[0].set(row, i, values[i]);
    }
}

void compute(const Hadamard& op, Inputs in, Outputs out) {
    for (int row = 0; row < in[0].rows; ++row) {
        const std::vector<double> x = in[0].row(row);
        for (int column = 0; column < in[0].columns; ++column) {
            const int own = column % op.width;
            double sum = 0;
            for (int i = 0; i < op.width; ++i)
                sum += x[column - own + i] * (std::popcount<unsigned>(own & i) % 2 == 0 ? 1 : -1);
            out[0].set(row, column, sum / std::sqrt(op.width));
        }
    }
}

void compute(const CacheWrite& op, Inputs in, Outputs out) {
    const Input& x = in[0];
    const quant::CacheLayout layout{op.type, x.columns / op.head, op.head};
    std::vector<uint16_t> halves(2 * layout.row_words());
    for (int row = 0; row < x.rows; ++row) {
        const auto place = in[1].as<RowInfo>(row);
        if (place.run < 0) continue;
        const std::vector<double> exact = x.row(row);
        const std::vector<float> values(exact.begin(), exact.end());
        for (int head = 0; head < layout.heads; ++head)
            layout.write(&values[head * op.head], head, reinterpret_cast<std::byte*>(halves.data()));
        const int kv_slot = kv_slot_of(in[2], place.run, place.position);
        for (int i = 0; i < std::ssize(halves); ++i) out[0].set_bits(kv_slot, i, halves[i]);
    }
}

void compute(const Attention& op, Inputs in, Outputs out) {
    for (int row = 0; row < in[0].rows; ++row) {
        for (int head = 0; head < op.heads; ++head) {
            const std::vector<double> sum = attend(op, in, row, head);
            for (int i = 0; i < op.value_head; ++i) out[0].set(row, head * op.value_head + i, sum[i]);
        }
    }
}

void compute(const Convolve& op, Inputs in, Outputs out) {
    const Input &x = in[0], &weight = in[1], &bias = in[2];
    const int channels = x.columns, kept = weight.columns - 1;
    recur(in, out, [&](int row, std::span<double> state) {
        for (int channel = 0; channel < channels; ++channel) {
            double sum = weight(channel, kept) * x(row, channel) + (bias ? bias(0, channel) : 0);
            for (int tap = 0; tap < kept; ++tap) {
                double& past = state[tap * channels + channel];
                sum += weight(channel, tap) * past;
                past = tap + 1 < kept ? state[(tap + 1) * channels + channel] : x(row, channel);
            }
            out[0].set(row, channel, op.activated ? sum * sigmoid(sum) : sum);
        }
    });
}

void compute(const Scan& op, Inputs in, Outputs out) {
    const Input &x = in[0], &dt = in[3], &constants = in[4];
    const int heads = dt.columns, head = x.columns / heads, size = in[1].columns / op.groups;
    recur(in, out, [&](int row, std::span<double> state) {
        for (int h = 0; h < heads; ++h) {
            const int group = h / (heads / op.groups);
            const std::vector<double> b = slice(in[1], row, group * size, size);
            const std::vector<double> c = slice(in[2], row, group * size, size);
            const double step = softplus(dt(row, h) + constants(0, h));
            const double decay = std::exp(step * constants(1, h));
            for (int p = h * head; p < (h + 1) * head; ++p) {
                const std::span line = state.subspan(int64_t{p} * size, size);
                for (int n = 0; n < size; ++n) line[n] = line[n] * decay + step * x(row, p) * b[n];
                out[0].set(row, p, dot(line, c) + constants(2, h) * x(row, p));
            }
        }
    });
}

void compute(const DeltaRule& op, Inputs in, Outputs out) {
    const Input &v = in[2], &alpha = in[3], &beta = in[4], &constants = in[5];
    const int heads = alpha.columns, head = v.columns / heads, size = in[0].columns / op.key_heads;
    recur(in, out, [&](int row, std::span<double> state) {
        for (int h = 0; h < heads; ++h) {
            const int key_head = op.grouped ? h / (heads / op.key_heads) : h % op.key_heads;
            const std::vector<double> q = unit_length(slice(in[0], row, key_head * size, size), op.epsilon);
            const std::vector<double> k = unit_length(slice(in[1], row, key_head * size, size), op.epsilon);
            const double decay = std::exp(constants(1, h) * softplus(alpha(row, h) + constants(0, h)));
            for (int p = h * head; p < (h + 1) * head; ++p) {
                const std::span line = state.subspan(int64_t{p} * size, size);
                for (double& value : line) value *= decay;
                const double change = sigmoid(beta(row, h)) * (v(row, p) - dot(line, k));
                for (int n = 0; n < size; ++n) line[n] += change * k[n];
                out[0].set(row, p, dot(line, q) / std::sqrt(size));
            }
        }
    });
}

}  // namespace millrace::reference
