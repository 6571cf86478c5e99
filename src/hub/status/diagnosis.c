#include "hub/status/diagnosis.h"

#include "base/text.h"

#include <inttypes.h>

#define SILENT_AFTER_MS (2 * HEARTBEAT_MS)

static double last_seconds(const lane *l) {
    const span *s = lane_last(l);
    return s ? (double)(s->ended - s->began) / 1e3 : 0;
}

/* ---- A follower ------------------------------------------------------------------------------ */

static json_t *behind(const char *reason, json_t *why) {
    return json_pack("{s:s,s:o}", "reason", reason, "why", why);
}

static json_t *explain_join(const activity *a, const peer *p) {
    const served_client *served = serve_client(a->hub.serving, p);
    const fetch_report *f = &served->report.fetches;
    const char *source = view_source(&a->hub, p);
    const char *from = strcmp(source, "relay") == 0    ? view_relay(&a->hub, p)->hello.name
                       : strcmp(source, "base") == 0   ? "the base model"
                       : strcmp(source, "bucket") == 0 ? "the bucket"
                                                       : "the hub";
    return behind(
        delivery_is_a_start(&served->delivery) ? "fetching-model" : "fetching-delta",
        json_sprintf(
            "joining: %s of %s from %s, %s", human_bytes(f->join_bytes).text,
            human_bytes(f->join_total).text, from,
            human_time_left(f->join_total - min_u64(f->join_total, f->join_bytes), f->join_rate)
                .text));
}

static json_t *explain_transfer(const activity *a, const peer *p) {
    const served_client *served = serve_client(a->hub.serving, p);
    const delivery *d = &served->delivery;
    const peer *relay = view_relay(&a->hub, p);
    if (served->anchors_in_a_row > 1)
        return behind("link-too-slow", json_string("its link cannot keep up: it fetches one whole "
                                                   "model after another, and skips versions"));
    if (served->report.fetches.join_total)
        return explain_join(a, p);
    if (d->kind > PARCEL_LAYOUT)
        return behind("fetching-model",
                      json_sprintf("joining from its %s", view_source(&a->hub, p)));
    const char *reason = key_is_anchor(&d->key) ? "fetching-model" : "fetching-delta";
    const char *what = key_is_anchor(&d->key) ? "the whole model" : "the delta";
    const double seconds = last_seconds(&a->of_peer[p->slot]->transfer);
    const uint64_t size = parcel_ready_bytes(d->parcel);
    const uint64_t sent = p->streams.sending.bytes - served->sent_before;
    if (d->links.file)
        return behind(reason,
                      json_sprintf("fetching %s of version %" PRId64
                                   " for %.1f s: %s from the bucket",
                                   what, d->key.to.number, seconds, human_bytes(size).text));
    if (sent >= size && sent)
        return behind(reason,
                      json_sprintf("fetching %s of version %" PRId64
                                   " for %.1f s: all %s of it have left the hub",
                                   what, d->key.to.number, seconds, human_bytes(size).text));
    if (relay && !sent)
        return behind(reason,
                      json_sprintf("fetching %s of version %" PRId64 " for %.1f s: %s from %s",
                                   what, d->key.to.number, seconds, human_bytes(size).text,
                                   relay->hello.name));
    return behind(reason, json_sprintf("fetching %s of version %" PRId64
                                       " for %.1f s: the hub has sent %s of %s",
                                       what, d->key.to.number, seconds, human_bytes(sent).text,
                                       human_bytes(size).text));
}

static json_t *explain_staged(const activity *a, const peer *p, const ledger_actor_view *actor) {
    const served_client *served = serve_client(a->hub.serving, p);
    const double seconds = last_seconds(&a->of_peer[p->slot]->staged);
    if (actor->started)
        return behind("finishing-jobs",
                      json_sprintf("version %" PRId64 " has been staged for %.1f s, behind %u "
                                   "running job%s",
                                   served->report.staged, seconds, actor->started,
                                   actor->started == 1 ? "" : "s"));
    return behind("activating", json_sprintf("version %" PRId64 " has been staged for %.1f s, and "
                                             "its engine has yet to load it",
                                             served->report.staged, seconds));
}

json_t *diagnose_follower(const activity *a, const peer *p) {
    const served_client *served = serve_client(a->hub.serving, p);
    const catalog_entry *head = catalog_head(a->hub.catalog);
    if (!a->of_peer[p->slot])
        return json_null();
    const int64_t silent_ms = a->hub.loop->now - a->of_peer[p->slot]->heard_at;
    if (silent_ms > SILENT_AFTER_MS)
        return behind("silent", json_sprintf("nothing has come from it for %" PRId64
                                             " s: it is paused, or its link is down",
                                             silent_ms / 1000));
    if (served->report.failure[0])
        return behind("activation-failed", json_string(served->report.failure));
    if (!head || (served->report.active.version == head->version.number &&
                  digest_equal(&served->report.active.digest, &head->version.digest)))
        return json_null();
    const ledger_actor_view actor = jobs_actor(a->hub.jobs, p);
    if (delivery_is_offered(&served->delivery) &&
        served->delivery.key.to.number <= head->version.number &&
        served->delivery.key.to.number != served->report.staged)
        return explain_transfer(a, p);
    if (served->report.staged > served->report.active.version)
        return explain_staged(a, p, &actor);
    if (served->delivery.awaits_relay && view_relay(&a->hub, p))
        return behind("awaiting-relay", json_sprintf("it will join from %s, which is still joining",
                                                     view_relay(&a->hub, p)->hello.name));
    if (served->delivery.waiting && served->delivery.need.last_failed)
        return behind("damaged-file",
                      json_string("a file did not apply, and the hub is checking it"));
    return behind("not-asking", json_string("it has not asked for the next version: it may be "
                                            "loading its seed"));
}

/* ---- The run --------------------------------------------------------------------------------- */

static json_t *explain_upload(const activity *a) {
    const span *last = lane_last(&a->uploads);
    const catalog_entry *entry = last ? catalog_find(a->hub.catalog, last->label) : NULL;
    if (upload_under_way(a->hub.upload))
        return json_sprintf("the trainer has been reading, encoding and sending version %" PRId64
                            " for %.1f s, and %s have come",
                            a->hub.upload->number, last_seconds(&a->uploads),
                            human_bytes(parcel_ready_bytes(a->hub.upload->parcel)).text);
    if (!entry)
        return json_string("the jobs need a version that the hub does not have yet");
    return json_sprintf("version %" PRId64 " (%s) took %.1f s to read, encode, send and commit",
                        last->label, human_bytes(entry->version.delta_bytes).text,
                        last_seconds(&a->uploads));
}

static json_t *explain_transfers(const activity *a) {
    const peer *slowest = NULL;
    double fetching = -1, activating = 0;
    for (size_t i = 0; i < a->hub.roster->count; i++) {
        const peer *p = a->hub.roster->peers[i];
        if (!jobs_actor(a->hub.jobs, p).connected || !a->of_peer[p->slot])
            continue;
        const track *t = a->of_peer[p->slot];
        if (last_seconds(&t->transfer) + last_seconds(&t->staged) > fetching + activating) {
            fetching = last_seconds(&t->transfer);
            activating = last_seconds(&t->staged);
            slowest = p;
        }
    }
    if (!slowest)
        return json_string("jobs wait for a version to reach the actors");
    return json_sprintf("jobs wait for a version to reach the actors; the slowest is %s, with "
                        "%.1f s to fetch it and %.1f s to activate it",
                        slowest->hello.name, fetching, activating);
}

static json_t *explain_generation(const activity *a) {
    const peer *slowest = NULL;
    double total = 0, least = 0;
    size_t actors = 0, resting = 0;
    for (size_t i = 0; i < a->hub.roster->count; i++) {
        const ledger_actor_view actor = jobs_actor(a->hub.jobs, a->hub.roster->peers[i]);
        if (!actor.connected)
            continue;
        actors++;
        resting += actor.resting;
        total += actor.tokens_per_second;
        if (actor.tokens_per_second > 0 && (!slowest || actor.tokens_per_second < least)) {
            least = actor.tokens_per_second;
            slowest = a->hub.roster->peers[i];
        }
    }
    if (resting)
        return json_sprintf("the trainer waits for rollouts, and jobs are failing or running out "
                            "on %zu of %zu actors: see their logs",
                            resting, actors);
    if (!slowest)
        return json_string("the trainer waits for rollouts, and no actor's speed is known yet");
    if (actors == 1)
        return json_sprintf("the trainer waits for rollouts; its one actor makes %.0f tokens/s",
                            total);
    return json_sprintf("the trainer waits for rollouts; %zu actors make %.0f tokens/s, and the "
                        "slowest is %s, with %.0f",
                        actors, total, slowest->hello.name, least);
}

static bool has_single_jobs(const activity *a) {
    ledger_batch_view batch;
    for (size_t i = 0; ledger_batch_at(jobs_ledger(a->hub.jobs), i, &batch); i++)
        if (batch.is_single)
            return true;
    return false;
}

static json_t *explain(const activity *a, phase p) {
    switch (p) {
    case PHASE_TRAINING:
        if (has_single_jobs(a))
            return json_string("the trainer is busy with its own work, or waits for its single "
                               "jobs: the hub cannot tell which");
        return json_string("the trainer is busy with its own work: faster links or more actors "
                           "would not shorten that");
    case PHASE_UPLOAD:
        return explain_upload(a);
    case PHASE_TRANSFER:
        return explain_transfers(a);
    case PHASE_GENERATION:
        return explain_generation(a);
    case PHASE_REWARDS:
        return json_string("the rollouts have come, and the trainer waits for their rewards: run "
                           "more of those at once");
    case PHASE_NO_ACTORS:
        return json_string(a->phase == p ? "jobs wait, and no actor is there to take them"
                                         : "jobs waited with no actor there to take them");
    default:
        return json_string("no trainer is connected");
    }
}

/* A cause that stops the run takes priority over one that only slows it. */
static phase find_bottleneck(const activity *a, const int64_t recent_ms[PHASE_COUNT]) {
    if (a->phase == PHASE_NO_ACTORS || a->phase == PHASE_NO_TRAINER)
        return a->phase;
    phase longest = a->phase;
    for (phase p = 0; p < PHASE_NO_TRAINER; p++)
        if (recent_ms[p] > recent_ms[longest])
            longest = p;
    return longest;
}

static json_t *describe_phases(const int64_t ms[PHASE_COUNT]) {
    json_t *seconds = json_object();
    for (phase p = 0; p < PHASE_COUNT; p++)
        json_object_set_new(seconds, phase_name(p), json_real((double)ms[p] / 1e3));
    return seconds;
}

json_t *diagnose_run(const activity *a) {
    const time_mark *start = activity_recent_start(a);
    int64_t recent_ms[PHASE_COUNT];
    for (phase p = 0; p < PHASE_COUNT; p++)
        recent_ms[p] = a->latest.phase_ms[p] - start->phase_ms[p];
    const phase slow = find_bottleneck(a, recent_ms);
    const double share =
        (double)recent_ms[slow] / (double)max_u64((uint64_t)(a->latest.at - start->at), 1);
    return json_pack("{s:s,s:{s:s,s:f,s:o},s:o,s:o}", "phase", phase_name(a->phase), "bottleneck",
                     "phase", phase_name(slow), "share", share, "why", explain(a, slow),
                     "recent_seconds", describe_phases(recent_ms), "total_seconds",
                     describe_phases(a->latest.phase_ms));
}
