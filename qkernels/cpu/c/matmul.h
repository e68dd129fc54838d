// result[tokens, rows] = x[tokens, columns] @ W.T, for every kind of weight.
//
// A few tokens meet the weights as they are decoded, in registers. For more, a tile is decoded into the cache once.
//
// A kernel that multiplies several matrices in one parallel region takes a `product_of` each, and then calls
// `prepare_tokens` and `multiply_panels` itself. Matrices of one layout can share a prepared room.

#include "products.h"

#include "bfloat16_matmul.h"
#include "grid_matmul.h"
#include "strips.h"

// Returns how many columns of x are rounded with one scale, or 0 if x stays exact.
INLINE count block_of(const Matrix *m, Type x) {
    if (x == FLOAT32 || m->codes.type <= FP8)
        return 0;
    if (m->codes.type == PACKED)
        return has_scheme(m) ? SCHEMES[m->scheme].subgroup : 0;
    const count block = MIN(m->shared, m->columns % 64 ? 32 : 64);
    return block >= 32 && m->columns % 32 == 0 ? block : 0;
}

static Product product_of(const Multiply *a) {
    const Matrix *m = &a->matrix;
    const count block = block_of(m, a->x.type);
    const bool needs_tiles = block ? ONLY_TILES_BLOCKS && has_scheme(m) : m->codes.type > FP8 || m->shared < 32;
    const count few = m->codes.type == BFLOAT16 ? BFLOAT16_TOKENS : FEW_TOKENS;
    return (Product){*a, block, 4 * (m->columns + X_PADDING), needs_tiles || a->tokens > few};
}

INLINE bool takes_blocks(const Product *p) { return p->block && has_scheme(&p->given.matrix); }

// Puts these rows of x in the same rows of the room. The job is a Product.
static void prepare_tokens(const void *job, count first, count stop) {
    for (count token = first; token < stop; token++)
        (takes_blocks(job) ? round_token : prepare_strip_token)(job, token);
}

// The panels that are best multiplied together. A range should be a multiple of this.
INLINE count panels_at_once(const Product *p) { return p->is_tiled ? TILE_PANELS : 2; }
INLINE count panel_count_of(const Matrix *m) { return CEIL_DIV(m->rows, LANES); }

// Writes these panels' rows of the result, for all the tokens. The job is a Product.
static void multiply_panels(const void *job, count first, count stop) {
    const Product *p = job;
    const Matrix *m = &p->given.matrix;
    const count tokens = p->given.tokens;
    if (!tokens || first >= stop)
        return;
    // Only a tile takes the short panel.
    const count tiled_stop = p->is_tiled ? stop : first + (first == 0 && m->rows % LANES);
    const count at_once = CEIL_DIV(tokens, CEIL_DIV(tokens, TILE_TOKENS));
    for (count start = first; start < tiled_stop; start += TILE_PANELS) {
        Panel panels[TILE_PANELS];
        const count panel_count = MIN(TILE_PANELS, tiled_stop - start);
        for (count i = 0; i < panel_count; i++)
            panels[i] = panel_at(m, start + i);
        for (count token = 0; token < tokens; token += at_once)
            (takes_blocks(p) ? multiply_block_tile_rows
                             : multiply_strip_tile_rows)(p, panels, panel_count, token, MIN(at_once, tokens - token));
    }
    if (takes_blocks(p))
        multiply_block_panels(p, tiled_stop, stop);
    else if (m->codes.type == BFLOAT16)
        multiply_bfloat16_panels(p, tiled_stop, stop);
    else
        multiply_strip_panels(p, tiled_stop, stop);
}

static void multiply_panel_sets(const void *job, count first, count stop) {
    const Product *p = job;
    const count size = panels_at_once(p);
    multiply_panels(p, first * size, MIN(stop * size, panel_count_of(&p->given.matrix)));
}

KERNEL(multiply, Multiply) {
    const Matrix *m = &a->matrix;
    const Product product = product_of(a);
    const count panel_bytes = LANES * m->columns * m->bits / 8;
    const count sets = CEIL_DIV(panel_count_of(m), panels_at_once(&product));
    share_out(prepare_tokens, &product, a->tokens, 32768 / m->columns);
    share_out(multiply_panel_sets, &product, sets, product.is_tiled ? 1 : CEIL_DIV(16384, panel_bytes));
}
