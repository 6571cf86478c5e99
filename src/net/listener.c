#include "net/listener.h"

#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#define ACCEPTS_PER_TURN 32
/* When all slots are taken, a stranger that has had this long is evicted, so that idle connections
 * cannot keep real clients out. It is enough for a handshake around the world. */
#define STRANGER_GRACE_MS 1500

static void forget(listener *self, const conn *c) {
    size_t kept = 0;
    for (size_t i = 0; i < self->stranger_count; i++)
        if (self->strangers[i].conn != c)
            self->strangers[kept++] = self->strangers[i];
    self->stranger_count = kept;
}

static spw_status on_hello(void *owner, conn *c, const message *m, spw_error *err) {
    listener *self = owner;
    stranger *s = self->strangers;
    while (s->conn != c)
        s++;
    if (s->has_greeted)
        return message_unexpected(m->type, err);
    s->has_greeted = true;
    s->hello = m->hello;
    if (self->admit(self->owner, s))
        forget(self, c);
    return SPW_OK;
}

static void on_left(void *owner, conn *c, const spw_error *why) {
    (void)why;
    forget(owner, c);
}

static const conn_handler stranger_handler = {on_hello, on_left};

spw_status listener_open(listener *self, loop *l, const address *at, slice identity,
                         listener_admit admit, void *owner, spw_error *err) {
    *self = (listener){.loop = l, .fd = -1, .bound = *at, .admit = admit, .owner = owner};
    self->stranger_limit = MAX_STRANGERS;
    TRY(tls_open_server(identity, &self->tls, &self->fingerprint, err));
    endpoint bound;
    TRY(address_listen(at, &self->fd, &bound, err));
    self->bound.port = address_of(&bound).port;
    return loop_watch(l, self->fd, EPOLLIN | EPOLLET, &self->ready, err);
}

static bool evict_older_than(listener *self, int64_t age) {
    for (const stranger *s = self->strangers; s < self->strangers + self->stranger_count; s++) {
        const int64_t overdue = self->loop->now - s->since - age;
        if (overdue < 0)
            break;
        if (overdue >= conn_allowance_ms(s->conn)) {
            conn_close(s->conn);
            forget(self, s->conn);
            return true;
        }
    }
    return false;
}

conn *listener_take(listener *self, int fd) {
    conn *c;
    if (conn_accept(self->loop, self->tls, fd, &stranger_handler, self, &c, NULL) != SPW_OK)
        return NULL;
    self->strangers[self->stranger_count++] = (stranger){.conn = c, .since = self->loop->now};
    return c;
}

void listener_limit_strangers(listener *self, uint64_t most) {
    self->stranger_limit = min_u64(max_u64(most, 1), MAX_STRANGERS);
}

void listener_tick(listener *self) {
    for (stranger *s = self->strangers; s < self->strangers + self->stranger_count;) {
        if (s->has_greeted && self->admit(self->owner, s))
            forget(self, s->conn);
        else
            s++;
    }
    while (evict_older_than(self, STRANGER_LIMIT_MS)) {
    }
    for (int accepted = 0; self->ready; accepted++) {
        if (accepted == ACCEPTS_PER_TURN) {
            self->loop->busy = true;
            return;
        }
        if (self->stranger_count >= self->stranger_limit &&
            !evict_older_than(self, STRANGER_GRACE_MS))
            return;
        int fd = accept4(self->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            /* After any other error, such as running out of descriptors, the next tick retries. */
            self->ready = errno != EAGAIN;
            return;
        }
        listener_take(self, fd);
    }
}

void listener_close(listener *self) {
    if (self->loop && self->fd >= 0)
        close(self->fd);
    tls_close(self->tls);
    *self = (listener){0};
}
