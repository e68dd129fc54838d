// Panels of integers of any width from 2 to 8 bits, in which no bit is spare.
//
// The matmul wants a code in each *slot* of a vector: a byte, or a short for the widest ones. A *unit* of four bytes
// then has four or two neighbouring columns of a row, and a *run* of 32 columns has as many units as a slot has bits.
//
// A run is stored in `bits` vectors. Each of their slots holds as many whole codes as fit, of successive units: in a
// byte from the bottom up, and in a short one at either end. The bits left over, end to end, hold the last units.

#define RUN_COLUMNS 32
#define WIDEST_IN_BYTES 5

// For integers with zero points. A scheme has its own.
INLINE int slot_bits(int bits) { return bits <= WIDEST_IN_BYTES ? 8 : 16; }

typedef struct {
    int bits, slot;
    bool is_crossed;  // the columns of a unit are in the order 0, 2, 1, 3
} Packing;

typedef struct {
    int vector, shift, length;
} Piece;

// Where a unit's codes lie, from this bit of theirs until they end or go on in another vector.
INLINE Piece piece_of(int bits, int slot, int unit, int bit) {
    const int whole = slot / bits, left_over = slot % bits;
    if (unit < whole * bits)
        return (Piece){unit / whole, unit % whole * (slot == 8 ? bits : 16 - bits) + bit, bits - bit};
    const int place = (unit - whole * bits) * bits + bit, used = place % left_over;
    return (Piece){place / left_over, (slot == 8 ? whole * bits : bits) + used, MIN(bits - bit, left_over - used)};
}

INLINE shorts unpack_unit(int bits, int slot, const char *run, count height, int unit) {
    unsigned_shorts codes = {0};
    int bit = 0;
    UNROLLED for (int i = 0; i < 4; i++) {
        if (bit == bits)
            break;
        const Piece piece = piece_of(bits, slot, unit, bit);
        const uint16_t mask = (((1 << piece.length) - 1) << bit) * (slot == 8 ? 0x101 : 1);
        const unsigned_shorts moved = (unsigned_shorts)load(run + piece.vector * height * 4) >> (piece.shift - bit);
        codes |= piece.shift + piece.length == 16 ? moved : moved & mask;
        bit += piece.length;
    }
    return (shorts)codes;
}

INLINE void unpack_run_as(int bits, const char *run, count height, shorts *restrict units) {
    UNROLLED for (int unit = 0; unit < slot_bits(bits); unit++)
        units[unit] = unpack_unit(bits, slot_bits(bits), run, height, unit);
}

// The width is made a constant, so that its shifts and masks are constants too.
static void unpack_run(const Matrix *m, const Panel *panel, count column, shorts *units) {
    const char *run = panel->codes + column / 8 * m->bits * panel->height;
    switch (m->bits) {
    case 2: unpack_run_as(2, run, panel->height, units); break;
    case 3: unpack_run_as(3, run, panel->height, units); break;
    case 5: unpack_run_as(5, run, panel->height, units); break;
    case 6: unpack_run_as(6, run, panel->height, units); break;
    default: unpack_run_as(7, run, panel->height, units);
    }
}

static void decode_packed_exactly(const Matrix *m, const Panel *panel, count first, count stop, floats *tile) {
    const int slot = slot_bits(m->bits), in_unit = slot == 8 ? 4 : 2;
    floats scales = {0}, zeros = {0};
    for (count column = first; column < stop;) {
        shorts units[16];
        unpack_run(m, panel, column, units);
        for (int unit = 0; unit < slot; unit++)
            ROLLED for (int place = 0; place < in_unit; place += 2, tile += 2) {
                floats values[2];
                UNROLLED for (int i = 0; i < 2; i++, column++) {
                    if (column == first || !(column & (m->shared - 1)))
                        scales = scales_at(m, panel, group_of(m, column)), zeros = zeros_at(panel, group_of(m, column));
                    values[i] = (to_floats(((ints)units[unit] >> ((place + i) * slot)) & 0xFF) - zeros) * scales;
                }
                tile[0] = pairs_of(values[0], values[1], 0), tile[1] = pairs_of(values[0], values[1], 1);
            }
    }
}

// Finding a piece costs more than moving it, so it is moved in this many runs at once.
#define REPACKED_RUNS 32

// From the order of `pack_bits`, read as big-endian words. Both are [bits][runs], with a row in each lane.
static void repack_runs(Packing packing, count runs, const words source[][REPACKED_RUNS],
                        words target[][REPACKED_RUNS]) {
    const int bits = packing.bits, slot = packing.slot, in_unit = 32 / slot;
    memset(target, 0, bits * sizeof *target);
    for (int column = 0; column < RUN_COLUMNS; column++)
        for (int bit = 0, length; bit < bits; bit += length) {
            const Piece piece = piece_of(bits, slot, column / in_unit, bit);
            const int place = (column + 1) * bits - 1 - bit, from = 31 - place % 32;
            const int own_slot = packing.is_crossed ? column % 2 * 2 + column % 4 / 2 : column % in_unit;
            const int to = own_slot * slot + piece.shift;
            length = MIN(piece.length, 32 - from);
            ROLLED for (count run = 0; run < runs; run++)
                target[piece.vector][run] |= (source[place / 32][run] >> from & ((1 << length) - 1)) << to;
        }
}

// Writes the codes of up to LANES rows, which may belong anywhere in the matrix.
static void write_packed_rows(const Matrix *m, Packing packing, const int64_t *rows, count row_count,
                              const char *codes) {
    const count bits = m->bits, all_runs = m->columns / RUN_COLUMNS;
    words source[8][REPACKED_RUNS] = {0}, target[8][REPACKED_RUNS];
    for (count first = 0; first < all_runs; first += REPACKED_RUNS) {
        const count runs = MIN(all_runs - first, REPACKED_RUNS);
        for (count lane = 0; lane < row_count; lane++) {
            const uint32_t *own = (const uint32_t *)codes + (lane * all_runs + first) * bits;
            for (count i = 0; i < bits; i++)
                for (count run = 0; run < runs; run++)
                    ((uint32_t *)&source[i][run])[lane] = __builtin_bswap32(own[run * bits + i]);
        }
        repack_runs(packing, runs, source, target);
        for (count lane = 0; lane < row_count; lane++) {
            const Panel panel = panel_at(m, panel_of_row(m, rows[lane]));
            uint32_t *own = (uint32_t *)panel.codes + first * bits * panel.height + rows[lane] - panel.first_row;
            for (count i = 0; i < bits; i++)
                for (count run = 0; run < runs; run++)
                    own[(run * bits + i) * panel.height] = ((const uint32_t *)&target[i][run])[lane];
        }
    }
}
