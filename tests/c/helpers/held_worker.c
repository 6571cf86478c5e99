#include "held_worker.h"

static loop *held_loop;
static bool holding, finished;

static void wait_to_be_let_go(task *t) {
    (void)t;
    monitor_lock(&held_loop->lock);
    while (holding && !held_loop->stopping)
        monitor_wait(&held_loop->lock);
    monitor_unlock(&held_loop->lock);
}

static void on_finished(task *t) {
    (void)t;
    finished = true;
}

void hold_worker(loop *l, worker_kind kind) {
    static task hold = {.run = wait_to_be_let_go, .done = on_finished};
    loop_lock(l);
    held_loop = l;
    holding = true;
    finished = false;
    loop_submit(l, kind, &hold);
    loop_unlock(l);
}

void let_worker_go(void) {
    loop_lock(held_loop);
    holding = false;
    while (!finished)
        monitor_wait(&held_loop->lock);
    loop_unlock(held_loop);
}

bool run_file_tasks(loop *l) {
    worker_run_waiting(&l->workers[WORKER_FILES]);
    return worker_complete(&l->workers[WORKER_FILES]);
}
