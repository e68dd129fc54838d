// The same weight of all chosen experts, in one call.
//
// A *share* is one segment of one expert, with all the choices of that expert. As many shares as the room has rows for
// form a *wave*: their inputs are prepared, and then the threads divide all their panels in one parallel region. A
// decoding step is one wave.

#define WAVE_SHARES 128

// As `WeightSegment`.
typedef struct {
    Matrix matrix;
    count is_row_major;
    Array input_order;
    count zeros_before, zeros_after;
    count first_row;   // in the result
    count input_form;  // segments with the same number prepare a row of x alike
} Segment;

typedef struct {
    Array segments, segment_starts;  // the second has an int32 for each expert, and one more
    count experts;
    Array choices, counts;  // as `Routes`
    Array result, x;
    count rows, columns;
    count sharers;  // how many choices read each row of x
    // Each of `room_rows` has room for a prepared input, and for its product until that goes to its choice's row.
    Array room, products;
    count room_rows, room_width;
} MultiplyExperts;

typedef struct {
    Product product;
    const Segment *segment;
    const int32_t *choices;  // they lie `experts` apart
    count first_input, inputs;  // among those that the wave prepares. A share that reads another's has none
    count first_task, tasks, task_size;
} Share;

typedef struct {
    const MultiplyExperts *a;
    count shares, rows, inputs, tasks;
    Share list[WAVE_SHARES];
} Wave;

static void prepare_input(const MultiplyExperts *a, const Share *share, count token) {
    const Segment *s = share->segment;
    const int32_t *order = ints_of(s->input_order);
    const count size = bits_of(a->x.type) / 8, columns = s->matrix.columns - s->zeros_before - s->zeros_after;
    Product product = share->product;
    const char *x = product.given.x.data = element(a->x, share->choices[token * a->experts] / a->sharers * a->columns);
    product.given.room.data += token * product.x_stride;
    char arranged[s->matrix.columns * size + 1], *own = arranged + s->zeros_before * size;
    if (order || columns < s->matrix.columns) {
        product.given.x.data = memset(arranged, 0, sizeof arranged);
        if (!order)
            memcpy(own, x, columns * size);
        ROLLED for (count i = 0; order && i < columns; i++)
            if (size == 2)
                memcpy(own + 2 * i, x + 2 * order[i], 2);
            else
                memcpy(own + 4 * i, x + 4 * order[i], 4);
    }
    prepare_tokens(&product, 0, 1);
}

static void prepare_inputs(const void *job, count first, count stop) {
    const Wave *wave = job;
    for (const Share *share = wave->list; first < stop; share++)
        for (; first < MIN(stop, share->first_input + share->inputs); first++)
            prepare_input(wave->a, share, first - share->first_input);
}

// The tasks are counted from the share's first.
static void multiply_share(const MultiplyExperts *a, const Share *share, count first_task, count stop_task) {
    const Product *p = &share->product;
    const Matrix *m = &p->given.matrix;
    count first = first_task * share->task_size, stop = stop_task * share->task_size;
    if (share->segment->is_row_major) {
        multiply_plain_rows(p, first, stop = MIN(stop, m->rows));
    } else {
        multiply_panels(p, first, stop = MIN(stop, panel_count_of(m)));
        first = panel_at(m, first).first_row, stop = panel_at(m, stop).first_row;
    }
    for (count token = 0; token < p->given.tokens; token++) {
        const count place = share->choices[token * a->experts] * a->rows + share->segment->first_row + first;
        const char *own = element(p->given.result, token * m->rows + first);
        memcpy(element(a->result, place), own, (stop - first) * bits_of(a->result.type) / 8);
    }
}

static void multiply_shares(const void *job, count first, count stop) {
    const Wave *wave = job;
    for (const Share *share = wave->list; first < stop; share++) {
        const count end = MIN(stop, share->first_task + share->tasks);
        if (first < end)
            multiply_share(wave->a, share, first - share->first_task, end - share->first_task), first = end;
    }
}

static void run_wave(Wave *wave) {
    if (!wave->shares)
        return;
    const Share *first = wave->list;
    const Matrix *m = &first->segment->matrix;
    const count task_bytes = CEIL_DIV(m->rows, first->tasks) * m->columns * m->bits / 8;
    share_out(prepare_inputs, wave, wave->inputs, 32768 / wave->a->room_width);
    share_out(multiply_shares, wave, wave->tasks, first->product.is_tiled ? 1 : 32768 / MAX(task_bytes, 1));
    wave->shares = wave->rows = wave->inputs = wave->tasks = 0;
}

static void add_share(Wave *wave, const Segment *segment, const int32_t *choices, count tokens) {
    const MultiplyExperts *a = wave->a;
    if (wave->shares == WAVE_SHARES || wave->rows + tokens > a->room_rows)
        run_wave(wave);
    const Array result = {element(a->products, wave->rows * a->rows), a->products.type};
    const Array room = {element(a->room, wave->inputs * a->room_width), FLOAT32};
    const Product product = product_of(&(Multiply){segment->matrix, result, a->x, tokens, room});
    const count size = segment->is_row_major ? 1 : panels_at_once(&product);
    const count tasks = CEIL_DIV(segment->is_row_major ? segment->matrix.rows : panel_count_of(&segment->matrix), size);
    Share *share = &wave->list[wave->shares++];
    *share = (Share){product, segment, choices, wave->inputs, tokens, wave->tasks, tasks, size};
    // All the experts of a decoding token can read one copy of it.
    for (const Share *other = wave->list; other < share && tokens == 1 && share->inputs; other++)
        if (other->segment->input_form == segment->input_form && *other->choices / a->sharers == *choices / a->sharers)
            share->product.given.room = other->product.given.room, share->inputs = 0;
    wave->rows += tokens, wave->inputs += share->inputs, wave->tasks += tasks;
}

KERNEL(multiply_experts, MultiplyExperts) {
    const Segment *segments = (const Segment *)a->segments.data;
    const int32_t *starts = ints_of(a->segment_starts), *counts = ints_of(a->counts);
    Wave wave;
    wave.a = a, wave.shares = wave.rows = wave.inputs = wave.tasks = 0;
    for (count expert = 0; expert < a->experts; expert++)
        for (count i = starts[expert]; counts[expert] && i < starts[expert + 1]; i++)
            if (segments[i].matrix.rows)
                add_share(&wave, &segments[i], ints_of(a->choices) + expert, counts[expert]);
    run_wave(&wave);
}
