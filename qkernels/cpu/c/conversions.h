// Between float32 and the types in which values are stored.

#define E4M3_FACTOR 256.0f
#define E4M3_MAX 448.0f
#define E5M2_MAX 57344.0f

INLINE floats load_as(Type type, const void *source) {
    switch (type) {
    case FLOAT32: return load(source);
    case FLOAT16: return load_float16(source);
    case BFLOAT16: return (floats)(load_shorts(source) << 16);
    case FP8:
    case FP8_E5M2: return load_fp8(source, type == FP8);
    default: return to_floats(load_bytes(source));
    }
}

// Round to nearest even into a float of `bits` bits, saturating at `largest`. A NaN gets all ones.
INLINE ints small_float(floats x, int bits, int mantissa_bits, float largest) {
    const int bias = (1 << (bits - mantissa_bits - 2)) - 1, dropped = 23 - mantissa_bits;
    floats magnitude = clamp(absolute(x), 0, largest);
    ints own = (ints)magnitude, rounding = (1 << (dropped - 1)) - 1 + ((own >> dropped) & 1);
    ints normal = (own - ((127 - bias) << 23) + rounding) >> dropped;
    // The last place of this addend is the smallest subnormal, so the addition does the rounding.
    floats addend = (floats)((ints){0} + ((127 + 24 - bias - mantissa_bits) << 23));
    ints code = choose_ints(own < (128 - bias) << 23, (ints)(magnitude + addend) - (ints)addend, normal);
    return ((code | (x != x)) & ((1 << (bits - 1)) - 1)) | (((ints)x < 0) & (1 << (bits - 1)));
}

INLINE void store_narrow(void *target, ints values, int bits) {
    typedef int8_t few_bytes __attribute__((vector_size(LANES)));
    few_shorts as_shorts = __builtin_convertvector(values, few_shorts);
    few_bytes as_bytes = __builtin_convertvector(as_shorts, few_bytes);
    memcpy(target, bits == 16 ? (void *)&as_shorts : (void *)&as_bytes, LANES * bits / 8);
}

INLINE void store_as(Type type, void *target, floats x) {
    ints bits = (ints)choose(x != x, everywhere(NAN), x);
    switch (type) {
    case FLOAT16: store_narrow(target, small_float(x, 16, 10, 65536), 16); break;  // which is its infinity
    case BFLOAT16: store_narrow(target, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 16); break;
    case FP8: store_narrow(target, small_float(x, 8, 3, E4M3_MAX), 8); break;
    case FP8_E5M2: store_narrow(target, small_float(x, 8, 2, E5M2_MAX), 8); break;
    default: store(target, x);
    }
}

INLINE count in_whole_vectors(count length) { return CEIL_DIV(length, LANES) * LANES; }

// Call f(type, ...) with the type as a constant, so that its switches are gone from the loops.
#define FOR_TYPE(type, f, ...)                                                                                         \
    ((type) == FLOAT32    ? f(FLOAT32, __VA_ARGS__)                                                                    \
     : (type) == FLOAT16  ? f(FLOAT16, __VA_ARGS__)                                                                    \
     : (type) == BFLOAT16 ? f(BFLOAT16, __VA_ARGS__)                                                                   \
     : (type) == FP8      ? f(FP8, __VA_ARGS__)                                                                        \
                          : f(FP8_E5M2, __VA_ARGS__))

INLINE void read_as(Type type, float *target, const char *source, count length) {
    count whole = length / LANES * LANES, size = bits_of(type) / 8;
    for (count i = 0; i < whole; i += LANES)
        store(target + i, load_as(type, source + i * size));
    if (whole < length) {
        floats rest = {0};
        memcpy(&rest, source + whole * size, (length - whole) * size);
        store(target + whole, load_as(type, &rest));
    }
}

INLINE void write_as(Type type, char *target, const float *source, count length) {
    count whole = length / LANES * LANES, size = bits_of(type) / 8;
    for (count i = 0; i < whole; i += LANES)
        store_as(type, target + i * size, load(source + i));
    if (whole < length) {
        floats rest;
        store_as(type, &rest, load(source + whole));
        memcpy(target + whole * size, &rest, (length - whole) * size);
    }
}

// The floats are whole vectors: reading fills the last one up with zeros.
static void read_floats(float *target, Array source, count first, count length) {
    FOR_TYPE(source.type, read_as, target, element(source, first), length);
}

static void write_floats(Array target, count first, const float *source, count length) {
    FOR_TYPE(target.type, write_as, element(target, first), source, length);
}

// Divide whole vectors by the scale that brings their largest to e4m3's, and return it.
static float scale_for_e4m3(float *values, count length) {
    float scale = largest_magnitude(values, length) / E4M3_MAX;
    scale = scale < 0x1p-126f ? 0x1p-126f : scale;
    for (count i = 0; i < length; i += LANES)
        store(values + i, load(values + i) / scale);
    return scale;
}
