// The vector types, for an instruction set that has defined LANES, and the operations that it must then define.
//
// Arithmetic, comparisons and shifts are the compiler's own operators. A cast between vectors keeps the bits.

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES)));
typedef int16_t few_shorts __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef int64_t longs __attribute__((vector_size(4 * LANES)));

// From a code in the high byte of each short.
#define E4M3_AS_FLOAT16(codes) (((codes) >> 1) & (int16_t)0xBF80)

// For each of LANES rows, a sum of products of int16, in whatever form is quickest to add to.
typedef struct Dots Dots;
// Likewise, for units of four bytes from each row.
typedef struct Sums Sums;

// a * b + c.
INLINE floats fused(floats a, floats b, floats c);
// If a is a NaN, these return b.
INLINE floats larger(floats a, floats b);
INLINE floats smaller(floats a, floats b);
// For x from 0 to 2^31.
INLINE floats rounded_down(floats x);
// LANES values: float16; e4m3 as value / 256, which is what its bits mean in a float16; e5m2, which is a float16's
// high byte; and integers, which are unsigned unless the name says otherwise.
INLINE floats load_float16(const void *source);
INLINE floats load_fp8(const void *source, bool is_e4m3);
INLINE ints load_shorts(const void *source);
INLINE ints load_bytes(const void *source);
INLINE ints load_signed_bytes(const void *source);
// For a vector that will be read in halves. Some processors convert them quicker from memory.
INLINE void keep_in_memory(shorts *values);
// Each index is below 16.
INLINE bytes look_up_bytes(const uint8_t table[16], bytes indices);
INLINE floats look_up_floats(const float table[16], ints indices);
// Both have four bytes for each row. Join them into four int16 for each row, of which a vector holds only one half.
INLINE shorts join_bytes(bytes low, bytes high, int half);
// Add the products of those halves and four int16, which are the same for every row.
INLINE Dots add_dots(Dots dots, shorts first, shorts second, const int16_t x[4]);
INLINE ints total_of(Dots dots);
// A unit is four unsigned bytes, or two int16 if it is wide, and x is as many signed ones. For bytes, the products of
// every other column must add up to less than 2^15.
INLINE Sums add_unit(Sums sums, shorts unit, const void *x, bool is_wide);
INLINE ints total_of_units(Sums sums, bool is_wide);
