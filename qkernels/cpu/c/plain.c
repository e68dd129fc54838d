// For any processor. The compiler uses what vector instructions every one of its kind has.
#include "common.h"

// Few processors need this one, and unrolled it would take most of the time of an install.
#undef UNROLLED
#define UNROLLED ROLLED
#define ONLY_TILES_BLOCKS true

#define VARIANT(name) name##_plain
#define LANES 4
#define FLOAT_TOKENS 5
#define GRID_TOKENS 2
#include "vectors.h"

#define EACH(type, length, value)                                                                                      \
    type result;                                                                                                       \
    for (int i = 0; i < (length); i++)                                                                                 \
        result[i] = (value);                                                                                           \
    return result

struct Dots {
    ints sums;
};

struct Sums {
    ints rows;
};

INLINE floats fused(floats a, floats b, floats c) { return a * b + c; }
INLINE floats larger(floats a, floats b) { return (floats)(((a > b) & (ints)a) | (~(a > b) & (ints)b)); }
INLINE floats smaller(floats a, floats b) { return (floats)(((a < b) & (ints)a) | (~(a < b) & (ints)b)); }
INLINE floats rounded_down(floats x) { return __builtin_convertvector(__builtin_convertvector(x, ints), floats); }

INLINE ints load_shorts(const void *source) { EACH(ints, LANES, ((const uint16_t *)source)[i]); }
INLINE ints load_bytes(const void *source) { EACH(ints, LANES, ((const uint8_t *)source)[i]); }
INLINE ints load_signed_bytes(const void *source) { EACH(ints, LANES, ((const int8_t *)source)[i]); }
INLINE void keep_in_memory(shorts *values) { (void)values; }

INLINE floats from_float16(ints bits) {
    ints magnitude = bits & 0x7FFF, is_subnormal = magnitude < 0x400;
    ints normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
    ints subnormal = (ints)(__builtin_convertvector(magnitude, floats) * 0x1p-24f);
    return (floats)((is_subnormal & subnormal) | (~is_subnormal & normal) | ((bits & 0x8000) << 16));
}

INLINE floats load_float16(const void *source) { return from_float16(load_shorts(source)); }

INLINE floats load_fp8(const void *source, bool is_e4m3) {
    ints codes = load_bytes(source) << 24 >> 16;
    return from_float16(is_e4m3 ? E4M3_AS_FLOAT16(codes) : codes);
}

// Inlined, its sixteen loads would be most of the code.
COMPILED_ONCE bytes each_looked_up(const uint8_t *table, bytes indices) { EACH(bytes, 4 * LANES, table[indices[i]]); }
INLINE bytes look_up_bytes(const uint8_t table[16], bytes indices) { return each_looked_up(table, indices); }
INLINE floats look_up_floats(const float table[16], ints indices) { EACH(floats, LANES, table[indices[i]]); }

// The halves are each row's even and odd columns.
INLINE shorts join_bytes(bytes low, bytes high, int half) {
    return half ? (((shorts)low >> 8) & 0xFF) | ((shorts)high & -0x100) : ((shorts)low & 0xFF) | ((shorts)high << 8);
}

INLINE Dots add_dots(Dots dots, shorts first, shorts second, const int16_t x[4]) {
    ints even = (ints)first, odd = (ints)second;
    return (Dots){dots.sums + (even << 16 >> 16) * x[0] + (odd << 16 >> 16) * x[1] + (even >> 16) * x[2] +
                  (odd >> 16) * x[3]};
}

INLINE ints total_of(Dots dots) { return dots.sums; }

INLINE Sums add_unit(Sums sums, shorts unit, const void *x, bool is_wide) {
    const int16_t *two = x;
    const int8_t *four = x;
    if (is_wide)
        return (Sums){sums.rows + ((ints)unit << 16 >> 16) * two[0] + ((ints)unit >> 16) * two[1]};
    const shorts even = (shorts)((words){0} + ((uint16_t)four[0] | (uint32_t)four[2] << 16));
    const shorts odd = (shorts)((words){0} + ((uint16_t)four[1] | (uint32_t)four[3] << 16));
    return (Sums){(ints)((shorts)sums.rows + (unit & 0xFF) * even + (unit >> 8) * odd)};
}

INLINE ints total_of_units(Sums sums, bool is_wide) {
    return is_wide ? sums.rows : (sums.rows << 16 >> 16) + (sums.rows >> 16);
}

#include "kernels.h"
