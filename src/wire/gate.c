#include "wire/gate.h"

#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#define MAX_HELLO_BYTES (2 * KIB)
#define ACCEPTS_A_TURN 32
/* With every place taken, a stranger who has had this long makes way, so that idlers cannot keep
 * real clients out. It is enough for a handshake around the world. */
#define STRANGER_GRACE_MS 1500

static void forget(gate *g, const conn *c) {
    size_t kept = 0;
    for (size_t i = 0; i < g->stranger_count; i++)
        if (g->strangers[i].conn != c)
            g->strangers[kept++] = g->strangers[i];
    g->stranger_count = kept;
}

static spw_status on_hello(void *owner, conn *c, unsigned type, reader *body, spw_error *err) {
    gate *g = owner;
    if (type != MSG_HELLO)
        return message_unexpected(type, err);
    forget(g, c);
    hello h;
    if (hello_read(body, &h, err) == SPW_OK)
        g->admit(g->owner, c, &h);
    else
        conn_deny(c, SPW_DENIED, "%s", err->message);
    return SPW_OK;
}

static void on_left(void *owner, conn *c, const spw_error *why) {
    (void)why;
    forget(owner, c);
}

static const conn_handler stranger_handler = {on_hello, on_left, MAX_HELLO_BYTES};

spw_status gate_open(gate *g, loop *l, const address *at, slice identity, gate_admit admit,
                     void *owner, spw_error *err) {
    *g = (gate){.loop = l, .fd = -1, .bound = *at, .admit = admit, .owner = owner};
    TRY(tls_open_server(identity, &g->tls, &g->fingerprint, err));
    endpoint bound;
    TRY(address_listen(at, &g->fd, &bound, err));
    g->bound.port = address_of(&bound).port;
    return loop_watch(l, g->fd, EPOLLIN | EPOLLET, &g->ready, err);
}

static bool evict_older_than(gate *g, int64_t age) {
    if (g->stranger_count == 0 || g->loop->now - g->strangers[0].since < age)
        return false;
    conn_close(g->strangers[0].conn);
    forget(g, g->strangers[0].conn);
    return true;
}

void gate_settle(gate *g) {
    while (evict_older_than(g, STRANGER_LIMIT_MS)) {
    }
    for (int accepted = 0; g->ready; accepted++) {
        if (accepted == ACCEPTS_A_TURN) {
            g->loop->busy = true;
            return;
        }
        if (g->stranger_count == MAX_STRANGERS && !evict_older_than(g, STRANGER_GRACE_MS))
            return;
        int fd = accept4(g->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            /* Out of descriptors, say: the next tick tries again. */
            g->ready = errno != EAGAIN;
            return;
        }
        conn *c;
        if (conn_accept(g->loop, g->tls, fd, &stranger_handler, g, &c, NULL) == SPW_OK) {
            g->strangers[g->stranger_count].conn = c;
            g->strangers[g->stranger_count++].since = g->loop->now;
        }
    }
}

void gate_close(gate *g) {
    if (g->loop && g->fd >= 0)
        close(g->fd);
    tls_close(g->tls);
    *g = (gate){0};
}
