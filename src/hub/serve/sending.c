#include "hub/serve/sending.h"

#include "hub/serve/links.h"

/* No more than this waits for an acknowledgement on streams that carry only heartbeats. */
#define HEARTBEAT_BYTES KIB

static void announce(serving *s, const peer *p, delivery *d) {
    const catalog_entry *entry = catalog_find_stored(&s->storage->catalog, d->key.to.number);
    const bool under_way = d->parcel == upload_under_way(s->upload),
               is_stored = d->kind <= PARCEL_LAYOUT;
    if (entry && d->is_upload)
        d->key = key_of_step(&entry->version);
    if (parcel_failed(d->parcel) || (is_stored && !entry && !under_way)) {
        if (d->parcel->failure.status == SPW_IO && entry && is_stored)
            storage_suspect(s->storage, d->key);
        upload_answer(p, d->parcel->id, NULL, &d->parcel->failure);
        parcel_release(&d->parcel);
        return;
    }
    parcel_announce_first(d->parcel, links_pieces_at_relay(s, p), &d->announcer, p->control);
    if (!d->ended && d->announcer.finished && !under_way) {
        upload_answer(p, d->parcel->id, is_stored ? &entry->version : &d->version, NULL);
        d->ended = true;
    }
}

static void note_upload(serving *s) {
    const incoming_upload *u = s->upload;
    const size_t at = (size_t)u->number % TIMED_UPLOADS;
    if (!u->parcel || s->uploads[at].began_at == u->began_at)
        return;
    s->uploads[at].number = u->number;
    s->uploads[at].began_at = u->began_at;
    yielding_on_upload(&s->yielding, u->number, u->began_at);
}

static bool follows_live(const served_client *c) {
    return c->joined_at && c->source.is_ready && !c->told_relay;
}

static uint64_t measure_window(const serving *s, const peer *p, served_client *c) {
    const stream_set *set = &p->streams;
    if (!set->count)
        return 0;
    const uint64_t sent = set->sending.bytes;
    return cold_window_update(&c->window, sent - min_u64(sent, streams_bytes_on_the_way(set)),
                              conn_least_round_trip_us(set->streams[0].conn) / 1000, s->loop->now);
}

/* A full queue may drop any of its messages, so it counts from the offer to the last
 * acknowledgement. */
static bool is_on_its_way(const peer *p, const served_client *c) {
    const uint64_t sent = p->streams.sending.bytes - c->sent_before;
    const parcel *offered = c->delivery.parcel;
    if (c->delivery.links.file || (c->told_relay && c->delivery.via != VIA_HUB && !sent))
        return false;
    return !offered->sealed || sent < offered->size ||
           streams_bytes_on_the_way(&p->streams) > HEARTBEAT_BYTES;
}

/* `is_shared` says that some follower takes its steps from the hub. */
static void send_pieces(serving *s, peer *p, bool cold_waits, bool is_shared) {
    served_client *c = &s->clients[p->slot];
    const delivery *d = &c->delivery;
    const int64_t now = s->loop->now;
    const bool is_live =
        d->parcel && transfer_is_live(&d->key, storage_newest(s->storage), c->joined_at != 0);
    const bool has_window = d->parcel && !is_live && is_shared && !peer_publishes(p);
    if (cold_waits || !has_window)
        c->window.since = 0;
    p->streams.sending.window = has_window ? measure_window(s, p, c) : 0;
    if (is_live || !cold_waits ||
        (p->hello.offers_relay && yielding_spares_relay(p->streams.sending.sent_at, now)))
        streams_send(&p->streams, d->parcel);
    if (is_live && is_on_its_way(p, c))
        yielding_on_live_sent(&s->yielding, now);
}

static uint64_t bytes_so_far(const peer *p, const delivery *d) {
    return p->streams.sending.bytes + d->announcer.told * sizeof(sha256);
}

void sending_tick(serving *s) {
    const roster *r = s->roster;
    note_upload(s);
    const bool cold_waits = s->loop->now < yielding_ends_at(&s->yielding);
    bool is_shared = false;
    for (size_t i = 0; i < r->count && !is_shared; i++)
        is_shared = follows_live(serve_client(s, r->peers[i]));
    for (size_t i = 0; i < r->count; i++) {
        peer *p = r->peers[i];
        served_client *c = &s->clients[p->slot];
        delivery *d = &c->delivery;
        const uint64_t before = bytes_so_far(p, d);
        if (d->parcel)
            announce(s, p, d);
        const uint64_t link_bytes = links_send(s, p);
        send_pieces(s, p, cold_waits, is_shared);
        if (!peer_publishes(p))
            *(c->joined_at && d->kind == PARCEL_DELTA ? &s->step_bytes : &s->join_bytes) +=
                bytes_so_far(p, d) - before + link_bytes;
    }
    s->demand.sends_live = s->yielding.live_sent_at == s->loop->now;
    s->demand.yields_until = s->demand.sends_live ? yielding_ends_at(&s->yielding) : 0;
    s->demand.step_bytes = s->step_bytes;
}
