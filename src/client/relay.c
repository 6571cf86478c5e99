#include "client/relay.h"

#include <stdlib.h>

struct relayed {
    uint64_t client;
    stream_set streams;
};

static parcel *find_parcel(const relay *r, uint64_t id) {
    for (size_t i = 0; i < RELAY_KEPT_FILES; i++)
        if (r->recent[i] && r->recent[i]->id == id && !parcel_failed(r->recent[i]))
            return r->recent[i];
    return NULL;
}

static struct relayed *find_or_add(relay *r, uint64_t client) {
    for (size_t i = 0; i < r->peer_count; i++)
        if (r->peers[i]->client == client)
            return r->peers[i];
    struct relayed *added = r->peer_count < MAX_RELAYED ? malloc(sizeof *added) : NULL;
    if (added) {
        added->client = client;
        streams_open(&added->streams, r->listener.loop);
        r->peers[r->peer_count++] = added;
    }
    return added;
}

static bool admit(void *owner, stranger *s) {
    relay *r = owner;
    conn *c = s->conn;
    const msg_hello *h = &s->hello;
    if (h->purpose != FOR_STREAM || !token_equal(&h->token, &r->token)) {
        conn_deny(c, SPW_DENIED, "this is a relay, and the token is not its own");
        return true;
    }
    struct relayed *peer = find_or_add(r, h->client);
    if (peer)
        streams_admit(&peer->streams, c, MAX_STREAMS);
    else
        conn_deny(c, SPW_UNREACHABLE, "it serves its limit of %d followers", MAX_RELAYED);
    return true;
}

spw_status relay_open(relay *r, loop *l, const char *listen, const char *advertise, url *out,
                      spw_error *err) {
    address at;
    TRY(address_parse(listen, &at, err));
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

void relay_keep(relay *r, parcel *p) {
    if (!r->listener.loop)
        return;
    parcel_release(&r->recent[RELAY_KEPT_FILES - 1]);
    for (size_t i = RELAY_KEPT_FILES - 1; i > 0; i--)
        r->recent[i] = r->recent[i - 1];
    r->recent[0] = parcel_retain(p);
}

static void drop_peer(relay *r, size_t index) {
    streams_reset(&r->peers[index]->streams);
    free(r->peers[index]);
    r->peers[index] = r->peers[--r->peer_count];
}

void relay_tick(relay *r) {
    if (!r->listener.loop)
        return;
    listener_tick(&r->listener);
    for (size_t i = r->peer_count; i-- > 0;) {
        stream_set *streams = &r->peers[i]->streams;
        if (streams->count)
            streams_send(streams, find_parcel(r, streams->sending.id));
        else
            drop_peer(r, i);
    }
}

void relay_close(relay *r) {
    while (r->peer_count)
        drop_peer(r, 0);
    for (size_t i = 0; i < RELAY_KEPT_FILES; i++)
        parcel_release(&r->recent[i]);
    listener_close(&r->listener);
}
