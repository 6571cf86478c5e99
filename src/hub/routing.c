/* Tells each client where to fetch from. */
#include "hub/state.h"

void routing_avoid(peer *p, uint64_t relay) {
    sources_avoid(&p->routing.assigned, relay, p->hub->loop.now);
    p->routing.told = false;
    p->hub->routes_due_at = 0;
}

static void tell(peer *p) {
    routing *r = &p->routing;
    if (r->told && r->relay == r->assigned.relay && r->streams == r->assigned.hub_streams)
        return;
    r->told = true;
    r->relay = r->assigned.relay;
    r->streams = r->assigned.hub_streams;
    msg_source source = {.hub_streams = r->streams, .relay = r->relay};
    if (r->relay)
        source.relay_url = peer_relay(p)->hello.relay;
    conn_send(p->control, &(message){MSG_SOURCE, .source = source});
}

void routing_settle(hub *h) {
    if (h->loop.now < h->routes_due_at)
        return;
    h->routes_due_at = h->loop.now + ASSIGN_EVERY_MS;
    recipient *all[MAX_PEERS];
    for (size_t i = 0; i < h->peer_count; i++)
        all[i] = &h->peers[i]->routing.assigned;
    sources_assign(all, h->peer_count, h->max_streams, h->loop.now);
    for (size_t i = 0; i < h->peer_count; i++)
        tell(h->peers[i]);
}
