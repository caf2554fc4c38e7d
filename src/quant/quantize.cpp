// One search serves every type. Each span of 16 or 32 values gets the scale, and min, with the least weighted squared
// error. Blocks of 256 then share a factor, and each span takes the best of the integer scales around its own.
#include "quant/quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "base/error.h"
#include "base/half.h"
#include "quant/pack.h"

namespace millrace::quant {
namespace {

/// A value is stored as scale * level - min.
struct Line {
    float scale = 0;
    float min = 0;
};

float inverse(float value) { return std::abs(value) < 1e-30F ? 0 : 1 / value; }

float storable(float value) {
    const float half = from_f16(to_f16(value));
    require(std::isfinite(half), "a weight is not finite, or too large for the type");
    return half;
}

/// The integers that a type's codes stand for.
class Levels {
public:
    explicit Levels(Type type) : format_(scheme(type)) {
        if (format_.table == nullptr) {
            highest = static_cast<float>((1 << format_.code_bits) - 1 - format_.zero);
            // Kernels negate 8-bit weights, so -128 is never used.
            lowest = static_cast<float>(-std::min(format_.zero, 127));
            return;
        }
        const std::span table(format_.table, 16);
        lowest = std::ranges::min(table);
        highest = std::ranges::max(table);
        for (int half = 0; half <= 2 * (highest - lowest); ++half) {
            const auto distance = [&](int8_t level) { return std::abs(lowest + 0.5F * half + 0.25F - level); };
            nearest_code_[half] = std::ranges::min_element(table, {}, distance) - table.begin();
        }
    }

    /// The nearest level to each value on `line`.
    template <int count>
    [[nodiscard, gnu::always_inline]] std::array<float, count> round(const float* values, Line line) const {
        std::array<float, count> levels;
        const float step = inverse(line.scale);
        const float low = lowest;
        const float high = highest;
        if (format_.table != nullptr) {
            for (int i = 0; i < count; ++i) levels[i] = format_.table[code(std::clamp(values[i] * step, low, high))];
            return levels;
        }
        // Floats this large are whole numbers, so the sum rounds.
        constexpr float whole = 0x1.8p23F;
#pragma omp simd
        for (int i = 0; i < count; ++i) {
            const float exact = (values[i] + line.min) * step;
            const float raised = exact < low ? low : exact;
            levels[i] = ((raised > high ? high : raised) + whole) - whole;
        }
        return levels;
    }

    [[nodiscard]] uint8_t code(float level) const {
        if (format_.table != nullptr) return nearest_code_[static_cast<int>(2 * (level - lowest))];
        return static_cast<int>(level) + format_.zero;
    }

    float lowest = 0;
    float highest = 0;

private:
    Scheme format_;
    std::array<uint8_t, 512> nearest_code_{};  ///< for each half of an integer step
};

/// The values that share a scale.
template <int count>
class Span {
public:
    Span() = default;

    Span(const Levels& levels, const float* values) : levels_(&levels), values_(values) {
        float squares = 0;
        float low = values[0];
        float high = values[0];
#pragma omp simd reduction(+ : squares) reduction(min : low) reduction(max : high)
        for (int i = 0; i < count; ++i) {
            squares += values[i] * values[i];
            low = low < values[i] ? low : values[i];
            high = high > values[i] ? high : values[i];
        }
        require(std::isfinite(squares), "a weight is not finite, or too large for the type");
        // An error costs more in a large weight, which tends to meet large activations.
        const float per_typical = inverse(std::sqrt(squares / count));
        float total = 0;
        float value = 0;
#pragma omp simd reduction(+ : total, value)
        for (int i = 0; i < count; ++i) {
            importance_[i] = 1 + std::abs(values[i]) * per_typical;
            total += importance_[i];
            value += importance_[i] * values[i];
        }
        low_ = low;
        high_ = high;
        total_ = total;
        value_ = value;
    }

    [[nodiscard]] float extreme() const { return -low_ > high_ ? low_ : high_; }

    [[nodiscard]] float error(Line line) const {
        const std::array<float, count> levels = levels_->round<count>(values_, line);
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < count; ++i) {
            const float difference = line.scale * levels[i] - line.min - values_[i];
            sum += importance_[i] * difference * difference;
        }
        return sum;
    }

    /// Tries the largest value at and around each end of the levels.
    [[nodiscard]] Line fit_scale() const {
        const float step = (levels_->highest - levels_->lowest) > 100 ? 3 : 0.25F;
        Fit best;
        for (int i = -4; i <= 4; ++i) {
            best.offer(refit({extreme() / (levels_->lowest + step * i)}));
            if (i % 2 == 0) best.offer(refit({extreme() / (levels_->highest + step * i)}));
        }
        best.offer(refit(best.line));
        return best.line;
    }

    /// Tries the range of the values with each end stretched or clipped a little.
    [[nodiscard]] Line fit_scale_and_min(float least_min) const {
        const float low = std::min(low_, -least_min);
        const float step = (high_ - low) / levels_->highest;
        Fit best;
        for (const float below : {-0.25F, 0.0F, 0.25F, 0.5F}) {
            for (const float above : {-0.25F, 0.0F, 0.25F, 0.5F}) {
                const float scale = step * (1 - (below + above) / levels_->highest);
                best.offer(refit({scale, -low - below * step}, least_min));
            }
        }
        for (int turn = 0; turn < 2; ++turn) best.offer(refit(best.line, least_min));
        Best checked(*this, {step, -low});
        checked.offer(best.line);
        return checked.line;
    }

    void encode(Line line, uint8_t* codes) const {
        const std::array<float, count> levels = levels_->round<count>(values_, line);
        for (int i = 0; i < count; ++i) codes[i] = levels_->code(levels[i]);
    }

    /// The best of the lines offered so far.
    struct Best {
        Best(const Span& span, Line first) : span(span), line(first), error(span.error(first)) {}

        bool offer(Line other) {
            const float other_error = span.error(other);
            if (other_error >= error) return false;
            line = other;
            error = other_error;
            return true;
        }

        const Span& span;
        Line line;
        float error;
    };

private:
    /// A least-squares line, and by how much it lessens the error of storing zeros.
    struct Fit {
        void offer(const Fit& other) {
            if (other.gain > gain) *this = other;
        }

        Line line;
        float gain = 0;
    };

    /// Through the levels that `guess` picks. It has a min only if it is given the least that it may have.
    [[nodiscard]] Fit refit(Line guess, std::optional<float> least_min = {}) const {
        const std::array<float, count> levels = levels_->round<count>(values_, guess);
        float level = 0;
        float level_level = 0;
        float level_value = 0;
#pragma omp simd reduction(+ : level, level_level, level_value)
        for (int i = 0; i < count; ++i) {
            const float weighted = importance_[i] * levels[i];
            level += weighted;
            level_level += weighted * levels[i];
            level_value += weighted * values_[i];
        }
        if (const float spread = total_ * level_level - level * level; least_min && spread >= 1) {
            const float scale = (total_ * level_value - level * value_) / spread;
            const float min = (scale * level - value_) / total_;
            if (min >= *least_min) return {{scale, min}, scale * level_value - min * value_};
        }
        const float scale = level_value * inverse(level_level);
        return {{scale, 0}, scale * level_value};
    }

    const Levels* levels_ = nullptr;
    const float* values_ = nullptr;
    float low_ = 0;
    float high_ = 0;
    std::array<float, count> importance_{};
    float total_ = 0;  ///< of the importances
    float value_ = 0;  ///< the sum of the values, each times its importance
};

Line fit_power_of_two(const Span<32>& span) {
    const int exponent = std::clamp(std::ilogb(span.extreme()), -90, 120) - 3;
    Span<32>::Best best(span, {std::ldexp(1.0F, exponent)});
    for (const int other : {exponent - 1, exponent + 1}) best.offer({std::ldexp(1.0F, other)});
    return best.line;
}

Line fit_small_block(Type type, const Span<32>& span) {
    if (type == Type::MXFP4) return fit_power_of_two(span);
    // With 255 levels a search gains nothing that shows.
    if (type == Type::Q8_0) return {storable(std::abs(span.extreme()) / 127)};
    const float any_min = std::numeric_limits<float>::lowest();
    const Line line = scheme(type).has_mins ? span.fit_scale_and_min(any_min) : span.fit_scale();
    return {storable(line.scale), storable(line.min)};
}

void encode_small_blocks(Type type, const Levels& levels, const float* values, int count, Codes& out) {
    for (int b = 0; b < count / 32; ++b) {
        const Span<32> span(levels, values + 32 * b);
        const Line line = fit_small_block(type, span);
        out.factor[b] = line.scale;
        out.min_factor[b] = line.min;
        span.encode(line, &out.codes[32 * b]);
    }
}

/// The integers that the scales and mins of a block of 256 may be. `far` is the end with the larger magnitude.
struct ScaleRange {
    int low;
    int high;

    [[nodiscard]] int far() const { return low < 0 ? low : high; }
    [[nodiscard]] bool holds(int scale) const { return scale >= low && scale <= high; }
    [[nodiscard]] int nearest(float scale) const { return std::lrint(std::clamp<float>(scale, low, high)); }
};

ScaleRange scale_range(Type type) {
    if (type == Type::Q2_K) return {0, 15};
    if (type == Type::Q6_K) return {-128, 127};
    return scheme(type).has_mins ? ScaleRange{0, 63} : ScaleRange{-32, 31};
}

/// Picks the integer scale and min near `wanted` that serve the span best.
template <int width>
std::pair<int, int> choose_integers(const Span<width>& span, Line wanted, Line factors, ScaleRange range) {
    const int scale = range.nearest(wanted.scale * inverse(factors.scale));
    const int min = range.nearest(wanted.min * inverse(factors.min));
    const int min_reach = factors.min == 0 ? 0 : 1;
    std::pair chosen(scale, min);
    typename Span<width>::Best best(span, {factors.scale * scale, factors.min * min});
    for (int s = scale - 1; s <= scale + 1; ++s) {
        for (int m = min - min_reach; m <= min + min_reach; ++m) {
            if (s == scale && m == min) continue;
            if (range.holds(s) && range.holds(m) && best.offer({factors.scale * s, factors.min * m})) chosen = {s, m};
        }
    }
    return chosen;
}

template <int width>
void encode_large_block(Type type, const Levels& levels, const float* values, Codes& out) {
    const Scheme& format = scheme(type);
    std::array<Span<width>, 256 / width> spans;
    std::array<Line, 256 / width> lines;
    Line largest;
    for (int s = 0; s < 256 / width; ++s) {
        spans[s] = Span<width>(levels, values + s * width);
        lines[s] = format.has_mins ? spans[s].fit_scale_and_min(0) : spans[s].fit_scale();
        if (std::abs(lines[s].scale) > std::abs(largest.scale)) largest.scale = lines[s].scale;
        largest.min = std::max(largest.min, lines[s].min);
    }
    const ScaleRange range = scale_range(type);
    const Line factors{storable(largest.scale / range.far()), storable(largest.min / range.high)};
    out.factor[0] = factors.scale;
    out.min_factor[0] = factors.min;
    for (int s = 0; s < 256 / width; ++s) {
        const auto [scale, min] = choose_integers(spans[s], lines[s], factors, range);
        std::fill_n(&out.scales[s * width / 16], width / 16, static_cast<int8_t>(scale));
        std::fill_n(&out.mins[s * width / 16], width / 16, static_cast<uint8_t>(min));
        spans[s].encode({factors.scale * scale, factors.min * min}, &out.codes[s * width]);
    }
}

template <uint16_t (*narrow)(float)>
void narrow_all(const float* values, int64_t count, float limit, std::byte* halves) {
    int fit = 1;
    for (int64_t i = 0; i < count; ++i) {
        const uint16_t bits = narrow(values[i]);
        std::memcpy(halves + 2 * i, &bits, sizeof(bits));
        fit &= static_cast<int>(std::abs(values[i]) <= limit);
    }
    require(fit != 0, "a weight is not finite, or too large for the type");
}

}  // namespace

bool can_quantize(Type type) {
    if (!is_quantized(type)) return type != Type::I32;
    return scheme(type).grid == nullptr && !scheme(type).float_scales;
}

void quantize(Type type, const float* values, int64_t count, std::byte* blocks) {
    require(can_quantize(type), "there is no quantiser for ", info(type).name);
    if (type == Type::F16) return narrow_all<to_f16>(values, count, 65504, blocks);
    if (type == Type::BF16) return narrow_all<to_bf16>(values, count, 0x1.FEp127F, blocks);
    if (type == Type::F32) {
        std::copy_n(reinterpret_cast<const std::byte*>(values), count * sizeof(float), blocks);
        return;
    }
    const Levels levels(type);
    Codes codes{};
    for (int64_t done = 0; done < count; done += 256) {
        const int part = static_cast<int>(std::min<int64_t>(256, count - done));
        if (info(type).block == 32) {
            encode_small_blocks(type, levels, values + done, part, codes);
        } else if (scheme(type).scale_span == 32) {
            encode_large_block<32>(type, levels, values + done, codes);
        } else {
            encode_large_block<16>(type, levels, values + done, codes);
        }
        pack(type, codes, part, blocks + bytes_of(type, done));
    }
}

}  // namespace millrace::quant
