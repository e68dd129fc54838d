// The tiles of the shortcut in strips.h: weights as int16, in units of two columns, less their zero points.
//
// Where multiplies are scarcer than additions, Winograd's identity trades half of them for additions:
//     (w0 + x2)(w2 + x0) = w0 x0 + w2 x2 + w0 w2 + x0 x2
// The last two terms are a *surplus*, whose *correction* is found once for each row and once for each token. The sums
// may wrap around on the way, and are still exact.

// In a token's room, its int16 are followed by one of these for each block.
typedef struct {
    float scale, negated_sum;
    int32_t correction;
} Block;

// In a tile, each block's units follow these.
enum { TILE_SCALES, TILE_CORRECTION, TILE_UNITS };

#ifdef SAVES_MULTIPLIES
INLINE ints surplus_of(shorts first, shorts second) { return multiply_units(first, second); }
INLINE Sums sums_from(ints correction) { return (Sums){correction}; }
INLINE shorts unit_everywhere(const char *x) { return (shorts)((ints){0} + *(const int32_t *)x); }

INLINE Sums add_two_units(Sums sums, const ints units[2], const char *x) {
    sums.rows += multiply_units((shorts)units[0] + unit_everywhere(x + 4), (shorts)units[1] + unit_everywhere(x));
    // Integer sums may be reordered, and a compiler that does so runs out of registers.
    keep_in_register(&sums.rows);
    return sums;
}
#else
INLINE ints surplus_of(shorts first, shorts second) { return (void)first, (void)second, (ints){0}; }
INLINE Sums sums_from(ints correction) { return (void)correction, (Sums){0}; }
INLINE void keep_in_register(ints *values) { (void)values; }

INLINE Sums add_two_units(Sums sums, const ints units[2], const char *x) {
    return add_unit(add_unit(sums, (shorts)units[0], x, true), (shorts)units[1], x + 4, true);
}
#endif

INLINE int32_t correction_of_inputs(const char *x, count columns) {
    ints sums = {0};
    for (count i = 0; i < 2 * columns; i += sizeof(shorts))
        sums += surplus_of((shorts)load(x + i), (shorts)((longs)load(x + i) >> 32));
    int32_t total = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane += 2)
        total -= sums[lane];
    return total;
}

INLINE void widen_as(Type type, const Product *p, const Panel *panel, count first, count stop, floats *restrict tile) {
    const Matrix *m = &p->given.matrix;
    const Table table = *table_of(m);
    const count block = p->block, unit_stride = 4 * panel->height;
    const char *codes = codes_at(type, panel, first);
    for (count start = first; start < stop; start += block) {
        const count group = group_of(m, start);
        const ints zeros = type == NF4 ? (ints){0} : load_bytes(panel->zeros + group * panel->height) * 0x10001;
        floats *units = tile + TILE_UNITS;
        ints correction = {0};
        ROLLED for (count column = 0; column < block; column += 8, codes += unit_stride * bits_of(type) / 4)
            UNROLLED for (int four = 0; four < 2; four++, units += 2) {
                // With the middle bytes swapped, the even ones are the first unit and the odd ones the second.
                const words stored = (words)load(codes + (type == INT8) * four * unit_stride);
                const words middle = (stored ^ stored >> 8) & 0xFF00;
                unsigned_shorts low = (unsigned_shorts)(stored ^ middle ^ middle << 8), high = {0};
                if (type != INT8)
                    low = low >> (4 * four) & 0x0F0F;
                if (type == NF4) {
                    high = (unsigned_shorts)look_up_bytes(table.high, (bytes)low);
                    low = (unsigned_shorts)look_up_bytes(table.low, (bytes)low);
                }
                const shorts even = (shorts)((low & 0xFF) | high << 8) - (shorts)zeros;
                const shorts odd = (shorts)(low >> 8 | (high & 0xFF00)) - (shorts)zeros;
                units[0] = (floats)even, units[1] = (floats)odd;
                correction -= surplus_of(even, odd);
            }
        tile[TILE_SCALES] = scales_at(m, panel, group), tile[TILE_CORRECTION] = (floats)correction;
        tile = units;
    }
}

COMPILED_ONCE void widen(const Product *p, const Panel *panel, count first, count stop, floats *tile) {
    switch (p->given.matrix.codes.type) {
    case NF4: widen_as(NF4, p, panel, first, stop, tile); break;
    case INT4: widen_as(INT4, p, panel, first, stop, tile); break;
    default: widen_as(INT8, p, panel, first, stop, tile);
    }
}

// Work for one call: add the products of these columns of two widened panels to their totals.
typedef struct {
    const floats *tiles[2];
    floats *totals[2];
    count first, stop;
    const char *room;  // of the first token
} Pair;

INLINE void add_widened_as(int tokens, const Product *p, const Pair *pair, count token) {
    const count block = p->block, x_stride = p->x_stride, apart = pair->tiles[1] - pair->tiles[0];
    const char *room = pair->room + token * x_stride, *x = room + 2 * pair->first;
    const char *blocks = room + 2 * p->given.matrix.columns + (pair->first >> (block == 64 ? 6 : 5)) * sizeof(Block);
    floats totals[2 * GRID_TOKENS];
    UNROLLED for (int i = 0; i < 2 * tokens; i++)
        totals[i] = pair->totals[i % 2][token + i / 2];
    for (const floats *head = pair->tiles[0]; x < room + 2 * pair->stop; blocks += sizeof(Block)) {
        const floats *units = head + TILE_UNITS;
        Sums sums[2 * GRID_TOKENS];
        UNROLLED for (int i = 0; i < 2 * tokens; i++) {
            const Block *own = (const Block *)(blocks + i / 2 * x_stride);
            sums[i] = sums_from((ints)head[i % 2 * apart + TILE_CORRECTION] + own->correction);
        }
        ROLLED for (const char *x_stop = x + 2 * block; x < x_stop; x += 16, units += 4)
            UNROLLED for (int unit = 0; unit < 4; unit += 2) {
                ints weights[4];
                UNROLLED for (int i = 0; i < 4; i++) {
                    weights[i] = (ints)units[i / 2 * apart + unit + i % 2];
                    // Or they would be loaded again for each token. There are no registers for the second panel's.
                    if (i < 2)
                        keep_in_register(&weights[i]);
                }
                UNROLLED for (int i = 0; i < 2 * tokens; i++)
                    sums[i] = add_two_units(sums[i], weights + i % 2 * 2, x + i / 2 * x_stride + 4 * unit);
            }
        UNROLLED for (int i = 0; i < 2 * tokens; i++) {
            const Block *own = (const Block *)(blocks + i / 2 * x_stride);
            const floats scales = head[i % 2 * apart + TILE_SCALES] * own->scale;
            totals[i] = fused(to_floats(total_of_units(sums[i], true)), scales, totals[i]);
        }
        head = units;
    }
    UNROLLED for (int i = 0; i < 2 * tokens; i++)
        pair->totals[i % 2][token + i / 2] = totals[i];
}

COMPILED_ONCE void add_widened(count tokens, const Product *p, const Pair *pair) {
    if (tokens == GRID_TOKENS)
        add_widened_as(GRID_TOKENS, p, pair, 0);
    else
        ROLLED for (count token = 0; token < tokens; token++)
            add_widened_as(1, p, pair, token);
}
