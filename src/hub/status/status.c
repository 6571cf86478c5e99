#include "hub/status/status.h"

#include "checkpoint/json.h"
#include "hub/status/bucket.h"
#include "hub/status/diagnosis.h"
#include "hub/status/disk.h"
#include "hub/status/usage.h"

static json_t *version_or_null(int64_t number) {
    return number == SPW_NO_VERSION ? json_null() : json_integer(number);
}

static json_t *seconds_or_null(int64_t ms) {
    return ms < 0 ? json_null() : json_real((double)ms / 1e3);
}

static json_t *measured(double value) {
    return value > 0 ? json_real(value) : json_null();
}

static json_t *text_or_null(const char *text) {
    return text && *text ? json_string(text) : json_null();
}

static json_t *release_of(const peer *p) {
    return p && p->hello.capabilities.release[0] ? json_string(p->hello.capabilities.release)
                                                 : json_null();
}

static json_t *describe_version(const activity *a) {
    const catalog_entry *entry = catalog_head(a->hub.catalog);
    if (!entry)
        return json_null();
    const spw_version *v = &entry->version;
    int64_t age_ms = activity_version_age_ms(a);
    return json_pack("{s:I,s:I,s:s,s:f,s:I,s:I,s:o}", "number", (json_int_t)v->number, "step",
                     (json_int_t)v->step, "digest", digest_hex(&v->digest).text, "share_changed",
                     v->elements ? (double)v->changed / (double)v->elements : 0, "delta_bytes",
                     (json_int_t)v->delta_bytes, "dense_bytes", (json_int_t)v->dense_bytes,
                     "age_seconds", seconds_or_null(age_ms));
}

static json_t *describe_refusals(const uint64_t verdicts[LEDGER_VERDICT_COUNT]) {
    json_t *counts = json_object();
    for (ledger_verdict v = LEDGER_NO_LEASE; v < LEDGER_VERDICT_COUNT; v++)
        if (verdicts[v])
            json_object_set_new(counts, ledger_verdict_name(v),
                                json_integer((json_int_t)verdicts[v]));
    return counts;
}

static json_t *describe_lost_leases(const uint64_t causes[LEDGER_CAUSE_COUNT]) {
    json_t *counts = json_object();
    for (ledger_cause c = LEDGER_CAUSE_FAILED; c < LEDGER_CAUSE_COUNT; c++)
        if (causes[c])
            json_object_set_new(counts, ledger_cause_name(c), json_integer((json_int_t)causes[c]));
    return counts;
}

static const char *state_of(const ledger_actor_view *actor) {
    return !actor->connected ? "following"
           : actor->draining ? "leaving"
           : actor->started  ? "generating"
           : actor->resting  ? "resting"
                             : "idle";
}

static json_t *describe_join(const fetch_report *f) {
    if (!f->join_total)
        return json_null();
    const uint64_t left = f->join_total - min_u64(f->join_total, f->join_bytes);
    return json_pack("{s:I,s:I,s:o}", "bytes", (json_int_t)f->join_bytes, "total_bytes",
                     (json_int_t)f->join_total, "seconds_left",
                     f->join_rate ? json_real((double)left / (double)f->join_rate) : json_null());
}

/* A follower of the first release does not say what it has from others. */
static json_t *describe_received(const peer *p, const msg_report *report, bool has_bucket) {
    json_t *bytes = json_pack("{s:I}", "hub", (json_int_t)p->streams.sending.bytes);
    if (report->has_fetches)
        json_object_update_new(bytes, json_pack("{s:I,s:I}", "relay",
                                                (json_int_t)report->fetches.relay_bytes, "base",
                                                (json_int_t)report->fetches.base_bytes));
    if (report->has_fetches && has_bucket)
        json_object_set_new(bytes, "bucket",
                            json_integer((json_int_t)report->fetches.bucket_bytes));
    return bytes;
}

static json_t *describe_base(const catalog *c) {
    const catalog_entry *base = catalog_base(c);
    return base ? json_pack("{s:o,s:o}", "repository", text_or_null(base->origin.repository),
                            "revision", text_or_null(base->origin.revision))
                : json_null();
}

static json_t *describe_follower(const activity *a, const peer *p) {
    const served_client *served = serve_client(a->hub.serving, p);
    const ledger_actor_view actor = jobs_actor(a->hub.jobs, p);
    const peer *relay = view_relay(&a->hub, p);
    const stream_set *streams = &p->streams;
    json_t *out = json_pack(
        "{s:s,s:s,s:s,s:s,s:s?,s:s,s:o,s:o,s:o}", "name", p->hello.name, "id",
        public_id_of(p->hello.client).text, "region", p->hello.region, "source",
        view_source(&a->hub, p), "relay", relay ? relay->hello.name : NULL, "state",
        state_of(&actor), "active", version_or_null(served->report.active.version), "staged",
        version_or_null(served->report.staged), "behind", diagnose_follower(a, p));
    json_t *link = json_pack(
        "{s:o,s:o,s:f,s:I,s:s?,s:I}", "sync_seconds", seconds_or_null(served->sync_ms),
        "bytes_per_second", measured((double)served->delivery.need.bandwidth), "round_trip_seconds",
        conn_round_trip_us(p->control) / 1e6, "streams", (json_int_t)streams->count, "congestion",
        streams->count ? conn_congestion(streams->streams[0].conn).name : NULL, "sent_bytes",
        (json_int_t)streams->sending.bytes);
    json_t *jobs = json_pack(
        "{s:I,s:I,s:o,s:I,s:o}", "capacity", (json_int_t)served->report.capacity, "leases",
        (json_int_t)actor.leases, "tokens_per_second", measured(actor.tokens_per_second),
        "accepted", (json_int_t)actor.verdicts[LEDGER_ACCEPTED], "refused",
        describe_refusals(actor.verdicts));
    json_object_set_new(out, "invitation",
                        p->invitation[0] ? json_string(p->invitation) : json_null());
    json_object_set_new(out, "received_bytes",
                        describe_received(p, &served->report, a->hub.serving->mirror->is_open));
    json_object_set_new(out, "bucket_failure", text_or_null(served->bucket.failure));
    json_object_set_new(out, "join", describe_join(&served->report.fetches));
    json_object_set_new(out, "release", release_of(p));
    json_object_set_new(out, "task", text_or_null(actor.task));
    json_object_set_new(out, "fault",
                        faults_describe(jobs_faults(a->hub.jobs), p, jobs_ledger(a->hub.jobs)));
    json_object_update_new(out, link);
    json_object_update_new(out, jobs);
    return out;
}

static json_t *describe_latest(const activity *a, spw_curve kind) {
    const reported_curve *c = jobs_curve(a->hub.jobs, kind);
    return c->count ? json_pack("{s:I,s:f}", "step", (json_int_t)c->latest.step, "value",
                                c->latest.value)
                    : json_null();
}

static json_t *describe_batch(const ledger_batch_view *b) {
    return json_pack("{s:I,s:I,s:I,s:I,s:I,s:I}", "number", (json_int_t)b->row.number,
                     "min_version", (json_int_t)b->row.min_version, "waiting",
                     (json_int_t)b->in_state[LEDGER_JOB_WAITING], "leased",
                     (json_int_t)b->in_state[LEDGER_JOB_LEASED], "done",
                     (json_int_t)b->in_state[LEDGER_JOB_DONE], "dropped",
                     (json_int_t)b->in_state[LEDGER_JOB_DROPPED]);
}

static json_t *describe_jobs(const ledger *l) {
    json_t *batches = json_array();
    ledger_batch_view batch;
    for (size_t i = 0; ledger_batch_at(l, i, &batch); i++)
        json_array_append_new(batches, describe_batch(&batch));
    const ledger_view jobs = ledger_describe(l);
    return json_pack(
        "{s:o,s:I,s:o,s:o,s:I,s:I}", "batches", batches, "accepted",
        (json_int_t)jobs.verdicts[LEDGER_ACCEPTED], "refused", describe_refusals(jobs.verdicts),
        "lost_leases", describe_lost_leases(jobs.lost_leases), "accepted_tokens",
        (json_int_t)jobs.accepted_tokens, "wasted_tokens", (json_int_t)jobs.wasted_tokens);
}

json_t *status_describe(const activity *a, const char *page) {
    const catalog *s = a->hub.catalog;
    const peer *trainer = roster_find_trainer(a->hub.roster);
    json_t *status = json_pack(
        "{s:s,s:o,s:s?,s:o,s:o,s:I,s:I,s:s?}", "release", spw_release(), "uptime_seconds",
        seconds_or_null(a->hub.loop->now - a->opened_at), "page", page[0] ? page : NULL, "version",
        describe_version(a), "oldest_version", version_or_null(catalog_oldest_whole(s)),
        "disk_bytes", (json_int_t)retention_used_bytes(s), "disk_limit_bytes",
        (json_int_t)retention_limit_bytes(s, 0), "publisher", trainer ? trainer->hello.name : NULL);
    json_object_set_new(status, "base", describe_base(s));
    json_object_set_new(status, "sent_bytes",
                        json_pack("{s:I,s:I}", "steps", (json_int_t)a->hub.serving->step_bytes,
                                  "joins", (json_int_t)a->hub.serving->join_bytes));
    const mirror *m = a->hub.serving->mirror;
    if (m->is_open)
        json_object_set_new(json_object_get(status, "sent_bytes"), "bucket",
                            json_integer((json_int_t)m->uploads.sent_bytes));
    json_object_set_new(status, "bucket", bucket_describe(m));
    json_object_set_new(status, "publisher_release", release_of(trainer));
    json_object_update_new(status, disk_describe_damage(a->hub.serving->storage));
    json_object_update_new(status, diagnose_run(a));
    json_object_set_new(status, "capacity", usage_describe(a));
    json_object_update_new(status, describe_jobs(jobs_ledger(a->hub.jobs)));
    json_object_set_new(status, "task",
                        text_or_null(ledger_run(jobs_ledger(a->hub.jobs))->options.task));
    json_object_set_new(status, "mixed_tasks",
                        json_boolean(jobs_faults(a->hub.jobs)->has_mixed_tasks));
    json_object_set_new(status, "reward", describe_latest(a, SPW_CURVE_REWARD));
    json_object_set_new(status, "evaluation", describe_latest(a, SPW_CURVE_EVALUATION));
    json_t *followers = json_array();
    for (size_t i = 0; i < a->hub.roster->count; i++)
        if (!peer_publishes(a->hub.roster->peers[i]))
            json_array_append_new(followers, describe_follower(a, a->hub.roster->peers[i]));
    json_object_set_new(status, "followers", followers);
    return status;
}

void status_send(const activity *a, const char *page, bool may_publish, conn *to) {
    json_t *status = status_describe(a, page);
    json_object_set_new(status, "may_publish", json_boolean(may_publish));
    buffer text = {0};
    json_append(&text, status, JSON_COMPACT);
    if (!text.failed)
        conn_send(to, &(message){MSG_STATUS, .status = buffer_slice(&text)});
    buffer_free(&text);
    json_decref(status);
}
