#include "common.h"

#ifdef __x86_64__
#include <immintrin.h>

// The tests can emulate these instructions where the processor lacks them.
#if defined(EMULATED)
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni,fma,f16c")
#endif

#define VARIANT(name) name##_avx512
#define LANES 16
#define FLOAT_TOKENS 12
#define GRID_TOKENS 6
#include "vectors.h"

struct Dots {
    ints first, second;
};

struct Sums {
    ints rows;
};

INLINE floats fused(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE floats rounded_down(floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF); }
INLINE floats load_float16(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }
INLINE ints load_shorts(const void *source) { return (ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)); }
INLINE ints load_bytes(const void *source) { return (ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(source)); }
INLINE ints load_signed_bytes(const void *source) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(source)); }
INLINE void keep_in_memory(shorts *values) { __asm__("" : "+m"(*values)); }

INLINE floats load_fp8(const void *source, bool is_e4m3) {
    few_shorts codes = (few_shorts)_mm256_cvtepu8_epi16(_mm_loadu_si128(source)) << 8;
    return _mm512_cvtph_ps((__m256i)(is_e4m3 ? E4M3_AS_FLOAT16(codes) : codes));
}

INLINE bytes look_up_bytes(const uint8_t table[16], bytes indices) {
    return (bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

INLINE floats look_up_floats(const float table[16], ints indices) {
    return _mm512_permutexvar_ps((__m512i)indices, _mm512_loadu_ps(table));
}

// The halves are the first two and the last two of every four rows.
INLINE shorts join_bytes(bytes low, bytes high, int half) {
    __m512i a = (__m512i)low, b = (__m512i)high;
    return (shorts)(half ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
}

INLINE Dots add_dots(Dots dots, shorts first, shorts second, const int16_t x[4]) {
    __m512i everywhere = _mm512_broadcastq_epi64(_mm_loadl_epi64((const void *)x));
    dots.first = (ints)_mm512_dpwssd_epi32((__m512i)dots.first, (__m512i)first, everywhere);
    dots.second = (ints)_mm512_dpwssd_epi32((__m512i)dots.second, (__m512i)second, everywhere);
    return dots;
}

INLINE ints total_of(Dots dots) {
    __m512 first = (__m512)dots.first, second = (__m512)dots.second;
    return (ints)_mm512_shuffle_ps(first, second, 0x88) + (ints)_mm512_shuffle_ps(first, second, 0xDD);
}

INLINE Sums add_unit(Sums sums, shorts unit, const void *x, bool is_wide) {
    __m512i rows = (__m512i)sums.rows, codes = (__m512i)unit, everywhere = _mm512_set1_epi32(*(const int32_t *)x);
    rows = is_wide ? _mm512_dpwssd_epi32(rows, codes, everywhere) : _mm512_dpbusd_epi32(rows, codes, everywhere);
    return (Sums){(ints)rows};
}

INLINE ints total_of_units(Sums sums, bool is_wide) { return (void)is_wide, sums.rows; }

#include "kernels.h"

#if defined(__clang__) && !defined(EMULATED)
#pragma clang attribute pop
#endif
#endif
