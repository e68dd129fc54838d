// The matmul of floats, FP8, NF4, FP4 and integers with zero points, and that of any kind with float32 activations.
//
// There are two kinds of arithmetic. Float32 is exact. With 16-bit activations, integers, NF4 and FP4 take a shortcut:
// x is rounded to 15 bits, with a scale for each block of columns, and the dot products are of int16.

#include "widened.h"

static void prepare_strip_token(const Product *p, count token) {
    const Matrix *m = &p->given.matrix;
    char *room = p->given.room.data + token * p->x_stride;
    if (!p->block) {
        read_floats((float *)room, p->given.x, token * m->columns, m->columns);
        return;
    }
    const float unit = m->codes.type == NF4 ? table_of(m)->unit : 1;
    Block *blocks = (Block *)(room + 2 * m->columns);
    for (count column = 0; column < m->columns; column += p->block) {
        float values[64];
        read_floats(values, p->given.x, token * m->columns + column, p->block);
        float largest = largest_magnitude(values, p->block) + 1e-30f;
        ints sums = {0};
        for (count i = 0; i < p->block; i += LANES) {
            ints rounded = to_nearest_ints(load(values + i) * (LARGEST_INTEGER / largest));
            store_narrow(room + 2 * (column + i), rounded, 16);
            sums += rounded;
        }
        const int32_t correction = correction_of_inputs(room + 2 * column, p->block);
        *blocks++ = (Block){largest / (LARGEST_INTEGER * unit), -sum_of(to_floats(sums)), correction};
    }
}

// Work for one call: add to totals[panels, tokens] the products with these columns. `codes` are those of the first
// column, and as high as a whole panel. A lone token takes two panels at once, since memory serves two streams quicker.
typedef struct {
    const Panel *panels;
    const char *codes;
    count first, stop;
    const char *x;
    floats *totals;
    count second_codes;  // how many bytes further those of a second panel lie, if there is one
} Strip;

INLINE void add_float_products(Type type, int panels, int tokens, const Product *p, Strip s) {
    const Matrix *m = &p->given.matrix;
    const count run = type == FP8 ? m->shared : s.stop, x_stride = p->x_stride;
    // One token alone would wait for each multiply-add before the next.
    const int chains = tokens == 1 ? 2 : 1;
    for (count start = s.first; start < s.stop; start += run) {
        floats sums[FLOAT_TOKENS][2];
        UNROLLED for (int i = 0; i < panels * tokens * chains; i++)
            sums[i][0] = sums[i][1] = (floats){0};
        const char *x = s.x + start * sizeof(float), *x_stop = s.x + MIN(start + run, s.stop) * sizeof(float);
        for (; x < x_stop; x += 8 * sizeof(float), s.codes += LANES * bits_of(type))
            UNROLLED for (int step = 0; step < 4 * panels; step++) {
                const int pair = step / panels, panel = step % panels;
                const char *codes = s.codes + panel * s.second_codes;
                floats halves[2];
                if (tokens <= 4 && pair == 0)
                    prefetch(codes, LANES * bits_of(type));
                decode_pair(type, codes + pair / 2 * LANES * bits_of(type) / 2, LANES, pair % 2, halves);
                UNROLLED for (int t = 0; t < tokens; t++) {
                    floats inputs = pair_everywhere((const float *)(x + t * x_stride) + 2 * pair);
                    floats *own = sums[(panel + t) * chains + pair % chains];
                    own[0] = fused(halves[0], inputs, own[0]);
                    own[1] = fused(halves[1], inputs, own[1]);
                }
            }
        UNROLLED for (int i = 0; i < panels * tokens * chains; i++) {
            floats total = add_pairs(sums[i][0], sums[i][1]);
            if (type == FP8)
                total *= scales_at(m, &s.panels[i / chains % panels], group_of(m, start)) * E4M3_FACTOR;
            s.totals[i / chains] += total;
        }
    }
}

INLINE void add_32_columns(Type type, int panels, int tokens, const Table *table, Dots *dots, Strip *s, const char *x,
                           count x_stride) {
    UNROLLED for (int step = 0; step < 8 * panels; step++) {
        const int four = step / panels, panel = step % panels;
        const char *codes = s->codes + panel * s->second_codes;
        shorts halves[2];
        if (four == 0)
            prefetch(codes, 4 * LANES * bits_of(type));
        decode_integers(type, table, codes + four / 2 * LANES * bits_of(type), LANES, four % 2, halves);
        UNROLLED for (int t = 0; t < tokens; t++) {
            const int16_t *inputs = (const int16_t *)(x + t * x_stride) + 4 * four;
            dots[panel + t] = add_dots(dots[panel + t], halves[0], halves[1], inputs);
        }
    }
    s->codes += 4 * LANES * bits_of(type);
}

INLINE void add_integer_products(Type type, int panels, int tokens, const Product *p, Strip s) {
    const Matrix *m = &p->given.matrix;
    const count block = p->block, x_stride = p->x_stride;
    const Table *table = table_of(m);
    const bool has_zeros = type != NF4;
    const char *blocks = s.x + 2 * m->columns + (block == 64 ? s.first / 64 : s.first / 32) * sizeof(Block);
    count group = s.first ? group_of(m, s.first) : 0, group_stop = (group + 1) * m->group_size - m->group_offset;
    floats totals[4];
    UNROLLED for (int i = 0; i < panels * tokens; i++)
        totals[i] = s.totals[i];
    for (count start = s.first; start < s.stop; start += block, blocks += sizeof(Block)) {
        Dots dots[4];
        UNROLLED for (int i = 0; i < panels * tokens; i++)
            dots[i] = (Dots){0};
        add_32_columns(type, panels, tokens, table, dots, &s, s.x + 2 * start, x_stride);
        if (__builtin_expect(block == 64, true))
            add_32_columns(type, panels, tokens, table, dots, &s, s.x + 2 * start + 64, x_stride);
        if (start == group_stop)
            group++, group_stop += m->group_size;
        UNROLLED for (int panel = 0; panel < panels; panel++) {
            floats scales = scales_at(m, &s.panels[panel], group);
            floats zeros = has_zeros ? zeros_at(&s.panels[panel], group) : (floats){0};
            UNROLLED for (int t = 0; t < tokens; t++) {
                const Block *own = (const Block *)(blocks + t * x_stride);
                floats sums = to_floats(total_of(dots[panel + t]));
                sums = has_zeros ? fused(zeros, everywhere(own->negated_sum), sums) : sums;
                totals[panel + t] = fused(sums, scales * own->scale, totals[panel + t]);
            }
        }
    }
    UNROLLED for (int i = 0; i < panels * tokens; i++)
        s.totals[i] = totals[i];
}

INLINE void add_products_as(Type type, int panels, int tokens, const Product *p, Strip s) {
    if (type <= FP8)
        add_float_products(type, panels, tokens, p, s);
    else
        add_integer_products(type, panels, tokens, p, s);
}

// Each number of tokens that the registers hold at once is code of its own, so there are few.
INLINE void add_in_registers(Type type, count tokens, const Product *p, Strip s) {
    const int most = type == FLOAT32 ? FLOAT_TOKENS : 4;
    for (count taken; tokens; tokens -= taken, s.x += taken * p->x_stride, s.totals += taken)
        if (tokens >= most)
            add_products_as(type, 1, taken = most, p, s);
        else if (tokens >= 2)
            add_products_as(type, 1, taken = 2, p, s);
        else if (s.second_codes)
            add_products_as(type, 2, taken = 1, p, s);
        else
            add_products_as(type, 1, taken = 1, p, s);
}

COMPILED_ONCE void add_products(Type type, count tokens, const Product *p, Strip s) {
    switch (type) {
    case FLOAT16: add_in_registers(FLOAT16, tokens, p, s); break;
    case FP8: add_in_registers(FP8, tokens, p, s); break;
    case NF4: add_in_registers(NF4, tokens, p, s); break;
    case INT4: add_in_registers(INT4, tokens, p, s); break;
    case INT8: add_in_registers(INT8, tokens, p, s); break;
    default: add_in_registers(FLOAT32, tokens, p, s);
    }
}

// The tile stays in the second-level cache, and the rows of x that meet all its panels in the first. With the
// totals it takes 266 KiB of stack, about half of the least that a thread gets from glibc or macOS.
COMPILED_ONCE void multiply_strip_tile_rows(const Product *p, const Panel *panels, count panel_count, count first_token,
                                            count tokens) {
    const Matrix *m = &p->given.matrix;
    const count at_once = p->block ? GRID_TOKENS : FLOAT_TOKENS;
    floats tile[TILE_PANELS][TILE_COLUMNS], totals[TILE_PANELS][TILE_TOKENS];
    for (count i = 0; i < panel_count; i++)
        memset(totals[i], 0, tokens * sizeof(floats));
    for (count first = 0; first < m->columns; first += TILE_COLUMNS) {
        count stop = MIN(first + TILE_COLUMNS, m->columns);
        for (count i = 0; i < panel_count; i++)
            if (p->block)
                widen(p, &panels[i], first, stop, tile[i]);
            else
                decode_exactly(m, &panels[i], first, stop, tile[i]);
        NextTile next = next_tile(m, panels, panel_count, stop, CEIL_DIV(tokens, at_once));
        for (count t = 0; t < tokens; t += at_once) {
            fetch_share(&next);
            const char *x = p->given.room.data + (first_token + t) * p->x_stride;
            const count taken = MIN(at_once, tokens - t);
            for (count i = 0; i < panel_count; i += p->block ? 2 : 1) {
                // An odd panel is its own partner.
                const count j = MIN(i + 1, panel_count - 1);
                if (p->block)
                    add_widened(taken, p, &(Pair){{tile[i], tile[j]}, {totals[i] + t, totals[j] + t}, first, stop, x});
                else
                    add_products(FLOAT32, taken, p, (Strip){NULL, (char *)tile[i], first, stop, x, totals[i] + t, 0});
            }
        }
    }
    write_tile_totals(p, panels, panel_count, totals, first_token, tokens);
}

// For few tokens, and whole panels.
static void multiply_strip_panels(const Product *p, count first, count stop) {
    const Matrix *m = &p->given.matrix;
    const count tokens = p->given.tokens;
    const count pairs = tokens == 1 ? (stop - first) / 2 : 0, apart = stop - first - pairs;
    for (count i = 0; i < apart; i++) {
        const Panel panels[2] = {panel_at(m, first + i), panel_at(m, first + i + (i < pairs ? apart : 0))};
        floats totals[FEW_TOKENS];
        memset(totals, 0, MAX(tokens, 2) * sizeof(floats));
        const char *codes = panels[0].codes;
        Strip strip = {panels, codes, 0, m->columns, p->given.room.data, totals, panels[1].codes - codes};
        add_products(m->codes.type, tokens, p, strip);
        write_totals(p, &panels[0], totals, 0, tokens);
        if (i < pairs)
            write_totals(p, &panels[1], totals + 1, 0, 1);
    }
}
