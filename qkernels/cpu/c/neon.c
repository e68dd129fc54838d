#include "common.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define VARIANT(name) name##_neon
#define LANES 4
#define FLOAT_TOKENS 10
#define GRID_TOKENS 4
#include "vectors.h"

struct Dots {
    int32x4_t rows[4];
};

struct Sums {
    ints low, high;
};

INLINE floats fused(floats a, floats b, floats c) {
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE floats larger(floats a, floats b) { return (floats)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats smaller(floats a, floats b) { return (floats)vminnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats rounded_down(floats x) { return (floats)vrndmq_f32((float32x4_t)x); }
INLINE floats load_float16(const void *source) { return (floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(source))); }
INLINE ints load_shorts(const void *source) { return (ints)vmovl_u16(vreinterpret_u16_u8(vld1_u8(source))); }
INLINE void keep_in_memory(shorts *values) { (void)values; }

INLINE ints load_bytes(const void *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return (ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word))));
}

INLINE ints load_signed_bytes(const void *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return (ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word))));
}

INLINE floats load_fp8(const void *source, bool is_e4m3) {
    few_shorts codes = (few_shorts)vmovn_s32((int32x4_t)load_bytes(source)) << 8;
    return (floats)vcvt_f32_f16((float16x4_t)(is_e4m3 ? E4M3_AS_FLOAT16(codes) : codes));
}

INLINE bytes look_up_bytes(const uint8_t table[16], bytes indices) {
    return (bytes)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE floats look_up_floats(const float table[16], ints indices) {
    return (floats)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)(indices * 0x04040404 + 0x03020100));
}

// The halves are the first two and the last two rows.
INLINE shorts join_bytes(bytes low, bytes high, int half) {
    uint8x16_t a = (uint8x16_t)low, b = (uint8x16_t)high;
    return (shorts)(half ? vzip2q_u8(a, b) : vzip1q_u8(a, b));
}

INLINE Dots add_dots(Dots dots, shorts first, shorts second, const int16_t x[4]) {
    int16x8_t twice = vcombine_s16(vld1_s16(x), vld1_s16(x));
    dots.rows[0] = vmlal_s16(dots.rows[0], vget_low_s16((int16x8_t)first), vget_low_s16(twice));
    dots.rows[1] = vmlal_high_s16(dots.rows[1], (int16x8_t)first, twice);
    dots.rows[2] = vmlal_s16(dots.rows[2], vget_low_s16((int16x8_t)second), vget_low_s16(twice));
    dots.rows[3] = vmlal_high_s16(dots.rows[3], (int16x8_t)second, twice);
    return dots;
}

INLINE ints total_of(Dots dots) {
    return (ints)vpaddq_s32(vpaddq_s32(dots.rows[0], dots.rows[1]), vpaddq_s32(dots.rows[2], dots.rows[3]));
}

// Each column has a sum of its own. Codes in bytes are small enough to pass for signed ones.
INLINE Sums add_unit(Sums sums, shorts unit, const void *x, bool is_wide) {
    int32x4_t everywhere = vld1q_dup_s32(x);
    if (is_wide) {
        int16x8_t a = (int16x8_t)unit, b = (int16x8_t)everywhere;
        return (Sums){(ints)vmlal_s16((int32x4_t)sums.low, vget_low_s16(a), vget_low_s16(b)),
                      (ints)vmlal_high_s16((int32x4_t)sums.high, a, b)};
    }
    int8x16_t a = (int8x16_t)unit, b = (int8x16_t)everywhere;
    return (Sums){(ints)vmlal_s8((int16x8_t)sums.low, vget_low_s8(a), vget_low_s8(b)),
                  (ints)vmlal_high_s8((int16x8_t)sums.high, a, b)};
}

INLINE ints total_of_units(Sums sums, bool is_wide) {
    return (ints)(is_wide ? vpaddq_s32((int32x4_t)sums.low, (int32x4_t)sums.high)
                          : vpaddlq_s16(vpaddq_s16((int16x8_t)sums.low, (int16x8_t)sums.high)));
}

#include "kernels.h"
#endif
