#include "net/conn.h"

#include "net/outbox.h"

#include <assert.h>
#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define HANDSHAKE_LIMIT_MS 8000
#define LINGER_MS 1000
/* What one connection may move in a turn, so that none holds up the rest. */
#define TURN_BYTES (256 * KIB)
#define READ_BYTES (16 * KIB)
/* A peer that lets more than this pile up is not reading. */
#define MAX_BACKLOG (128 * MIB)
/* A control connection that carries a frame this large is tuned as a stream is. */
#define LARGE_FRAME_BYTES (256 * KIB)
/* Less than this on its way is no job, but small messages. */
#define LEAST_TRANSFER_BYTES (4 * KIB)
/* The kernel queues about this much unsent data for a bulk stream. With more, a slow stream hoards
 * pieces that others could send. With less the queue runs dry, and BBR underestimates the link. */
#define UNSENT_MS 25
#define LEAST_UNSENT_BYTES (32 * KIB)
#define MOST_UNSENT_BYTES MIB

struct conn {
    loop *loop;
    conn *next;
    int fd;
    SSL *tls;
    const conn_handler *handler; /* NULL once the owner has closed it */
    void *owner;
    bool pinned, secured, awaits_hang_up;
    bool is_stream, is_tuned;
    sha256 fingerprint;
    unsigned senders; /* the other end's roles, as sender_kind flags */
    bool negotiates;  /* its HELLO had capabilities */
    feature_set features;

    /* Sockets are edge-triggered: an event sets `ready`, and work goes on until it would block. */
    bool ready, can_read, can_write;
    int64_t heard_at, spoke_at, closed_at, fitted_at;
    uint64_t bytes_read;
    buffer in;
    buffer fragments; /* the bodies of FRAGMENT frames, which together are frames too */
    outbox out;
    size_t turn_bytes;

    /* For conn_transfers(). */
    bool has_sent_jobs;
    uint64_t checked_read, checked_delivered;

    spw_error failure;
};

static void set_option(int fd, int option, int value) {
    setsockopt(fd, IPPROTO_TCP, option, &value, sizeof value);
}

static void destroy(conn *c) {
    SSL_free(c->tls);
    /* A forked child may share the socket, in which case closing alone ends nothing. */
    epoll_ctl(c->loop->poller, EPOLL_CTL_DEL, c->fd, NULL);
    shutdown(c->fd, SHUT_RDWR);
    close(c->fd);
    buffer_free(&c->in);
    buffer_free(&c->fragments);
    outbox_free(&c->out);
    free(c);
}

static spw_status adopt(loop *l, SSL_CTX *tls, int fd, const conn_handler *handler, void *owner,
                        conn **out, spw_error *err) {
    conn *c = calloc(1, sizeof *c);
    if (!c) {
        close(fd);
        return FAIL_MEMORY(err);
    }
    *c = (conn){.loop = l, .fd = fd, .tls = SSL_new(tls), .handler = handler, .owner = owner};
    c->heard_at = c->spoke_at = clock_ms();
    c->turn_bytes = TURN_BYTES;
    set_option(fd, TCP_NODELAY, 1);
    spw_status status = c->tls && SSL_set_fd(c->tls, fd)
                            ? loop_watch(l, fd, EPOLLIN | EPOLLOUT | EPOLLET, &c->ready, err)
                            : FAIL_MEMORY(err);
    if (status != SPW_OK) {
        destroy(c);
        return status;
    }
    c->next = l->conns;
    *out = l->conns = c;
    return SPW_OK;
}

spw_status conn_dial(loop *l, SSL_CTX *tls, const endpoint *to, const sha256 *fingerprint,
                     const conn_handler *handler, void *owner, conn **out, spw_error *err) {
    int fd = socket(to->socket.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return FAIL_ERRNO(err, SPW_UNREACHABLE, "cannot open a socket");
    if (connect(fd, (const struct sockaddr *)&to->socket, to->size) != 0 && errno != EINPROGRESS) {
        error_set_errno(err, SPW_UNREACHABLE, "cannot connect");
        close(fd);
        return SPW_UNREACHABLE;
    }
    TRY(adopt(l, tls, fd, handler, owner, out, err));
    (*out)->pinned = true;
    (*out)->fingerprint = *fingerprint;
    SSL_set_connect_state((*out)->tls);
    return SPW_OK;
}

spw_status conn_accept(loop *l, SSL_CTX *tls, int fd, const conn_handler *handler, void *owner,
                       conn **out, spw_error *err) {
    TRY(adopt(l, tls, fd, handler, owner, out, err));
    (*out)->senders = FROM_STRANGER;
    SSL_set_accept_state((*out)->tls);
    return SPW_OK;
}

void conn_close(conn *c) {
    if (!c)
        return;
    assert(loop_is_held(c->loop));
    c->handler = NULL;
    c->closed_at = clock_ms();
}

void conn_close_once_read(conn *c) {
    c->awaits_hang_up = true;
    conn_close(c);
}

static bool is_broken(const conn *c) {
    return c->failure.status != SPW_OK;
}

static bool lingers(const conn *c) {
    int64_t waited = c->loop->now - c->closed_at;
    if (!c->secured || is_broken(c))
        return false;
    return c->awaits_hang_up ? waited < ANSWER_LIMIT_MS : conn_backlog(c) && waited < LINGER_MS;
}

static void tune_for_bulk(conn *c) {
    socket_tune_for_bulk(c->fd);
    c->is_tuned = true;
}

/* With no message, the frame is a heartbeat. */
static void queue_frame(conn *c, const message *m) {
    if (is_broken(c))
        return;
    const size_t size = outbox_put(&c->out, m, c->features);
    if (!size)
        error_set(&c->failure, SPW_NO_MEMORY, "out of memory");
    else if (conn_backlog(c) > MAX_BACKLOG)
        error_set(&c->failure, SPW_UNREACHABLE, "the other side has stopped reading");
    if (size >= LARGE_FRAME_BYTES && !c->is_tuned)
        tune_for_bulk(c);
    c->has_sent_jobs |= m && message_follows_jobs(m->type);
    c->spoke_at = c->loop->now;
}

void conn_send(conn *c, const message *m) {
    assert(loop_is_held(c->loop) && message_is_allowed(m->type, ~0U, c->features));
    queue_frame(c, m);
}

void conn_greet(conn *c, const msg_hello *hello) {
    message m = {MSG_HELLO, .hello = *hello};
    m.hello.capabilities = c->loop->capabilities;
    c->senders = hello->purpose == FOR_STREAM ? FROM_STREAM : FROM_HUB;
    conn_send(c, &m);
}

void conn_welcome(conn *c, unsigned senders, const conn_handler *handler, void *owner) {
    c->senders = senders;
    c->handler = handler;
    c->owner = owner;
    const capabilities none = {0};
    conn_send(c, &(message){MSG_WELCOME, .welcome = c->negotiates ? c->loop->capabilities : none});
}

void conn_deny(conn *c, spw_status status, const char *format, ...) {
    message m = {MSG_DENY, .deny.status = status};
    va_list args;
    va_start(args, format);
    vsnprintf(m.deny.message, sizeof m.deny.message, format, args);
    va_end(args);
    conn_send(c, &m);
    conn_close(c);
}

feature_set conn_features(const conn *c) {
    return c->features;
}

size_t conn_backlog(const conn *c) {
    return is_broken(c) ? SIZE_MAX : outbox_size(&c->out);
}

/* Records why an OpenSSL call did not succeed, unless it merely would have blocked. */
static void note_tls_error(conn *c, int result) {
    int cause = errno, kind = SSL_get_error(c->tls, result);
    if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE)
        return;
    errno = cause;
    if (kind == SSL_ERROR_SSL)
        error_set(&c->failure, SPW_UNREACHABLE, "TLS failed: %s", tls_take_reason());
    else if (kind == SSL_ERROR_SYSCALL && cause)
        error_set_errno(&c->failure, SPW_UNREACHABLE,
                        c->secured ? "connection lost" : "cannot connect");
    else
        error_set(&c->failure, SPW_UNREACHABLE, "the other side closed the connection");
}

static void clear_errors(void) {
    ERR_clear_error();
    errno = 0;
}

static struct tcp_info tcp_state(const conn *c) {
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    getsockopt(c->fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    return info;
}

static void fit_unsent_limit(conn *c) {
    struct tcp_info info = tcp_state(c);
    uint64_t window = (uint64_t)info.tcpi_snd_cwnd * info.tcpi_snd_mss;
    uint64_t bytes = window * UNSENT_MS * 1000 / max_u64(info.tcpi_rtt, 1);
    set_option(c->fd, TCP_NOTSENT_LOWAT,
               (int)min_u64(max_u64(bytes, LEAST_UNSENT_BYTES), MOST_UNSENT_BYTES));
    c->fitted_at = c->loop->now;
}

void conn_flush(conn *c) {
    /* What the kernel has taken can no longer be passed. */
    const bool is_long = c->is_tuned || outbox_size(&c->out) > LEAST_UNSENT_BYTES;
    if (is_long && outbox_size(&c->out) && c->loop->now - c->fitted_at >= UNSENT_MS)
        fit_unsent_limit(c);
    for (size_t moved = 0; c->secured && c->can_write && !is_broken(c) && conn_backlog(c);) {
        if (moved >= c->turn_bytes) {
            c->loop->busy = true;
            break;
        }
        const slice next = outbox_peek(&c->out);
        if (!next.size) {
            error_set(&c->failure, SPW_NO_MEMORY, "out of memory");
            break;
        }
        size_t written;
        clear_errors();
        c->can_write = SSL_write_ex(c->tls, next.data, next.size, &written);
        if (!c->can_write) {
            note_tls_error(c, 0);
            break;
        }
        outbox_take(&c->out, written);
        moved += written;
    }
}

static void shake_hands(conn *c) {
    clear_errors();
    int result = SSL_do_handshake(c->tls);
    if (result != 1) {
        c->can_read = false;
        note_tls_error(c, result);
        return;
    }
    sha256 shown = tls_peer_fingerprint(c->tls);
    if (c->pinned && !sha256_equal(&shown, &c->fingerprint))
        error_set(&c->failure, SPW_DENIED,
                  "its certificate is not the one in the URL: the URL is another run's, or "
                  "something else answers there");
    c->secured = !is_broken(c);
}

static spw_status negotiate(conn *c, const message *m, spw_error *err) {
    const capabilities *own = &c->loop->capabilities;
    if (m->type == MSG_WELCOME && c->pinned)
        return features_agree(&m->welcome, own, &c->features, err);
    if (m->type != MSG_HELLO)
        return SPW_OK;
    c->negotiates = m->hello.capabilities.release[0];
    return features_agree(own, &m->hello.capabilities, &c->features, err);
}

/* A client whose HELLO cannot be served is told why, or it would keep dialling. */
static void refuse_hello(conn *c, const spw_error *why) {
    const conn_handler *handler = c->handler;
    conn_deny(c, why->status == SPW_REFUSED ? SPW_REFUSED : SPW_DENIED, "%s", why->message);
    handler->on_closed(c->owner, c, why);
}

static void deliver(conn *c, unsigned type, slice body) {
    if (!message_is_allowed(type, c->senders, c->features)) {
        message_unexpected(type, &c->failure);
        return;
    }
    message m;
    buffer lists = {0};
    spw_error err;
    const bool understood =
        message_decode(type, body, &m, &lists, &err) == SPW_OK && negotiate(c, &m, &err) == SPW_OK;
    if (!understood && type == MSG_HELLO)
        refuse_hello(c, &err);
    else if (!understood || c->handler->on_message(c->owner, c, &m, &err) != SPW_OK)
        c->failure = err;
    buffer_free(&lists);
}

/* Takes the first frame off `in`, if all of it has come. */
static bool next_frame(conn *c, reader *in, unsigned *type, slice *body) {
    if (!c->handler || is_broken(c) || in->left < FRAME_HEAD_BYTES)
        return false;
    reader rest = *in;
    const uint8_t *head = read_slice(&rest, FRAME_HEAD_BYTES).data;
    const size_t size = element_load(head, 0, 4), limit = message_size_limit(c->senders);
    if (size > limit)
        error_set(&c->failure, SPW_FORMAT, "a frame of %zu bytes is above the limit of %zu", size,
                  limit);
    if (is_broken(c) || rest.left < size)
        return false;
    *type = head[4];
    *body = read_slice(&rest, size);
    *in = rest;
    return true;
}

static void take_fragment(conn *c, slice fragment) {
    buffer_put(&c->fragments, fragment.data, fragment.size);
    if (c->fragments.failed)
        error_set(&c->failure, SPW_NO_MEMORY, "out of memory");
    reader in = reader_of(buffer_slice(&c->fragments));
    unsigned type;
    for (slice body; next_frame(c, &in, &type, &body);) {
        if (message_follows_jobs((message_type)type))
            deliver(c, type, body);
        else
            message_unexpected(type, &c->failure);
    }
    buffer_drop_front(&c->fragments, c->fragments.size - in.left);
}

static void deliver_frames(conn *c) {
    reader in = reader_of(buffer_slice(&c->in));
    unsigned type;
    for (slice body; next_frame(c, &in, &type, &body);) {
        if (type == MSG_FRAGMENT && message_is_allowed(type, c->senders, c->features))
            take_fragment(c, body);
        else if (type)
            deliver(c, type, body);
    }
    buffer_drop_front(&c->in, c->in.size - (c->handler ? in.left : 0));
}

static void receive(conn *c) {
    if (!c->secured)
        shake_hands(c);
    for (size_t moved = 0; c->secured && c->can_read && !is_broken(c); deliver_frames(c)) {
        if (moved >= c->turn_bytes) {
            c->loop->busy = true;
            break;
        }
        uint8_t plain[READ_BYTES];
        size_t got = 0;
        clear_errors();
        c->can_read = SSL_read_ex(c->tls, plain, sizeof plain, &got);
        if (!c->can_read) {
            note_tls_error(c, 0);
            break;
        }
        buffer_put(&c->in, plain, got);
        if (c->in.failed)
            error_set(&c->failure, SPW_NO_MEMORY, "out of memory");
        moved += got;
    }
    uint64_t bytes_read = BIO_number_read(SSL_get_rbio(c->tls));
    if (c->secured && bytes_read != c->bytes_read)
        c->heard_at = c->loop->now;
    c->bytes_read = bytes_read;
}

static void watch_silence(conn *c) {
    int64_t silent = c->loop->now - c->heard_at;
    const int64_t limit = c->secured ? SILENCE_LIMIT_MS : HANDSHAKE_LIMIT_MS;
    if (silent <= limit || silent <= limit + conn_allowance_ms(c) || is_broken(c))
        return;
    /* If this process was paused, the peer's data may be waiting unread. */
    c->can_read = true;
    receive(c);
    if (c->heard_at != c->loop->now && !is_broken(c))
        error_set(&c->failure, SPW_UNREACHABLE, "no answer for %d seconds", (int)(silent / 1000));
}

void conns_receive(loop *l) {
    for (conn *c = l->conns; c; c = c->next) {
        if (c->ready)
            c->can_read = c->can_write = true;
        c->ready = false;
        if (c->is_stream && l->unwritten_bytes > MAX_UNWRITTEN_BYTES)
            c->heard_at = l->now; /* The pause is ours, so it is not the peer's silence. */
        else if (c->can_read && !is_broken(c))
            receive(c);
        watch_silence(c);
        if (is_broken(c) && c->handler) {
            const conn_handler *handler = c->handler;
            c->handler = NULL;
            handler->on_closed(c->owner, c, &c->failure);
        }
    }
}

void conns_send(loop *l) {
    for (conn **link = &l->conns; *link;) {
        conn *c = *link;
        if (c->handler && c->secured && !conn_backlog(c) && l->now - c->spoke_at >= HEARTBEAT_MS)
            queue_frame(c, NULL);
        if (outbox_size(&c->out))
            conn_flush(c);
        l->busy |= is_broken(c);
        if (c->handler || lingers(c)) {
            link = &c->next;
        } else {
            *link = c->next;
            destroy(c);
        }
    }
}

void conns_free(loop *l) {
    while (l->conns) {
        conn *c = l->conns;
        l->conns = c->next;
        destroy(c);
    }
}

void conn_set_turn_bytes(conn *c, size_t bytes) {
    c->turn_bytes = bytes;
}

void conn_tune_for_bulk(conn *c) {
    tune_for_bulk(c);
    c->is_stream = true;
}

congestion_name conn_congestion(const conn *c) {
    congestion_name out = {0};
    socklen_t size = sizeof out.name - 1;
    getsockopt(c->fd, IPPROTO_TCP, TCP_CONGESTION, out.name, &size);
    return out;
}

uint32_t conn_round_trip_us(const conn *c) {
    return tcp_state(c).tcpi_rtt;
}

uint32_t conn_least_round_trip_us(const conn *c) {
    const struct tcp_info info = tcp_state(c);
    return (uint32_t)min_u64(info.tcpi_min_rtt, info.tcpi_rtt);
}

uint64_t conn_bytes_on_the_way(const conn *c) {
    int in_kernel = 0;
    ioctl(c->fd, SIOCOUTQ, &in_kernel);
    return conn_backlog(c) + (size_t)in_kernel;
}

int64_t conn_allowance_ms(const conn *c) {
    return c ? (int64_t)min_u64((uint64_t)ROUND_TRIPS_ALLOWED * conn_round_trip_us(c) / 1000,
                                LONGEST_ALLOWANCE_MS)
             : 0;
}

static bool is_delivering_jobs(conn *c) {
    int in_kernel = 0;
    if (!c->has_sent_jobs || is_broken(c) || ioctl(c->fd, SIOCOUTQ, &in_kernel) != 0)
        return false;
    const uint64_t delivered = BIO_number_written(SSL_get_wbio(c->tls)) - (uint64_t)in_kernel;
    const bool has_moved = delivered != c->checked_delivered;
    c->checked_delivered = delivered;
    c->has_sent_jobs = conn_backlog(c) + (size_t)in_kernel >= LEAST_TRANSFER_BYTES;
    return c->has_sent_jobs && has_moved;
}

transfers conn_transfers(conn *c) {
    const bool has_read = c->bytes_read != c->checked_read;
    c->checked_read = c->bytes_read;
    const bool is_mid_frame = c->in.size || c->fragments.size || SSL_has_pending(c->tls);
    return (transfers){.inward = has_read && is_mid_frame, .outward = is_delivering_jobs(c)};
}

uint64_t conn_bytes_read(const conn *c) {
    return c->bytes_read;
}

endpoint conn_endpoint(const conn *c, bool local) {
    endpoint e = {.size = sizeof e.socket};
    if (local)
        getsockname(c->fd, (struct sockaddr *)&e.socket, &e.size);
    else
        getpeername(c->fd, (struct sockaddr *)&e.socket, &e.size);
    return e;
}
