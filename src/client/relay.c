#include "client/relay.h"

#include <inttypes.h>
#include <stdlib.h>

/* A follower may hear of its relay before the relay hears of it. */
#define PASS_PATIENCE_MS 5000
/* Its followers' streams get half of the process's descriptors. These shares of that half come on
 * top, and the rest is for its own streams and files, and for its engine. */
#define STRANGERS_SHARE 8
#define SURPLUS_SHARE 4
#define OWN_DESCRIPTORS 32
#define DELTAS_SHARE 8

struct relayed {
    token token;
    uint64_t client;
    stream_set streams;
};

static bool is_parcel(const parcel *p, uint64_t id) {
    return p && p->id == id && !parcel_failed(p);
}

static parcel *find_parcel(const relay *r, uint64_t id) {
    for (size_t i = 0; i < r->delta_count; i++)
        if (is_parcel(r->deltas[i].parcel, id))
            return r->deltas[i].parcel;
    return is_parcel(r->anchor, id) ? r->anchor : is_parcel(r->snapshot, id) ? r->snapshot : NULL;
}

static bool is_admitted(const relay *r, const token *shown) {
    if (!r->checks_passes)
        return token_equal(shown, &r->token);
    for (size_t at = 0; at < r->passes.size; at += sizeof(token))
        if (token_equal(shown, (const token *)(r->passes.data + at)))
            return true;
    return false;
}

/* A pass is one follower, whatever ids it gives. */
static struct relayed *find_or_add(relay *r, const msg_hello *hello) {
    const uint64_t client = r->checks_passes ? 0 : hello->client;
    for (size_t i = 0; i < r->peer_count; i++)
        if (r->peers[i]->client == client && token_equal(&r->peers[i]->token, &hello->token))
            return r->peers[i];
    struct relayed *added =
        r->peer_count < min_u64(MAX_RELAYED, r->room) ? malloc(sizeof *added) : NULL;
    if (added) {
        added->token = hello->token;
        added->client = client;
        streams_open(&added->streams, r->listener.loop);
        r->peers[r->peer_count++] = added;
    }
    return added;
}

static size_t count_streams(const relay *r) {
    size_t count = 0;
    for (size_t i = 0; i < r->peer_count; i++)
        count += r->peers[i]->streams.count;
    return count;
}

static void tell_of_shortage(relay *r) {
    if (!r->told_of_shortage)
        log_line(r->log,
                 "this relay's limit of open files leaves room for %" PRIu32
                 " streams, so it serves fewer than its region could use: raise its `ulimit -n`",
                 r->room);
    r->told_of_shortage = true;
}

static void close_surplus(relay *r) {
    for (size_t i = 0; i < r->peer_count; i++)
        streams_trim(&r->peers[i]->streams, r->room / r->peer_count);
}

/* Streams may pass the room for a while, but not into what the relay needs for its own files. */
static size_t allowed_surplus(const relay *r) {
    const size_t kept = OWN_DESCRIPTORS + r->room / STRANGERS_SHARE;
    return min_u64(r->room / SURPLUS_SHARE, r->room - min_u64(kept, r->room));
}

/* The hub tells followers their share, but those of the first release ask for more regardless. */
static void admit_stream(relay *r, struct relayed *peer, conn *c) {
    const size_t open = count_streams(r);
    if (open >= r->room)
        tell_of_shortage(r);
    if (open >= r->room && peer->streams.count >= r->room / r->peer_count) {
        conn_deny(c, SPW_UNREACHABLE, "its limit of open files allows no more streams");
        return;
    }
    if (open >= r->room + allowed_surplus(r))
        close_surplus(r);
    streams_admit(&peer->streams, c, MAX_STREAMS);
}

static bool admit(void *owner, stranger *s) {
    relay *r = owner;
    conn *c = s->conn;
    const msg_hello *h = &s->hello;
    if (h->purpose != FOR_STREAM || !is_admitted(r, &h->token)) {
        if (h->purpose == FOR_STREAM && r->checks_passes &&
            r->listener.loop->now - s->since < PASS_PATIENCE_MS)
            return false;
        conn_deny(c, SPW_DENIED, "this is a relay, and the hub has not sent that token to it");
        return true;
    }
    struct relayed *peer = find_or_add(r, h);
    if (peer) {
        admit_stream(r, peer, c);
    } else if (r->peer_count == r->room) {
        tell_of_shortage(r);
        conn_deny(c, SPW_UNREACHABLE, "its limit of open files leaves room for only %zu followers",
                  r->peer_count);
    } else {
        conn_deny(c, SPW_UNREACHABLE, "it serves its limit of %d followers", MAX_RELAYED);
    }
    return true;
}

spw_status relay_open(relay *r, loop *l, const logger *log, const char *listen,
                      const char *advertise, url *out, spw_error *err) {
    address at;
    r->log = log;
    r->room = (uint32_t)min_u64(open_file_limit() / 2, (uint64_t)MAX_RELAYED * MAX_STREAMS);
    TRY(address_parse(listen ? listen : address_of_everything(), &at, err));
    if (advertise)
        TRY(address_parse(advertise, &out->address, err));
    TRY(random_fill(&r->token, sizeof r->token, err));
    buffer identity = {0};
    spw_status status = tls_make_identity(&identity, err);
    if (status == SPW_OK)
        status = listener_open(&r->listener, l, &at, buffer_slice(&identity), admit, r, err);
    buffer_free(&identity);
    *out = (url){advertise ? out->address : r->listener.bound, r->token, r->listener.fingerprint};
    return status;
}

static void keep_delta(relay *r, parcel *p, const spw_version *held) {
    memmove(r->deltas + 1, r->deltas, r->delta_count++ * sizeof *r->deltas);
    r->deltas[0] = (struct kept_delta){parcel_retain(p), held->number};
    const size_t most = max_u64(r->room / DELTAS_SHARE, RELAY_KEPT_FILES);
    size_t kept = 0;
    uint64_t bytes = 0;
    for (size_t i = 0; i < r->delta_count; i++) {
        parcel **each = &r->deltas[i].parcel;
        bytes += parcel_failed(*each) ? 0 : parcel_known_bytes(*each);
        if (!parcel_failed(*each) && kept < most && relay_keeps(kept + 1, bytes, held->dense_bytes))
            r->deltas[kept++] = r->deltas[i];
        else
            parcel_release(each);
    }
    r->delta_count = kept;
}

static bool is_being_fetched(const relay *r, const parcel *p) {
    for (size_t i = 0; p && i < r->peer_count; i++)
        if (r->peers[i]->streams.sending.id == p->id)
            return true;
    return false;
}

void relay_keep(relay *r, parcel *p, parcel_kind kind, const spw_version *held) {
    if (!r->listener.loop)
        return;
    if (kind == PARCEL_DELTA)
        keep_delta(r, p, held);
    if (kind == PARCEL_ANCHOR ||
        (++r->files_since_anchor >= RELAY_KEPT_FILES && !is_being_fetched(r, r->anchor)))
        parcel_release(&r->anchor);
    if (kind == PARCEL_ANCHOR) {
        r->anchor = parcel_retain(p);
        r->files_since_anchor = 0;
    }
}

int64_t relay_kept_from(const relay *r, int64_t held) {
    for (size_t i = 0; i < r->delta_count; i++)
        held -= r->deltas[i].from == held - 1 && !parcel_failed(r->deltas[i].parcel);
    return held;
}

/* Failing it frees its disk at once, whoever is still writing or sending it. */
static void drop_snapshot(relay *r) {
    if (r->snapshot)
        parcel_fail(r->snapshot, &(spw_error){SPW_CANCELLED, "nobody needs it any more"});
    parcel_release(&r->snapshot);
}

spw_status relay_take_snapshot(relay *r, const msg_snapshot *m, const char *scratch,
                               spw_error *err) {
    drop_snapshot(r);
    if (!m->parcel || !r->listener.loop)
        return SPW_OK;
    TRY(parcel_open(r->listener.loop, m->parcel, open_scratch_file, scratch, &r->snapshot, err));
    r->snapshot->unhashed = true;
    r->snapshot_of = m->weights;
    return SPW_OK;
}

static void drop_peer(relay *r, size_t index) {
    streams_reset(&r->peers[index]->streams);
    free(r->peers[index]);
    r->peers[index] = r->peers[--r->peer_count];
}

static void drop_unadmitted(relay *r) {
    for (size_t i = r->peer_count; i-- > 0;)
        if (!is_admitted(r, &r->peers[i]->token))
            drop_peer(r, i);
}

void relay_on_up(relay *r, feature_set features) {
    r->checks_passes = features & FEATURE_PASSES;
    drop_unadmitted(r);
}

void relay_on_down(relay *r) {
    buffer_clear(&r->passes);
    drop_snapshot(r);
    drop_unadmitted(r);
}

spw_status relay_take_passes(relay *r, const msg_passes *passes, spw_error *err) {
    buffer_clear(&r->passes);
    buffer_put(&r->passes, passes->items, passes->count * sizeof(token));
    drop_unadmitted(r);
    if (min_u64(passes->count, MAX_RELAYED) * DEFAULT_STREAMS > r->room)
        tell_of_shortage(r);
    return buffer_status(&r->passes, err);
}

void relay_tick(relay *r, int64_t lag_ms) {
    if (!r->listener.loop)
        return;
    const size_t open = count_streams(r);
    if (open <= r->room)
        r->fitted_at = r->listener.loop->now;
    else if (r->listener.loop->now - r->fitted_at > SURPLUS_STREAMS_MS)
        close_surplus(r);
    listener_limit_strangers(&r->listener,
                             r->room / STRANGERS_SHARE + r->room - min_u64(open, r->room));
    listener_tick(&r->listener);
    for (size_t i = r->peer_count; i-- > 0;) {
        stream_set *streams = &r->peers[i]->streams;
        streams->sending.lag_ms = lag_ms;
        if (streams->count)
            streams_send(streams, find_parcel(r, streams->sending.id));
        else
            drop_peer(r, i);
    }
}

void relay_close(relay *r) {
    while (r->peer_count)
        drop_peer(r, 0);
    while (r->delta_count)
        parcel_release(&r->deltas[--r->delta_count].parcel);
    parcel_release(&r->anchor);
    drop_snapshot(r);
    buffer_free(&r->passes);
    listener_close(&r->listener);
}
