#include "net/worker.h"

#include <sys/eventfd.h>

static void append(task_queue *queue, task *t) {
    t->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = t;
    queue->last = t;
}

void worker_open(worker *w, int waker) {
    *w = (worker){.waker = waker};
    monitor_init(&w->lock);
}

void worker_close(worker *w) {
    monitor_destroy(&w->lock);
}

void worker_submit(worker *w, task *t) {
    monitor_lock(&w->lock);
    append(&w->waiting, t);
    monitor_unlock(&w->lock);
    monitor_notify(&w->lock);
}

static void run_first(worker *w) {
    task *t = w->waiting.first;
    w->waiting.first = t->next;
    w->running_since = clock_ms();
    monitor_unlock(&w->lock);
    t->run(t);
    monitor_lock(&w->lock);
    w->running_since = 0;
    /* The loop takes all that have finished, so only the first needs to wake it. */
    if (!w->finished.first)
        eventfd_write(w->waker, 1);
    append(&w->finished, t);
}

static void *work(void *argument) {
    worker *w = argument;
    monitor_lock(&w->lock);
    while (!w->stopping) {
        if (w->waiting.first)
            run_first(w);
        else
            monitor_wait(&w->lock);
    }
    monitor_unlock(&w->lock);
    return NULL;
}

spw_status worker_start(worker *w, spw_error *err) {
    TRY(thread_start(&w->thread, work, w, err));
    w->started = true;
    return SPW_OK;
}

void worker_stop(worker *w) {
    monitor_lock(&w->lock);
    w->stopping = true;
    monitor_notify(&w->lock);
    monitor_unlock(&w->lock);
    if (w->started)
        pthread_join(w->thread, NULL);
    w->started = false;
}

void worker_run_waiting(worker *w) {
    monitor_lock(&w->lock);
    while (w->waiting.first)
        run_first(w);
    monitor_unlock(&w->lock);
}

bool worker_complete(worker *w) {
    monitor_lock(&w->lock);
    task *next = w->finished.first;
    w->finished.first = NULL;
    monitor_unlock(&w->lock);
    const bool any = next != NULL;
    for (task *t; (t = next);) {
        next = t->next;
        t->done(t);
    }
    return any;
}

int64_t worker_task_ms(worker *w) {
    monitor_lock(&w->lock);
    const int64_t since = w->running_since;
    monitor_unlock(&w->lock);
    return since ? clock_ms() - since : 0;
}
