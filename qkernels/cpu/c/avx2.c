#include "common.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define VARIANT(name) name##_avx2
#define LANES 8
#define FLOAT_TOKENS 5
#define GRID_TOKENS 4
#include "vectors.h"

struct Dots {
    ints first, second;
};

struct Sums {
    ints rows;
};

INLINE floats fused(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE floats rounded_down(floats x) { return _mm256_floor_ps(x); }
INLINE floats load_float16(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
INLINE ints load_shorts(const void *source) { return (ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(source)); }
INLINE ints load_bytes(const void *source) { return (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)); }
INLINE ints load_signed_bytes(const void *source) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source)); }
INLINE void keep_in_memory(shorts *values) { __asm__("" : "+m"(*values)); }

INLINE floats load_fp8(const void *source, bool is_e4m3) {
    few_shorts codes = (few_shorts)_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadl_epi64(source));
    return _mm256_cvtph_ps((__m128i)(is_e4m3 ? E4M3_AS_FLOAT16(codes) : codes));
}

INLINE bytes look_up_bytes(const uint8_t table[16], bytes indices) {
    __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (bytes)_mm256_shuffle_epi8(both, (__m256i)indices);
}

INLINE floats look_up_floats(const float table[16], ints indices) {
    __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)indices);
    __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)indices);
    return _mm256_blendv_ps(low, high, (__m256)(indices << 28));
}

// The halves are the first two and the last two of every four rows.
INLINE shorts join_bytes(bytes low, bytes high, int half) {
    __m256i a = (__m256i)low, b = (__m256i)high;
    return (shorts)(half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
}

INLINE Dots add_dots(Dots dots, shorts first, shorts second, const int16_t x[4]) {
    __m256i everywhere = _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)x));
    dots.first += (ints)_mm256_madd_epi16((__m256i)first, everywhere);
    dots.second += (ints)_mm256_madd_epi16((__m256i)second, everywhere);
    // Integer sums may be reordered, and a compiler that does so runs out of registers.
    __asm__("" : "+x"(dots.first), "+x"(dots.second));
    return dots;
}

INLINE ints total_of(Dots dots) { return (ints)_mm256_hadd_epi32((__m256i)dots.first, (__m256i)dots.second); }

INLINE Sums add_unit(Sums sums, shorts unit, const void *x, bool is_wide) {
    __m256i everywhere = _mm256_set1_epi32(*(const int32_t *)x);
    sums.rows = is_wide ? sums.rows + (ints)_mm256_madd_epi16((__m256i)unit, everywhere)
                        : (ints)((shorts)sums.rows + (shorts)_mm256_maddubs_epi16((__m256i)unit, everywhere));
    __asm__("" : "+x"(sums.rows));
    return sums;
}

INLINE ints total_of_units(Sums sums, bool is_wide) {
    return is_wide ? sums.rows : (ints)_mm256_madd_epi16((__m256i)sums.rows, _mm256_set1_epi16(1));
}

// With no instruction that both multiplies and adds, multiplies are what widened.h should save.
#define SAVES_MULTIPLIES
INLINE ints multiply_units(shorts a, shorts b) { return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE void keep_in_register(ints *values) { __asm__("" : "+x"(*values)); }

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
