// Latent attention, before and after `attend`. No head's keys or values are ever made: its query is multiplied by the
// matrix that would make the keys, and the weighted mean of the latents by the one that would make the values.
//
// Both products take 16 rows of the matrix at a time, as if they were a page of the cache.

// As `LatentAttention`. The cache's keys are the rotated keys, and its values the latents.
typedef struct {
    count tokens, heads;
    Array expansion;
    count plain_dim, value_dim, interleaved;
    Rotation rotation;
    Cache cache;
} Latent;

// Read the features that RoPE turns, and turn them. x is whole vectors.
static void read_turned(const Latent *layer, Array source, count first, count token, float *x) {
    const count features = layer->cache.keys.features;
    read_floats(x, source, first, features);
    if (layer->interleaved) {
        float pairs[features];
        memcpy(pairs, x, sizeof pairs);
        ROLLED for (count i = 0; i < features / 2; i++)
            x[i] = pairs[2 * i], x[i + features / 2] = pairs[2 * i + 1];
    }
    turn_head(x, &layer->rotation, token);
}

typedef struct {
    Latent layer;
    Array compressed;
    count stride;
    Array norm;
    double eps;
    Array slots;
} StoreLatents;

static void store_some_latents(const void *job, count first, count stop) {
    const StoreLatents *a = job;
    const Cache *cache = &a->layer.cache;
    const count latent_dim = cache->values.features;
    float latent[in_whole_vectors(latent_dim)], key[in_whole_vectors(cache->keys.features)];
    for (count token = first; token < stop; token++) {
        read_floats(latent, a->compressed, token * a->stride, latent_dim);
        normalize(latent, floats_of(a->norm), latent_dim, a->eps);
        read_turned(&a->layer, a->compressed, token * a->stride + latent_dim, token, key);
        store_head(cache, &cache->values, ints_of(a->slots)[token], 0, latent, a->compressed.type);
        store_head(cache, &cache->keys, ints_of(a->slots)[token], 0, key, a->compressed.type);
    }
}

KERNEL(store_latents, StoreLatents) { share_out(store_some_latents, a, a->layer.tokens, 16); }

// Both tensors are [tokens, heads, features]. A task is one head of up to QUERY_ROWS tokens.
typedef struct {
    Latent layer;
    Array result, x;
} LatentProduct;

INLINE count token_blocks(const Latent *layer) { return CEIL_DIV(layer->tokens, QUERY_ROWS); }
INLINE CacheSide expansion_rows(const Latent *layer) {
    return (CacheSide){layer->expansion, .features = layer->cache.values.features};
}

static void absorb_heads(const void *job, count first, count stop) {
    const LatentProduct *a = job;
    const Latent *layer = &a->layer;
    const CacheSide matrix = expansion_rows(layer);
    const count turned = layer->cache.keys.features, query_dim = layer->plain_dim + turned;
    floats room[PAGE_VECTORS * page_stride(&matrix)], sums[QUERY_ROWS][padded_features(&matrix) / LANES];
    Page page = page_in((float *)room, &matrix);
    for (count task = first; task < stop; task++) {
        const count head = task / token_blocks(layer), token = task % token_blocks(layer) * QUERY_ROWS;
        const count tokens = MIN(QUERY_ROWS, layer->tokens - token);
        memset(sums, 0, tokens * sizeof sums[0]);
        for (count row = 0; row < layer->plain_dim; row += PAGE_TOKENS) {
            const count rows = MIN(PAGE_TOKENS, layer->plain_dim - row);
            Slots weights[QUERY_ROWS];
            memset(weights, 0, tokens * sizeof(Slots));
            for (count t = 0; t < tokens; t++)
                read_floats(weights[t], a->x, ((token + t) * layer->heads + head) * query_dim + row, rows);
            read_page(&matrix, head * (layer->plain_dim + layer->value_dim) + row, 0, rows, &page);
            add_values((float *)sums, weights, tokens, &page);
        }
        for (count t = 0; t < tokens; t++) {
            const count index = (token + t) * layer->heads + head, start = index * (turned + matrix.features);
            float x[in_whole_vectors(turned)];
            read_turned(layer, a->x, index * query_dim + layer->plain_dim, token + t, x);
            if (layer->cache.keys.grid_bits)
                spread_head(x, turned), spread_head((float *)sums[t], matrix.features);
            write_floats(a->result, start, x, turned);
            write_floats(a->result, start + turned, (float *)sums[t], matrix.features);
        }
    }
}

KERNEL(absorb_queries, LatentProduct) { share_out(absorb_heads, a, a->layer.heads * token_blocks(&a->layer), 1); }

static void expand_heads(const void *job, count first, count stop) {
    const LatentProduct *a = job;
    const Latent *layer = &a->layer;
    const CacheSide matrix = expansion_rows(layer);
    const count features = matrix.features;
    floats room[PAGE_VECTORS * page_stride(&matrix)], means[QUERY_ROWS][padded_features(&matrix) / LANES];
    Page page = page_in((float *)room, &matrix);
    for (count task = first; task < stop; task++) {
        const count head = task / token_blocks(layer), token = task % token_blocks(layer) * QUERY_ROWS;
        const count tokens = MIN(QUERY_ROWS, layer->tokens - token);
        memset(means, 0, tokens * sizeof means[0]);
        for (count t = 0; t < tokens; t++)
            read_floats((float *)means[t], a->x, ((token + t) * layer->heads + head) * features, features);
        for (count row = 0; row < layer->value_dim; row += PAGE_TOKENS) {
            const count rows = MIN(PAGE_TOKENS, layer->value_dim - row);
            Slots values[QUERY_ROWS];
            memset(values, 0, tokens * sizeof(Slots));
            read_page(&matrix, head * (layer->plain_dim + layer->value_dim) + layer->plain_dim + row, 0, rows, &page);
            add_scores(values, (float *)means, page.width, tokens, &page);
            for (count t = 0; t < tokens; t++)
                write_floats(a->result, ((token + t) * layer->heads + head) * layer->value_dim + row, values[t], rows);
        }
    }
}

KERNEL(expand_latents, LatentProduct) { share_out(expand_heads, a, a->layer.heads * token_blocks(&a->layer), 1); }
