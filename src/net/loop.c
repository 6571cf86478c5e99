#include "net/loop.h"

#include "net/conn.h"

#include <assert.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define EVENTS_PER_TURN 256

spw_status loop_watch(loop *l, int fd, uint32_t events, bool *ready, spw_error *err) {
    struct epoll_event event = {.events = events, .data.ptr = ready};
    if (epoll_ctl(l->poller, EPOLL_CTL_ADD, fd, &event) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot watch a socket");
    return SPW_OK;
}

spw_status loop_open(loop *l, void (*tick)(void *owner), void *owner, spw_error *err) {
    *l = (loop){.now = clock_ms(),
                .capabilities = capabilities_of_this_release(),
                .tick = tick,
                .owner = owner,
                .poller = epoll_create1(EPOLL_CLOEXEC),
                .waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    monitor_init(&l->lock);
    for (size_t i = 0; i < HUB_WORKERS; i++)
        worker_open(&l->workers[i], l->waker);
    if (l->poller < 0 || l->waker < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot create an event loop");
    return loop_watch(l, l->waker, EPOLLIN | EPOLLET, NULL, err);
}

void loop_wake(loop *l) {
    eventfd_write(l->waker, 1);
}

void loop_lock(loop *l) {
    monitor_lock(&l->lock);
    blocking_forbid();
}

void loop_unlock_unchanged(loop *l) {
    blocking_allow();
    monitor_unlock(&l->lock);
}

void loop_unlock(loop *l) {
    loop_unlock_unchanged(l);
    loop_wake(l);
}

bool loop_is_held(const loop *l) {
    return monitor_is_mine(&l->lock) || !l->started;
}

void loop_fail(loop *l, const spw_error *why) {
    assert(loop_is_held(l) && why->status != SPW_OK);
    if (l->failure.status == SPW_OK)
        l->failure = *why;
    l->stopping = true;
}

void loop_submit(loop *l, worker_kind kind, task *t) {
    assert(loop_is_held(l));
    worker_submit(&l->workers[kind], t);
}

static bool complete_tasks(loop *l) {
    bool any = false;
    for (size_t i = 0; i < HUB_WORKERS; i++)
        any |= worker_complete(&l->workers[i]);
    return any;
}

static void sleep_until_needed(loop *l) {
    struct epoll_event events[EVENTS_PER_TURN];
    const int sleep_ms = l->busy ? 0 : LOOP_TICK_MS;
    loop_unlock_unchanged(l);
    const int count = epoll_wait(l->poller, events, EVENTS_PER_TURN, sleep_ms);
    loop_lock(l);
    for (int i = 0; i < count; i++)
        if (events[i].data.ptr)
            *(bool *)events[i].data.ptr = true;
}

static void *run(void *argument) {
    loop *l = argument;
    loop_lock(l);
    while (!l->stopping) {
        l->now = clock_ms();
        l->busy = false;
        conns_receive(l);
        complete_tasks(l);
        l->tick(l->owner);
        if (l->stopping)
            break;
        conns_send(l);
        monitor_notify(&l->lock);
        sleep_until_needed(l);
    }
    /* Send the messages that other threads queued just before they stopped the loop. */
    if (l->failure.status == SPW_OK)
        conns_send(l);
    monitor_notify(&l->lock);
    loop_unlock_unchanged(l);
    return NULL;
}

spw_status loop_start(loop *l, size_t workers, spw_error *err) {
    for (size_t i = 0; i < workers; i++)
        TRY(worker_start(&l->workers[i], err));
    TRY(thread_start(&l->thread, run, l, err));
    l->started = true;
    return SPW_OK;
}

void loop_stop(loop *l) {
    if (!l->tick)
        return;
    loop_lock(l);
    l->stopping = true;
    monitor_notify(&l->lock);
    loop_unlock(l);
    if (l->started)
        pthread_join(l->thread, NULL);
    l->started = false;
    for (size_t i = 0; i < HUB_WORKERS; i++)
        worker_stop(&l->workers[i]);
    /* Completing one task may submit another. */
    for (bool any = true; any;) {
        for (size_t i = 0; i < HUB_WORKERS; i++)
            worker_run_waiting(&l->workers[i]);
        loop_lock(l);
        any = complete_tasks(l);
        loop_unlock_unchanged(l);
    }
}

void loop_close(loop *l) {
    if (!l->tick)
        return;
    loop_stop(l); /* Parcels that were released after the last stop have files to close. */
    conns_free(l);
    for (size_t i = 0; i < HUB_WORKERS; i++)
        worker_close(&l->workers[i]);
    close(l->poller);
    close(l->waker);
    monitor_destroy(&l->lock);
    *l = (loop){0};
}
