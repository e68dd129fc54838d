// A weight in the order that the matmul reads, and its decoders.
//
// A *panel* is LANES rows, stored a *unit* of each row after another, so that one load gives a unit of every row and
// no sum ever crosses a vector. A unit of codes has 4 bytes, or 8 in float32. Scales and zero points lie likewise, a
// group to a unit. If the rows leave a remainder, the first panel is that short: its loads then run on into valid
// memory, and their spare lanes are ignored.
//
// In a unit, FP8 has its columns in the order 0, 2, 1, 3, and byte j of 4-bit codes holds columns j (low) and 4 + j.
// packed.h has the order of the other widths of integers, and of the kinds in blocks.h.

typedef struct {
    Array codes, scales, zeros, offsets, subscales, suboffsets, column_groups;
    count rows, columns;
    count group_size, group_offset;  // column c is in group (c + offset) / size, unless there is a table
    count groups;
    count shared;  // every aligned run of this many columns has one scale
    count bits;
    count scheme;          // in blocks.h, or -1
    count is_fp4;          // FP4 has NF4's type, and other levels
    count subscale_width;  // the bytes in a row of subscales
    double zero, unit;     // of a scheme, as its codec has them
} Matrix;

typedef struct {
    const char *codes, *scales, *zeros, *offsets, *subscales, *suboffsets;
    count first_row, height;
} Panel;

INLINE count unit_bytes(Type type) { return type == FLOAT32 ? 8 : 4; }
INLINE count panel_of_row(const Matrix *m, count row) { return (row + in_whole_vectors(m->rows) - m->rows) / LANES; }

INLINE const char *element_if_any(Array array, count index) { return array.data ? element(array, index) : NULL; }

static Panel panel_at(const Matrix *m, count index) {
    const count stop = (index + 1) * LANES - (in_whole_vectors(m->rows) - m->rows), row = MAX(stop - LANES, 0);
    return (Panel){
        m->codes.data + row * m->columns * m->bits / 8,
        element_if_any(m->scales, row * m->groups),
        element_if_any(m->zeros, row * m->groups),
        element_if_any(m->offsets, row * m->groups),
        element_if_any(m->subscales, row * m->subscale_width),
        element_if_any(m->suboffsets, row * m->subscale_width),
        row,
        stop - row,
    };
}

INLINE const char *codes_at(Type type, const Panel *panel, count column) {
    return panel->codes + column * bits_of(type) / 8 * panel->height;
}

INLINE count group_of(const Matrix *m, count column) {
    const int32_t *table = (const int32_t *)m->column_groups.data;
    return table ? table[column] : (column + m->group_offset) / m->group_size;
}

INLINE floats scales_at(const Matrix *m, const Panel *panel, count group) {
    Type type = m->scales.type;
    const char *source = panel->scales + group * panel->height * (type == FLOAT32 ? 4 : 2);
    // They are a stream too, but too slow a one for the processor to notice.
    __builtin_prefetch(source + 512);
    return type == BFLOAT16 ? load_as(BFLOAT16, source) : type == FLOAT16 ? load_as(FLOAT16, source) : load(source);
}

INLINE floats zeros_at(const Panel *panel, count group) { return load_as(INT8, panel->zeros + group * panel->height); }

// The first (0) or the second (1) pair of four columns of floats, unscaled. A vector has those of half of the rows.
INLINE void decode_pair(Type type, const char *codes, count height, int pair, floats halves[2]) {
    const char *unit = codes + pair * height * unit_bytes(type);
    shorts as_float16;
    if (type == FP8) {
        as_float16 = E4M3_AS_FLOAT16((shorts)load(codes) << (8 - 8 * pair));
        keep_in_memory(&as_float16);
        unit = (const char *)&as_float16, type = FLOAT16;
    }
    UNROLLED for (int half = 0; half < 2; half++)
        halves[half] = load_as(type, unit + half * LANES * bits_of(type) / 8);
}

// The levels of NF4 or FP4, and the low and the high bytes of the int16 that are `unit` times those.
typedef struct {
    const float *levels;
    float unit;
    uint8_t low[16], high[16];
} Table;

#define NF4_UNIT 2048.0f
#define NF4_INTEGERS(f) f(-2048), f(-1426), f(-1075), f(-809), f(-583), f(-378), f(-186), f(0), \
                        f(163), f(330), f(504), f(692), f(903), f(1152), f(1481), f(2048)
// These are exact.
#define FP4_UNIT 192.0f
#define FP4_INTEGERS(f) f(0), f(1), f(128), f(192), f(64), f(96), f(32), f(48), \
                        f(0), f(-1), f(-128), f(-192), f(-64), f(-96), f(-32), f(-48)
#define FP4_LEVEL(integer) (integer) / FP4_UNIT
#define LOW_BYTE(level) (uint8_t)(level)
#define HIGH_BYTE(level) (uint8_t)((uint16_t)(level) >> 8)
static const float FP4_LEVELS[16] = {FP4_INTEGERS(FP4_LEVEL)};
static const Table TABLES[2] = {
    {NF4_LEVELS, NF4_UNIT, {NF4_INTEGERS(LOW_BYTE)}, {NF4_INTEGERS(HIGH_BYTE)}},
    {FP4_LEVELS, FP4_UNIT, {FP4_INTEGERS(LOW_BYTE)}, {FP4_INTEGERS(HIGH_BYTE)}},
};

INLINE const Table *table_of(const Matrix *m) { return &TABLES[m->is_fp4]; }

// The first (0) or the second (1) four of eight columns of integers or NF4, as the two halves of `join_bytes`.
INLINE void decode_integers(Type type, const Table *table, const char *codes, count height, int four,
                            shorts halves[2]) {
    const char *unit = bits_of(type) == 4 ? codes : codes + four * height * unit_bytes(type);
    bytes low = (bytes)load(unit), high = {0};
    if (bits_of(type) == 4)
        low = (bytes)((shorts)low >> (4 * four)) & 0xF;
    if (type == NF4) {
        high = look_up_bytes(table->high, low);
        low = look_up_bytes(table->low, low);
    }
    UNROLLED for (int half = 0; half < 2; half++)
        halves[half] = join_bytes(low, high, half);
}

// One column of integers or NF4 as floats, unscaled.
INLINE floats decode_column(Type type, const Table *table, const char *codes, count height, int column) {
    if (type == INT8)
        return to_floats(((ints)load(codes + column / 4 * height * 4) >> (column % 4 * 8)) & 0xFF);
    ints indices = ((ints)load(codes) >> (column % 4 * 8 + column / 4 * 4)) & 0xF;
    return type == NF4 ? look_up_floats(table->levels, indices) : to_floats(indices);
}

INLINE void decode_exactly_as(Type type, const Matrix *m, const Panel *panel, count first, count stop, floats *tile) {
    const int step = type <= FP8 ? 4 : 8;
    const count shared = m->shared, height = panel->height;
    floats scales = {0}, zeros = {0};
    for (count column = first; column < stop; column += step, tile += step) {
        const char *codes = codes_at(type, panel, column);
        floats pairs[2][2], values[8];
        UNROLLED for (int pair = 0; pair < 2; pair++)
            if (type <= FP8)
                decode_pair(type, codes, height, pair, pairs[pair]);
        if (type < FP8) {
            memcpy(tile, pairs, sizeof pairs);
            continue;
        }
        UNROLLED for (int i = 0; i < step; i++) {
            if (i ? shared < step : column == first || !(column & (shared - 1))) {
                count group = group_of(m, column + i);
                scales = scales_at(m, panel, group) * (type == FP8 ? E4M3_FACTOR : 1);
                zeros = type >= INT4 ? zeros_at(panel, group) : zeros;
            }
            values[i] = type == FP8 ? scales : (decode_column(type, table_of(m), codes, height, i) - zeros) * scales;
        }
        UNROLLED for (int i = 0; i < step; i++) {
            floats own = pairs_of(values[i / 2 * 2], values[i / 2 * 2 + 1], i % 2);
            tile[i] = type == FP8 ? own * pairs[i / 2][i % 2] : own;
        }
    }
}

static void decode_packed_exactly(const Matrix *m, const Panel *panel, count first, count stop, floats *tile);
static void decode_blocks_exactly(const Matrix *m, const Panel *panel, count first, count stop, floats *tile);

// These columns as a whole panel of float32, equal to the reference's values.
static void decode_exactly(const Matrix *m, const Panel *panel, count first, count stop, floats *tile) {
    switch (m->codes.type) {
    case NF4: decode_exactly_as(NF4, m, panel, first, stop, tile); break;
    case INT4: decode_exactly_as(INT4, m, panel, first, stop, tile); break;
    case INT8: decode_exactly_as(INT8, m, panel, first, stop, tile); break;
    case PACKED: (m->zeros.data ? decode_packed_exactly : decode_blocks_exactly)(m, panel, first, stop, tile); break;
    case FP8: decode_exactly_as(FP8, m, panel, first, stop, tile); break;
    case FLOAT16: decode_exactly_as(FLOAT16, m, panel, first, stop, tile); break;
    case BFLOAT16: decode_exactly_as(BFLOAT16, m, panel, first, stop, tile); break;
    default: decode_exactly_as(FLOAT32, m, panel, first, stop, tile);
    }
}
