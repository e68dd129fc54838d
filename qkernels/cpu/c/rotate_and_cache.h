// From the qkv matmul to attention: norms of the heads, RoPE, and the quantized write to the cache.

#include "grid_cache.h"

#define PAGE_TOKENS 16
#define FLOAT16_LIMIT 60000.0f

// A cache's keys, or its values.
typedef struct {
    Array stored, scales;
    count grid_bits;  // 0 unless they are rotated integers
    count features;
} CacheSide;

typedef struct {
    CacheSide keys, values;
    count kv_heads;
} Cache;

// As `Rotation`.
typedef struct {
    Array cos, sin;
    count pairs;
    Array query_scales;
} Rotation;

static void turn_head(float *x, const Rotation *rotation, count token) {
    const count pairs = rotation->pairs;
    const float *cos = floats_of(rotation->cos) + token * pairs, *sin = floats_of(rotation->sin) + token * pairs;
    for (count i = 0; i < pairs; i++) {
        const float one = x[i], other = x[i + pairs];
        x[i] = one * cos[i] - other * sin[i];
        x[i + pairs] = other * cos[i] + one * sin[i];
    }
}

// x is whole vectors, and is overwritten. A negative slot gets nothing.
static void store_head(const Cache *cache, const CacheSide *side, count slot, count kv_head, float *x, Type compute) {
    const count entry = (slot / PAGE_TOKENS * cache->kv_heads + kv_head) * PAGE_TOKENS + slot % PAGE_TOKENS;
    if (slot < 0)
        return;
    if (side->grid_bits) {
        spread_head(x, side->features);
        write_grid_entry(side->stored, side->scales, entry, x, side->features, side->grid_bits);
        return;
    }
    // An FP8 cache too gets the values as the compute type holds them.
    if (side->stored.type != compute) {
        float rounded[side->features];
        write_floats((Array){(char *)rounded, compute}, 0, x, side->features);
        read_floats(x, (Array){(char *)rounded, compute}, 0, side->features);
    }
    if (side->scales.data)
        floats_of(side->scales)[entry] = scale_for_e4m3(x, side->features);
    write_floats(side->stored, entry * side->features, x, side->features);
}

typedef struct {
    Array queries, qkv;
    count tokens, all_heads;
    // As `HeadPlaces`. What is missing there is negative here.
    count heads, query_step, first_key, first_value;
    double value_eps;
    Array query_norm, key_norm;
    double query_eps, key_eps;
    Rotation rotation;
    Cache cache;
    Array slots;
} RotateAndCache;

static void saturate(const RotateAndCache *a, float *x) {
    for (count i = 0; i < a->cache.keys.features && a->qkv.type != a->queries.type; i += LANES)
        store(x + i, clamp(load(x + i), -FLOAT16_LIMIT, FLOAT16_LIMIT));
}

static void rotate_tokens(const void *job, count first, count stop) {
    const RotateAndCache *a = job;
    const Cache *cache = &a->cache;
    const count head_dim = cache->keys.features;
    float x[in_whole_vectors(head_dim)];
    for (count token = first; token < stop; token++) {
        const count row = token * a->all_heads;
        for (count head = 0; head < a->heads; head++) {
            read_floats(x, a->qkv, (row + head * a->query_step) * head_dim, head_dim);
            if (a->query_norm.data)
                normalize(x, floats_of(a->query_norm), head_dim, a->query_eps);
            turn_head(x, &a->rotation, token);
            if (a->rotation.query_scales.data)
                scale_floats(x, head_dim, floats_of(a->rotation.query_scales)[token]);
            saturate(a, x);
            if (cache->keys.grid_bits)
                spread_head(x, head_dim);
            write_floats(a->queries, (token * a->heads + head) * head_dim, x, head_dim);
        }
        for (count head = 0; head < cache->kv_heads && a->first_key >= 0; head++) {
            read_floats(x, a->qkv, (row + a->first_key + head) * head_dim, head_dim);
            if (a->key_norm.data)
                normalize(x, floats_of(a->key_norm), head_dim, a->key_eps);
            turn_head(x, &a->rotation, token);
            saturate(a, x);
            store_head(cache, &cache->keys, ints_of(a->slots)[token], head, x, a->queries.type);

            read_floats(x, a->qkv, (row + a->first_value + head) * head_dim, head_dim);
            if (a->value_eps >= 0)
                normalize(x, NULL, head_dim, a->value_eps);
            saturate(a, x);
            store_head(cache, &cache->values, ints_of(a->slots)[token], head, x, a->queries.type);
        }
    }
}

KERNEL(rotate_and_cache, RotateAndCache) { share_out(rotate_tokens, a, a->tokens, 4); }
