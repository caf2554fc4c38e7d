// One search serves every type. Each span of 16 or 32 values gets the scale, and min, with the least weighted squared
// error. Blocks of 256 then share a factor, and each span takes the best of the integer scales around its own.
//
// Each lane of a vector works on a block of its own. No sum runs across lanes, so their number does not show in the
// result.

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> floats;
constexpr int lanes = hn::MaxLanes(floats);
constexpr hn::RebindToSigned<decltype(floats)> ints;
using Floats = hn::Vec<decltype(floats)>;
using Ints = hn::Vec<decltype(ints)>;

HWY_INLINE Floats splat(float value) { return hn::Set(floats, value); }

HWY_INLINE Floats inverse(Floats value) { return hn::IfThenZeroElse(hn::Abs(value) < splat(1e-30F), splat(1) / value); }

HWY_INLINE Floats nearest_integer(Floats value, float low, float high) {
    // Floats this large are whole numbers, so the sum rounds.
    const Floats whole = splat(0x1.8p23F);
    return (hn::Clamp(value, splat(low), splat(high)) + whole) - whole;
}

/// A vector in memory, where its lanes can be reached.
struct Lanes {
    HWY_INLINE Floats load() const { return hn::Load(floats, lane); }
    HWY_INLINE void store(Floats value) { hn::Store(value, floats, lane); }

    HWY_ALIGN float lane[lanes];
};

template <class Function>
HWY_INLINE Floats in_each_lane(Floats value, const Function& function) {
    Lanes stored;
    stored.store(value);
    for (float& lane : stored.lane) lane = function(lane);
    return stored.load();
}

HWY_INLINE void require_finite(Floats value) { require(hn::AllTrue(floats, hn::IsFinite(value)), unstorable_weight); }

HWY_INLINE Floats storable(Floats value) {
    const Floats half = in_each_lane(value, [](float lane) { return from_f16(to_f16(lane)); });
    require_finite(half);
    return half;
}

/// A value is stored as scale * level - min.
struct Line {
    Floats scale;
    Floats min;
};

HWY_INLINE Line through_zero(Floats scale) { return {scale, splat(0)}; }

HWY_INLINE Line times(const Line& factors, const Line& integers) {
    return {factors.scale * integers.scale, factors.min * integers.min};
}

struct Candidate {
    HWY_INLINE void replace(hn::Mask<decltype(floats)> where, const Candidate& other) {
        line = {hn::IfThenElse(where, other.line.scale, line.scale), hn::IfThenElse(where, other.line.min, line.min)};
        cost = hn::IfThenElse(where, other.cost, cost);
    }

    HWY_INLINE void keep_better(const Candidate& other) { replace(other.cost < cost, other); }

    Line line;
    Floats cost;
};

/// The integers that a type's codes stand for.
class Levels {
public:
    explicit Levels(const Scheme& format) : zero_(format.zero), uniform_(format.table == nullptr) {
        if (uniform_) {
            highest = static_cast<float>((1 << format.code_bits) - 1 - format.zero);
            // Kernels negate 8-bit weights, so -128 is never used.
            lowest = static_cast<float>(-std::min(format.zero, 127));
            return;
        }
        std::copy_n(format.table, 16, levels_.begin());
        std::ranges::sort(levels_);
        for (int i = 0; i < 16; ++i) {
            codes_[i] = std::find(format.table, format.table + 16, levels_[i]) - format.table;
            if (i > 0) bounds_[i] = (levels_[i - 1] + levels_[i]) / 2;
        }
        lowest = levels_.front();
        highest = levels_.back();
    }

    [[nodiscard]] HWY_INLINE Floats nearest(Floats exact) const {
        return uniform_ ? nearest_integer(exact, lowest, highest) : look_up(levels_, exact);
    }

    [[nodiscard]] HWY_INLINE Ints code(Floats level) const {
        return hn::ConvertInRangeTo(ints, uniform_ ? level + splat(zero_) : look_up(codes_, level));
    }

    float lowest = 0;
    float highest = 0;

private:
    /// An entry for each level, from the lowest.
    using Table = std::array<float, 16>;

    [[nodiscard]] HWY_INLINE Floats look_up(const Table& table, Floats exact) const {
        Floats entry = splat(table[0]);
        for (int i = 1; i < 16; ++i) entry = hn::IfThenElse(exact < splat(bounds_[i]), entry, splat(table[i]));
        return entry;
    }

    float zero_;
    bool uniform_;
    Table levels_{};
    Table codes_{};
    Table bounds_{};  ///< the least that rounds to the level
};

/// The values that share a scale.
class Span {
public:
    void open(const Levels& levels, std::span<Lanes> values) {
        levels_ = &levels;
        values_ = values;
        Floats squares = splat(0), low = values[0].load(), high = low;
        for (const Lanes& stored : values) {
            const Floats value = stored.load();
            squares += value * value;
            low = hn::Min(low, value);
            high = hn::Max(high, value);
        }
        require_finite(squares);
        // An error costs more in a large weight, which tends to meet large activations.
        const Floats per_typical = inverse(hn::Sqrt(squares / splat(values.size())));
        Floats total = splat(0), weighted = splat(0);
        for (size_t i = 0; i < values.size(); ++i) {
            const Floats importance = splat(1) + hn::Abs(values[i].load()) * per_typical;
            importance_[i] = importance;
            total += importance;
            weighted += importance * values[i].load();
        }
        low_ = low;
        high_ = high;
        total_ = total;
        value_ = weighted;
    }

    [[nodiscard]] HWY_INLINE Floats extreme() const { return hn::IfThenElse(hn::Neg(low_) > high_, low_, high_); }

    [[nodiscard]] HWY_NOINLINE Candidate with_error(const Line& line) const {
        Floats sum = splat(0);
        round(line, [&](size_t i, Floats level) HWY_ATTR {
            const Floats difference = line.scale * level - line.min - values_[i].load();
            sum += importance_[i] * difference * difference;
        });
        return {line, sum};
    }

    /// Tries the largest value at and around each end of the levels.
    [[nodiscard]] Line fit_scale() const {
        const float step = (levels_->highest - levels_->lowest) > 100 ? 3 : 0.25F;
        Candidate best{through_zero(splat(0)), splat(0)};
        for (int i = -4; i <= 4; ++i) {
            best.keep_better(refit(through_zero(extreme() / splat(levels_->lowest + step * i))));
            if (i % 2 == 0) best.keep_better(refit(through_zero(extreme() / splat(levels_->highest + step * i))));
        }
        best.keep_better(refit(best.line));
        return best.line;
    }

    /// Tries the range of the values with each end stretched or clipped a little.
    [[nodiscard]] Line fit_scale_and_min(float least_min) const {
        const Floats min = hn::Max(hn::Neg(low_), splat(least_min));
        const Floats step = (high_ + min) / splat(levels_->highest);
        Candidate best{through_zero(splat(0)), splat(0)};
        for (const float below : {-0.25F, 0.0F, 0.25F, 0.5F}) {
            for (const float above : {-0.25F, 0.0F, 0.25F, 0.5F}) {
                const Floats scale = step * splat(1 - (below + above) / levels_->highest);
                best.keep_better(refit({scale, min - splat(below) * step}, least_min));
            }
        }
        for (int turn = 0; turn < 2; ++turn) best.keep_better(refit(best.line, least_min));
        Candidate checked = with_error({step, min});
        checked.keep_better(with_error(best.line));
        return checked.line;
    }

    /// Puts each value's level in its place.
    void encode(const Line& line) const {
        round(line, [&](size_t i, Floats level) HWY_ATTR { values_[i].store(level); });
    }

private:
    /// Calls `body(index, level)` with the nearest level to each value on `line`.
    template <class Body>
    HWY_INLINE void round(const Line& line, const Body& body) const {
        const Floats step = inverse(line.scale), min = line.min;
        for (size_t i = 0; i < values_.size(); ++i) body(i, levels_->nearest((values_[i].load() + min) * step));
    }

    /// The least-squares line through the levels that `guess` picks. It has a min only if it is given the least that it
    /// may have. Its cost is its error, less that of storing zeros.
    [[nodiscard]] HWY_NOINLINE Candidate refit(const Line& guess, std::optional<float> least_min = {}) const {
        Floats level = splat(0), level_level = splat(0), level_value = splat(0);
        round(guess, [&](size_t i, Floats picked) HWY_ATTR {
            const Floats weighted = importance_[i] * picked;
            level += weighted;
            level_level += weighted * picked;
            level_value += weighted * values_[i].load();
        });
        const Floats alone = level_value * inverse(level_level);
        Candidate fit{through_zero(alone), hn::Neg(alone * level_value)};
        if (!least_min) return fit;
        const Floats spread = total_ * level_level - level * level;
        const Floats scale = (total_ * level_value - level * value_) / spread;
        const Floats min = (scale * level - value_) / total_;
        fit.replace(hn::And(spread >= splat(1), min >= splat(*least_min)),
                    {{scale, min}, min * value_ - scale * level_value});
        return fit;
    }

    const Levels* levels_;
    std::span<Lanes> values_;
    Floats low_;
    Floats high_;
    Floats importance_[32];
    Floats total_;  ///< of the importances
    Floats value_;  ///< the sum of the values, each times its importance
};

/// A block in each lane.
struct Blocks {
    Lanes values[256];  ///< which become their levels
    Lanes factor;
    Lanes min_factor;
    Lanes scales[16];  ///< of each span, in blocks of 256
    Lanes mins[16];
};

Line fit_power_of_two(const Span& span) {
    const Floats scale = in_each_lane(
        span.extreme(), [](float extreme) { return std::ldexp(1.0F, std::clamp(std::ilogb(extreme), -90, 120) - 3); });
    Candidate best = span.with_error(through_zero(scale));
    for (const float other : {0.5F, 2.0F}) best.keep_better(span.with_error(through_zero(scale * splat(other))));
    return best.line;
}

Line fit_small_block(Type type, const Span& span) {
    if (type == Type::MXFP4) return fit_power_of_two(span);
    // With 255 levels a search gains nothing that shows.
    if (type == Type::Q8_0) return through_zero(storable(hn::Abs(span.extreme()) / splat(127)));
    const float any_min = std::numeric_limits<float>::lowest();
    const Line line = scheme(type).has_mins ? span.fit_scale_and_min(any_min) : span.fit_scale();
    return {storable(line.scale), storable(line.min)};
}

void encode_small_blocks(Type type, const Levels& levels, Blocks& blocks) {
    Span span;
    span.open(levels, std::span(blocks.values, 32));
    const Line line = fit_small_block(type, span);
    blocks.factor.store(line.scale);
    blocks.min_factor.store(line.min);
    span.encode(line);
}

/// The integers that the scales and mins of a block of 256 may be. `far` is the end with the larger magnitude.
struct ScaleRange {
    float low;
    float high;

    [[nodiscard]] float far() const { return low < 0 ? low : high; }
    [[nodiscard]] HWY_INLINE Line nearest(const Line& exact) const {
        return {nearest_integer(exact.scale, low, high), nearest_integer(exact.min, low, high)};
    }
};

ScaleRange scale_range(Type type) {
    if (type == Type::Q2_K) return {0, 15};
    if (type == Type::Q6_K) return {-128, 127};
    return scheme(type).has_mins ? ScaleRange{0, 63} : ScaleRange{-32, 31};
}

/// Picks the integer scale and min near `wanted` that serve the span best.
Line choose_integers(const Span& span, const Line& wanted, const Line& factors, ScaleRange range, bool has_mins) {
    const Line middle = range.nearest(times({inverse(factors.scale), inverse(factors.min)}, wanted));
    Candidate best{middle, span.with_error(times(factors, middle)).cost};
    const int min_reach = has_mins ? 1 : 0;
    for (int s = -1; s <= 1; ++s) {
        for (int m = -min_reach; m <= min_reach; ++m) {
            if (s == 0 && m == 0) continue;
            const Line integers = range.nearest({middle.scale + splat(s), middle.min + splat(m)});
            best.keep_better({integers, span.with_error(times(factors, integers)).cost});
        }
    }
    return best.line;
}

void encode_large_blocks(Type type, const Levels& levels, Blocks& blocks) {
    const Scheme& format = scheme(type);
    const int width = format.scale_span;
    Span spans[16];
    Line lines[16];
    Line largest = through_zero(splat(0));
    for (int s = 0; s < 256 / width; ++s) {
        spans[s].open(levels, std::span(blocks.values + s * width, width));
        lines[s] = format.has_mins ? spans[s].fit_scale_and_min(0) : spans[s].fit_scale();
        largest = {hn::IfThenElse(hn::Abs(lines[s].scale) > hn::Abs(largest.scale), lines[s].scale, largest.scale),
                   hn::Max(largest.min, lines[s].min)};
    }
    const ScaleRange range = scale_range(type);
    const Line factors{storable(largest.scale / splat(range.far())), storable(largest.min / splat(range.high))};
    blocks.factor.store(factors.scale);
    blocks.min_factor.store(factors.min);
    for (int s = 0; s < 256 / width; ++s) {
        const Line integers = choose_integers(spans[s], lines[s], factors, range, format.has_mins);
        blocks.scales[s].store(integers.scale);
        blocks.mins[s].store(integers.min);
        spans[s].encode(times(factors, integers));
    }
}

/// Spare lanes repeat the last of the `count` blocks.
void load_blocks(const float* values, int count, int size, Blocks& blocks) {
    for (int first = 0; first < size; first += lanes) {
        Floats rows[lanes];
        for (int i = 0; i < lanes; ++i) rows[i] = hn::LoadU(floats, values + std::min(i, count - 1) * size + first);
        // Perfect shuffles transpose the square.
        for (int done = 1; done < lanes; done *= 2) {
            Floats shuffled[lanes];
            for (int i = 0; i < lanes / 2; ++i) {
                shuffled[2 * i] = hn::InterleaveWholeLower(floats, rows[i], rows[i + lanes / 2]);
                shuffled[2 * i + 1] = hn::InterleaveWholeUpper(floats, rows[i], rows[i + lanes / 2]);
            }
            for (int i = 0; i < lanes; ++i) rows[i] = shuffled[i];
        }
        for (int i = 0; i < lanes; ++i) blocks.values[first + i].store(rows[i]);
    }
}

void store_blocks(Type type, const Levels& levels, const Blocks& blocks, int count, std::byte* out) {
    const int size = info(type).block, span = scheme(type).scale_span;
    HWY_ALIGN int32_t quads[256 / 4][lanes];
    for (int quad = 0; quad < size / 4; ++quad) {
        Ints codes = hn::Zero(ints);
        for (int i = 3; i >= 0; --i) codes = hn::ShiftLeft<8>(codes) | levels.code(blocks.values[4 * quad + i].load());
        hn::Store(codes, ints, quads[quad]);
    }
    Codes codes;
    for (int first = 0; first < count; first += 256 / size) {
        const int together = std::min(256 / size, count - first);
        for (int index = 0, lane = first; index < together; ++index, ++lane) {
            codes.factor[index] = blocks.factor.lane[lane];
            codes.min_factor[index] = blocks.min_factor.lane[lane];
            for (int quad = 0; quad < size / 4; ++quad)
                std::memcpy(&codes.codes[index * size + 4 * quad], &quads[quad][lane], 4);
        }
        for (int i = 0; size == 256 && i < 16; ++i) {
            codes.scales[i] = static_cast<int8_t>(blocks.scales[span == 16 ? i : i / 2].lane[first]);
            codes.mins[i] = static_cast<uint8_t>(blocks.mins[span == 16 ? i : i / 2].lane[first]);
        }
        pack(type, codes, together * size, out + bytes_of(type, first * size));
    }
}

void search(Type type, const float* values, int64_t count, std::byte* out) {
    const Levels levels(scheme(type));
    const int size = info(type).block;
    Blocks blocks;
    for (int64_t done = 0; done < count; done += lanes * size) {
        const int used = std::min<int64_t>(lanes, (count - done) / size);
        load_blocks(values + done, used, size, blocks);
        size == 32 ? encode_small_blocks(type, levels, blocks) : encode_large_blocks(type, levels, blocks);
        store_blocks(type, levels, blocks, used, out + bytes_of(type, done));
    }
}
