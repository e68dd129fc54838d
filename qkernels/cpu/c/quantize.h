// The quantizers of fp8.py and nf4.py, bit for bit.

typedef struct {
    Array codes, scales, values;  // the scales are float32
    count rows, width;
} Encode;

static void encode_e4m3_rows(const void *job, count first, count stop) {
    const Encode *a = job;
    float x[in_whole_vectors(a->width)];
    for (count row = first; row < stop; row++) {
        read_floats(x, a->values, row * a->width, a->width);
        ((float *)a->scales.data)[row] = scale_for_e4m3(x, a->width);
        write_floats(a->codes, row * a->width, x, a->width);
    }
}

KERNEL(encode_e4m3, Encode) { share_out(encode_e4m3_rows, a, a->rows, FEWEST_VALUES / a->width); }

#define NF4_BLOCK 64

static void encode_nf4_blocks(const void *job, count first, count stop) {
    const Encode *a = job;
    for (count block = first; block < stop; block++) {
        float x[NF4_BLOCK];
        read_floats(x, a->values, block * NF4_BLOCK, NF4_BLOCK);
        const float largest = ((float *)a->scales.data)[block] = largest_magnitude(x, NF4_BLOCK);
        const float factor = 1 / MAX(largest, 1e-38f);
        for (count i = 0; i < NF4_BLOCK; i += 2 * LANES) {
            floats even = evens(load(x + i), load(x + i + LANES)) * factor,
                   odd = odds(load(x + i), load(x + i + LANES)) * factor;
            ints high = {0}, low = {0};
    UNROLLED for (int level = 0; level < 15; level++) {
                const float midpoint = (NF4_LEVELS[level] + NF4_LEVELS[level + 1]) / 2;
                high -= even > midpoint, low -= odd > midpoint;
            }
            store_narrow(a->codes.data + (block * NF4_BLOCK + i) / 2, high << 4 | low, 8);
        }
    }
}

// The rows are blocks. Their codes come packed, two to a byte.
KERNEL(encode_nf4, Encode) { share_out(encode_nf4_blocks, a, a->rows, FEWEST_VALUES / NF4_BLOCK); }
