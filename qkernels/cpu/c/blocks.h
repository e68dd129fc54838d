// Grids and the kinds of codecs/blocks.py, whose codes are packed as in packed.h.
//
// A weight is (the integer for its code - `block_zero`) * its step * `block_unit` + its offset. Subscales and
// suboffsets lie as scales do, a byte to a unit.

typedef enum { EVEN_LEVELS, E2M1_LEVELS, NONLINEAR_LEVELS } Levels;
typedef enum { GRID_SCALES, POWERS_OF_TWO, FLOAT16_SCALES, INT8_NESTED, INT4_NESTED, E4M3_NESTED } Scaling;

typedef struct {
    int bits;
    int slot;  // the bits of each integer as the matmul takes it, and of each of x
    Levels levels;
    Scaling scaling;
    int subgroup;  // the columns that share a step
    bool has_offsets;
} Scheme;

// In the order of panel_matrix.py. The second name is that of the scheme whose code multiplies its tiles.
#define EACH_SCHEME(f)                                                                                                 \
    f(GRID2, SYM4, 2, 8, EVEN_LEVELS, GRID_SCALES, 32, false)                                                          \
    f(GRID3, SYM4, 3, 8, EVEN_LEVELS, GRID_SCALES, 32, false)                                                          \
    f(GRID4, SYM4, 4, 8, EVEN_LEVELS, GRID_SCALES, 32, false)                                                          \
    f(GRID5, SYM5, 5, 8, EVEN_LEVELS, GRID_SCALES, 32, false)                                                          \
    f(GRID6, SYM8, 6, 16, EVEN_LEVELS, GRID_SCALES, 32, false)                                                         \
    f(GRID7, SYM8, 7, 16, EVEN_LEVELS, GRID_SCALES, 32, false)                                                         \
    f(GRID8, SYM8, 8, 16, EVEN_LEVELS, GRID_SCALES, 32, false)                                                         \
    f(SYM4, SYM4, 4, 8, EVEN_LEVELS, FLOAT16_SCALES, 32, false)                                                        \
    f(SYM5, SYM5, 5, 8, EVEN_LEVELS, FLOAT16_SCALES, 32, false)                                                        \
    f(SYM8, SYM8, 8, 16, EVEN_LEVELS, FLOAT16_SCALES, 32, false)                                                       \
    f(AFFINE4, AFFINE4, 4, 8, EVEN_LEVELS, FLOAT16_SCALES, 32, true)                                                   \
    f(AFFINE5, AFFINE5, 5, 8, EVEN_LEVELS, FLOAT16_SCALES, 32, true)                                                   \
    f(NONLINEAR4, SYM8, 4, 16, NONLINEAR_LEVELS, FLOAT16_SCALES, 32, false)                                            \
    f(SYM3_NESTED, SYM3_NESTED, 3, 8, EVEN_LEVELS, INT8_NESTED, 16, false)                                             \
    f(SYM6_NESTED, SYM6_NESTED, 6, 8, EVEN_LEVELS, INT8_NESTED, 16, false)                                             \
    f(AFFINE2_NESTED, AFFINE2_NESTED, 2, 8, EVEN_LEVELS, INT4_NESTED, 16, true)                                        \
    f(AFFINE4_NESTED, AFFINE4, 4, 8, EVEN_LEVELS, INT8_NESTED, 32, true)                                               \
    f(AFFINE5_NESTED, AFFINE5, 5, 8, EVEN_LEVELS, INT8_NESTED, 32, true)                                               \
    f(NONLINEAR4_NESTED, SYM8, 4, 16, NONLINEAR_LEVELS, INT8_NESTED, 32, false)                                        \
    f(MXFP4, SYM5, 4, 8, E2M1_LEVELS, POWERS_OF_TWO, 32, false)                                                        \
    f(NVFP4, SYM3_NESTED, 4, 8, E2M1_LEVELS, E4M3_NESTED, 16, false)

#define SCHEME_NAME(name, ...) name,
#define SCHEME_FIELDS(name, tiles_as, ...) {__VA_ARGS__},
enum { EACH_SCHEME(SCHEME_NAME) };
static const Scheme SCHEMES[] = {EACH_SCHEME(SCHEME_FIELDS)};

// The matmul takes unsigned integers: twice E2M1's levels, and the nonlinear ones, each plus its zero.
#define E2M1_ZERO 12
#define NONLINEAR_ZERO 128
static const uint8_t E2M1_INTEGERS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
static const uint8_t NONLINEAR_INTEGERS[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

INLINE bool has_scheme(const Matrix *m) { return m->scheme >= 0; }
INLINE bool is_nested(Scheme s) { return s.scaling >= INT8_NESTED; }
INLINE int subgroups_in_run(Scheme s) { return s.subgroup == 16 ? 2 : 1; }
// The bytes of subscales that a row has for each run.
INLINE int subscale_bytes(Scheme s) { return s.scaling == INT4_NESTED ? 1 : subgroups_in_run(s); }

INLINE float block_zero(const Matrix *m) {
    const Levels levels = SCHEMES[m->scheme].levels;
    return levels == E2M1_LEVELS ? E2M1_ZERO : levels == NONLINEAR_LEVELS ? NONLINEAR_ZERO : m->zero;
}

// It is a power of two.
INLINE float block_unit(const Matrix *m) {
    const Scheme s = SCHEMES[m->scheme];
    const bool has_e4m3 = s.scaling == GRID_SCALES || s.scaling == E4M3_NESTED;
    return m->unit * (s.levels == E2M1_LEVELS ? 0.5f : 1) * (has_e4m3 ? E4M3_FACTOR : 1);
}

// Nonlinear levels are looked up in bytes, whose even and odd ones then become two units of shorts.
INLINE Packing packing_of(const Matrix *m) {
    if (!has_scheme(m))
        return (Packing){m->bits, slot_bits(m->bits), false};
    const Scheme s = SCHEMES[m->scheme];
    return (Packing){s.bits, s.levels ? 8 : s.slot, s.levels == NONLINEAR_LEVELS};
}

INLINE shorts block_integers(Scheme s, const char *run, count height, int unit) {
    if (s.levels == EVEN_LEVELS)
        return unpack_unit(s.bits, s.slot, run, height, unit);
    if (s.levels == E2M1_LEVELS)
        return (shorts)look_up_bytes(E2M1_INTEGERS, (bytes)unpack_unit(4, 8, run, height, unit));
    const bytes both = look_up_bytes(NONLINEAR_INTEGERS, (bytes)unpack_unit(4, 8, run, height, unit / 2));
    return unit % 2 ? (shorts)((unsigned_shorts)both >> 8) : (shorts)both & 0xFF;
}

typedef struct {
    floats step, offset;
} Steps;

// They are streams too, but too slow ones for the processor to notice.
INLINE const char *slow_stream(const char *start, count unit, count unit_bytes) {
    __builtin_prefetch(start + unit * unit_bytes + 256);
    return start + unit * unit_bytes;
}

// A group's scales and offsets. The least power of two is subnormal, which is slow, and becomes 0 here.
INLINE Steps group_steps(Scheme s, const Panel *panel, count height, count group) {
    const int size = s.scaling <= POWERS_OF_TWO ? 1 : s.scaling == E4M3_NESTED ? 4 : 2;
    const char *scales = slow_stream(panel->scales, group, height * size);
    return (Steps){
        s.scaling == POWERS_OF_TWO ? (floats)(load_bytes(scales) << 23)
                                   : load_as(size == 1 ? FP8 : size == 2 ? FLOAT16 : FLOAT32, scales),
        s.has_offsets ? load_float16(slow_stream(panel->offsets, group, height * 2)) : (floats){0},
    };
}

INLINE floats subscales_at(Scheme s, const char *start, count height, count run, int subgroup) {
    const char *own = slow_stream(start, run, height * subscale_bytes(s));
    if (s.scaling == INT4_NESTED)
        return to_floats(subgroup ? load_bytes(own) & 0xF : load_bytes(own) >> 4);
    own += subgroup * height;
    return s.scaling == E4M3_NESTED ? load_as(FP8, own) : to_floats(load_signed_bytes(own));
}

// Those of the first or the second subgroup of a run. A kind that is not nested has a group for each run.
INLINE Steps block_steps(Scheme s, const Panel *panel, count height, count run, int subgroup, Steps of_group) {
    if (!is_nested(s))
        return group_steps(s, panel, height, run);
    of_group.step *= subscales_at(s, panel->subscales, height, run, subgroup);
    if (s.has_offsets)
        of_group.offset *= subscales_at(s, panel->suboffsets, height, run, subgroup);
    return of_group;
}

// The groups of a nested kind are a power of two long.
INLINE count group_of_run(const Matrix *m, count run) {
    return (run * RUN_COLUMNS + m->group_offset) >> __builtin_ctzll(m->group_size);
}

INLINE bool begins_group(const Matrix *m, count run) {
    return !((run * RUN_COLUMNS + m->group_offset) & (m->group_size - 1));
}

// An unpacked run is its units, its steps and then any offsets.
#define MOST_RUN_VECTORS 17
INLINE int run_vectors(Scheme s) { return s.slot + subgroups_in_run(s) * (1 + s.has_offsets); }

INLINE void unpack_runs_as(Scheme s, const Matrix *m, const Panel *panel, count first, count stop,
                           floats *restrict target) {
    const count height = panel->height;
    ROLLED for (count run = first; run < stop; run++, target += run_vectors(s)) {
        UNROLLED for (int unit = 0; unit < s.slot; unit++)
            target[unit] = (floats)block_integers(s, panel->codes + run * s.bits * 4 * height, height, unit);
        const Steps of_group = is_nested(s) ? group_steps(s, panel, height, group_of_run(m, run)) : (Steps){0};
        UNROLLED for (int subgroup = 0; subgroup < subgroups_in_run(s); subgroup++) {
            const Steps steps = block_steps(s, panel, height, run, subgroup, of_group);
            target[s.slot + subgroup] = steps.step;
            if (s.has_offsets)
                target[s.slot + subgroups_in_run(s) + subgroup] = steps.offset;
        }
    }
}

COMPILED_ONCE void unpack_runs(const Matrix *m, const Panel *panel, count first, count stop, floats *target) {
#define UNPACK_RUNS(name, tiles_as, ...)                                                                               \
    case name: unpack_runs_as((Scheme){__VA_ARGS__}, m, panel, first, stop, target); break;
    switch (m->scheme) { EACH_SCHEME(UNPACK_RUNS) }
}

static void decode_blocks_exactly(const Matrix *m, const Panel *panel, count first, count stop, floats *tile) {
    const Scheme s = SCHEMES[m->scheme];
    const float zero = block_zero(m), unit = block_unit(m);
    for (count run = first / RUN_COLUMNS; run < stop / RUN_COLUMNS; run++) {
        floats unpacked[MOST_RUN_VECTORS];
        const ints *units = (const ints *)unpacked;
        unpack_runs(m, panel, run, run + 1, unpacked);
        for (int subgroup = 0; subgroup < subgroups_in_run(s); subgroup++) {
            floats step = unpacked[s.slot + subgroup];
            step = (s.scaling == POWERS_OF_TWO ? larger(step, everywhere(0x1p-127f)) : step) * unit;
            const floats offset = s.has_offsets ? unpacked[s.slot + subgroups_in_run(s) + subgroup] : (floats){0};
            ROLLED for (int bit = 0; bit < s.subgroup * s.slot; bit += 2 * s.slot, tile += 2) {
                floats values[2];
                UNROLLED for (int i = 0; i < 2; i++)
                    values[i] = (to_floats((*units >> (bit % 32 + i * s.slot)) & 0xFF) - zero) * step + offset;
                tile[0] = pairs_of(values[0], values[1], 0), tile[1] = pairs_of(values[0], values[1], 1);
                units += (bit + 2 * s.slot) % 32 == 0;
            }
        }
    }
}
