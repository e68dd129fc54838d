// What every instruction set shares. A kernel takes one struct of 8-byte fields, which `library.py` fills in order.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
// For large functions, which gcc would compile again for a caller's constant arguments.
#ifdef __clang__
#define COMPILED_ONCE static
#else
#define COMPILED_ONCE static __attribute__((noclone, noinline))
#endif
#define EXPORTED __attribute__((visibility("default")))
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef int64_t count;

// The weights of a grid that share a scale.
#define GRID_GROUP 32

// The types of elements and weights, in the order of `library.py`. PACKED is integers of any width.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, FP8, FP8_E5M2, NF4, INT4, INT8, PACKED } Type;

// A contiguous tensor. A missing one has no data.
typedef struct {
    char *data;
    count type;
} Array;

INLINE count bits_of(Type type) {
    return type == FLOAT32 ? 32 : type == NF4 || type == INT4 ? 4 : type <= BFLOAT16 ? 16 : 8;
}

INLINE char *element(Array array, count index) { return array.data + index * (bits_of(array.type) / 8); }

// Call work(job, first, stop) on ranges that cover 0 to `tasks`, on PyTorch's threads. None but the last has fewer
// than `fewest` tasks.
typedef void Work(const void *job, count first, count stop);
void share_out(Work *work, const void *job, count tasks, count fewest);

// Waits until another process has raised the counter to `least`.
void wait_until(const _Atomic count *counter, count least);

static const float NF4_LEVELS[16] = {
    -1.0f,
    -0.6961928009986877f,
    -0.5250730514526367f,
    -0.39491748809814453f,
    -0.28444138169288635f,
    -0.18477343022823334f,
    -0.09105003625154495f,
    0.0f,
    0.07958029955625534f,
    0.16093020141124725f,
    0.24611230194568634f,
    0.33791524171829224f,
    0.44070982933044434f,
    0.5626170039176941f,
    0.7229568362236023f,
    1.0f,
};
