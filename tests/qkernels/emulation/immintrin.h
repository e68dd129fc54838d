// AVX-512 as SIMDe emulates it, and the few instructions that its older releases lack.
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#define BY_LANE(Result, value)                                                                                         \
    ({                                                                                                                 \
        Result __attribute__((vector_size(64))) out;                                                                   \
        for (int i = 0; i < 16; i++)                                                                                   \
            out[i] = (value);                                                                                          \
        out;                                                                                                           \
    })
#define LANE(Type, vector, index) ((Type __attribute__((vector_size(sizeof(vector)))))(vector))[index]

#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_shuffle_ps
#undef _mm512_dpwssd_epi32
#define _mm512_cvtph_ps(a) BY_LANE(float, LANE(_Float16, a, i))
#define _mm512_cvtepu16_epi32(a) BY_LANE(int32_t, LANE(uint16_t, a, i))
#define _mm512_cvtepu8_epi32(a) BY_LANE(int32_t, LANE(uint8_t, a, i))
#define _mm512_cvtepi8_epi32(a) BY_LANE(int32_t, LANE(int8_t, a, i))
#define _mm512_shuffle_ps(a, b, picks) BY_LANE(float, (i % 4 < 2 ? a : b)[i / 4 * 4 + ((picks) >> i % 4 * 2 & 3)])
#define PRODUCT(a, b, index) LANE(int16_t, a, index) * LANE(int16_t, b, index)
#define _mm512_dpwssd_epi32(sums, a, b)                                                                                \
    (__m512i)BY_LANE(int32_t, LANE(int32_t, sums, i) + PRODUCT(a, b, 2 * i) + PRODUCT(a, b, 2 * i + 1))
