// What needs no vectors: the choice of instruction set, threads, and the replay of recorded calls.
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "common.h"

// setup.py defines this. library.py compares it with the sources, so that a stale build is never called.
EXPORTED const uint32_t sources_checksum = SOURCES_CHECKSUM;

// Returns the instruction sets that this processor can run, the quickest first.
EXPORTED const char *instruction_sets(void) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return "plain";
    bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
    return has_avx512 ? "avx512 avx2 plain" : "avx2 plain";
#elif defined(__aarch64__)
    return "neon plain";
#else
    return "plain";
#endif
}

// From PyTorch's stable C interface. Its own threads do the work, so that two pools never spin on the same cores.
typedef int32_t ParallelFor(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void *), void *);
typedef int32_t ThreadCount(uint32_t *threads);
static ParallelFor *parallel_for;
static ThreadCount *thread_count;

EXPORTED void use_threads(ParallelFor *run, ThreadCount *how_many) {
    parallel_for = run;
    thread_count = how_many;
}

typedef struct {
    Work *work;
    const void *job;
    count tasks, fewest, threads;
    _Atomic count taken;
} Queue;

// Threads take long ranges first, to read memory in order, and short ones last, so that a slow thread delays no other.
static void take_work(int64_t begin, int64_t end, void *context) {
    (void)begin, (void)end;
    Queue *queue = context;
    for (count first = queue->taken; first < queue->tasks; first = queue->taken) {
        count length = MAX((queue->tasks - first) / (2 * queue->threads), queue->fewest);
        if (atomic_compare_exchange_weak(&queue->taken, &first, first + length))
            queue->work(queue->job, first, MIN(first + length, queue->tasks));
    }
}

#include "crew.h"

void share_out(Work *work, const void *job, count tasks, count fewest) {
    uint32_t threads = 1;
    fewest = MAX(fewest, 1);
    if (parallel_for && tasks > fewest && !own_crew)
        thread_count(&threads);
    if (own_crew && own_crew->helper_count && tasks > fewest)
        lead(own_crew, &(Queue){work, job, tasks, fewest, own_crew->helper_count + 1, 0});
    else if (threads > 1)
        parallel_for(0, threads, 1, take_work, &(Queue){work, job, tasks, fewest, threads, 0});
    else if (tasks > 0)
        work(job, 0, tasks);
}

// Spins first, since the other rank is usually microseconds away. Then it yields, in case that rank needs this core.
// Then it sleeps for a hundredth of the wait so far, so that a rank that waits long does not look as if it computes.
void wait_until(const _Atomic count *counter, count least) {
    for (count tries = 0, slept_ns = 0; *counter < least; tries++)
        if (tries > 20000) {
            const count nap_ns = MIN(MAX(slept_ns / 100, 50000), 50000000);
            nanosleep(&(struct timespec){0, nap_ns}, NULL);
            slept_ns += nap_ns;
        } else if (tries > 2000)
            sched_yield();
}

typedef struct {
    void (*kernel)(const void *);
    const void *arguments;
} Call;

EXPORTED void replay(const Call *calls, count length) {
    for (count i = 0; i < length; i++)
        calls[i].kernel(calls[i].arguments);
}

typedef struct {
    Crew *crew;
    count length;
    Call calls[];
} HostJob;

// A host function, as `cuLaunchHostFunc` takes it. It calls neither Python nor PyTorch, and so needs no lock of theirs.
EXPORTED void run_host_job(const HostJob *job) {
    own_crew = job->crew;
    replay(job->calls, job->length);
    own_crew = NULL;
}

// Weights are streamed, and with small pages the address translation cannot keep up. The kernel may ignore this.
EXPORTED void prefer_huge_pages(uintptr_t address, count bytes) {
#ifdef MADV_HUGEPAGE
    uintptr_t start = address - address % sysconf(_SC_PAGESIZE);
    madvise((void *)start, address + bytes - start, MADV_HUGEPAGE);
#else
    (void)address, (void)bytes;
#endif
}
