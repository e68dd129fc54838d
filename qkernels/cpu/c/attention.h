// Paged attention for prefill and decode, over every kind of cache.

#define PAGE_VECTORS (PAGE_TOKENS / LANES)
// A task has up to this many (token, head) pairs, which share a KV head and each page that is decoded for them.
#define QUERY_ROWS 48

typedef struct {
    Array result, queries;
    count heads, group_size, head_offset, window;  // a window of 0 is none
    double scale, soft_cap;
    Array sinks;
    // In latent attention, the values are also part of the keys. A query then has a key's features and then a value's.
    count is_latent;
    Cache cache;
    Array query_starts, context_lengths, pages, page_starts;
    count first_sequence, sequences, longest_query;
    // If not 0, the sequences decode, and each is this many tasks with equal shares of its heads. A context is never
    // split, so that a token's result has the same bits alone, in a batch and in a draft.
    count shares;
} Attend;

// Features are taken four vectors at a time.
INLINE count padded_features(const CacheSide *side) { return CEIL_DIV(side->features, 4 * LANES) * 4 * LANES; }

// Wide rows lie further apart than they must, or they would all compete for the same sets of the processor's cache.
INLINE count page_stride(const CacheSide *side) { return padded_features(side) + (side->features % 256 ? 0 : 32); }

// The keys or the values of one head of a page, as float32. A slot's row is still to be multiplied by its factor.
typedef struct {
    float *rows;
    count width, stride;
    float factors[PAGE_TOKENS];
} Page;

// `room` is PAGE_TOKENS * page_stride(side) floats.
INLINE Page page_in(float *room, const CacheSide *side) {
    return (Page){room, padded_features(side), page_stride(side), {0}};
}

// Decode the slots from `first` to `stop`. The others hold garbage, and become zeros.
COMPILED_ONCE void read_page(const CacheSide *side, count entry, count first, count stop, Page *page) {
    const Array stored = side->stored, scales = side->scales;
    const count stride = page->stride, features = side->features;
    if (stop - first < PAGE_TOKENS || page->width != features)
        memset(page->rows, 0, PAGE_TOKENS * stride * sizeof(float));
    for (count slot = 0; slot < PAGE_TOKENS; slot++)
        page->factors[slot] = 1;
    if (side->grid_bits) {
        read_grid_entries(stored, scales, entry + first, stop - first, features, side->grid_bits,
                          page->rows + first * stride, stride);
        return;
    }
    const count at_once = stride == features ? stop - first : 1;
    for (count slot = first; slot < stop; slot += at_once)
        read_floats(page->rows + slot * stride, stored, (entry + slot) * features, at_once * features);
    for (count slot = first; slot < stop && scales.data; slot++)
        page->factors[slot] = floats_of(scales)[entry + slot] * E4M3_FACTOR;
}

// The next page may lie anywhere, so the processor cannot guess it.
INLINE void prefetch_page(const CacheSide *side, count entry) {
    const count size = CEIL_DIV(side->features * (side->grid_bits ?: bits_of(side->stored.type)), 8);
    for (count i = 0; i < PAGE_TOKENS * size; i += 64)
        __builtin_prefetch(side->stored.data + entry * size + i);
    // Each entry has four bytes of scales, if any, so those of a page fill one line.
    if (side->scales.data)
        __builtin_prefetch(side->scales.data + entry * 4);
}

// One number for each slot of a page.
typedef float Slots[PAGE_TOKENS];

// Add each query's dot products with the page's rows to its scores. In this and in `add_values`, the inner loop is
// over the queries, so that the part of the page that they all read stays in the first-level cache.
COMPILED_ONCE void add_scores(Slots *scores, const float *queries, count query_stride, count rows, const Page *page) {
    const count width = page->width, stride = page->stride;
    for (count slot = 0; slot < PAGE_TOKENS; slot += LANES)
        for (count row = 0; row < rows; row++) {
            const float *query = queries + row * query_stride, *keys = page->rows + slot * stride;
            floats sums[LANES] = {0};
            for (count i = 0; i < width; i += LANES) {
                const floats own = load(query + i);
                UNROLLED for (int key = 0; key < LANES; key++)
                    sums[key] = fused(own, load(keys + key * stride + i), sums[key]);
            }
            UNROLLED for (int left = LANES / 2; left > 0; left /= 2)
                UNROLLED for (int i = 0; i < left; i++)
                    sums[i] = add_pairs(sums[2 * i], sums[2 * i + 1]);
            store(scores[row] + slot, fused(sums[0], load(page->factors + slot), load(scores[row] + slot)));
        }
}

// Add the page's rows, times each query's weights, to that query's sums. The factors must be in the weights.
COMPILED_ONCE void add_values(float *sums, Slots *weights, count rows, const Page *page) {
    const count width = page->width, stride = page->stride;
    for (count i = 0; i < width; i += 4 * LANES)
        for (count row = 0; row < rows; row++) {
            const float *values = page->rows + i;
            floats own[2][4] = {0};
            UNROLLED for (int slot = 0; slot < PAGE_TOKENS; slot++, values += stride) {
                const floats weight = everywhere(weights[row][slot]);
                UNROLLED for (int j = 0; j < 4; j++)
                    own[slot % 2][j] = fused(weight, load(values + j * LANES), own[slot % 2][j]);
            }
            float *target = sums + row * width + i;
            UNROLLED for (int j = 0; j < 4; j++)
                store(target + j * LANES, load(target + j * LANES) + own[0][j] + own[1][j]);
        }
}

// One row's softmax so far. Scores are in powers of two.
typedef struct {
    floats totals;
    float peak;
    count head_index, first_seen, position;
} Row;

// Turn the scores of a page that begins at this position into the weights of its values.
INLINE void weigh_page(Row *row, Slots slots, float *sums, const Page *values, count position, float cap) {
    floats scores[PAGE_VECTORS], peaks = everywhere(row->peak);
    UNROLLED for (int i = 0; i < PAGE_VECTORS; i++) {
        floats own = load(slots + i * LANES);
        own = cap ? (2 * sigmoid(own * (2 / cap)) - 1) * cap : own;
        ints positions = lane_numbers() + (int32_t)(position + i * LANES);
        ints is_seen = (positions >= (int32_t)row->first_seen) & (positions <= (int32_t)row->position);
        scores[i] = choose(is_seen, own, everywhere(-INFINITY));
        peaks = choose(scores[i] > peaks, scores[i], peaks);
    }
    const float peak = largest_of(peaks);
    if (peak > row->peak) {
        const floats decay = power_of_two(everywhere(row->peak - peak));
        scale_floats(sums, values->width, decay[0]);
        row->totals *= decay, row->peak = peak;
    }
    UNROLLED for (int i = 0; i < PAGE_VECTORS; i++) {
        floats own = power_of_two(scores[i] - peak);
        row->totals += own;
        store(slots + i * LANES, own * load(values->factors + i * LANES));
    }
}

static void write_result(const Attend *a, count head_index, float *means) {
    const count features = a->cache.values.features;
    if (a->cache.values.grid_bits) {
        unspread_head(means, features);
        // Rounding can lift a value past float16's largest.
        for (count i = 0; i < features && a->result.type == FLOAT16; i += LANES)
            store(means + i, clamp(load(means + i), -FLOAT16_LIMIT, FLOAT16_LIMIT));
    }
    write_floats(a->result, head_index * features, means, features);
}

// Read the features of a query that meet this side of the cache, scaled so that the scores are in powers of two.
static void read_query(const Attend *a, const CacheSide *side, count first, float *query) {
    const float scale = a->scale * LOG2_E * (side->grid_bits ? rotation_block(side->features) : 1);
    read_floats(query, a->queries, first, side->features);
    scale_floats(query, side->features, scale);
}

static void attend_rows(const Attend *a, count sequence, count first_row, count stop_row, count kv_head) {
    const Cache *cache = &a->cache;
    const int32_t *starts = ints_of(a->query_starts) + sequence;
    const int32_t *pages = ints_of(a->pages) + ints_of(a->page_starts)[sequence];
    const count tokens = starts[1] - starts[0], history = ints_of(a->context_lengths)[sequence] - tokens;
    const count most_rows = MIN(stop_row, tokens * a->group_size) - first_row, features = cache->values.features;
    if (most_rows <= 0)
        return;

    const count key_width = padded_features(&cache->keys), width = padded_features(&cache->values);
    const count query_width = key_width + a->is_latent * width;
    floats room[most_rows * (query_width + width) / LANES], key_room[PAGE_VECTORS * page_stride(&cache->keys)],
        value_room[PAGE_VECTORS * page_stride(&cache->values)];
    float *queries = memset(room, 0, sizeof room), *sums = queries + most_rows * query_width;
    Page keys = page_in((float *)key_room, &cache->keys), values = page_in((float *)value_room, &cache->values);
    Row rows[QUERY_ROWS];
    count row_count = 0;
    for (count row = first_row; row < first_row + most_rows; row++) {
        const count token = row / a->group_size, head = kv_head * a->group_size + row % a->group_size - a->head_offset;
        if (head < 0 || head >= a->heads)
            continue;
        const count position = history + token, head_index = (starts[0] + token) * a->heads + head;
        const count start = head_index * (cache->keys.features + a->is_latent * features);
        read_query(a, &cache->keys, start, queries + row_count * query_width);
        if (a->is_latent)
            read_query(a, &cache->values, start + cache->keys.features, queries + row_count * query_width + key_width);
        Row *own = &rows[row_count++];
        *own = (Row){{0}, -1e30f, head_index, a->window ? MAX(position + 1 - a->window, 0) : 0, position};
        // A sink is a score that has already been seen.
        if (a->sinks.data)
            own->peak = MAX(own->peak, floats_of(a->sinks)[head] * LOG2_E), own->totals[0] = 1;
    }
    if (!row_count)
        return;

    const count first_seen = rows[0].first_seen, stop_seen = rows[row_count - 1].position + 1;
    const count first_page = first_seen / PAGE_TOKENS, stop_page = CEIL_DIV(stop_seen, PAGE_TOKENS);
    for (count at = first_page; at < stop_page; at++) {
        const count entry = (pages[at] * cache->kv_heads + kv_head) * PAGE_TOKENS, position = at * PAGE_TOKENS;
        const count first = MAX(first_seen - position, 0), stop = MIN(stop_seen - position, PAGE_TOKENS);
        const count next = (pages[MIN(at + 1, stop_page - 1)] * cache->kv_heads + kv_head) * PAGE_TOKENS;
        Slots scores[QUERY_ROWS];
        memset(scores, 0, row_count * sizeof(Slots));
        read_page(&cache->keys, entry, first, stop, &keys);
        prefetch_page(&cache->keys, next);
        add_scores(scores, queries, query_width, row_count, &keys);
        read_page(&cache->values, entry, first, stop, &values);
        prefetch_page(&cache->values, next);
        if (a->is_latent)
            add_scores(scores, queries + key_width, query_width, row_count, &values);
        for (count i = 0; i < row_count; i++)
            weigh_page(&rows[i], scores[i], sums + i * width, &values, position, a->soft_cap * LOG2_E);
        add_values(sums, scores, row_count, &values);
    }

    for (count i = 0; i < row_count; i++) {
        float *own = sums + i * width, total = sum_of(rows[i].totals);
        for (count j = 0; j < width; j += LANES)
            store(own + j, load(own + j) / (total ? total : 1));
        write_result(a, rows[i].head_index, own);
    }
}

// The last rows of a prompt see the most keys, so they are begun first.
static void attend_tasks(const void *job, count first, count stop) {
    const Attend *a = job;
    const count blocks = CEIL_DIV(a->longest_query * a->group_size, QUERY_ROWS);
    for (count task = first; task < stop; task++) {
        const count first_row = (blocks - 1 - task % blocks) * QUERY_ROWS, head = task / blocks;
        const count kv_heads = a->cache.kv_heads;
        attend_rows(a, a->first_sequence + head / kv_heads, first_row, first_row + QUERY_ROWS, head % kv_heads);
    }
}

static void attend_shares(const void *job, count first, count stop) {
    const Attend *a = job;
    for (count task = first; task < stop; task++) {
        const count share = task % a->shares, stop_head = a->head_offset + (share + 1) * a->heads / a->shares;
        for (count head = a->head_offset + share * a->heads / a->shares, rows; head < stop_head; head += rows) {
            const count row = head % a->group_size;
            rows = MIN(MIN(stop_head - head, a->group_size - row), QUERY_ROWS);
            attend_rows(a, a->first_sequence + task / a->shares, row, row + rows, head / a->group_size);
        }
    }
}

KERNEL(attend, Attend) {
    const count blocks = CEIL_DIV(a->longest_query * a->group_size, QUERY_ROWS);
    if (a->shares)
        share_out(attend_shares, a, a->sequences * a->shares, 1);
    else
        share_out(attend_tasks, a, a->sequences * a->cache.kv_heads * blocks, 1);
}
