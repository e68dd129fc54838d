// The vector types, for an instruction set that has defined LANES, and the operations that it must then define.
//
// Arithmetic, comparisons and shifts are the compiler's own operators. A cast between vectors keeps the bits.

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef int64_t longs __attribute__((vector_size(4 * LANES)));

// For each of LANES rows, a sum of products of int16, in whatever form is quickest to add to.
typedef struct Dots Dots;

// a * b + c.
INLINE floats fused(floats a, floats b, floats c);
// LANES shorts, as the low half of a vector.
INLINE shorts load_shorts(const void *source);
// LANES bytes, without sign.
INLINE ints load_bytes(const void *source);
// LANES bytes, as the high bytes of the low half of a vector.
INLINE shorts load_high_bytes(const void *source);
// The low (0) or the high (1) half of the shorts: as float16, and without sign.
INLINE floats from_float16(shorts values, int half);
INLINE ints from_shorts(shorts values, int half);
// Each index is below 16.
INLINE bytes look_up_bytes(const uint8_t table[16], bytes indices);
INLINE floats look_up_floats(const float table[16], ints indices);
// Both have four bytes for each row. Join them into four int16 for each row, of which a vector holds only one half.
INLINE shorts join_bytes(bytes low, bytes high, int half);
// Add the products of those halves and four int16, which are the same for every row.
INLINE Dots add_dots(Dots dots, shorts first, shorts second, const int16_t x[4]);
INLINE ints total_of(Dots dots);
