// The matmul of the kinds in blocks.h and 16-bit activations. Float32 takes the exact path of strips.h.
//
// x is rounded to integers as wide as the scheme's slots, with a scale for each subgroup. A grid's rotation has left it
// no outliers, so 8 bits add under 2% to the squared error of a 5-bit grid. Wider grids get 15 bits.
//
// Two panels are always taken at once: they share the loads of x, and memory serves two streams quicker than one.
#pragma once

// In a token's room, its integers are followed by one of these for each subgroup. The subgroup's share of the result is
// dot * scale * step + sum * offset, or with no offsets (dot * scale + sum) * step, where `sum` has the zero in it.
typedef struct {
    float scale, sum;
} TokenGroup;

// Lane i of the result is the sum, or the largest, of the lanes of values[i].
INLINE ints reduce_each(ints values[LANES], bool is_sum) {
    UNROLLED for (int length = LANES / 2; length; length /= 2)
        UNROLLED for (int i = 0; i < length; i++) {
            const floats a = (floats)values[2 * i], b = (floats)values[2 * i + 1];
            const ints even = (ints)evens(a, b), odd = (ints)odds(a, b);
            values[i] = is_sum ? even + odd : choose_ints(even > odd, even, odd);
        }
    return values[0];
}

// LANES subgroups are taken at once, so that finding their scales is work for whole vectors.
static void round_token(const Product *p, count token) {
    const Matrix *m = &p->given.matrix;
    const Scheme s = SCHEMES[m->scheme];
    const count size = s.subgroup;
    const float most = s.slot == 8 ? 127 : LARGEST_INTEGER, unit = block_unit(m) / most;
    const float sum_factor = s.has_offsets ? 1 : -block_zero(m);
    char *room = p->given.room.data + token * p->x_stride, *groups = room + 2 * m->columns;
    for (count first = 0; first < m->columns; first += LANES * size, groups += LANES * sizeof(TokenGroup)) {
        const count length = MIN(LANES * size, m->columns - first);
        float values[LANES * RUN_COLUMNS];
        ints each[LANES] = {0};
        read_floats(values, p->given.x, token * m->columns + first, length);
        // Compared as integers, a NaN is the largest of all.
        ROLLED for (count group = 0; group * size < length; group++) {
            ints largest = {0};
            ROLLED for (count i = group * size; i < (group + 1) * size; i += LANES) {
                const ints own = (ints)absolute(load(values + i));
                largest = choose_ints(own > largest, own, largest);
            }
            each[group] = largest;
        }
        const floats largest = (floats)reduce_each(each, false) + 1e-30f, factors = most / largest;
        ROLLED for (count group = 0; group * size < length; group++) {
            ints sums = {0};
            ROLLED for (count i = group * size; i < (group + 1) * size; i += LANES) {
                const ints rounded = to_nearest_ints(load(values + i) * factors[group]);
                if (s.slot == 8)
                    store_narrow(room + first + i, rounded, 8);
                else
                    store_narrow(room + 2 * (first + i), rounded, 16);
                sums += rounded;
            }
            each[group] = sums;
        }
        const floats scales = largest * unit, sums = sum_factor * to_floats(reduce_each(each, true)) * scales;
        store(groups, pairs_of(scales, sums, 0)), store(groups + sizeof(floats), pairs_of(scales, sums, 1));
    }
}

// Work for one call: add the products of these runs of two whole panels, or of a tile's, to their totals.
typedef struct {
    const Panel *panels[2];
    const floats *unpacked[2];
    floats *totals[2];
    count first_run, runs;
    const char *room;  // of the first token
} BlockStrip;

// How many units can be summed before their total is taken: a sum of bytes may be held in shorts.
INLINE int summed_units(Scheme s) {
    const int in_subgroup = s.slot / subgroups_in_run(s);
    return s.slot == 16 ? 16 : s.bits == 6 ? 2 : s.bits == 5 || s.levels ? 4 : in_subgroup;
}

INLINE void add_block_products(Scheme s, bool is_tile, int tokens, const Product *p, const BlockStrip *strip,
                               count token) {
    const Matrix *m = &p->given.matrix;
    const int subgroups = subgroups_in_run(s), units = s.slot / subgroups;
    const bool is_wide = s.slot == 16;
    const count x_stride = p->x_stride, first = strip->first_run, stop = first + strip->runs;
    const count run_bytes = (is_tile ? run_vectors(s) : s.bits) * sizeof(floats);
    const char *room = strip->room + token * x_stride, *x = room + first * 4 * s.slot, *codes[2];
    const char *factors = room + 2 * m->columns + first * subgroups * sizeof(TokenGroup);
    floats totals[2 * GRID_TOKENS];
    Steps of_group[2] = {0};
    UNROLLED for (int panel = 0; panel < 2; panel++)
        codes[panel] = is_tile ? (const char *)strip->unpacked[panel] : strip->panels[panel]->codes;
    UNROLLED for (int i = 0; i < 2 * tokens; i++)
        totals[i] = strip->totals[i % 2][token + i / 2];
    ROLLED for (count run = first; run < stop; run++, x += 4 * s.slot, codes[0] += run_bytes, codes[1] += run_bytes) {
        if (!is_tile && is_nested(s) && __builtin_expect(run == first || begins_group(m, run), false))
            UNROLLED for (int panel = 0; panel < 2; panel++)
                of_group[panel] = group_steps(s, strip->panels[panel], LANES, group_of_run(m, run));
        if (!is_tile)
            prefetch(codes[0], run_bytes), prefetch(codes[1], run_bytes);
        UNROLLED for (int subgroup = 0; subgroup < subgroups; subgroup++, factors += sizeof(TokenGroup)) {
            Sums sums[2 * GRID_TOKENS];
            ints dots[2 * GRID_TOKENS];
            UNROLLED for (int i = 0; i < 2 * tokens; i++)
                sums[i] = (Sums){0}, dots[i] = (ints){0};
            UNROLLED for (int place = 0; place < units; place++) {
                const int unit = subgroup * units + place;
                shorts integers[2];
                UNROLLED for (int panel = 0; panel < 2; panel++)
                    integers[panel] =
                        is_tile ? ((const shorts *)codes[panel])[unit] : block_integers(s, codes[panel], LANES, unit);
                UNROLLED for (int i = 0; i < 2 * tokens; i++) {
                    sums[i] = add_unit(sums[i], integers[i % 2], x + i / 2 * x_stride + 4 * unit, is_wide);
                    if ((place + 1) % summed_units(s) == 0)
                        dots[i] += total_of_units(sums[i], is_wide), sums[i] = (Sums){0};
                }
            }
            UNROLLED for (int panel = 0; panel < 2; panel++) {
                const floats *unpacked = (const floats *)codes[panel] + s.slot + subgroup;
                const Steps steps =
                    is_tile ? (Steps){unpacked[0], unpacked[s.has_offsets * subgroups]}
                            : block_steps(s, strip->panels[panel], LANES, run, subgroup, of_group[panel]);
                UNROLLED for (int i = panel; i < 2 * tokens; i += 2) {
                    const TokenGroup *own = (const TokenGroup *)(factors + i / 2 * x_stride);
                    const floats dot = to_floats(dots[i]), scale = everywhere(own->scale), sum = everywhere(own->sum);
                    totals[i] = s.has_offsets ? fused(dot * scale, steps.step, fused(sum, steps.offset, totals[i]))
                                              : fused(fused(dot, scale, sum), steps.step, totals[i]);
                }
            }
        }
    }
    UNROLLED for (int i = 0; i < 2 * tokens; i++)
        strip->totals[i % 2][token + i / 2] = totals[i];
}

INLINE void add_block_tokens(Scheme s, bool is_tile, count tokens, const Product *p, const BlockStrip *strip) {
    const int at_once = is_tile ? GRID_TOKENS : 2;
    count token = 0;
    ROLLED for (; token + at_once <= tokens; token += at_once)
        add_block_products(s, is_tile, at_once, p, strip, token);
    ROLLED for (; token < tokens; token++)
        add_block_products(s, is_tile, 1, p, strip, token);
}

// Each scheme has functions of its own, since a compiler takes far longer over one large one.
typedef void AddBlocks(count tokens, const Product *p, const BlockStrip *strip);
#define BLOCK_FUNCTIONS(name, tiles_as, ...)                                                                           \
    static inline void add_panels_##name(count tokens, const Product *p, const BlockStrip *strip) {                    \
        add_block_tokens((Scheme){__VA_ARGS__}, false, tokens, p, strip);                                              \
    }                                                                                                                  \
    static inline void add_tile_##name(count tokens, const Product *p, const BlockStrip *strip) {                      \
        add_block_tokens((Scheme){__VA_ARGS__}, true, tokens, p, strip);                                               \
    }
#define BLOCK_ADDERS(name, tiles_as, ...) {ONLY_TILES_BLOCKS ? NULL : add_panels_##name, add_tile_##tiles_as},
EACH_SCHEME(BLOCK_FUNCTIONS)
static const struct {
    AddBlocks *from_panels, *from_tile;
} ADD_BLOCKS[] = {EACH_SCHEME(BLOCK_ADDERS)};

COMPILED_ONCE void multiply_block_tile_rows(const Product *p, const Panel *panels, count panel_count, count first_token,
                                            count tokens) {
    const Matrix *m = &p->given.matrix;
    enum { RUNS = TILE_COLUMNS / RUN_COLUMNS };
    floats tile[TILE_PANELS][RUNS * MOST_RUN_VECTORS], totals[TILE_PANELS][TILE_TOKENS];
    for (count i = 0; i < panel_count; i++)
        memset(totals[i], 0, tokens * sizeof(floats));
    for (count first = 0; first < m->columns / RUN_COLUMNS; first += RUNS) {
        const count runs = MIN(RUNS, m->columns / RUN_COLUMNS - first);
        NextTile next = next_tile(m, panels, panel_count, (first + runs) * RUN_COLUMNS, CEIL_DIV(tokens, GRID_TOKENS));
        for (count i = 0; i < panel_count; i++)
            unpack_runs(m, &panels[i], first, first + runs, tile[i]);
        for (count t = 0; t < tokens; t += GRID_TOKENS) {
            fetch_share(&next);
            for (count i = 0; i < panel_count; i += 2) {
                // An odd panel is its own partner.
                const count j = MIN(i + 1, panel_count - 1);
                const char *room = p->given.room.data + (first_token + t) * p->x_stride;
                const BlockStrip strip = {
                    {NULL}, {tile[i], tile[j]}, {totals[i] + t, totals[j] + t}, first, runs, room};
                ADD_BLOCKS[m->scheme].from_tile(MIN(GRID_TOKENS, tokens - t), p, &strip);
            }
        }
    }
    write_tile_totals(p, panels, panel_count, totals, first_token, tokens);
}

// For few tokens, and whole panels.
static void multiply_block_panels(const Product *p, count first, count stop) {
    const Matrix *m = &p->given.matrix;
    const count tokens = p->given.tokens, apart = CEIL_DIV(stop - first, 2), runs = m->columns / RUN_COLUMNS;
    for (count i = first; i < first + apart; i++) {
        const Panel a = panel_at(m, i), b = panel_at(m, i + apart < stop ? i + apart : i);
        floats totals[2][FEW_TOKENS] = {0};
        const BlockStrip strip = {{&a, &b}, {NULL}, {totals[0], totals[1]}, 0, runs, p->given.room.data};
        ADD_BLOCKS[m->scheme].from_panels(tokens, p, &strip);
        write_totals(p, &a, totals[0], 0, tokens);
        write_totals(p, &b, totals[1], 0, tokens);
    }
}
