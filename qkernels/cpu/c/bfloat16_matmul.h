// The matmul of bfloat16 weights, for as many tokens as a decoding step has.
//
// A unit holds two columns, and a shift and a mask make floats of them. That is cheap enough to repeat for every few
// tokens, so there is no tile. Two panels are taken at once, and share the loads of x.

#define BFLOAT16_TOKENS 64
#define TOKENS_IN_PASS 6
// A lone token keeps two sums, or it would wait for each multiply-add before the next. So do up to this many, so that a
// token gets the same bits alone and in a draft. That halves the tokens of a pass, which would slow a larger batch.
#define DRAFT_TOKENS 6

typedef struct {
    const char *codes[2], *x;
    count ahead, ahead_step;  // how far beyond `codes` to prefetch, and how much further for every four columns
    floats *totals[2];
} Pass;

INLINE void multiply_bfloat16_as(int tokens, int chains, const Product *p, const Pass *pass) {
    const count x_stride = p->x_stride, apart = pass->codes[1] - pass->codes[0];
    const char *codes = pass->codes[0], *ahead = codes + pass->ahead;
    const char *x = pass->x, *x_stop = x + p->given.matrix.columns * sizeof(float);
    floats sums[TOKENS_IN_PASS][2];
    UNROLLED for (int i = 0; i < tokens * chains; i++)
        sums[i][0] = sums[i][1] = (floats){0};
    ROLLED for (; x < x_stop; x += 4 * sizeof(float), codes += 2 * sizeof(floats), ahead += pass->ahead_step) {
        UNROLLED for (size_t line = 0; line < 2 * sizeof(floats); line += 64)
            __builtin_prefetch(ahead + line), __builtin_prefetch(ahead + apart + line);
        UNROLLED for (int column = 0; column < 4; column++) {
            floats weights[2];
            UNROLLED for (int panel = 0; panel < 2; panel++) {
                const ints unit = (ints)load(codes + panel * apart + column / 2 * sizeof(floats));
                weights[panel] = (floats)(column % 2 ? unit & ~0xFFFF : unit << 16);
            }
            UNROLLED for (int t = 0; t < tokens; t++) {
                const floats input = everywhere(((const float *)(x + t * x_stride))[column]);
                floats *own = sums[t * chains + column % chains];
                own[0] = fused(weights[0], input, own[0]), own[1] = fused(weights[1], input, own[1]);
            }
            // A compiler that keeps a unit for its second column runs out of registers.
            __asm__("" : "+r"(codes));
        }
    }
    UNROLLED for (int i = 0; i < 2 * tokens; i++)
        pass->totals[i % 2][i / 2] = chains == 1 ? sums[i / 2][i % 2] : sums[i / 2 * 2][i % 2] + sums[i | 1][i % 2];
}

COMPILED_ONCE void multiply_bfloat16(count tokens, const Product *p, const Pass *pass) {
    switch (tokens) {
    case 1: multiply_bfloat16_as(1, 2, p, pass); break;
    case 2: multiply_bfloat16_as(2, 2, p, pass); break;
    case 3: multiply_bfloat16_as(3, 2, p, pass); break;
    case 4: multiply_bfloat16_as(4, 1, p, pass); break;
    case 5: multiply_bfloat16_as(5, 1, p, pass); break;
    default: multiply_bfloat16_as(TOKENS_IN_PASS, 1, p, pass);
    }
}

// For whole panels. Each pass over two of them fetches its share of the next two, so that memory is never idle.
static void multiply_bfloat16_panels(const Product *p, count first, count stop) {
    const Matrix *m = &p->given.matrix;
    const count tokens = p->given.tokens, apart = CEIL_DIV(stop - first, 2);
    const count passes = CEIL_DIV(tokens, tokens <= DRAFT_TOKENS ? TOKENS_IN_PASS / 2 : TOKENS_IN_PASS);
    const count panel_bytes = 2 * LANES * m->columns;
    for (count i = first; i < first + apart; i++) {
        const Panel a = panel_at(m, i), b = panel_at(m, i + apart < stop ? i + apart : i);
        floats totals[2][BFLOAT16_TOKENS];
        for (count turn = 0, token = 0, taken; turn < passes; turn++, token += taken) {
            taken = CEIL_DIV(tokens - token, passes - turn);
            const Pass pass = {
                {a.codes, b.codes},
                p->given.room.data + token * p->x_stride,
                passes == 1 ? PREFETCH_BYTES : panel_bytes + turn * panel_bytes / passes,
                CEIL_DIV((count)(2 * sizeof(floats)), passes),
                {totals[0] + token, totals[1] + token},
            };
            multiply_bfloat16(taken, p, &pass);
        }
        write_totals(p, &a, totals[0], 0, tokens);
        write_totals(p, &b, totals[1], 0, tokens);
    }
}
