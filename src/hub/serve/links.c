#include "hub/serve/links.h"

#include <stdio.h>

#define LINKS_BACKLOG (64 * KIB)

static bool can_read(const serving *s, const peer *p) {
    return s->mirror->is_open && !peer_publishes(p) && peer_has(p, FEATURE_BUCKET) &&
           s->loop->now >= serve_client(s, p)->bucket.rests_until;
}

const bucket_contents *links_bucket_for(const serving *s, const peer *p) {
    return can_read(s, p) && mirror_health(s->mirror) == BUCKET_UP ? &s->mirror->state.contents
                                                                   : NULL;
}

void links_count_fetchers(serving *s) {
    s->demand.fetchers = 0;
    s->demand.has_readers = false;
    for (size_t i = 0; s->mirror->is_open && i < s->roster->count; i++) {
        const peer *p = s->roster->peers[i];
        s->demand.fetchers += can_read(s, p) && !serve_client(s, p)->told_relay;
    }
}

static upload_name name_of(const delivery *d) {
    return (upload_name){d->kind, d->key.to.number};
}

static uint64_t find_file(serving *s, const peer *p, const delivery *d) {
    const bool can_be_there =
        d->kind == PARCEL_DELTA || d->kind == PARCEL_ANCHOR || d->kind == PARCEL_CUMULATIVE;
    if (!can_be_there || d->via != VIA_HUB || !can_read(s, p) ||
        mirror_health(s->mirror) == BUCKET_FAILING)
        return 0;
    const upload_name name = name_of(d);
    const uint64_t stored = mirror_find_stored(s->mirror, d->parcel, name);
    const catalog_entry *head = catalog_head(&s->storage->catalog);
    const yielding *y = &s->yielding;
    const offload_request request = {
        .fetchers = s->demand.fetchers,
        .is_step = d->kind == PARCEL_DELTA,
        .is_stored = stored != 0,
        .step_bytes = head && head->version.number ? head->version.delta_bytes : 0,
        .rate = s->mirror->state.health.best_rate,
        .step_ms = y->previous_began_at ? y->began_at - y->previous_began_at : 0};
    if (!offload_reads_bucket(&request))
        return 0;
    return stored || mirror_health(s->mirror) != BUCKET_UP
               ? stored
               : mirror_send(s->mirror, d->parcel, name);
}

bool links_choose(serving *s, const peer *p) {
    served_client *c = &s->clients[p->slot];
    /* It is here for more, so the bucket gave it the last file. */
    if (c->bucket.is_source) {
        c->bucket.failures = 0;
        c->bucket.failure[0] = '\0';
    }
    c->delivery.links = (link_window){.file = find_file(s, p, &c->delivery)};
    return c->bucket.is_source = c->delivery.links.file != 0;
}

static link_window *window_for(served_client *c, uint64_t id) {
    delivery *d = &c->delivery;
    return d->parcel && d->parcel->id == id && d->links.file ? &d->links : NULL;
}

void links_take_want(serving *s, const peer *p, const msg_want_links *m) {
    link_window *w = window_for(&s->clients[p->slot], m->parcel);
    if (!w)
        return;
    w->next = m->again ? m->first : max_u64(w->next, m->first);
    w->end = m->first + LINK_WINDOW;
}

void links_take_failure(serving *s, const peer *p, const msg_bucket_failed *m) {
    served_client *c = &s->clients[p->slot];
    link_window *w = window_for(c, m->parcel);
    if (!w)
        return;
    mirror_doubt(s->mirror, c->delivery.parcel, name_of(&c->delivery), w->file, m->part, m->fault);
    w->file = 0;
    c->bucket.is_source = false;
    c->bucket.rests_until = s->loop->now + offload_rest_ms(++c->bucket.failures);
    memcpy(c->bucket.failure, m->why, sizeof m->why);
    log_line(s->log, "%s fetches from the hub for now, and not from the bucket: %s", p->hello.name,
             m->why);
}

size_t links_pieces_at_relay(const serving *s, const peer *p) {
    const served_client *c = serve_client(s, p);
    const peer *relay = s->mirror->is_open && c->delivery.via != VIA_HUB
                            ? roster_find_number(s->roster, c->told_relay)
                            : NULL;
    const delivery *d = relay ? &serve_client(s, relay)->delivery : NULL;
    return d && d->parcel == c->delivery.parcel && d->links.file ? d->links.stored * PART_PIECES
                                                                 : MAX_PIECES;
}

/* A link follows its part's hashes, so that each piece can be checked as it arrives. */
static uint64_t announced_parts(const delivery *d) {
    return d->announcer.finished ? parts_in(d->parcel->size) : d->announcer.told / PART_PIECES;
}

uint64_t links_send(serving *s, const peer *p) {
    served_client *c = &s->clients[p->slot];
    const delivery *d = &c->delivery;
    link_window *w = &c->delivery.links;
    if (!d->parcel || !w->file)
        return 0;
    if (w->stored < MAX_FILE_PARTS && !mirror_progress(s->mirror, w->file, &w->stored)) {
        peer_send(p, &(message){MSG_LINK, .link.parcel = d->parcel->id});
        w->file = 0;
        c->bucket.is_source = false;
        return 0;
    }
    s->demand.has_readers |= w->stored < MAX_FILE_PARTS;
    uint64_t bytes = 0;
    buffer link = {0};
    while (w->next < min_u64(min_u64(w->end, w->stored), announced_parts(d)) &&
           conn_backlog(p->control) < LINKS_BACKLOG) {
        mirror_write_link(s->mirror, w->file, w->next, &link);
        if (link.failed)
            break;
        peer_send(p, &(message){MSG_LINK,
                                .link = {d->parcel->id, w->next++, {link.data, link.size - 1}}});
        bytes += link.size;
    }
    buffer_free(&link);
    return bytes;
}
