// One row's step of Scan and DeltaRule. Four lines of the state go together, to share loads and sums across lanes.

/// line = decay line + amount write, and y = the new line's dot product with `read`.
template <int Lines>
HWY_INLINE void update_lines(const Recurrence& step, int first, Four amounts) {
    float amount[4];
    hn::StoreU(amounts, four_floats, amount);
    float* lines = step.state + first * step.size;
    Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    each(step.size, [&](int column, auto n) HWY_ATTR __attribute__((always_inline)) {
        const Floats write = load(step.write + column, n), read = load(step.read + column, n);
        UNROLLED for (int i = 0; i < Lines; ++i) {
            float* at = lines + i * step.size + column;
            const Floats value = hn::MulAdd(load(at, n), splat(step.decay), splat(amount[i]) * write);
            store(value, at, n);
            sums[i] = hn::MulAdd(value, read, sums[i]);
        }
    });
    hn::StoreN(sum_each(sums), four_floats, step.y + first, Lines);
}

/// Each line's amount is `rate` times its element of `amounts`, which may be `y`.
void update_state(const Recurrence& shared, const float* amounts) {
    const Recurrence step = shared;
    const Four rate = hn::Set(four_floats, step.rate);
    int p = 0;
    for (; p + 4 <= step.lines; p += 4) update_lines<4>(step, p, rate * hn::LoadU(four_floats, amounts + p));
    for (; p < step.lines; ++p) update_lines<1>(step, p, rate * hn::Set(four_floats, amounts[p]));
}

void scan(const Recurrence& step) { update_state(step, step.x); }

void delta_rule(const Recurrence& step) {
    // Two passes, so that no line waits for its own sum.
    for (int p = 0; p < step.lines; p += 4) {
        const int count = std::min(4, step.lines - p);
        Four recalled;
        dot_four<1>(step.state + p * step.size, step.size, count, &step.write, step.size,
                    along_rows<float>(step.size, 4 * sizeof(float) * step.size), &recalled);
        const Four wanted = hn::LoadN(four_floats, step.x + p, count);
        hn::StoreN(hn::NegMulAdd(hn::Set(four_floats, step.decay), recalled, wanted), four_floats, step.y + p, count);
    }
    update_state(step, step.y);
}
