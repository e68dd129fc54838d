// What the matmuls of all kinds share.

#define FEW_TOKENS 8
#define TILE_COLUMNS 512
#define TILE_PANELS (64 / LANES)
#define TILE_TOKENS 540
// 64 products of this and NF4_UNIT fit in an int32.
#define LARGEST_INTEGER 16383.0f
// Rows of x lie this much further apart than they must, or they would all compete for the same sets of the cache.
#define X_PADDING 32
#define PREFETCH_BYTES 1280
// If so, even one token meets the kinds of blocks.h in tiles, which takes far less code.
#ifndef ONLY_TILES_BLOCKS
#define ONLY_TILES_BLOCKS false
#endif

typedef struct {
    Matrix matrix;
    Array result, x;
    count tokens;
    Array room;  // float32 [tokens, columns + X_PADDING], for x in the form that the arithmetic takes
} Multiply;

typedef struct {
    Multiply given;
    count block;     // of columns that share a scale of x; 0 for float32
    count x_stride;  // in bytes
    bool is_tiled;
} Product;

INLINE void prefetch(const char *codes, count bytes) {
    UNROLLED for (count line = 0; line < bytes; line += 64)
        __builtin_prefetch(codes + PREFETCH_BYTES + line);
}

// The codes of the next tile, which are fetched a share at a time while this one is multiplied.
typedef struct {
    const char *start;
    count panel_bytes, panels, lines;  // of each panel
    count fetched, share;              // in lines of each panel
} NextTile;

// For a tile that ends at column `stop`, and is multiplied in this many parts.
INLINE NextTile next_tile(const Matrix *m, const Panel *panels, count panel_count, count stop, count parts) {
    const count column_bits = LANES * m->bits, panel_bytes = m->columns * column_bits / 8;
    const count first = stop < m->columns ? stop : 0;
    const count lines = MIN(m->columns - first, TILE_COLUMNS) * column_bits / 512;
    const char *start = panels[0].codes + (first ? first * column_bits / 8 : panel_count * panel_bytes);
    return (NextTile){start, panel_bytes, panel_count, lines, 0, CEIL_DIV(lines, parts)};
}

INLINE void fetch_share(NextTile *next) {
    const count stop = MIN(next->fetched + next->share, next->lines);
    ROLLED for (count panel = 0; panel < next->panels; panel++)
        ROLLED for (count line = next->fetched; line < stop; line++)
            __builtin_prefetch(next->start + panel * next->panel_bytes + 64 * line, 0, 2);
    next->fetched = stop;
}

INLINE void write_whole_totals(Type type, char *target, count rows, const floats *totals, count tokens) {
    ROLLED for (count t = 0; t < tokens; t++)
        store_as(type, target + t * rows * (bits_of(type) / 8), totals[t]);
}

COMPILED_ONCE void write_totals(const Product *p, const Panel *panel, const floats *totals, count first_token,
                                count tokens) {
    const Array result = p->given.result;
    const count rows = p->given.matrix.rows, place = first_token * rows + panel->first_row;
    if (panel->height == LANES)
        FOR_TYPE(result.type, write_whole_totals, element(result, place), rows, totals, tokens);
    else
        for (count t = 0; t < tokens; t++)
            write_floats(result, place + t * rows, (const float *)&totals[t], panel->height);
}

// A few tokens at a time, so that a line of the result is filled while it is in the cache. Wide rows of the result
// all compete for the same sets.
INLINE void write_tile_totals(const Product *p, const Panel *panels, count panel_count, floats totals[][TILE_TOKENS],
                              count first_token, count tokens) {
    for (count t = 0; t < tokens; t += 6)
        for (count i = 0; i < panel_count; i++)
            write_totals(p, &panels[i], totals[i] + t, first_token + t, MIN(6, tokens - t));
}
