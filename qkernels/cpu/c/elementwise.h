// The kernels between the matmuls that touch no cache: residual and norm in one, activation and gate in one.

// Fewer values than this are not worth another thread's waking.
#define FEWEST_VALUES 16384

// x is whole vectors, filled up with zeros.
static void normalize(float *x, const float *weights, count width, float eps) {
    floats squares = {0};
    for (count i = 0; i < width; i += LANES)
        squares = fused(load(x + i), load(x + i), squares);
    const float factor = 1 / sqrtf(sum_of(squares) / width + eps);
    for (count i = 0; i < width; i++)
        x[i] = x[i] * factor * weights[i];
}

typedef struct {
    Array result, x, update, weights;
    double eps;
    count tokens, width;
} RmsNorm;

static void normalize_tokens(const void *job, count first, count stop) {
    const RmsNorm *a = job;
    const count width = a->width;
    float x[in_whole_vectors(width)], update[in_whole_vectors(width)];
    for (count token = first; token < stop; token++) {
        read_floats(x, a->x, token * width, width);
        if (a->update.data) {
            read_floats(update, a->update, token * width, width);
            for (count i = 0; i < width; i += LANES)
                store(x + i, load(x + i) + load(update + i));
            write_floats(a->x, token * width, x, width);
        }
        normalize(x, (const float *)a->weights.data, width, a->eps);
        write_floats(a->result, token * width, x, width);
    }
}

KERNEL(rms_norm, RmsNorm) { share_out(normalize_tokens, a, a->tokens, FEWEST_VALUES / a->width); }

#define GATE_COLUMNS 1024

typedef struct {
    Array result, gate_up;
    count tokens, width;
    count activation;
} Gate;

enum { SILU, GELU, GELU_TANH };

static void gate_pieces(const void *job, count first, count stop) {
    const Gate *a = job;
    const count pieces = CEIL_DIV(a->width, GATE_COLUMNS);
    for (count piece = first; piece < stop; piece++) {
        const count token = piece / pieces, column = piece % pieces * GATE_COLUMNS,
                    length = MIN(GATE_COLUMNS, a->width - column);
        float gates[GATE_COLUMNS], ups[GATE_COLUMNS];
        read_floats(gates, a->gate_up, 2 * token * a->width + column, length);
        read_floats(ups, a->gate_up, (2 * token + 1) * a->width + column, length);
        for (count i = 0; i < length; i += LANES) {
            floats x = load(gates + i);
            floats share = sigmoid(a->activation == SILU ? x : 1.5957691216057308f * (x + 0.044715f * x * x * x));
            for (int lane = 0; a->activation == GELU && lane < LANES; lane++)
                share[lane] = erfcf(-0.7071067811865476f * x[lane]) / 2;
            store(gates + i, x * share * load(ups + i));
        }
        write_floats(a->result, token * a->width + column, gates, length);
    }
}

KERNEL(gate, Gate) { share_out(gate_pieces, a, a->tokens * CEIL_DIV(a->width, GATE_COLUMNS), 2); }
