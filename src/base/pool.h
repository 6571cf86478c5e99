/* Worker threads for parallel loops. One thread at a time may use a pool. */
#pragma once

#include "base/error.h"

#define POOL_MAX_THREADS 256

typedef struct pool pool;

/* `worker` is below pool_size(), and differs between tasks that run at the same time. */
typedef spw_status (*pool_task)(void *context, size_t index, unsigned worker, spw_error *err);

/* Zero threads means one per core, up to 8. More would be limited by memory bandwidth. */
spw_status pool_open(unsigned threads, pool **out, spw_error *err);
void pool_close(pool *workers);
unsigned pool_size(const pool *workers);

/* Runs the task for each index below `count`, on the caller's thread too. After a failure no
 * more start, and the failure with the lowest index is returned. */
spw_status pool_run(pool *workers, size_t count, pool_task task, void *context, spw_error *err);
