// The matmul of a dense matrix that is too short or too odd for panels. Its Matrix has only codes and sizes.

// Writes these rows of the result, for all the tokens. The job is a Product, whose room holds float32.
static void multiply_plain_rows(const void *job, count first, count stop) {
    const Product *p = job;
    const Matrix *m = &p->given.matrix;
    floats weights[m->columns / LANES + 1];
    for (count row = first; row < stop; row++) {
        read_floats((float *)weights, m->codes, row * m->columns, m->columns);
        for (count token = 0; token < p->given.tokens; token++) {
            const float *x = (const float *)(p->given.room.data + token * p->x_stride);
            floats sums = {0};
            for (count i = 0; i < m->columns; i += LANES)
                sums = fused(weights[i / LANES], load(x + i), sums);
            const float total[LANES] = {sum_of(sums)};
            write_floats(p->given.result, token * m->rows + row, total, 1);
        }
    }
}

KERNEL(multiply_row_major, Multiply) {
    const Product product = product_of(a);
    prepare_tokens(&product, 0, a->tokens);
    share_out(multiply_plain_rows, &product, a->matrix.rows, 32768 / MAX(a->matrix.columns, 1));
}
