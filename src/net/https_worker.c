#include "net/https_worker.h"

#include <assert.h>

static bool is_cancelled(const void *context) {
    return ((const https_worker *)context)->cancelled;
}

static void on_done(task *t) {
    https_worker *w = CONTAINER_OF(t, https_worker, task);
    w->busy = false;
    w->done(t);
}

bool https_worker_submit(https_worker *w, loop *l, void (*run)(task *t), void (*done)(task *t)) {
    assert(!w->busy && loop_is_held(l));
    if (!w->loop) {
        worker_open(&w->worker, l->waker);
        w->client.cancel = (cancel_flag){is_cancelled, w};
        w->loop = l;
    }
    if (l->stopping || (!w->worker.started && worker_start(&w->worker, NULL) != SPW_OK))
        return false;
    w->busy = true;
    w->cancelled = false;
    w->done = done;
    w->task = (task){.run = run, .done = on_done};
    worker_submit(&w->worker, &w->task);
    return true;
}

void https_worker_cancel(https_worker *w) {
    w->cancelled = true;
}

void https_worker_tick(https_worker *w) {
    if (w->busy && worker_complete(&w->worker))
        w->loop->busy = true;
}

void https_worker_close(https_worker *w) {
    if (!w->loop)
        return;
    https_worker_cancel(w);
    worker_stop(&w->worker);
    worker_run_waiting(&w->worker);
    worker_complete(&w->worker);
    worker_close(&w->worker);
    https_close(&w->client);
    w->loop = NULL;
}
