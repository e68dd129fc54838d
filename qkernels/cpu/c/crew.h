// The threads that help a host function, which a GPU's driver calls on a thread of its own.
//
// PyTorch's pool does not suit that. OpenMP would start a second team for the driver's thread, stop spinning once the
// two outnumber the cores, and wait at each region for every member. Here a helper that comes late is not waited for.

// Longer than a card takes between two layers, and between two steps.
#define CREW_SPIN_NS 3000000

typedef struct {
    _Atomic(Queue *) queue;  // the work on offer, if any
    _Atomic count offers, inside, sleepers;
    _Atomic bool is_dismissed;
    pthread_mutex_t lock;
    pthread_cond_t news;
    count helper_count;
    pthread_t helpers[];
} Crew;

// The crew of the host function that this thread is in.
static _Thread_local Crew *own_crew;

static count now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (count)1000000000 + now.tv_nsec;
}

static void announce(Crew *crew) {
    crew->offers++;
    if (crew->sleepers) {
        pthread_mutex_lock(&crew->lock);
        pthread_cond_broadcast(&crew->news);
        pthread_mutex_unlock(&crew->lock);
    }
}

// It yields as it spins, since the driver's thread, or another pipeline stage, may need this core.
static void await_offer(Crew *crew, count seen) {
    for (const count deadline = now_ns() + CREW_SPIN_NS; now_ns() < deadline; sched_yield())
        for (int tries = 0; tries < 1000; tries++)
            if (crew->offers != seen)
                return;
    pthread_mutex_lock(&crew->lock);
    crew->sleepers++;
    while (crew->offers == seen)
        pthread_cond_wait(&crew->news, &crew->lock);
    crew->sleepers--;
    pthread_mutex_unlock(&crew->lock);
}

static void *help(void *context) {
    Crew *crew = context;
    for (count seen = 0; !crew->is_dismissed;) {
        await_offer(crew, seen);
        seen = crew->offers;
        // The queue is on the leader's stack. A helper that finds it has already counted itself in, so it stays valid.
        crew->inside++;
        Queue *queue = crew->queue;
        if (queue)
            take_work(0, 0, queue);
        crew->inside--;
    }
    return NULL;
}

static void lead(Crew *crew, Queue *queue) {
    crew->queue = queue;
    announce(crew);
    take_work(0, 0, queue);
    crew->queue = NULL;
    for (count tries = 0; crew->inside; tries++)
        if (tries > 20000)
            sched_yield();
}

// The leader is one of the threads. Returns NULL if memory is short, and a smaller crew if threads are.
EXPORTED Crew *start_crew(count threads) {
    Crew *crew = calloc(1, sizeof(Crew) + threads * sizeof(pthread_t));
    if (!crew)
        return NULL;
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->news, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);  // the kernels keep their tiles there
    for (count i = 1; i < threads; i++)
        crew->helper_count += !pthread_create(&crew->helpers[crew->helper_count], &attributes, help, crew);
    pthread_attr_destroy(&attributes);
    return crew;
}

EXPORTED void dismiss_crew(Crew *crew) {
    crew->is_dismissed = true;
    announce(crew);
    for (count i = 0; i < crew->helper_count; i++)
        pthread_join(crew->helpers[i], NULL);
    pthread_cond_destroy(&crew->news);
    pthread_mutex_destroy(&crew->lock);
    free(crew);
}
