/* How the run is going, as JSON. */
#include "checkpoint/json.h"
#include "hub/state.h"
#include "store/retention.h"

static json_t *version_or_null(int64_t number) {
    return number == SPW_NO_VERSION ? json_null() : json_integer(number);
}

static json_t *measured(double value) {
    return value > 0 ? json_real(value) : json_null();
}

static json_t *describe_version(const store_entry *entry) {
    if (!entry)
        return json_null();
    const spw_version *v = &entry->version;
    return json_pack("{s:I,s:I,s:s,s:f,s:I,s:I}", "number", (json_int_t)v->number, "step",
                     (json_int_t)v->step, "digest", digest_hex(&v->digest).text, "share_changed",
                     v->elements ? (double)v->changed / (double)v->elements : 0, "bytes",
                     (json_int_t)v->delta_bytes, "dense_bytes", (json_int_t)v->dense_bytes);
}

static json_t *describe_refusals(const uint64_t verdicts[LEDGER_VERDICT_COUNT]) {
    json_t *counts = json_object();
    for (ledger_verdict v = LEDGER_NO_LEASE; v < LEDGER_VERDICT_COUNT; v++)
        if (verdicts[v])
            json_object_set_new(counts, ledger_verdict_name(v),
                                json_integer((json_int_t)verdicts[v]));
    return counts;
}

static const char *source_name(const peer *p) {
    const hub *h = p->hub;
    for (size_t i = 0; p->routing.relay && i < h->peer_count; i++)
        if (h->peers[i]->number == p->routing.relay)
            return h->peers[i]->hello.name;
    return NULL;
}

static json_t *describe_follower(const peer *p) {
    ledger_actor_view actor;
    if (!ledger_find_actor(p->hub->jobs.ledger, p->hello.client, &actor))
        actor = (ledger_actor_view){0};
    const bundle *streams = &p->streams;
    return json_pack(
        "{s:s,s:s,s:s?,s:o,s:o,s:o,s:o,s:f,s:I,s:s?,s:I,s:I,s:o,s:o}", "name", p->hello.name,
        "region", p->hello.region, "relay", source_name(p), "active",
        version_or_null(p->active.version), "staged", version_or_null(p->staged), "sync_seconds",
        p->sync_ms < 0 ? json_null() : json_real((double)p->sync_ms / 1e3), "bytes_per_second",
        measured((double)p->delivery.need.bandwidth), "round_trip_seconds",
        conn_round_trip_us(p->control) / 1e6, "streams", (json_int_t)streams->count, "congestion",
        streams->count ? conn_congestion(streams->streams[0].conn).name : NULL, "sent_bytes",
        (json_int_t)streams->sending.bytes, "leases", (json_int_t)actor.leases, "tokens_per_second",
        measured(actor.tokens_per_second), "refused", describe_refusals(actor.verdicts));
}

static json_t *describe_batch(const ledger_batch_view *b) {
    return json_pack("{s:I,s:I,s:I,s:I,s:I,s:I}", "number", (json_int_t)b->row.number,
                     "min_version", (json_int_t)b->row.min_version, "waiting",
                     (json_int_t)b->in_state[LEDGER_JOB_WAITING], "leased",
                     (json_int_t)b->in_state[LEDGER_JOB_LEASED], "done",
                     (json_int_t)b->in_state[LEDGER_JOB_DONE], "dropped",
                     (json_int_t)b->in_state[LEDGER_JOB_DROPPED]);
}

void status_send(const hub *h, conn *to) {
    json_t *followers = json_array(), *batches = json_array();
    for (size_t i = 0; i < h->peer_count; i++)
        if (!peer_publishes(h->peers[i]))
            json_array_append_new(followers, describe_follower(h->peers[i]));
    ledger_batch_view batch;
    for (size_t i = 0; ledger_batch_at(h->jobs.ledger, i, &batch); i++)
        json_array_append_new(batches, describe_batch(&batch));
    const store *s = &h->store;
    const ledger_view jobs = ledger_describe(h->jobs.ledger);
    json_t *status = json_pack(
        "{s:o,s:o,s:I,s:I,s:s?,s:o,s:o,s:o,s:I,s:I}", "version", describe_version(store_head(s)),
        "oldest_version", version_or_null(store_oldest_whole(s)), "disk_bytes",
        (json_int_t)store_used_bytes(s), "disk_limit", (json_int_t)store_limit_bytes(s, 0),
        "publisher", h->publisher ? h->publisher->hello.name : NULL, "followers", followers,
        "batches", batches, "refused", describe_refusals(jobs.verdicts), "accepted_tokens",
        (json_int_t)jobs.accepted_tokens, "wasted_tokens", (json_int_t)jobs.wasted_tokens);
    json_append(conn_begin(to, MSG_STATUS), status, JSON_COMPACT);
    conn_end(to);
    json_decref(status);
}
