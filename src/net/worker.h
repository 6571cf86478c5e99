/* A thread that does a loop's slow work, one task at a time and in order. */
#pragma once

#include "base/thread.h"

/* Embed a task in a struct that holds the request and its result. That struct belongs to the worker
 * from the moment it is submitted until `done` is called. */
typedef struct task {
    void (*run)(struct task *t);  /* without the loop's lock; it may block */
    void (*done)(struct task *t); /* with the loop's lock */
    struct task *next;
} task;

#define CONTAINER_OF(pointer, type, member)                                                        \
    ((type *)((uintptr_t)(pointer) - offsetof(type, member)))

typedef struct {
    task *first, *last;
} task_queue;

typedef struct {
    monitor lock; /* guards the rest; it is never held while taking another */
    task_queue waiting, finished;
    int64_t running_since; /* zero between tasks */
    bool stopping, started;
    pthread_t thread;
    int waker; /* an eventfd that is written when a task has finished */
} worker;

void worker_open(worker *w, int waker);
spw_status worker_start(worker *w, spw_error *err);
/* Returns once the running task has finished. The waiting ones stay. */
void worker_stop(worker *w);
void worker_close(worker *w);

void worker_submit(worker *w, task *t);
/* Runs the waiting tasks of a stopped worker on the caller's thread. */
void worker_run_waiting(worker *w);
/* Calls `done` for each task that has finished, and returns whether there was one. */
bool worker_complete(worker *w);
/* How long the present task has been running, or zero if the worker is idle. */
int64_t worker_task_ms(worker *w);
