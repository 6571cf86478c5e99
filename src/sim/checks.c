/* Checks the ledger's invariants, using only its events and actions. */
#include "sim/world.h"

#include "checkpoint/digest.h"

#include <inttypes.h>
#include <stdlib.h>

#define REQUIRE(w, condition, ...)                                                                 \
    do {                                                                                           \
        if (!(condition))                                                                          \
            world_fail(w, SPW_MISMATCH, __VA_ARGS__);                                              \
    } while (0)

/* One per prompt. It is updated at once, while the stored row waits for the hub's commit. */
struct watched_lease {
    ledger_job_row row;
    int64_t started_at;                   /* or LEDGER_NEVER */
    int64_t granted_at, first_granted_at; /* or LEDGER_NEVER */
};

static struct watched_lease *watched_for(const world *w, const ledger_job_row *row) {
    return &w->watched[row->batch * (w->scenario->work.groups + 1) + row->index];
}

static void watch(world *w, const ledger_job_row *row, int64_t started_at) {
    struct watched_lease *watched = watched_for(w, row);
    map_remove(&w->live_leases, watched->row.lease);
    watched->row = *row;
    watched->started_at = started_at;
    if (row->state != LEDGER_JOB_LEASED)
        return;
    watched->granted_at = w->now;
    if (watched->first_granted_at == LEDGER_NEVER)
        watched->first_granted_at = w->now;
    world_allocated(w, map_put(&w->live_leases, row->lease, watched));
}

static void watch_anew(world *w, const ledger_job_row *row, int64_t started_at) {
    watched_for(w, row)->first_granted_at = LEDGER_NEVER;
    watch(w, row, started_at);
}

static void check_job_limit(world *w, const ledger_job_row *row) {
    const int64_t limit = w->scenario->job_limit_ms;
    REQUIRE(w, !limit || w->now - watched_for(w, row)->first_granted_at <= limit,
            "job %" PRIu32 " of batch %" PRIu64 " did not end within its bound", row->index,
            row->batch);
}

/* However slow its link is, only a fault may cost an actor a job that it has started. */
static void check_expiry(world *w, const ledger_job_row *before) {
    const host *h = map_get(&w->hosts_by_id, before->actor);
    REQUIRE(w,
            h->id != before->actor || !h->connection || !is_running(h) ||
                h->troubled_at >= watched_for(w, before)->granted_at,
            "the lease of a live actor expired");
}

static void check_weights(world *w, const ledger_weights *used, size_t count, uint64_t least) {
    REQUIRE(w, count, "a result that names no version was accepted");
    for (size_t i = 0; i < count; i++) {
        ledger_weights real = weights_of(used[i].version);
        REQUIRE(w, used[i].version >= least && used[i].version <= w->hub.head,
                "a result beyond the lag was accepted: version %" PRIu64 ", least %" PRIu64,
                used[i].version, least);
        REQUIRE(w, digest_equal(&used[i].digest, &real.digest),
                "a result with a wrong digest was accepted");
        REQUIRE(w, used[i].version == used[0].version || w->scenario->options.in_flight,
                "a result that mixes versions was accepted");
    }
}

static void check_acceptance(world *w, const ledger_event *event, const ledger_action *action) {
    const struct watched_lease *before = watched_for(w, &action->job);
    REQUIRE(w,
            event->kind == LEDGER_RESULT && before->row.state == LEDGER_JOB_LEASED &&
                before->row.lease == event->lease && before->row.actor == event->actor,
            "a result was accepted without a live lease");
    REQUIRE(w, w->now - before->started_at < w->deadline_ms,
            "a result was accepted after the hard deadline");
    check_weights(w, event->used, event->count, action->batch.min_version);
}

static void check_saved_job(world *w, const ledger_event *event, const ledger_action *action) {
    const ledger_job_row *before = &watched_for(w, &action->job)->row, *after = &action->job;
    if (after->state == LEDGER_JOB_DONE)
        check_acceptance(w, event, action);
    const bool is_refused = event->kind == LEDGER_REFUSE && event->lease == before->lease;
    REQUIRE(w, before->state < LEDGER_JOB_DONE || is_refused, "a finished job was changed");
    REQUIRE(w, before->state != after->state, "a job was leased or put back twice");
    check_job_limit(w, after);
    if (after->attempts > before->attempts && after->cause == LEDGER_CAUSE_EXPIRED)
        check_expiry(w, before);
    watch(w, after, LEDGER_NEVER);
}

static void check_grant(world *w, const ledger_action *action) {
    const host *h = map_get(&w->hosts_by_id, action->job.actor);
    REQUIRE(w, h && h->hub_connection && h->hub_id == action->job.actor,
            "a job was granted to an actor that is not there");
    REQUIRE(w,
            h && h->reported_version != LEDGER_NO_VERSION &&
                h->reported_version >= action->batch.min_version,
            "a job was granted without a verified activation");
}

static void note_event(world *w, const ledger_event *event) {
    if (event->kind == LEDGER_JOIN || event->kind == LEDGER_REPORT) {
        host *h = map_get(&w->hosts_by_id, event->actor);
        h->reported_version = event->report.active.version;
    } else if (event->kind == LEDGER_PROGRESS) {
        struct watched_lease *watched = map_get(&w->live_leases, event->lease);
        if (watched && watched->started_at == LEDGER_NEVER)
            watched->started_at = w->now;
    }
}

void check_step(world *w, const ledger_event *event, const ledger_outcome *outcome) {
    note_event(w, event);
    for (size_t i = 0; i < outcome->count; i++) {
        const ledger_action *action = &outcome->actions[i];
        if (action->kind == LEDGER_SAVE_RUN)
            w->deadline_ms = action->run.options.deadline_ms;
        else if (action->kind == LEDGER_ADD_JOB)
            watch_anew(w, &action->job, LEDGER_NEVER);
        else if (action->kind == LEDGER_SAVE_JOB)
            check_saved_job(w, event, action);
        else if (action->kind == LEDGER_GRANT)
            check_grant(w, action);
    }
}

void check_stored(world *w, const pending *p) {
    const ledger_job_row *job = &p->action.job;
    if (p->is_answer) {
        prompt *stored = &w->steps[p->output.step].prompts[p->output.index];
        bool is_safe = p->verdict == LEDGER_ACCEPTED || p->verdict == LEDGER_REPEATED;
        if (p->output.index >= w->steps[p->output.step].job_count ||
            stored->row.lease != job->lease)
            return;
        REQUIRE(w, is_safe == (stored->row.state == LEDGER_JOB_DONE),
                "the answer \"%s\" disagrees with the stored row", ledger_verdict_name(p->verdict));
        if (is_safe)
            stored->acknowledged = job->lease;
    } else if (p->action.kind == LEDGER_GRANT) {
        REQUIRE(w, job->lease > w->last_sent_lease, "lease %" PRIu64 " is not new", job->lease);
        REQUIRE(w, job->lease == w->steps[job->batch].prompts[job->index].row.lease,
                "a grant was sent before its row was stored");
        w->last_sent_lease = job->lease;
    }
}

void check_restored(world *w) {
    const sim_workload *work = &w->scenario->work;
    w->deadline_ms = w->hub.run.options.deadline_ms;
    map_free(&w->live_leases);
    free(w->watched);
    w->watched = calloc((size_t)work->steps * (work->groups + 1), sizeof *w->watched);
    if (!world_allocated(w, w->watched != NULL))
        return;
    for (size_t step = 0; step < work->steps; step++) {
        check_rows_match(w, &w->steps[step]);
        for (size_t i = 0; i < w->steps[step].job_count; i++)
            watch_anew(w, &w->steps[step].prompts[i].row, w->now);
    }
}

void check_rows_match(world *w, const step_record *s) {
    for (uint32_t i = 0; i < s->job_count; i++) {
        const ledger_job_row *stored = &s->prompts[i].row;
        ledger_job_row held;
        REQUIRE(w,
                ledger_find_job(w->hub.ledger, s->row.number, i, &held) &&
                    held.state == stored->state && held.attempts == stored->attempts &&
                    held.cause == stored->cause && held.lease == stored->lease &&
                    held.actor == stored->actor,
                "job %" PRIu32 " of batch %" PRIu64 " differs from its row", i, s->row.number);
    }
}

void check_consumed(world *w, const prompt *p) {
    const trainer_model *t = &w->trainer;
    REQUIRE(w, !p->acknowledged || p->acknowledged == p->row.lease,
            "an acknowledged result was lost");
    if (p->row.state == LEDGER_JOB_DROPPED) {
        REQUIRE(w,
                p->row.cause >= LEDGER_CAUSE_FAILED && p->row.cause <= LEDGER_CAUSE_REFUSED &&
                    p->row.attempts == w->hub.run.options.max_attempts,
                "a job was dropped without a reason");
        return;
    }
    /* The bound comes from the hub's newest version, independently of the trainer's request. */
    const uint64_t lag = w->scenario->lag + w->scenario->carry_steps;
    uint64_t least = w->hub.head - min_u64(w->hub.head, lag);
    check_weights(w, p->output.used, p->output.used_count, max_u64(least, t->first_version));
}

void check_all_consumed(world *w) {
    for (uint32_t step = 0; step < w->scenario->work.steps; step++) {
        const step_record *s = &w->steps[step];
        for (uint32_t i = 0; i <= w->scenario->work.groups; i++)
            REQUIRE(w, s->prompts[i].consumed == (i < w->scenario->work.groups || s->extended),
                    "prompt %" PRIu32 " of step %" PRIu32 " was consumed %" PRIu32 " times", i,
                    step, s->prompts[i].consumed);
    }
}
