#include "hub/access/roster.h"

#include "base/text.h"

#include <assert.h>
#include <stdlib.h>

public_id public_id_of(uint64_t client) {
    public_id id;
    const sha256 hash = sha256_of((slice){(const uint8_t *)&client, sizeof client});
    hex_encode(hash.bytes, sizeof id.text / 2, id.text);
    return id;
}

token peer_pass(const peer *follower, const peer *relay) {
    token pass = relay->hello.relay.token;
    if (!peer_has(relay, FEATURE_PASSES))
        return pass;
    const struct {
        token relay, follower;
        uint64_t client;
    } secrets = {pass, follower->hello.token, follower->hello.client};
    const sha256 hash = sha256_of((slice){(const uint8_t *)&secrets, sizeof secrets});
    memcpy(&pass, &hash, sizeof pass);
    return pass;
}

void peer_limit_streams(peer *p, size_t limit) {
    assert(limit >= 1 && limit <= MAX_STREAMS);
    p->stream_limit = limit;
}

peer *roster_add(roster *r, loop *l, conn *control, const msg_hello *hello, role given,
                 void *owner) {
    assert(loop_is_held(l) && !roster_find(r, hello->client));
    /* The last place is kept for a publisher. */
    const bool publishes = hello->purpose == FOR_PUBLISHER;
    peer *p = r->count + !publishes < MAX_PEERS ? malloc(sizeof *p) : NULL;
    if (!p)
        return NULL;
    *p = (peer){.number = ++r->connections,
                .control = control,
                .hello = *hello,
                .role = given,
                .stream_limit = 1,
                .owner = owner};
    streams_open(&p->streams, l);
    while (r->in_slot[p->slot])
        p->slot++;
    r->in_slot[p->slot] = r->peers[r->count++] = p;
    r->publisher_count += publishes;
    if (publishes && hello->part == 0 && hello->client == r->session)
        r->publisher = p;
    return p;
}

void roster_remove(roster *r, const peer *p) {
    assert(r->in_slot[p->slot] == p);
    size_t kept = 0;
    for (size_t i = 0; i < r->count; i++)
        if (r->peers[i] != p)
            r->peers[kept++] = r->peers[i];
    r->count = kept;
    r->publisher_count -= peer_publishes(p);
    r->in_slot[p->slot] = NULL;
    if (r->publisher == p)
        r->publisher = NULL;
}

void peer_free(peer *p) {
    streams_reset(&p->streams);
    free(p);
}

int roster_rank(const roster *r, uint64_t session) {
    for (size_t i = 0; i < r->sessions.count; i++)
        if (r->sessions.items[i] == session)
            return (int)i;
    return -1;
}

bool roster_is_contender(const roster *r, const peer *p) {
    return peer_publishes(p) && peer_session(p) != r->session;
}

bool roster_has_session(const roster *r, uint64_t session) {
    for (size_t i = 0; i < r->count; i++)
        if (peer_publishes(r->peers[i]) && peer_session(r->peers[i]) == session)
            return true;
    return false;
}

const peer *roster_find_trainer(const roster *r) {
    for (size_t i = r->count; !r->publisher && r->publisher_count && i-- > 0;)
        if (peer_publishes(r->peers[i]) && r->peers[i]->hello.part == 0)
            return r->peers[i];
    return r->publisher;
}

peer *roster_find(const roster *r, uint64_t client) {
    for (size_t i = 0; i < r->count; i++)
        if (r->peers[i]->hello.client == client)
            return r->peers[i];
    return NULL;
}

peer *roster_find_number(const roster *r, uint64_t number) {
    for (size_t i = 0; number && i < r->count; i++)
        if (r->peers[i]->number == number)
            return r->peers[i];
    return NULL;
}
