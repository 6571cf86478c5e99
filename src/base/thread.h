/* Threads, and the monotonic clock that bounds their waits. */
#pragma once

#include "base/error.h"

#include <pthread.h>
#include <stdbool.h>

/* Milliseconds on the monotonic clock. Deadlines are values of it. */
int64_t clock_ms(void);

/* The thread blocks every signal, which leaves them to the application's own threads. */
spw_status thread_start(pthread_t *thread, void *(*run)(void *), void *argument, spw_error *err);

/* Each thread counts its reasons not to block on disk or DNS, such as holding an event loop's lock.
 * Calls that can block assert that the count is zero. */
void blocking_forbid(void);
void blocking_allow(void);
bool blocking_is_allowed(void);

/* A lock with one condition, for state that several threads wait on. */
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    const void *holder; /* identifies the thread that has locked it */
} monitor;

void monitor_init(monitor *m);
void monitor_destroy(monitor *m);
void monitor_lock(monitor *m);
void monitor_unlock(monitor *m);
/* Whether the calling thread holds the lock. For assertions. */
bool monitor_is_mine(const monitor *m);
void monitor_notify(monitor *m);
/* Waits with no deadline. It is for idle workers, which are woken when their owner closes. */
void monitor_wait(monitor *m);
/* False once the deadline has passed. */
bool monitor_wait_until(monitor *m, int64_t deadline);
