#include "hub/status/activity.h"

#include <stdlib.h>

#define MAX_DEPARTED 16
/* A pause between two jobs that is shorter than this does not take up a span. */
#define SHORTEST_GAP_MS 50

const char *phase_name(phase p) {
    static const char *const names[PHASE_COUNT] = {
        "training", "upload", "transfer", "generation", "rewards", "no-actors", "no-trainer"};
    return names[p];
}

const span *lane_last(const lane *l) {
    return l->count ? &l->spans[(l->count - 1) % LANE_SPANS] : NULL;
}

/* Returns whether a new span has begun. */
static bool lane_note(lane *l, int64_t label, int64_t now) {
    span *last = (span *)lane_last(l);
    bool goes_on = last && last->label == label && (l->open || now - last->ended < SHORTEST_GAP_MS);
    if (last && (l->open || goes_on))
        last->ended = now;
    l->open = label != NO_SPAN;
    if (!l->open || goes_on)
        return false;
    l->spans[l->count++ % LANE_SPANS] = (span){now, now, label};
    return true;
}

static track *find_or_add_track(activity *a, const peer *p) {
    for (size_t i = 0; i < a->track_count; i++)
        if (a->tracks[i]->client == p->hello.client)
            return a->tracks[i];
    track *t =
        ARRAY_RESERVE(a->tracks, a->track_capacity, a->track_count) ? calloc(1, sizeof *t) : NULL;
    if (t) {
        t->client = p->hello.client;
        a->tracks[a->track_count++] = t;
    }
    return t;
}

static void note_follower(activity *a, const peer *p, const ledger_actor_view *actor) {
    const served_client *served = serve_client(a->hub.serving, p);
    const int64_t now = a->hub.loop->now;
    const bool is_new = !a->of_peer[p->slot];
    if (is_new && !(a->of_peer[p->slot] = find_or_add_track(a, p)))
        return;
    track *t = a->of_peer[p->slot];
    if (is_new)
        memcpy(t->name, p->hello.name, sizeof t->name);
    t->seen_in_turn = a->turn;
    t->seen_at = now;
    if (is_new || conn_bytes_read(p->control) != t->bytes_heard)
        t->heard_at = now;
    t->bytes_heard = conn_bytes_read(p->control);
    const delivery *d = &served->delivery;
    lane_note(&t->transfer, delivery_is_offered(d) ? d->key.to.number : NO_SPAN, now);
    lane_note(&t->staged,
              served->report.staged > served->report.active.version ? served->report.staged
                                                                    : NO_SPAN,
              now);
    lane_note(&t->generation, actor->started ? served->report.active.version : NO_SPAN, now);
}

/* Forgets departed followers that are too old or too many, in order of arrival. */
static void note_departures(activity *a, size_t present) {
    size_t departed = a->track_count > present ? a->track_count - present : 0, kept = 0;
    for (size_t i = 0; i < a->track_count; i++) {
        track *t = a->tracks[i];
        if (t->seen_in_turn != a->turn) {
            t->transfer.open = t->staged.open = t->generation.open = false;
            if (departed-- > MAX_DEPARTED || t->seen_at < activity_recent_start(a)->at) {
                free(t);
                continue;
            }
        }
        a->tracks[kept++] = t;
    }
    a->track_count = kept;
}

typedef struct {
    size_t tracked;
    bool any_actor, any_running;
    int64_t newest_active; /* among the actors */
} fleet_summary;

static fleet_summary note_followers(activity *a) {
    fleet_summary fleet = {.newest_active = SPW_NO_VERSION};
    for (size_t i = 0; i < a->hub.roster->count; i++) {
        const peer *p = a->hub.roster->peers[i];
        if (peer_publishes(p))
            continue;
        const ledger_actor_view actor = jobs_actor(a->hub.jobs, p);
        note_follower(a, p, &actor);
        fleet.tracked += a->of_peer[p->slot] != NULL;
        fleet.any_running |= actor.started > 0;
        if (!actor.connected || actor.draining || !actor.runs_the_task)
            continue;
        fleet.any_actor = true;
        const int64_t active = serve_client(a->hub.serving, p)->report.active.version;
        fleet.newest_active = active > fleet.newest_active ? active : fleet.newest_active;
    }
    return fleet;
}

static phase present_phase(const activity *a, const fleet_summary *fleet) {
    ledger_batch_view batch;
    if (!roster_find_trainer(a->hub.roster))
        return PHASE_NO_TRAINER;
    if (!jobs_awaited_batch(a->hub.jobs, &batch))
        return jobs_trainer_is_scoring(a->hub.jobs) ? PHASE_REWARDS
               : upload_under_way(a->hub.upload)    ? PHASE_UPLOAD
                                                    : PHASE_TRAINING;
    const int64_t needed = (int64_t)batch.row.min_version;
    if (fleet->any_running || fleet->newest_active >= needed)
        return PHASE_GENERATION;
    if (!fleet->any_actor)
        return PHASE_NO_ACTORS;
    return needed > catalog_head_number(a->hub.catalog) ? PHASE_UPLOAD : PHASE_TRANSFER;
}

void activity_on_join(activity *a, const peer *p) {
    a->of_peer[p->slot] = NULL;
}

void activity_tick(activity *a) {
    const int64_t now = a->hub.loop->now;
    a->turn++;
    a->latest.phase_ms[a->phase] += now - a->latest.at;
    a->latest.at = now;
    ledger_usage(jobs_ledger(a->hub.jobs), a->latest.engine_ms);
    if (a->head != catalog_head_number(a->hub.catalog)) {
        a->head = catalog_head_number(a->hub.catalog);
        a->marks[++a->commits % COUNT_OF(a->marks)] = a->latest;
    }
    const fleet_summary fleet = note_followers(a);
    note_departures(a, fleet.tracked);
    a->phase = present_phase(a, &fleet);
    lane_note(&a->phases, a->phase, now);
    lane_note(&a->uploads, upload_under_way(a->hub.upload) ? a->hub.upload->number : NO_SPAN, now);
}

const time_mark *activity_recent_start(const activity *a) {
    return &a->marks[a->commits < RECENT_VERSIONS ? 0 : (a->commits + 1) % COUNT_OF(a->marks)];
}

int64_t activity_version_age_ms(const activity *a) {
    if (a->head != catalog_head_number(a->hub.catalog))
        return 0;
    return a->commits ? a->hub.loop->now - a->marks[a->commits % COUNT_OF(a->marks)].at : -1;
}

void activity_open(activity *a) {
    a->opened_at = a->latest.at = a->marks[0].at = a->hub.loop->now;
    a->phase = PHASE_NO_TRAINER;
    a->head = catalog_head_number(a->hub.catalog);
}

void activity_close(activity *a) {
    while (a->track_count)
        free(a->tracks[--a->track_count]);
    free(a->tracks);
}
