/* A follower fetches from the oldest relay of its region that has not failed it. A relay looks only
 * to older ones, so routes have no cycles and one relay a region crosses the WAN. */
#include "hub/state.h"

#define AVOID_MS 300000
/* So that routes are looked at again when a relay's time of being avoided is over. */
#define ROUTE_EVERY_MS 10000

void routing_avoid(peer *p, uint64_t relay) {
    routing *r = &p->routing;
    memmove(r->avoided + 1, r->avoided, (AVOIDED_RELAYS - 1) * sizeof *r->avoided);
    r->avoided[0].relay = relay;
    r->avoided[0].until = p->hub->loop.now + AVOID_MS;
    r->told = false;
    p->hub->routes_due_at = 0;
}

static bool avoids(const peer *p, const peer *relay) {
    for (size_t i = 0; i < AVOIDED_RELAYS; i++)
        if (p->routing.avoided[i].relay == relay->number &&
            p->routing.avoided[i].until > p->hub->loop.now)
            return true;
    return false;
}

typedef struct {
    const peer *items[MAX_PEERS];
    size_t count;
} relay_list;

static const peer *choose_relay(const peer *p, const relay_list *relays) {
    /* It tries no more relays than it can remember, or it would go round them for ever. */
    size_t tried = 0;
    for (size_t i = 0; i < relays->count && relays->items[i] != p && tried < AVOIDED_RELAYS; i++) {
        if (peer_publishes(p) || strcmp(relays->items[i]->hello.region, p->hello.region) != 0)
            continue;
        if (!avoids(p, relays->items[i]))
            return relays->items[i];
        tried++;
    }
    return NULL;
}

static void tell(peer *p, const peer *relay, uint32_t streams) {
    routing *r = &p->routing;
    uint64_t number = relay ? relay->number : 0;
    if (r->told && r->relay == number && r->streams == streams)
        return;
    r->told = true;
    r->relay = number;
    r->streams = streams;
    msg_source source = {.hub_streams = streams, .relay = number};
    if (relay)
        source.relay_url = relay->hello.relay;
    conn_send(p->control, &(message){MSG_SOURCE, .source = source});
}

void routing_settle(hub *h) {
    if (h->loop.now < h->routes_due_at)
        return;
    h->routes_due_at = h->loop.now + ROUTE_EVERY_MS;
    relay_list relays;
    relays.count = 0;
    for (size_t i = 0; i < h->peer_count; i++)
        if (h->peers[i]->hello.offers_relay && h->peers[i]->hello.region[0])
            relays.items[relays.count++] = h->peers[i];
    size_t direct = 0;
    for (size_t i = 0; i < h->peer_count; i++)
        direct += !peer_publishes(h->peers[i]) && !choose_relay(h->peers[i], &relays);
    uint64_t share = h->max_streams / max_u64(direct, 1);
    for (size_t i = 0; i < h->peer_count; i++) {
        peer *p = h->peers[i];
        uint64_t most = peer_publishes(p) ? MAX_STREAMS / max_u64(p->hello.parts, 1) : share;
        uint64_t streams = min_u64(p->hello.streams, most);
        tell(p, choose_relay(p, &relays), (uint32_t)max_u64(streams, 1));
    }
}
