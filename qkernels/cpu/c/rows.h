// Writing rows of a weight into its panels, and reading them back as float32.

#include "blocks.h"

typedef struct {
    Matrix matrix;
    Array rows;  // int64
    count row_count;
    Array codes, scales, zeros, offsets, subscales, suboffsets;  // row-major, as `QuantizedWeight` has them
} WriteRows;

INLINE uint32_t reordered(Type type, uint32_t unit) {
    if (type == FP8)
        return (unit & 0xFF0000FF) | (unit >> 8 & 0xFF00) | (unit << 8 & 0xFF0000);
    if (bits_of(type) != 4)
        return unit;
    uint32_t result = 0;
    UNROLLED for (int column = 0; column < 8; column++)
        result |= (unit >> (4 * (column ^ 1)) & 0xF) << (column % 4 * 8 + column / 4 * 4);
    return result;
}

INLINE void spread(Type type, const char *panel, count place, count height, const char *row, count units, count size) {
    for (count i = 0; i < units; i++) {
        uint64_t unit = 0;
        memcpy(&unit, row + i * size, size);
        unit = size == 4 ? reordered(type, unit) : unit;
        memcpy((char *)panel + (i * height + place) * size, &unit, size);
    }
}

// One row of a tensor other than the codes, if the kind has it.
static void spread_elements(const char *panel, count place, count height, Array source, count row, count width) {
    if (!panel)
        return;
    const char *own = element(source, row * width);
    switch (bits_of(source.type)) {
    case 32: spread(FLOAT32, panel, place, height, own, width, 4); break;
    case 16: spread(FLOAT16, panel, place, height, own, width, 2); break;
    default: spread(INT8, panel, place, height, own, width, 1);
    }
}

// The codes of LANES rows at once, a square of units at a time: several times quicker than spreading each row.
INLINE void transpose(Type type, const char *panel, const char *rows, count units) {
    for (count first = 0; first < units; first += LANES) {
        const count start = MIN(first, units - LANES);
        floats square[LANES], next[LANES];
        UNROLLED for (int row = 0; row < LANES; row++)
            square[row] = load(rows + (row * units + start) * 4);
        UNROLLED for (int round = 1; round < LANES; round *= 2) {
            UNROLLED for (int i = 0; i < LANES; i += 2) {
                next[i / 2] = evens(square[i], square[i + 1]);
                next[(LANES + i) / 2] = odds(square[i], square[i + 1]);
            }
            memcpy(square, next, sizeof square);
        }
        uint32_t words[LANES * LANES];
        memcpy(words, square, sizeof words);
        for (int i = 0; i < LANES * LANES; i++)
            words[i] = reordered(type, words[i]);
        memcpy((char *)panel + start * sizeof(floats), words, sizeof words);
    }
}

INLINE bool fills_panel(const Panel *panel, const int64_t *rows, count row_count) {
    bool fills = panel->height == LANES && row_count >= LANES;
    for (int i = 0; fills && i < LANES; i++)
        fills = rows[i] == panel->first_row + i;
    return fills;
}

static void write_some_rows(const void *job, count first, count stop) {
    const WriteRows *a = job;
    const Matrix *m = &a->matrix;
    const Type type = m->codes.type;
    const count row_bytes = m->columns * m->bits / 8;
    const int64_t *rows = (const int64_t *)a->rows.data;
    for (count i = first, transposed = first; i < stop; i++) {
        Panel p = panel_at(m, panel_of_row(m, rows[i]));
        count place = rows[i] - p.first_row;
        const char *codes = a->codes.data + i * row_bytes;
        if (type == PACKED) {
            if ((i - first) % LANES == 0)
                write_packed_rows(m, packing_of(m), rows + i, MIN(LANES, stop - i), codes);
        } else if (type == FLOAT32)
            spread(FLOAT32, p.codes, place, p.height, codes, row_bytes / 8, 8);
        else if (row_bytes >= 4 * LANES && fills_panel(&p, rows + i, stop - i))
            transpose(type, p.codes, codes, row_bytes / 4), transposed = i + LANES;
        else if (i >= transposed)
            spread(type, p.codes, place, p.height, codes, row_bytes / 4, 4);
        spread_elements(p.scales, place, p.height, a->scales, i, m->groups);
        spread_elements(p.zeros, place, p.height, a->zeros, i, m->groups);
        spread_elements(p.offsets, place, p.height, a->offsets, i, m->groups);
        spread_elements(p.subscales, place, p.height, a->subscales, i, m->subscale_width);
        spread_elements(p.suboffsets, place, p.height, a->suboffsets, i, m->subscale_width);
    }
}

KERNEL(write_rows, WriteRows) { share_out(write_some_rows, a, a->row_count, 4 * LANES); }

typedef struct {
    Matrix matrix;
    Array rows;  // int32
    count row_count;
    Array result;
} ReadRows;

static void read_some_rows(const void *job, count first, count stop) {
    const ReadRows *a = job;
    const Matrix *m = &a->matrix;
    floats tile[64];
    for (count i = first; i < stop; i++) {
        count row = ((const int32_t *)a->rows.data)[i];
        Panel panel = panel_at(m, panel_of_row(m, row));
        for (count start = 0; start < m->columns; start += 64) {
            count length = MIN(m->columns - start, 64);
            decode_exactly(m, &panel, start, start + length, tile);
            for (count column = 0; column < length; column += 2) {
                const float *pair = (const float *)(tile + column) + 2 * (row - panel.first_row);
                memcpy(element(a->result, i * m->columns + start + column), pair, 2 * sizeof(float));
            }
        }
    }
}

KERNEL(read_rows, ReadRows) { share_out(read_some_rows, a, a->row_count, 8); }
