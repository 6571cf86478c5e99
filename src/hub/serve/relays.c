#include "hub/serve/relays.h"

const peer *relays_find(const serving *s, const peer *follower) {
    const peer *relay = roster_find_number(s->roster, serve_client(s, follower)->told_relay);
    return relay && peer_has(relay, FEATURE_JOINS) && peer_has(follower, FEATURE_JOINS) ? relay
                                                                                        : NULL;
}

relay_view relays_view(const serving *s, const peer *relay) {
    const served_client *c = serve_client(s, relay);
    const delivery *d = &c->delivery;
    const bool is_fetching = delivery_is_offered(d);
    const int64_t reached = is_fetching ? d->key.to.number : d->need.held.version;
    /* A report can be a few seconds old, and so of the time before the relay's present start. */
    const bool is_starting = is_fetching ? d->kind != PARCEL_DELTA : reached == SPW_NO_VERSION;
    return (relay_view){.is_ready = c->source.is_ready,
                        .is_stuck = s->loop->now - c->progress_at > RELAY_PATIENCE_MS,
                        .reached = reached,
                        .kept_from = is_starting ? reached : c->report.fetches.kept_from,
                        .anchor = c->anchor_kept_for ? c->anchor : SPW_NO_VERSION};
}

static bool is_in_use(const serving *s, const relay_snapshot *snap) {
    for (size_t i = 0; i < s->roster->count; i++)
        if (serve_client(s, s->roster->peers[i])->delivery.snapshot == snap->id)
            return true;
    return false;
}

static bool is_fresh(const serving *s, const peer *relay) {
    const relay_snapshot *snap = &serve_client(s, relay)->snapshot;
    const relay_view view = relays_view(s, relay);
    return snap->hash.serial &&
           joining_snapshot_is_fresh(&s->storage->catalog, &view, snap->version.number);
}

void relays_tend_relay(serving *s, const peer *relay, bool has_failed) {
    relay_snapshot *snap = &s->clients[relay->slot].snapshot;
    if (!snap->id)
        return;
    if (snap->hash.serial && !snap->hash.is_known) {
        const version_hash *found = deriver_find_hash(s->deriver, snap->hash.serial);
        snap->hash = found ? *found : (version_hash){0};
    }
    if ((!has_failed && is_fresh(s, relay)) || is_in_use(s, snap))
        return;
    *snap = (relay_snapshot){0};
    peer_send(relay, &(message){MSG_SNAPSHOT, .snapshot.weights = HOLDING_NOTHING});
}

const relay_snapshot *relays_get_snapshot(serving *s, const peer *relay) {
    relay_snapshot *snap = &s->clients[relay->slot].snapshot;
    relays_tend_relay(s, relay, false);
    /* A relay has one at a time, which bounds its disk. */
    if (snap->id)
        return is_fresh(s, relay) ? snap : NULL;
    const version_hash *hash = deriver_get_hash(s->deriver);
    if (!hash)
        return NULL;
    const catalog_entry *head = catalog_head(&s->storage->catalog);
    s->snapshot_count++;
    const uint64_t id =
        (uint64_t)hash_bytes(&s->snapshot_count, sizeof s->snapshot_count, ~head->upload) | 1;
    *snap = (relay_snapshot){id, head->version, *hash};
    const holding weights = {true, head->version.number, head->version.digest};
    peer_send(relay, &(message){MSG_SNAPSHOT, .snapshot = {id, weights}});
    return snap;
}

void relays_withdraw_snapshot(serving *s, const peer *follower, const char *why) {
    delivery *d = &s->clients[follower->slot].delivery;
    if (!d->snapshot)
        return;
    spw_error reason;
    error_set(&reason, SPW_CANCELLED, "%s", why);
    upload_answer(follower, d->snapshot, NULL, &reason);
    d->snapshot = 0;
}

void relays_tend_follower(serving *s, const peer *follower) {
    delivery *d = &s->clients[follower->slot].delivery;
    if (!d->snapshot)
        return;
    const peer *relay = relays_find(s, follower);
    const relay_snapshot *snap = relay ? &serve_client(s, relay)->snapshot : NULL;
    if (!snap || snap->id != d->snapshot || !snap->hash.serial) {
        relays_withdraw_snapshot(s, follower, "the hub can no longer vouch for that snapshot");
    } else if (s->loop->now - serve_client(s, follower)->progress_at > RELAY_PATIENCE_MS &&
               !is_fresh(s, relay)) {
        relays_withdraw_snapshot(s, follower, "other joiners need a newer snapshot");
    } else if (snap->hash.is_known && !d->ended) {
        const msg_committed vouched = {snap->id, snap->version, true, snap->hash.hash};
        peer_send(follower, &(message){MSG_COMMITTED, .committed = vouched});
        d->ended = true;
    }
}
