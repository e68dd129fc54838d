// The gated delta rule, with its convolution, its norm and its output gate. delta.py describes the tensors.
//
// A task is one value head of one sequence. The columns of its state do not depend on each other, so a *strip* of them
// stays in the first-level cache while a run of tokens passes over it, one after another. That takes 4 operations for
// each token and entry, and chunks solved as triangular systems would still take over 3.

#define STRIP_VECTORS 4
#define STRIP (STRIP_VECTORS * LANES)
#define RUN_TOKENS 32

typedef struct {
    Array result, projected, rates;
    count key_heads, group_size, key_dim, value_dim, taps, by_key_head;
    Array convolution, log_decays, decay_biases, norm;
    double eps, length_eps;
    Array matrices, recent_inputs;
    Array query_starts, sources, targets;
    count sequences;
} DeltaRule;

// Where a head's query, key, value or output gate is among a token's features, and among the convolution's channels.
typedef struct {
    count feature, channel, length;
} Channels;

enum { QUERY, KEY, VALUE, OUTPUT_GATE };

INLINE count values_of_token(const DeltaRule *a) { return a->key_heads * a->group_size * a->value_dim; }
INLINE count all_channels(const DeltaRule *a) { return 2 * a->key_heads * a->key_dim + values_of_token(a); }

COMPILED_ONCE Channels channels_of(const DeltaRule *a, int kind, count value_head) {
    const count key_head = value_head / a->group_size, values = a->group_size * a->value_dim;
    // Among the features of one key head: those before this kind, those of this kind, and those of it before this head.
    const count before = kind < VALUE ? kind * a->key_dim : 2 * a->key_dim + (kind - VALUE) * values;
    const count own = kind < VALUE ? a->key_dim : values;
    const count offset = kind < VALUE ? 0 : value_head % a->group_size * a->value_dim;
    const count channel = before * a->key_heads + key_head * own + offset;
    const count feature = a->by_key_head ? key_head * 2 * (a->key_dim + values) + before + offset : channel;
    return (Channels){feature, channel, kind < VALUE ? a->key_dim : a->value_dim};
}

// Read a token's input of these channels. A token before the sequence's first has it in the source's recent inputs.
COMPILED_ONCE void read_input(const DeltaRule *a, count sequence, count token, const Channels *c, float *x) {
    const count age = ints_of(a->query_starts)[sequence] - token, source = ints_of(a->sources)[sequence];
    const count row = (source + 1) * (a->taps - 1) - age;
    if (age <= 0)
        read_floats(x, a->projected, token * (all_channels(a) + values_of_token(a)) + c->feature, c->length);
    else if (source >= 0)
        read_floats(x, a->recent_inputs, row * all_channels(a) + c->channel, c->length);
    else
        memset(x, 0, in_whole_vectors(c->length) * sizeof(float));
}

// Write the convolution's SiLU for these tokens to rows of `width` floats, filled up with zeros.
COMPILED_ONCE void convolve(const DeltaRule *a, count sequence, count first, count tokens, const Channels *c,
                            float *rows, count width) {
    const count taps = a->taps;
    const float *stored = floats_of(a->convolution) + c->channel * taps;
    float weights[taps][width], inputs[taps - 1 + tokens][width];
    memset(weights, 0, sizeof weights);
    count channel = 0;
    for (; taps == 4 && channel + LANES <= c->length; channel += LANES) {
        const float *own = stored + 4 * channel;
        const floats v[4] = {load(own), load(own + LANES), load(own + 2 * LANES), load(own + 3 * LANES)};
        const floats even[2] = {evens(v[0], v[1]), evens(v[2], v[3])}, odd[2] = {odds(v[0], v[1]), odds(v[2], v[3])};
        store(weights[0] + channel, evens(even[0], even[1])), store(weights[1] + channel, evens(odd[0], odd[1]));
        store(weights[2] + channel, odds(even[0], even[1])), store(weights[3] + channel, odds(odd[0], odd[1]));
    }
    for (; channel < c->length; channel++)
        for (count tap = 0; tap < taps; tap++)
            weights[tap][channel] = stored[channel * taps + tap];
    for (count t = 0; t < taps - 1 + tokens; t++)
        read_input(a, sequence, first + t - (taps - 1), c, inputs[t]);
    for (count t = 0; t < tokens; t++)
        for (count i = 0; i < width; i += LANES) {
            floats sum = {0};
            for (count tap = 0; tap < taps && i < c->length; tap++)
                sum = fused(load(weights[tap] + i), load(inputs[t + tap] + i), sum);
            store(rows + t * width + i, sum * sigmoid(sum));
        }
}

// A head's state, with whole strips in each row.
typedef struct {
    float *rows;
    count stride;
} State;

// A decoding head is over too soon for the processor to see a stream in it, so it asks for the next head's state as it
// goes: half a strip for each row, since it passes over each strip twice.
INLINE const float *prefetch_state(const float *ahead, count step) {
    UNROLLED for (int i = 0; i < STRIP / 2; i += 16)
        __builtin_prefetch(ahead + i, 0, 2);
    return ahead + step;
}

// What one token does to a head.
typedef struct {
    const float *query, *key;
    float *value;  // which its output replaces
    float strength, decay;
    State after;
} DeltaToken;

// Take one strip of the state through a run of tokens. Each pass also recalls what the state holds for the next key.
COMPILED_ONCE void pass_tokens(const DeltaToken *run, count tokens, State state, count key_dim, count column,
                               const float *ahead, count step) {
    floats recalled[STRIP_VECTORS] = {0};
    const float *from = state.rows + column;
    for (count row = 0; row < key_dim; row++, from += state.stride, ahead = prefetch_state(ahead, step))
        UNROLLED for (int i = 0; i < STRIP_VECTORS; i++)
            recalled[i] = fused(everywhere(run->key[row]), load(from + i * LANES), recalled[i]);
    for (const DeltaToken *token = run; token < run + tokens; state = token++->after) {
        const float *query = token->query, *key = token->key, *next_key = token[token + 1 < run + tokens].key;
        const count stride = token->after.stride;
        const floats decay = everywhere(token->decay);
        floats writes[STRIP_VECTORS], outputs[STRIP_VECTORS] = {0};
        UNROLLED for (int i = 0; i < STRIP_VECTORS; i++) {
            writes[i] = (load(token->value + column + i * LANES) - decay * recalled[i]) * token->strength;
            recalled[i] = (floats){0};
        }
        float *to = token->after.rows + column;
        from = state.rows + column;
        for (count row = 0; row < key_dim; row++, from += state.stride, to += stride) {
            const floats own_key = everywhere(key[row]), own_query = everywhere(query[row]);
            const floats next = everywhere(next_key[row]);
            UNROLLED for (int i = 0; i < STRIP_VECTORS; i++) {
                const floats entries = fused(own_key, load(writes + i), decay * load(from + i * LANES));
                store(to + i * LANES, entries);
                outputs[i] = fused(own_query, entries, outputs[i]);
                recalled[i] = fused(next, entries, recalled[i]);
            }
            ahead = prefetch_state(ahead, step);
        }
        UNROLLED for (int i = 0; i < STRIP_VECTORS; i++)
            store(token->value + column + i * LANES, outputs[i]);
    }
}

static void set_rates(const DeltaRule *a, count token, count head, DeltaToken *own) {
    const count heads = a->key_heads * a->group_size, apart = a->by_key_head ? a->group_size : heads;
    const float *rates = floats_of(a->rates) + 2 * token * heads + head / apart * 2 * apart + head % apart;
    const float logit = rates[apart] + floats_of(a->decay_biases)[head];
    const float softplus = logit > 20 ? logit : log1pf(expf(logit));
    const float log_decay = -expf(floats_of(a->log_decays)[head]) * softplus;
    own->strength = 1 / (1 + expf(-rates[0]));
    // Nothing of the state would be left to see, and subnormal numbers are slow.
    own->decay = log_decay < -40 ? 0 : expf(log_decay);
}

// Normalize and gate a head's output, which is whole vectors.
static void write_output(const DeltaRule *a, count sequence, count token, count head, float *output) {
    const Channels channels = channels_of(a, OUTPUT_GATE, head);
    float gates[in_whole_vectors(a->value_dim)];
    read_input(a, sequence, token, &channels, gates);
    normalize(output, floats_of(a->norm), a->value_dim, a->eps);
    for (count i = 0; i < a->value_dim; i += LANES)
        store(output + i, load(output + i) * load(gates + i) * sigmoid(load(gates + i)));
    write_floats(a->result, token * values_of_token(a) + head * a->value_dim, output, a->value_dim);
}

INLINE State state_in(const DeltaRule *a, count slot, count head) {
    const count index = slot * a->key_heads * a->group_size + head;
    return (State){floats_of(a->matrices) + index * a->key_dim * a->value_dim, a->value_dim};
}

COMPILED_ONCE void copy_state(const DeltaRule *a, State to, State from) {
    for (count row = 0; row < a->key_dim; row++)
        memcpy(to.rows + row * to.stride, from.rows + row * from.stride, a->value_dim * sizeof(float));
}

static void run_head(const DeltaRule *a, count sequence, count head) {
    const count key_width = in_whole_vectors(a->key_dim), width = CEIL_DIV(a->value_dim, STRIP) * STRIP;
    const count start = ints_of(a->query_starts)[sequence], stop = ints_of(a->query_starts)[sequence + 1];
    const count source = ints_of(a->sources)[sequence];
    // The state is here between two slots. With a spare strip in each row, a strip's rows use all sets of the cache.
    floats room[a->key_dim * (width + STRIP) / LANES];
    const State scratch = {(float *)room, width + STRIP};
    // Slots whose rows are whole strips are read and written where they are. Others are copied.
    const bool is_whole = width == a->value_dim;
    State state = is_whole && source >= 0 ? state_in(a, source, head) : scratch;
    if (state.rows == scratch.rows)
        memset(room, 0, sizeof room);
    if (!is_whole && source >= 0)
        copy_state(a, scratch, state_in(a, source, head));

    float queries[RUN_TOKENS][key_width], keys[RUN_TOKENS][key_width], values[RUN_TOKENS][width];
    for (count first = start, tokens; first < stop; first += tokens) {
        DeltaToken run[RUN_TOKENS];
        count target = -1;
        for (tokens = 0; tokens < MIN(RUN_TOKENS, stop - first) && (is_whole || target < 0); tokens++) {
            target = ints_of(a->targets)[first + tokens];
            const State after = is_whole && target >= 0 ? state_in(a, target, head) : scratch;
            run[tokens] = (DeltaToken){queries[tokens], keys[tokens], values[tokens], .after = after};
            set_rates(a, first + tokens, head, &run[tokens]);
        }
        for (int kind = QUERY; kind <= VALUE; kind++) {
            const Channels channels = channels_of(a, kind, head);
            float *rows = kind == QUERY ? queries[0] : kind == KEY ? keys[0] : values[0];
            convolve(a, sequence, first, tokens, &channels, rows, kind == VALUE ? width : key_width);
            for (float *x = rows; kind < VALUE && x < rows + tokens * key_width; x += key_width) {
                const float squares = sum_of_squares(x, key_width) + (float)a->length_eps;
                scale_floats(x, key_width, 1 / sqrtf(kind == QUERY ? squares * a->key_dim : squares));
            }
        }
        const float *next_head = state.rows + a->key_dim * state.stride;
        const count step = stop - start == 1 ? STRIP / 2 : 0;
        for (count column = 0; column < width; column += STRIP)
            pass_tokens(run, tokens, state, a->key_dim, column, next_head + a->key_dim * column, step);
        state = run[tokens - 1].after;
        if (!is_whole && target >= 0)
            copy_state(a, state_in(a, target, head), scratch);
        for (count t = 0; t < tokens; t++)
            write_output(a, sequence, first + t, head, values[t]);
    }
}

static void run_heads(const void *job, count first, count stop) {
    const DeltaRule *a = job;
    for (count task = first, heads = a->key_heads * a->group_size; task < stop; task++)
        run_head(a, task / heads, task % heads);
}

// A task saves the recent inputs of one key head of one sequence.
static void save_inputs(const void *job, count first, count stop) {
    const DeltaRule *a = job;
    const count kept = a->taps - 1;
    for (count task = first; task < stop; task++)
        for (int kind = QUERY; kind <= VALUE; kind++) {
            const count sequence = task / a->key_heads, start = ints_of(a->query_starts)[sequence];
            Channels c = channels_of(a, kind, task % a->key_heads * a->group_size);
            c.length *= kind == VALUE ? a->group_size : 1;
            // Any target may be the source, so that is read first.
            float before[a->taps][in_whole_vectors(c.length)], x[in_whole_vectors(c.length)];
            for (count age = 1; age < kept; age++)
                read_input(a, sequence, start - age, &c, before[age]);
            for (count token = start; token < ints_of(a->query_starts)[sequence + 1]; token++)
                for (count i = 0, target = ints_of(a->targets)[token]; i < kept && target >= 0; i++) {
                    const count age = start - (token + 1 - kept + i);
                    if (age <= 0)
                        read_input(a, sequence, start - age, &c, x);
                    const count place = (target * kept + i) * all_channels(a) + c.channel;
                    write_floats(a->recent_inputs, place, age <= 0 ? x : before[age], c.length);
                }
        }
}

KERNEL(delta_rule, DeltaRule) {
    share_out(run_heads, a, a->sequences * a->key_heads * a->group_size, 1);
    // Only now, since several value heads read the inputs of one key head.
    share_out(save_inputs, a, a->sequences * a->key_heads, 8);
}
