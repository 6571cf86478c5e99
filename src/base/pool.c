#include "base/pool.h"

#include "base/bytes.h"
#include "base/thread.h"

#include <sched.h>
#include <stdlib.h>

#define DEFAULT_MAX_THREADS 8

struct pool {
    monitor lock;
    pthread_t threads[POOL_MAX_THREADS];
    unsigned started, named;
    bool closing;

    pool_task task;
    void *context;
    size_t next, count, running, failed_index;
    spw_error failure;
};

/* Called with the lock held. */
static void take_tasks(pool *p, unsigned worker) {
    while (p->next < p->count) {
        size_t index = p->next++;
        p->running++;
        monitor_unlock(&p->lock);
        spw_error err;
        spw_status status = p->task(p->context, index, worker, &err);
        monitor_lock(&p->lock);
        if (status != SPW_OK && index < p->failed_index) {
            p->failed_index = index;
            p->failure = err;
            p->next = p->count;
        }
        if (--p->running == 0 && p->next == p->count && worker != 0)
            monitor_notify(&p->lock);
    }
}

static void *work(void *argument) {
    pool *p = argument;
    monitor_lock(&p->lock);
    unsigned worker = ++p->named;
    for (take_tasks(p, worker); !p->closing; take_tasks(p, worker))
        monitor_wait(&p->lock);
    monitor_unlock(&p->lock);
    return NULL;
}

static unsigned default_threads(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return DEFAULT_MAX_THREADS; /* more cores than the set can describe */
    return (unsigned)min_u64((uint64_t)CPU_COUNT(&allowed), DEFAULT_MAX_THREADS);
}

spw_status pool_open(unsigned threads, pool **out, spw_error *err) {
    if (threads > POOL_MAX_THREADS)
        return FAIL(err, SPW_INVALID, "%u threads are above the limit of %d", threads,
                    POOL_MAX_THREADS);
    pool *p = calloc(1, sizeof *p);
    if (!p)
        return FAIL_MEMORY(err);
    monitor_init(&p->lock);
    for (threads = threads ? threads : default_threads(); p->started + 1 < threads; p->started++) {
        spw_status status = thread_start(&p->threads[p->started], work, p, err);
        if (status != SPW_OK) {
            pool_close(p);
            return status;
        }
    }
    *out = p;
    return SPW_OK;
}

void pool_close(pool *p) {
    if (!p)
        return;
    monitor_lock(&p->lock);
    p->closing = true;
    monitor_notify(&p->lock);
    monitor_unlock(&p->lock);
    for (unsigned i = 0; i < p->started; i++)
        pthread_join(p->threads[i], NULL);
    monitor_destroy(&p->lock);
    free(p);
}

unsigned pool_size(const pool *p) {
    return p->started + 1;
}

spw_status pool_run(pool *p, size_t count, pool_task task, void *context, spw_error *err) {
    monitor_lock(&p->lock);
    p->task = task;
    p->context = context;
    p->next = 0;
    p->count = count;
    p->failed_index = SIZE_MAX;
    if (count > 1)
        monitor_notify(&p->lock);
    take_tasks(p, 0);
    while (p->running)
        monitor_wait(&p->lock);
    spw_status status = p->failed_index == SIZE_MAX ? SPW_OK : error_copy(err, &p->failure);
    monitor_unlock(&p->lock);
    return status;
}
