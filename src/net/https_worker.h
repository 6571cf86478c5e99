/* A worker with connections of its own, for one task at a time. Its thread starts with its first
 * task, so that a run with no bucket has none. Calls need the loop's lock, except the last. */
#pragma once

#include "net/https.h"
#include "net/loop.h"

#include <stdatomic.h>

/* All zeros is idle. */
typedef struct {
    https_client client; /* for the task */
    worker worker;
    loop *loop; /* NULL until its first task */
    bool busy;
    atomic_bool cancelled;
    task task;
    void (*done)(task *t);
} https_worker;

/* Both functions get `&w->task`. False if no thread can be started. */
bool https_worker_submit(https_worker *w, loop *l, void (*run)(task *t), void (*done)(task *t));
/* Makes the task's requests fail soon. */
void https_worker_cancel(https_worker *w);
/* Calls `done` if the task has finished, and then has the loop take another turn at once. */
void https_worker_tick(https_worker *w);
/* Cancels the task and completes it. Call it once the loop has stopped. */
void https_worker_close(https_worker *w);
