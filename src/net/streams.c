#include "net/streams.h"

#include <stdlib.h>

#define PIECES_PER_TURN 32
/* Each read is of two pieces for each stream, up to this many. */
#define MOST_PIECES_PER_READ 16
#define WINDOW_PER_STREAM (4 * PIECE_BYTES)
#define LEAST_QUIET_MS 200
#define MAX_REPEAT_DOUBLINGS 4
#define AVOID_STALLED_MS 3000
/* A stream that reads more than this in a turn is receiving pieces, not just heartbeats. */
#define PROGRESS_BYTES 256

void streams_open(stream_set *set, loop *l) {
    *set = (stream_set){.loop = l};
}

static void stop_sending(stream_set *set) {
    read_ahead_clear(&set->sending.read_ahead);
    parcel_release(&set->sending.parcel);
    free(set->sending.ranges);
    set->sending.ranges = NULL;
    set->sending.range_count = set->sending.range_at = 0;
    set->sending.wanted_at = 0;
}

void streams_trim(stream_set *set, size_t count) {
    while (set->count > count)
        conn_close(set->streams[--set->count].conn);
}

void streams_reset(stream_set *set) {
    streams_trim(set, 0);
    streams_want(set, NULL);
    stop_sending(set);
    set->sending.serial = 0;
    set->last_loss.status = SPW_OK;
}

size_t streams_open_count(const stream_set *set) {
    size_t open = 0;
    for (size_t i = 0; i < set->count; i++)
        open += set->streams[i].open;
    return open;
}

static stream *stream_of(stream_set *set, const conn *c) {
    stream *s = set->streams;
    while (s->conn != c)
        s++;
    return s;
}

/* ---- Sending ---- */

static bool is_wanted(const stream_set *set, uint64_t piece) {
    for (size_t i = 0; i < set->sending.range_count; i++)
        if (piece >= set->sending.ranges[i].begin && piece < set->sending.ranges[i].end)
            return true;
    return false;
}

static spw_status take_want(stream_set *set, const msg_want *want, spw_error *err) {
    /* The same request comes on every stream, so that no one stream can hold it up. */
    if (want->serial <= set->sending.serial)
        return SPW_OK;
    set->sending.serial = want->serial;
    const bool repeated = want->parcel == set->sending.id;
    /* If the receiver heard nothing because the disk is slow, starting over would only put its
     * reads at the back of the queue. It asks again for whatever it still lacks afterwards. */
    if (repeated && want->count && read_ahead_is_loading(&set->sending.read_ahead))
        return SPW_OK;
    /* Under a window the receiver often hears nothing for a while, although nothing is lost. */
    if (repeated && want->count && set->sending.window && set->sending.parcel)
        return SPW_OK;
    stop_sending(set);
    set->sending.ranges = calloc(want->count + 1, sizeof *set->sending.ranges);
    if (!set->sending.ranges)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < want->count; i++)
        set->sending.ranges[set->sending.range_count++] = want->ranges[i];
    set->sending.id = want->parcel;
    set->sending.wanted_at = want->count ? set->loop->now : 0;
    for (stream *s = set->streams; s < set->streams + set->count; s++) {
        if (repeated && s->last_sent && is_wanted(set, s->last_sent - 1))
            s->avoid_until = set->loop->now + AVOID_STALLED_MS;
        s->last_sent = 0;
    }
    return SPW_OK;
}

static stream *next_free_stream(stream_set *set) {
    /* Spread over many streams, a small window would leave each too idle to learn the link's rate.
     */
    const size_t used = set->sending.window
                            ? min_u64(set->count, set->sending.window / WINDOW_PER_STREAM + 1)
                            : set->count;
    bool any_healthy = false;
    for (const stream *s = set->streams; s < set->streams + used; s++)
        any_healthy |= s->open && s->avoid_until <= set->loop->now;
    for (size_t tried = 0; tried < used; tried++) {
        stream *s = &set->streams[set->sending.next_stream++ % used];
        if (s->open && conn_backlog(s->conn) == 0 &&
            (s->avoid_until <= set->loop->now || !any_healthy))
            return s;
    }
    return NULL;
}

static void send_piece(stream_set *set, stream *s, const msg_piece *piece) {
    conn_send(s->conn, &(message){MSG_PIECE, .piece = *piece});
    conn_flush(s->conn);
    s->last_sent = piece->index + 1;
    set->sending.sent_at = set->loop->now;
    set->sending.bytes += piece->data.size;
}

static void send_missing(stream_set *set) {
    for (const stream *s = set->streams; s < set->streams + set->count; s++)
        conn_send(s->conn, &(message){MSG_MISSING, .missing = set->sending.id});
    stop_sending(set);
}

static parcel *parcel_to_send(stream_set *set, parcel *offered) {
    if (!set->sending.parcel && offered && offered->id == set->sending.id)
        set->sending.parcel = parcel_retain(offered);
    if (set->sending.parcel
            ? parcel_failed(set->sending.parcel)
            : set->loop->now - set->sending.wanted_at > MISSING_GRACE_MS + set->sending.lag_ms)
        send_missing(set);
    return set->sending.parcel;
}

/* Starts reading the next wanted pieces. Returns whether some have yet to be started. */
static bool read_wanted(stream_set *set, parcel *p) {
    const size_t most = min_u64(2 * max_u64(set->count, 1), MOST_PIECES_PER_READ);
    for (; set->sending.range_at < set->sending.range_count; set->sending.range_at++) {
        piece_range *range = &set->sending.ranges[set->sending.range_at];
        const uint64_t end = p->sealed ? min_u64(range->end, p->hashed) : range->end;
        while (range->begin < end) {
            const size_t room = min_u64(read_ahead_room(&set->sending.read_ahead, set->loop), most);
            if (range->begin >= p->ready || !room || parcel_failed(p))
                return true;
            const size_t count = min_u64(min_u64(end, p->ready) - range->begin, room);
            read_ahead_add(&set->sending.read_ahead, p, range->begin, count);
            range->begin += count;
        }
    }
    return false;
}

uint64_t streams_bytes_on_the_way(const stream_set *set) {
    uint64_t bytes = 0;
    for (const stream *s = set->streams; s < set->streams + set->count; s++)
        bytes += conn_bytes_on_the_way(s->conn);
    return bytes;
}

static size_t pieces_allowed(const stream_set *set) {
    const uint64_t window = set->sending.window;
    if (!window)
        return SIZE_MAX;
    return (window - min_u64(window, streams_bytes_on_the_way(set)) + PIECE_BYTES - 1) /
           PIECE_BYTES;
}

static void finish_sending(stream_set *set, const parcel *p) {
    if (p->unhashed && p->sealed && p->size % PIECE_BYTES == 0)
        for (stream *s = set->streams; s < set->streams + set->count; s++)
            send_piece(set, s, &(msg_piece){.parcel = p->id, .index = p->hashed});
    stop_sending(set);
}

void streams_send(stream_set *set, parcel *offered) {
    parcel *p = set->sending.wanted_at ? parcel_to_send(set, offered) : NULL;
    if (!p)
        return;
    read_ahead *ahead = &set->sending.read_ahead;
    for (const stream *s = set->streams; s < set->streams + set->count; s++)
        conn_flush(s->conn);
    const size_t allowed = pieces_allowed(set);
    for (size_t sent = 0; sent < PIECES_PER_TURN; sent++) {
        if (!read_wanted(set, p) && read_ahead_is_empty(ahead) && !parcel_failed(p)) {
            finish_sending(set, p);
            return;
        }
        msg_piece piece;
        stream *s = sent < allowed && read_ahead_peek(ahead, &piece) ? next_free_stream(set) : NULL;
        if (!s)
            return;
        send_piece(set, s, &piece);
        read_ahead_drop_piece(ahead);
    }
    set->loop->busy = true;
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

static void send_want(stream_set *set, const parcel *p, const piece_range *ranges, size_t count) {
    const message m = {MSG_WANT, .want = {++set->receiving.serial, p->id, ranges, count}};
    for (const stream *s = set->streams; s < set->streams + set->count; s++)
        conn_send(s->conn, &m);
}

static void ask(stream_set *set) {
    piece_range ranges[MAX_WANTED_RANGES];
    send_want(set, set->receiving.parcel, ranges, list_lacking(set->receiving.parcel, ranges));
    set->receiving.asked = true;
    set->receiving.quiet_since = set->loop->now;
}

void streams_want(stream_set *set, parcel *p) {
    if (set->receiving.asked && !parcel_complete(set->receiving.parcel))
        send_want(set, set->receiving.parcel, NULL, 0);
    parcel_release(&set->receiving.parcel);
    set->receiving.parcel = p ? parcel_retain(p) : NULL;
    set->receiving.asked = set->receiving.missing = false;
    set->receiving.repeats = 0;
    set->receiving.progress_at = set->receiving.quiet_since = clock_ms();
}

static bool pieces_are_arriving(stream_set *set) {
    bool arriving = false;
    for (stream *s = set->streams; s < set->streams + set->count; s++) {
        arriving |= conn_bytes_read(s->conn) - s->bytes_read > PROGRESS_BYTES;
        s->bytes_read = conn_bytes_read(s->conn);
    }
    return arriving;
}

void streams_tick(stream_set *set) {
    const parcel *p = set->receiving.parcel;
    if (!p || parcel_complete(p) || parcel_failed(p))
        return;
    const bool checking = !parcel_knows_what_it_lacks(p);
    if (pieces_are_arriving(set) || !parcel_expects_pieces(p) || checking ||
        parcel_waits_for_disk(p)) {
        set->receiving.progress_at = set->receiving.quiet_since = set->loop->now;
        set->receiving.repeats = 0;
    }
    if (checking || streams_open_count(set) == 0)
        return;
    if (!set->receiving.asked) {
        ask(set);
        return;
    }
    int64_t quiet = set->loop->now - set->receiving.quiet_since;
    if (quiet > LEAST_QUIET_MS &&
        quiet > (int64_t)(LEAST_QUIET_MS + 2 * conn_round_trip_us(set->streams[0].conn) / 1000)
                    << set->receiving.repeats) {
        set->receiving.repeats += set->receiving.repeats < MAX_REPEAT_DOUBLINGS;
        ask(set);
    }
}

int64_t streams_stalled_ms(const stream_set *set) {
    const parcel *p = set->receiving.parcel;
    return p && parcel_expects_pieces(p) ? set->loop->now - set->receiving.progress_at : 0;
}

/* ---- Streams ---- */

static spw_status on_message(void *owner, conn *c, const message *m, spw_error *err) {
    stream_set *set = owner;
    parcel *p = set->receiving.parcel;
    switch (m->type) {
    case MSG_WELCOME:
        stream_of(set, c)->open = true;
        return SPW_OK;
    case MSG_DENY:
        return error_copy(err, &m->deny);
    case MSG_WANT:
        return take_want(set, &m->want, err);
    case MSG_PIECE:
        set->receiving.bytes += m->piece.data.size;
        if (p && m->piece.parcel == p->id)
            parcel_take_piece(p, m->piece.index, m->piece.data);
        return SPW_OK;
    case MSG_MISSING:
        set->receiving.missing |= p && m->missing == p->id;
        return SPW_OK;
    default:
        return message_unexpected(m->type, err);
    }
}

static void on_closed(void *owner, conn *c, const spw_error *why) {
    stream_set *set = owner;
    stream *lost = stream_of(set, c);
    *lost = set->streams[--set->count];
    set->last_loss = *why;
    if (set->count == 0) {
        /* The other side may start afresh, and will then ask again. */
        stop_sending(set);
        set->sending.serial = 0;
        set->receiving.asked = false;
    }
}

static const conn_handler stream_handler = {on_message, on_closed};

void streams_admit(stream_set *set, conn *c, size_t limit) {
    /* The oldest streams may be dead without our knowing, so they make room for new ones. */
    while (set->count && set->count >= limit) {
        conn_close(set->streams[0].conn);
        memmove(set->streams, set->streams + 1, --set->count * sizeof *set->streams);
    }
    set->streams[set->count++] = (stream){.conn = c, .open = true};
    conn_tune_for_bulk(c);
    conn_welcome(c, FROM_STREAM, &stream_handler, set);
}

spw_status streams_dial(stream_set *set, SSL_CTX *tls, const endpoint *to, const url *peer,
                        uint64_t client, spw_error *err) {
    conn *c;
    TRY(conn_dial(set->loop, tls, to, &peer->fingerprint, &stream_handler, set, &c, err));
    set->streams[set->count++] = (stream){.conn = c};
    conn_tune_for_bulk(c);
    conn_greet(c, &(msg_hello){.purpose = FOR_STREAM, .token = peer->token, .client = client});
    return SPW_OK;
}
