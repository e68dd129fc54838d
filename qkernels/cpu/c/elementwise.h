// The kernels between the matmuls that touch no cache: residual and norm in one, activation and gate in one, and the
// transform of a rotated matrix's input, alone or after either.

// Fewer values than this are not worth another thread's waking.
#define FEWEST_VALUES 16384

// As `InputTransform`. With no factors, the values stay as they are.
typedef struct {
    Array factors, experts;
    count offset, width;
} Transform;

// x holds these columns of a token's result, padded already. They are whole blocks if there are factors.
static void write_transformed(Array result, const Transform *t, count token, count column, count length, float *x) {
    if (t->factors.data) {
        const count row = t->experts.data ? ((const int32_t *)t->experts.data)[token] : 0;
        const float *factors = (const float *)t->factors.data + row * t->width + column;
        for (count i = 0; i < length; i += LANES)
            store(x + i, load(x + i) * load(factors + i));
        for (count i = 0; i < length; i += HADAMARD_BLOCK)
            rotate_block(x + i);
    }
    write_floats(result, token * t->width + column, x, length);
}

INLINE float *floats_of(Array array) { return (float *)array.data; }
INLINE int32_t *ints_of(Array array) { return (int32_t *)array.data; }

// In these, x is whole vectors, filled up with zeros.
INLINE void scale_floats(float *x, count length, float factor) {
    for (count i = 0; i < length; i += LANES)
        store(x + i, load(x + i) * factor);
}

INLINE float sum_of_squares(const float *x, count length) {
    floats squares = {0};
    for (count i = 0; i < length; i += LANES)
        squares = fused(load(x + i), load(x + i), squares);
    return sum_of(squares);
}

// There may be no weights.
COMPILED_ONCE void normalize(float *x, const float *weights, count width, float eps) {
    const float factor = 1 / sqrtf(sum_of_squares(x, width) / width + eps);
    for (count i = 0; i < width; i++)
        x[i] = weights ? x[i] * factor * weights[i] : x[i] * factor;
}

COMPILED_ONCE void add_floats(float *x, const float *addends, count length) {
    for (count i = 0; i < length; i++)
        x[i] += addends[i];
}

typedef struct {
    Array result, x, update, weights;
    double eps;
    count tokens, width;
    Transform then;
} RmsNorm;

static void normalize_tokens(const void *job, count first, count stop) {
    const RmsNorm *a = job;
    const count width = a->width;
    float padded[a->then.width + LANES], update[width + LANES], *x = padded + a->then.offset;
    for (count token = first; token < stop; token++) {
        if (a->then.width > width)
            memset(padded, 0, sizeof padded);
        read_floats(x, a->x, token * width, width);
        if (a->update.data) {
            read_floats(update, a->update, token * width, width);
            for (count i = 0; i < width; i += LANES)
                store(x + i, load(x + i) + load(update + i));
            write_floats(a->x, token * width, x, width);
        }
        normalize(x, (const float *)a->weights.data, width, a->eps);
        write_transformed(a->result, &a->then, token, 0, a->then.width, padded);
    }
}

KERNEL(rms_norm, RmsNorm) { share_out(normalize_tokens, a, a->tokens, FEWEST_VALUES / MAX(a->width, 1)); }

// Whole blocks of the rotation.
#define PIECE_COLUMNS 1024

// Some columns of one token's result, and the columns of the input that lie among them, after so many zeros.
typedef struct {
    count token, column, length;
    count zeros, first_input, inputs;
} RowPiece;

INLINE count pieces_in_row(const Transform *t) { return CEIL_DIV(t->width, PIECE_COLUMNS); }

// Also clears the piece's values, unless its inputs will fill them.
INLINE RowPiece begin_piece(const Transform *t, count input_width, count index, float *values) {
    const count column = index % pieces_in_row(t) * PIECE_COLUMNS, length = MIN(PIECE_COLUMNS, t->width - column);
    const count zeros = column ? 0 : t->offset, first = MIN(column + zeros - t->offset, input_width);
    const count inputs = MIN(length - zeros, input_width - first);
    if (inputs < length)
        memset(values, 0, length * sizeof(float));
    return (RowPiece){index / pieces_in_row(t), column, length, zeros, first, inputs};
}

typedef struct {
    Array result, x;
    count tokens, width;
    Transform transform;
} TransformInput;

static void transform_pieces(const void *job, count first, count stop) {
    const TransformInput *a = job;
    for (count index = first; index < stop; index++) {
        float values[PIECE_COLUMNS + LANES];
        const RowPiece piece = begin_piece(&a->transform, a->width, index, values);
        read_floats(values + piece.zeros, a->x, piece.token * a->width + piece.first_input, piece.inputs);
        write_transformed(a->result, &a->transform, piece.token, piece.column, piece.length, values);
    }
}

KERNEL(transform, TransformInput) {
    share_out(transform_pieces, a, a->tokens * pieces_in_row(&a->transform), FEWEST_VALUES / PIECE_COLUMNS);
}

typedef struct {
    Array result, gate_up;
    count tokens, width;
    count activation;
    double alpha, limit;  // of CLAMPED_SWIGLU
    Array biases, experts;  // as `ExpertBias`
    Transform then;
} Gate;

enum { SILU, GELU, GELU_TANH, CLAMPED_SWIGLU };

static void gate_pieces(const void *job, count first, count stop) {
    const Gate *a = job;
    for (count index = first; index < stop; index++) {
        float values[PIECE_COLUMNS + LANES], ups[PIECE_COLUMNS];
        const RowPiece piece = begin_piece(&a->then, a->width, index, values);
        float *gates = values + piece.zeros;
        read_floats(gates, a->gate_up, 2 * piece.token * a->width + piece.first_input, piece.inputs);
        read_floats(ups, a->gate_up, (2 * piece.token + 1) * a->width + piece.first_input, piece.inputs);
        if (a->biases.data) {
            const float *own = floats_of(a->biases) + 2 * ints_of(a->experts)[piece.token] * a->width;
            add_floats(gates, own + piece.first_input, piece.inputs);
            add_floats(ups, own + a->width + piece.first_input, piece.inputs);
        }
        for (count i = 0; i < piece.inputs; i += LANES) {
            floats x = load(gates + i), up = load(ups + i), logits = x;
            if (a->activation == CLAMPED_SWIGLU) {
                x = clamp(x, -INFINITY, a->limit), up = clamp(up, -a->limit, a->limit) + 1;
                logits = x * (float)a->alpha;
            } else if (a->activation == GELU_TANH)
                logits = 1.5957691216057308f * (x + 0.044715f * x * x * x);
            floats share = sigmoid(logits);
            for (int lane = 0; a->activation == GELU && lane < LANES; lane++)
                share[lane] = erfcf(-0.7071067811865476f * x[lane]) / 2;
            store(gates + i, x * share * up);
        }
        write_transformed(a->result, &a->then, piece.token, piece.column, piece.length, values);
    }
}

KERNEL(gate, Gate) { share_out(gate_pieces, a, a->tokens * pieces_in_row(&a->then), 2); }
