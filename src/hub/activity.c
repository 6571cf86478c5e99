#include "base/text.h"
#include "hub/state.h"

#include <stdlib.h>

#define MAX_DEPARTED 16
/* A pause between two jobs that is shorter than this does not take up a span. */
#define SHORTEST_GAP_MS 50

public_id public_id_of(uint64_t client) {
    public_id id;
    const sha256 hash = sha256_of((slice){(const uint8_t *)&client, sizeof client});
    hex_encode(hash.bytes, sizeof id.text / 2, id.text);
    return id;
}

const char *phase_name(phase p) {
    static const char *const names[PHASE_COUNT] = {"training",   "upload",    "transfer",
                                                   "generation", "no-actors", "no-trainer"};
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
        memcpy(t->name, p->hello.name, sizeof t->name);
        a->tracks[a->track_count++] = t;
    }
    return t;
}

static void note_follower(peer *p, const ledger_actor_view *actor) {
    activity *a = &p->hub->activity;
    const int64_t now = p->hub->loop.now;
    const bool is_new = !p->track;
    if (is_new && !(p->track = find_or_add_track(a, p)))
        return;
    track *t = p->track;
    t->seen_in_turn = a->turn;
    t->seen_at = now;
    if (is_new || conn_bytes_read(p->control) != t->bytes_heard)
        t->heard_at = now;
    t->bytes_heard = conn_bytes_read(p->control);
    if (lane_note(&t->transfer, p->delivery.parcel ? p->delivery.key.to.number : NO_SPAN, now) ||
        is_new)
        t->sent_before = p->streams.sending.bytes;
    lane_note(&t->staged, p->staged > p->active.version ? p->staged : NO_SPAN, now);
    lane_note(&t->generation, actor->started ? p->active.version : NO_SPAN, now);
}

/* Of those who have gone, the ones that came first are forgotten first. */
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

static bool find_awaited(const hub *h, ledger_batch_view *batch) {
    return h->jobs.awaited && ledger_find_batch(h->jobs.ledger, h->jobs.awaited - 1, batch) &&
           batch->in_state[LEDGER_JOB_WAITING] + batch->in_state[LEDGER_JOB_LEASED] > 0;
}

typedef struct {
    size_t tracked;
    bool any_actor, any_running;
    int64_t newest_active; /* among the actors */
} fleet_summary;

static fleet_summary note_followers(hub *h) {
    fleet_summary fleet = {.newest_active = SPW_NO_VERSION};
    for (size_t i = 0; i < h->peer_count; i++) {
        peer *p = h->peers[i];
        if (peer_publishes(p))
            continue;
        const ledger_actor_view actor = peer_as_actor(p);
        note_follower(p, &actor);
        fleet.tracked += p->track != NULL;
        fleet.any_running |= actor.started > 0;
        if (!actor.connected || actor.draining)
            continue;
        fleet.any_actor = true;
        if (p->active.version > fleet.newest_active)
            fleet.newest_active = p->active.version;
    }
    return fleet;
}

static phase present_phase(const hub *h, const fleet_summary *fleet) {
    ledger_batch_view batch;
    if (!h->publisher)
        return PHASE_NO_TRAINER;
    if (!find_awaited(h, &batch))
        return h->intake.parcel ? PHASE_UPLOAD : PHASE_TRAINING;
    const int64_t needed = (int64_t)batch.row.min_version;
    if (fleet->any_running || fleet->newest_active >= needed)
        return PHASE_GENERATION;
    if (!fleet->any_actor)
        return PHASE_NO_ACTORS;
    return needed > catalog_head_number(&h->catalog) ? PHASE_UPLOAD : PHASE_TRANSFER;
}

void activity_settle(hub *h) {
    activity *a = &h->activity;
    const int64_t now = h->loop.now;
    a->turn++;
    a->latest.phase_ms[a->phase] += now - a->latest.at;
    a->latest.at = now;
    if (a->head != catalog_head_number(&h->catalog)) {
        a->head = catalog_head_number(&h->catalog);
        a->marks[++a->commits % COUNT_OF(a->marks)] = a->latest;
    }
    const fleet_summary fleet = note_followers(h);
    note_departures(a, fleet.tracked);
    a->phase = present_phase(h, &fleet);
    lane_note(&a->phases, a->phase, now);
    lane_note(&a->uploads, h->intake.parcel ? h->intake.number : NO_SPAN, now);
}

const time_mark *activity_recent_start(const activity *a) {
    return &a->marks[a->commits < RECENT_VERSIONS ? 0 : (a->commits + 1) % COUNT_OF(a->marks)];
}

int64_t activity_version_age_ms(const hub *h) {
    const activity *a = &h->activity;
    if (a->head != catalog_head_number(&h->catalog))
        return 0;
    return a->commits ? h->loop.now - a->marks[a->commits % COUNT_OF(a->marks)].at : -1;
}

void activity_open(hub *h) {
    activity *a = &h->activity;
    a->opened_at = a->latest.at = a->marks[0].at = h->loop.now;
    a->phase = PHASE_NO_TRAINER;
    a->head = catalog_head_number(&h->catalog);
}

void activity_close(hub *h) {
    activity *a = &h->activity;
    while (a->track_count)
        free(a->tracks[--a->track_count]);
    free(a->tracks);
}
