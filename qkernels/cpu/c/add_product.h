// result += x @ W.T, for one block of a thin dense matrix, such as the second factor of an adapter.
//
// In the block's columns, the other rows are zero. So a panel that is only partly in the block needs no care.

// A token goes along this many panels, so that it writes whole lines of the cache.
#define ADDED_PANELS (256 / LANES)

typedef struct {
    Multiply given;
    count first_row, stop_row, first_column, stop_column;  // the columns are multiples of 4
} AddProduct;

// `codes` and x begin at the block's first column.
INLINE floats block_product(Type type, const char *codes, count height, const float *x, count columns, count ahead) {
    floats sums[2][2] = {0};
    ROLLED for (count column = 0; column < columns; column += 4, codes += height * bits_of(type) / 2) {
        UNROLLED for (count line = 0; line < LANES * bits_of(type) / 2; line += 64)
            __builtin_prefetch(codes + ahead + line);
        UNROLLED for (int pair = 0; pair < 2; pair++) {
            const float *own = x + column + 2 * pair;
            floats weights[2], inputs[2] = {everywhere(own[0]), everywhere(own[1])};
            if (type == BFLOAT16) {  // as in bfloat16_matmul.h
                const ints unit = (ints)load(codes + pair * height * unit_bytes(type));
                weights[0] = (floats)(unit << 16), weights[1] = (floats)(unit & ~0xFFFF);
            } else {
                decode_pair(type, codes, height, pair, weights);
                inputs[0] = inputs[1] = pair_everywhere(own);
            }
            UNROLLED for (int i = 0; i < 2; i++)
                sums[pair][i] = fused(weights[i], inputs[i], sums[pair][i]);
        }
    }
    const floats first = sums[0][0] + sums[1][0], second = sums[0][1] + sums[1][1];
    return type == BFLOAT16 ? first + second : add_pairs(first, second);
}

// For consecutive panels that are as high as the first.
INLINE void add_panels_as(Type type, const AddProduct *a, const Panel *first, count panels) {
    const Matrix *m = &a->given.matrix;
    const count height = first->height, columns = a->stop_column - a->first_column;
    const count panel_bytes = height * m->columns * bits_of(type) / 8;
    const char *codes = codes_at(type, first, a->first_column);
    for (count token = 0; token < a->given.tokens; token++) {
        const float *x = (const float *)a->given.room.data + token * (m->columns + X_PADDING) + a->first_column;
        const count place = token * m->rows + first->first_row;
        floats totals[ADDED_PANELS];
        read_floats((float *)totals, a->given.result, place, panels * height);
        ROLLED for (count i = 0; i < panels; i++)
            totals[i] += block_product(type, codes + i * panel_bytes, height, x, columns, 8 * panel_bytes);
        write_floats(a->given.result, place, (const float *)totals, panels * height);
    }
}

static void add_block_panels(const void *job, count first, count stop) {
    const AddProduct *a = job;
    const Matrix *m = &a->given.matrix;
    const count skipped = panel_of_row(m, a->first_row);
    for (count start = skipped + first, taken; start < skipped + stop; start += taken) {
        const Panel panel = panel_at(m, start);
        taken = panel.height < LANES ? 1 : MIN(ADDED_PANELS, skipped + stop - start);
        switch (m->codes.type) {
        case BFLOAT16: add_panels_as(BFLOAT16, a, &panel, taken); break;
        case FLOAT16: add_panels_as(FLOAT16, a, &panel, taken); break;
        default: add_panels_as(FLOAT32, a, &panel, taken);
        }
    }
}

KERNEL(add_product, AddProduct) {
    const Matrix *m = &a->given.matrix;
    const Product product = product_of(&a->given);
    const count panels = panel_of_row(m, a->stop_row - 1) + 1 - panel_of_row(m, a->first_row);
    prepare_tokens(&product, 0, a->given.tokens);
    share_out(add_block_panels, a, panels, ADDED_PANELS * (a->given.tokens == 1 ? 2 : 1));
}
