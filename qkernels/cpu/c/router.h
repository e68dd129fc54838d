// The choice of each token's experts, and the weighted sum of their results. experts.py is the reference.

// Keeps a sum of sigmoids that have all rounded to zero from being divided by.
#define SMALLEST_TOTAL 1e-20f

// An integer that is ordered as PyTorch sorts floats: both zeros are equal, and a NaN is above everything.
INLINE int32_t sort_key(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return x != x ? INT32_MAX : bits < 0 ? -(bits & INT32_MAX) : bits;
}

// Write the places of the highest scores, the best first. Of equal ones the first wins.
COMPILED_ONCE void choose_best(const float *scores, count length, int32_t *best, count wanted) {
    int32_t keys[wanted];
    for (count i = 0; i < length; i++) {
        const int32_t key = sort_key(scores[i]);
        if (i >= wanted && key <= keys[wanted - 1])
            continue;
        count place = MIN(i, wanted - 1);
        for (; place > 0 && key > keys[place - 1]; place--)
            keys[place] = keys[place - 1], best[place] = best[place - 1];
        keys[place] = key, best[place] = i;
    }
}

typedef struct {
    Array result, scores;
    count tokens, experts;
    Array bias;
    count groups, kept_groups;
} Preferences;

static void prefer_for_tokens(const void *job, count first, count stop) {
    const Preferences *a = job;
    const count size = a->experts / a->groups;
    float x[in_whole_vectors(a->experts)], merits[a->groups];
    for (count token = first; token < stop; token++) {
        read_floats(x, a->scores, token * a->experts, a->experts);
        for (count i = 0; i < a->experts; i += LANES)
            store(x + i, sigmoid(load(x + i)));
        add_floats(x, floats_of(a->bias), a->experts);
        if (a->kept_groups < a->groups) {
            int32_t best[a->groups];
            for (count group = 0; group < a->groups; group++) {
                best[1] = 0;
                choose_best(x + group * size, size, best, 2);
                merits[group] = x[group * size + best[0]] + x[group * size + best[1]];
            }
            choose_best(merits, a->groups, best, a->groups);
            for (count rank = a->kept_groups; rank < a->groups; rank++)
                for (count i = 0; i < size; i++)
                    x[best[rank] * size + i] -= INFINITY;
        }
        write_floats(a->result, token * a->experts, x, a->experts);
    }
}

KERNEL(preferences, Preferences) { share_out(prefer_for_tokens, a, a->tokens, 16); }

typedef struct {
    Array chosen, choices, counts;  // as `Routes`
    Array scores;
    count tokens, experts, active;
} Route;

static void route_tokens(const void *job, count first, count stop) {
    const Route *a = job;
    float scores[in_whole_vectors(a->experts)];
    for (count token = first; token < stop; token++) {
        read_floats(scores, a->scores, token * a->experts, a->experts);
        choose_best(scores, a->experts, ints_of(a->chosen) + token * a->active, a->active);
    }
}

KERNEL(route, Route) {
    share_out(route_tokens, a, a->tokens, 16);
    int32_t *counts = memset(a->counts.data, 0, a->experts * sizeof(int32_t));
    for (count choice = 0; choice < a->tokens * a->active; choice++) {
        const count expert = ints_of(a->chosen)[choice];
        ints_of(a->choices)[counts[expert]++ * a->experts + expert] = choice;
    }
}

typedef struct {
    Array total, results, scores, chosen;
    count tokens, experts, active, width;
    count normalized, is_sigmoid;
    Array scales, bias;
} Combine;

// As `expert_weights`.
static void weigh_experts(const Combine *a, count token, float *weights) {
    const int32_t *chosen = ints_of(a->chosen) + token * a->active;
    const count padded = in_whole_vectors(a->experts);
    float x[padded];
    read_floats(x, a->scores, token * a->experts, a->experts);
    ROLLED for (count i = a->experts; i < padded; i++)
        x[i] = -INFINITY;
    floats peaks = everywhere(-INFINITY), totals = {0};
    for (count i = 0; i < padded; i += LANES)
        peaks = larger(load(x + i), peaks);
    const float peak = largest_of(peaks);
    for (count i = 0; i < padded; i += LANES) {
        store(x + i, a->is_sigmoid ? sigmoid(load(x + i)) : power_of_two((load(x + i) - peak) * LOG2_E));
        totals += load(x + i);
    }
    const float total = a->is_sigmoid ? 1 : sum_of(totals);
    float sum = 0;
    for (count i = 0; i < a->active; i++)
        sum += weights[i] = x[chosen[i]] / total;
    for (count i = 0; i < a->active; i++) {
        weights[i] /= a->normalized ? sum + SMALLEST_TOTAL : 1;
        weights[i] *= a->scales.data ? floats_of(a->scales)[chosen[i]] : 1;
    }
}

static void combine_tokens(const void *job, count first, count stop) {
    const Combine *a = job;
    float weights[a->active], sums[PIECE_COLUMNS], x[PIECE_COLUMNS];
    for (count token = first; token < stop; token++) {
        weigh_experts(a, token, weights);
        for (count column = 0; column < a->width; column += PIECE_COLUMNS) {
            const count length = MIN(PIECE_COLUMNS, a->width - column);
            memset(sums, 0, sizeof sums);
            for (count i = 0, choice = token * a->active; i < a->active; i++, choice++) {
                read_floats(x, a->results, choice * a->width + column, length);
                if (a->bias.data)
                    add_floats(x, floats_of(a->bias) + ints_of(a->chosen)[choice] * a->width + column, length);
                for (count j = 0; j < length; j += LANES)
                    store(sums + j, fused(load(x + j), everywhere(weights[i]), load(sums + j)));
            }
            write_floats(a->total, token * a->width + column, sums, length);
        }
    }
}

KERNEL(combine, Combine) { share_out(combine_tokens, a, a->tokens, FEWEST_VALUES / MAX(a->active * a->width, 1)); }
