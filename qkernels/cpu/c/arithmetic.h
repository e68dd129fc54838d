// Vector operations that the compiler can spell for any instruction set.

#if LANES == 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f)                                                                                                   \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#endif

// Lane i of the result is lane source(i) of a and b, side by side.
#ifdef __clang__
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, EACH_LANE(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (ints){EACH_LANE(source)})
#endif
#define SAME(i) (i)
#define EVEN(i) (2 * (i))
#define ODD(i) (2 * (i) + 1)
#define FIRST_PAIRS(i) ((i) / 2 + (i) % 2 * LANES)
#define LAST_PAIRS(i) (FIRST_PAIRS(i) + LANES / 2)

INLINE ints lane_numbers(void) { return (ints){EACH_LANE(SAME)}; }
INLINE floats evens(floats a, floats b) { return SHUFFLE(a, b, EVEN); }
INLINE floats odds(floats a, floats b) { return SHUFFLE(a, b, ODD); }
INLINE floats add_pairs(floats a, floats b) { return evens(a, b) + odds(a, b); }

// One half of (a[0], b[0], a[1], b[1], ...).
INLINE floats pairs_of(floats a, floats b, int half) {
    return half ? SHUFFLE(a, b, LAST_PAIRS) : SHUFFLE(a, b, FIRST_PAIRS);
}

INLINE floats load(const void *source) {
    floats values;
    memcpy(&values, source, sizeof values);
    return values;
}

INLINE void store(void *target, floats values) { memcpy(target, &values, sizeof values); }
INLINE floats everywhere(float value) { return value - (floats){0}; }

INLINE floats pair_everywhere(const float pair[2]) {
    int64_t bits;
    memcpy(&bits, pair, sizeof bits);
    return (floats)((longs){0} + bits);
}

INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }
INLINE ints choose_ints(ints is_first, ints first, ints second) { return (is_first & first) | (~is_first & second); }
INLINE floats choose(ints is_first, floats a, floats b) { return (floats)choose_ints(is_first, (ints)a, (ints)b); }
INLINE floats absolute(floats x) { return (floats)((ints)x & 0x7FFFFFFF); }

// A NaN stays one.
INLINE floats clamp(floats x, float least, float most) {
    return choose(x > most, everywhere(most), choose(x < least, everywhere(least), x));
}

// To nearest even, for magnitudes below 2^22: the addend's last place is 1.
INLINE ints to_nearest_ints(floats x) { return (ints)(x + 0x1.8p23f) - 0x4B400000; }

INLINE float sum_of(floats values) {
    UNROLLED for (int width = LANES; width > 1; width /= 2)
        values = add_pairs(values, values);
    return values[0];
}

INLINE float largest_of(floats values) {
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        floats even = evens(values, values), odd = odds(values, values);
        values = choose(even > odd, even, odd);
    }
    return values[0];
}

// Of whole vectors. Compared as integers, a NaN is the largest of all.
INLINE float largest_magnitude(const float *values, count length) {
    ints largest = {0};
    for (count i = 0; i < length; i += LANES) {
        ints own = (ints)absolute(load(values + i));
        largest = choose_ints(own > largest, own, largest);
    }
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        ints even = (ints)evens((floats)largest, (floats)largest), odd = (ints)odds((floats)largest, (floats)largest);
        largest = choose_ints(even > odd, even, odd);
    }
    return ((floats)largest)[0];
}

// 2^x, to about 2e-7. It is 0 below 2^-100, which keeps slow subnormal numbers out of the sums that follow.
INLINE floats power_of_two(floats x) {
    static const float taylor[] = {1.540353e-4f, 1.3333558e-3f, 9.618129e-3f, 5.550411e-2f, 0.2402265f, 0.6931472f, 1};
    floats inside = clamp(x, -100, 126), series = everywhere(taylor[0]);
    ints whole = to_nearest_ints(inside);
    UNROLLED for (int i = 1; i < 7; i++)
        series = fused(series, inside - to_floats(whole), everywhere(taylor[i]));
    return (floats)((ints)(series * (floats)((whole + 127) << 23)) & ~(x < -100));
}

#define LOG2_E 1.4426950408889634f

INLINE floats sigmoid(floats x) { return 1 / (1 + power_of_two(x * -LOG2_E)); }
