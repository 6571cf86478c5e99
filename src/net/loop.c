#include "net/loop.h"

#include "net/conn.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define EVENTS_A_TURN 256

spw_status loop_watch(loop *l, int fd, uint32_t events, bool *ready, spw_error *err) {
    struct epoll_event event = {.events = events, .data.ptr = ready};
    if (epoll_ctl(l->poller, EPOLL_CTL_ADD, fd, &event) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot watch a socket");
    return SPW_OK;
}

spw_status loop_open(loop *l, void (*settle)(void *owner), void *owner, spw_error *err) {
    *l = (loop){.now = clock_ms(),
                .capabilities = capabilities_of_this_release(),
                .settle = settle,
                .owner = owner,
                .poller = epoll_create1(EPOLL_CLOEXEC),
                .waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    monitor_init(&l->lock);
    if (l->poller < 0 || l->waker < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot create an event loop");
    return loop_watch(l, l->waker, EPOLLIN | EPOLLET, NULL, err);
}

void loop_wake(loop *l) {
    eventfd_write(l->waker, 1);
}

static void *run(void *argument) {
    loop *l = argument;
    monitor_lock(&l->lock);
    while (!l->stopping) {
        l->now = clock_ms();
        l->busy = false;
        conns_receive(l);
        l->settle(l->owner);
        if (l->muted)
            break;
        conns_send(l);
        int sleep_ms = l->busy ? 0 : LOOP_TICK_MS;
        monitor_notify(&l->lock);
        monitor_unlock(&l->lock);

        struct epoll_event events[EVENTS_A_TURN];
        int count = epoll_wait(l->poller, events, EVENTS_A_TURN, sleep_ms);

        monitor_lock(&l->lock);
        for (int i = 0; i < count; i++)
            if (events[i].data.ptr)
                *(bool *)events[i].data.ptr = true;
    }
    if (!l->muted)
        conns_send(l); /* parting words */
    monitor_notify(&l->lock);
    monitor_unlock(&l->lock);
    return NULL;
}

spw_status loop_start(loop *l, spw_error *err) {
    TRY(thread_start(&l->thread, run, l, err));
    l->started = true;
    return SPW_OK;
}

void loop_stop(loop *l) {
    if (!l->settle)
        return;
    monitor_lock(&l->lock);
    l->stopping = true;
    monitor_notify(&l->lock);
    monitor_unlock(&l->lock);
    loop_wake(l);
    if (l->started)
        pthread_join(l->thread, NULL);
    l->started = false;
}

void loop_close(loop *l) {
    if (!l->settle)
        return;
    conns_free(l);
    close(l->poller);
    close(l->waker);
    monitor_destroy(&l->lock);
    *l = (loop){0};
}
