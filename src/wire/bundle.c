#include "wire/bundle.h"

#include <stdlib.h>

#define MAX_STREAM_BODY (PIECE_BYTES + 64)
#define PIECES_A_TURN 32
#define LEAST_QUIET_MS 200
#define MAX_REPEAT_DOUBLINGS 4
#define AVOID_STALLED_MS 3000
/* A relay may hear of a parcel a little after those whom it serves. */
#define UNKNOWN_GRACE_MS 1000
/* More than heartbeats account for. */
#define PROGRESS_BYTES 256

void bundle_open(bundle *b, loop *l, parcel_finder find, void *owner) {
    *b = (bundle){.loop = l, .sending = {.find = find, .owner = owner}};
}

static void stop_sending(bundle *b) {
    parcel_release(&b->sending.parcel);
    free(b->sending.ranges);
    b->sending.ranges = NULL;
    b->sending.range_count = b->sending.range_at = 0;
    b->sending.wanted_at = 0;
}

void bundle_trim(bundle *b, size_t count) {
    while (b->count > count)
        conn_close(b->streams[--b->count].conn);
}

void bundle_reset(bundle *b) {
    bundle_trim(b, 0);
    bundle_want(b, NULL);
    stop_sending(b);
    b->sending.serial = 0;
    b->last_loss.status = SPW_OK;
}

size_t bundle_open_count(const bundle *b) {
    size_t open = 0;
    for (size_t i = 0; i < b->count; i++)
        open += b->streams[i].open;
    return open;
}

static stream *stream_of(bundle *b, const conn *c) {
    stream *s = b->streams;
    while (s->conn != c)
        s++;
    return s;
}

/* ---- Sending ---- */

static bool is_wanted(const bundle *b, uint64_t piece) {
    for (size_t i = 0; i < b->sending.range_count; i++)
        if (piece >= b->sending.ranges[i].begin && piece < b->sending.ranges[i].end)
            return true;
    return false;
}

static spw_status take_want(bundle *b, reader *body, spw_error *err) {
    uint64_t serial = read_varint(body), id = read_u64(body);
    size_t count = read_bounded(body, MAX_WANTED_RANGES);
    /* The same request comes on every stream, so that no one stream can hold it up. */
    if (body->failed || serial <= b->sending.serial)
        return message_check(body, err);
    bool repeated = id == b->sending.id;
    stop_sending(b);
    b->sending.ranges = calloc(count + 1, sizeof *b->sending.ranges);
    if (!b->sending.ranges)
        return FAIL_MEMORY(err);
    for (uint64_t end = 0; b->sending.range_count < count;) {
        uint64_t begin = end + read_bounded(body, MAX_PIECES);
        end = begin + read_bounded(body, MAX_PIECES);
        b->sending.ranges[b->sending.range_count++] = (piece_range){begin, end};
    }
    b->sending.serial = serial;
    b->sending.id = id;
    b->sending.wanted_at = count ? b->loop->now : 0;
    for (stream *s = b->streams; s < b->streams + b->count; s++) {
        if (repeated && s->last_sent && is_wanted(b, s->last_sent - 1))
            s->avoid_until = b->loop->now + AVOID_STALLED_MS;
        s->last_sent = 0;
    }
    return message_check(body, err);
}

static stream *next_free_stream(bundle *b) {
    bool any_healthy = false;
    for (const stream *s = b->streams; s < b->streams + b->count; s++)
        any_healthy |= s->open && s->avoid_until <= b->loop->now;
    for (size_t tried = 0; tried < b->count; tried++) {
        stream *s = &b->streams[b->sending.next_stream++ % b->count];
        if (s->open && conn_backlog(s->conn) == 0 &&
            (s->avoid_until <= b->loop->now || !any_healthy))
            return s;
    }
    return NULL;
}

static void send_piece(bundle *b, stream *s, uint64_t index) {
    parcel *p = b->sending.parcel;
    uint8_t data[PIECE_BYTES];
    size_t size = parcel_piece_bytes(p, index);
    if (file_read(&p->file, index * PIECE_BYTES, data, size, &p->failure) != SPW_OK)
        return;
    buffer *out = conn_begin(s->conn, MSG_PIECE);
    buffer_put_u64(out, p->id);
    buffer_put_varint(out, index);
    buffer_put_blob(out, data, size);
    conn_end(s->conn);
    conn_flush(s->conn);
    s->last_sent = index + 1;
    b->sending.sent_at = b->loop->now;
    b->sending.bytes += size;
}

static void say_missing(bundle *b) {
    for (const stream *s = b->streams; s < b->streams + b->count; s++)
        id_send(s->conn, MSG_MISSING, b->sending.id);
    stop_sending(b);
}

static const parcel *parcel_to_send(bundle *b) {
    if (!b->sending.parcel && b->sending.find) {
        parcel *found = b->sending.find(b->sending.owner, b->sending.id);
        b->sending.parcel = found ? parcel_retain(found) : NULL;
    }
    if (b->sending.parcel ? parcel_failed(b->sending.parcel)
                          : b->loop->now - b->sending.wanted_at > UNKNOWN_GRACE_MS)
        say_missing(b);
    return b->sending.parcel;
}

void bundle_send(bundle *b) {
    const parcel *p = b->sending.wanted_at ? parcel_to_send(b) : NULL;
    if (!p)
        return;
    for (const stream *s = b->streams; s < b->streams + b->count; s++)
        conn_flush(s->conn);
    for (size_t sent = 0; !parcel_failed(p);) {
        piece_range *range = &b->sending.ranges[b->sending.range_at];
        if (b->sending.range_at == b->sending.range_count ||
            (p->sealed && range->begin >= p->hashed)) {
            stop_sending(b);
            return;
        }
        if (range->begin == range->end) {
            b->sending.range_at++;
            continue;
        }
        stream *s = range->begin < p->ready ? next_free_stream(b) : NULL;
        if (!s)
            return;
        send_piece(b, s, range->begin++);
        if (++sent == PIECES_A_TURN) {
            b->loop->busy = true;
            return;
        }
    }
}

/* ---- Receiving ---- */

/* The last range has no end, as the parcel may still grow. */
static size_t list_lacking(const parcel *p, piece_range ranges[MAX_WANTED_RANGES]) {
    size_t count = 0;
    for (uint64_t at = p->ready;;) {
        while (parcel_has(p, at))
            at++;
        uint64_t begin = at;
        while (at < p->seen && !parcel_has(p, at))
            at++;
        bool last = at >= p->seen || count + 1 == MAX_WANTED_RANGES;
        ranges[count++] = (piece_range){begin, last ? MAX_PIECES : at};
        if (last)
            return count;
    }
}

static void send_want(bundle *b, const parcel *p, const piece_range *ranges, size_t count) {
    b->receiving.serial++;
    for (const stream *s = b->streams; s < b->streams + b->count; s++) {
        buffer *out = conn_begin(s->conn, MSG_WANT);
        buffer_put_varint(out, b->receiving.serial);
        buffer_put_u64(out, p->id);
        buffer_put_varint(out, count);
        for (size_t i = 0; i < count; i++) {
            buffer_put_varint(out, ranges[i].begin - (i ? ranges[i - 1].end : 0));
            buffer_put_varint(out, ranges[i].end - ranges[i].begin);
        }
        conn_end(s->conn);
    }
}

static void ask(bundle *b) {
    piece_range ranges[MAX_WANTED_RANGES];
    send_want(b, b->receiving.parcel, ranges, list_lacking(b->receiving.parcel, ranges));
    b->receiving.asked = true;
    b->receiving.quiet_since = b->loop->now;
}

void bundle_want(bundle *b, parcel *p) {
    if (b->receiving.asked && !parcel_complete(b->receiving.parcel))
        send_want(b, b->receiving.parcel, NULL, 0);
    parcel_release(&b->receiving.parcel);
    b->receiving.parcel = p ? parcel_retain(p) : NULL;
    b->receiving.asked = b->receiving.missing = false;
    b->receiving.repeats = 0;
    b->receiving.progress_at = b->receiving.quiet_since = clock_ms();
}

static bool pieces_are_arriving(bundle *b) {
    bool arriving = false;
    for (stream *s = b->streams; s < b->streams + b->count; s++) {
        arriving |= conn_bytes_read(s->conn) - s->bytes_read > PROGRESS_BYTES;
        s->bytes_read = conn_bytes_read(s->conn);
    }
    return arriving;
}

void bundle_settle(bundle *b) {
    const parcel *p = b->receiving.parcel;
    if (!p || parcel_complete(p) || parcel_failed(p))
        return;
    /* Hashes must first show how much of an earlier attempt is of use. */
    bool checking = !p->sealed && (p->hashed + 1) * PIECE_BYTES <= p->leftover_bytes &&
                    p->seen + MAX_WANTED_RANGES > p->hashed;
    if (pieces_are_arriving(b) || p->ready == p->hashed || checking) {
        b->receiving.progress_at = b->receiving.quiet_since = b->loop->now;
        b->receiving.repeats = 0;
    }
    if (checking || bundle_open_count(b) == 0)
        return;
    if (!b->receiving.asked) {
        ask(b);
        return;
    }
    int64_t quiet = b->loop->now - b->receiving.quiet_since;
    if (quiet > LEAST_QUIET_MS &&
        quiet > (int64_t)(LEAST_QUIET_MS + 2 * conn_round_trip_us(b->streams[0].conn) / 1000)
                    << b->receiving.repeats) {
        b->receiving.repeats += b->receiving.repeats < MAX_REPEAT_DOUBLINGS;
        ask(b);
    }
}

int64_t bundle_stalled_ms(const bundle *b) {
    const parcel *p = b->receiving.parcel;
    return p && p->ready < p->hashed ? b->loop->now - b->receiving.progress_at : 0;
}

/* ---- Streams ---- */

static spw_status on_frame(void *owner, conn *c, unsigned type, reader *body, spw_error *err) {
    bundle *b = owner;
    parcel *p = b->receiving.parcel;
    switch (type) {
    case MSG_WELCOME:
        stream_of(b, c)->open = true;
        return SPW_OK;
    case MSG_DENY:
        *err = reason_read(body);
        return err->status;
    case MSG_WANT:
        return take_want(b, body, err);
    case MSG_PIECE:
        b->receiving.bytes += body->left;
        return p && read_u64(body) == p->id ? parcel_take_piece(p, body, err) : SPW_OK;
    case MSG_MISSING:
        b->receiving.missing |= p && read_u64(body) == p->id;
        return SPW_OK;
    default:
        return message_unexpected(type, err);
    }
}

static void on_closed(void *owner, conn *c, const spw_error *why) {
    bundle *b = owner;
    stream *lost = stream_of(b, c);
    *lost = b->streams[--b->count];
    b->last_loss = *why;
    if (b->count == 0) {
        /* The other side may start afresh, and will then ask again. */
        stop_sending(b);
        b->sending.serial = 0;
        b->receiving.asked = false;
    }
}

static const conn_handler stream_handler = {on_frame, on_closed, MAX_STREAM_BODY};

void bundle_admit(bundle *b, conn *c, size_t limit) {
    /* Streams that died unnoticed must not keep out their replacements. */
    while (b->count && b->count >= limit) {
        conn_close(b->streams[0].conn);
        memmove(b->streams, b->streams + 1, --b->count * sizeof *b->streams);
    }
    b->streams[b->count++] = (stream){.conn = c, .open = true};
    conn_hand_over(c, &stream_handler, b);
    conn_tune_for_bulk(c);
    empty_send(c, MSG_WELCOME);
}

spw_status bundle_dial(bundle *b, SSL_CTX *tls, const endpoint *to, const url *peer,
                       uint64_t client, spw_error *err) {
    conn *c;
    TRY(conn_dial(b->loop, tls, to, &peer->fingerprint, &stream_handler, b, &c, err));
    b->streams[b->count++] = (stream){.conn = c};
    conn_tune_for_bulk(c);
    hello_send(c, &(hello){.purpose = FOR_STREAM, .token = peer->token, .client = client});
    return SPW_OK;
}
