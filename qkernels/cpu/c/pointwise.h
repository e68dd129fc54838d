// target = addend + left * right, or the sigmoid of that. A replay makes PyTorch's simplest calls with it.

// A tensor of three axes, or with no data a number. It repeats along an axis whose stride is 0.
typedef struct {
    Array values;
    count strides[3];  // the last is 0 or 1, unless that axis has one element
    double number;
} Operand;

typedef struct {
    count shape[3], takes_sigmoid;
    Operand target, operands[3];
} Pointwise;

INLINE count place_in(const Pointwise *a, const Operand *operand, count row, count column) {
    const count *strides = operand->strides;
    return row / a->shape[1] * strides[0] + row % a->shape[1] * strides[1] + column * strides[2];
}

static void pointwise_pieces(const void *job, count first, count stop) {
    const Pointwise *a = job;
    const count pieces = CEIL_DIV(a->shape[2], PIECE_COLUMNS);
    for (count task = first; task < stop; task++) {
        const count row = task / pieces, column = task % pieces * PIECE_COLUMNS;
        const count length = MIN(PIECE_COLUMNS, a->shape[2] - column);
        float x[3][PIECE_COLUMNS];
        ROLLED for (int i = 0; i < 3; i++) {
            const Operand *operand = &a->operands[i];
            x[i][0] = operand->number;
            if (operand->values.data)
                read_floats(x[i], operand->values, place_in(a, operand, row, column), operand->strides[2] ? length : 1);
            const floats repeated = everywhere(x[i][0]);
            for (count j = 0; j < length && !operand->strides[2]; j += LANES)
                store(x[i] + j, repeated);
        }
        for (count j = 0; j < length; j += LANES) {
            const floats sum = fused(load(x[1] + j), load(x[2] + j), load(x[0] + j));
            store(x[0] + j, a->takes_sigmoid ? sigmoid(sum) : sum);
        }
        write_floats(a->target.values, place_in(a, &a->target, row, column), x[0], length);
    }
}

KERNEL(pointwise, Pointwise) {
    const count tasks = a->shape[0] * a->shape[1] * CEIL_DIV(a->shape[2], PIECE_COLUMNS);
    share_out(pointwise_pieces, a, tasks, FEWEST_VALUES / MAX(MIN(a->shape[2], PIECE_COLUMNS), 1));
}
