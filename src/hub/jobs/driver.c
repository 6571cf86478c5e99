#include "hub/jobs/driver.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#define LONGEST_COUNTED_WAIT_MS 500
#define GRANT_BACKLOG MIB
/* One connection carries all the actors' jobs and results, so it gets a larger share of a turn. */
#define TRAINER_TURN_BYTES (8 * MIB)
#define OUTCOMES_PER_COMMIT 4096

struct unsent_grant {
    uint64_t actor, lease, min_version;
    bool recalled;
};

spw_status driver_open(ledger_driver *d, loop *l, const roster *r, const char *path,
                       spw_error *err) {
    *d = (ledger_driver){.loop = l, .roster = r, .time = l->now, .time_read_at = l->now};
    TRY(ledger_open(&d->ledger, err));
    TRY(ledger_db_open(path, d->ledger, d->time, &d->db, err));
    d->stored_bytes = ledger_db_stored_bytes(d->db);
    return SPW_OK;
}

void driver_close(ledger_driver *d) {
    assert(!d->committing);
    transaction_free(&d->next);
    ledger_db_close(d->db);
    ledger_close(d->ledger);
    free(d->outcomes);
    free(d->grants);
}

spw_status driver_forget_all(ledger_driver *d, spw_error *err) {
    assert(!d->committing);
    ledger *empty;
    TRY(ledger_open(&empty, err));
    ledger_close(d->ledger);
    d->ledger = empty;
    transaction_free(&d->next);
    d->grant_count = d->outcome_count = d->stored_bytes = 0;
    return SPW_OK;
}

/* ---- Events ---------------------------------------------------------------------------------- */

/* The ledger's clock skips long pauses of the hub and long commits. Renewals go unread or grants
 * unsent during those, so counting them would expire every lease. */
static int64_t ledger_time(ledger_driver *d) {
    const int64_t now = d->loop->now;
    if (!d->committing || now - d->committing_since < LONGEST_COUNTED_WAIT_MS)
        d->time += (int64_t)min_u64((uint64_t)(now - d->time_read_at), LONGEST_COUNTED_WAIT_MS);
    d->time_read_at = now;
    return d->time;
}

static const peer *find_actor(const ledger_driver *d, uint64_t id) {
    const peer *p = roster_find(d->roster, id);
    return p && d->is_actor[p->slot] ? p : NULL;
}

void driver_set_actor(ledger_driver *d, const peer *p, bool is_actor) {
    d->is_actor[p->slot] = is_actor;
    faults_on_join_or_leave(&d->faults, p);
}

void driver_reply(ledger_driver *d, const peer *to, const message *m) {
    transaction_reply(&d->next, to, m, JOB_NO_FIELD);
}

void driver_put_failure_text(ledger_driver *d, const ledger_job_row *job, const char *text) {
    transaction_put(&d->next, job, JOB_FAILURE_TEXT, (slice){(const uint8_t *)text, strlen(text)});
}

void driver_queue_outcome(ledger_driver *d, job_key key) {
    const peer *trainer = d->roster->publisher;
    if (!trainer || trainer->hello.client != ledger_run(d->ledger)->trainer)
        return;
    if (ARRAY_RESERVE(d->outcomes, d->outcome_capacity, d->outcome_count))
        d->outcomes[d->outcome_count++] = key;
    else
        d->next.out_of_memory = true;
}

void driver_forget_outcomes(ledger_driver *d) {
    d->outcome_count = 0;
}

uint64_t driver_stored_bytes(const ledger_driver *d) {
    return d->stored_bytes + d->next.added_bytes;
}

static void recall(ledger_driver *d, const ledger_job_row *job) {
    for (size_t i = 0; i < d->grant_count; i++) {
        if (d->grants[i].lease == job->lease) {
            d->grants[i].recalled = d->has_recalled_grants = true;
            return;
        }
    }
    const peer *actor = find_actor(d, job->actor);
    if (actor && (conn_features(actor->control) & FEATURE_RECALL))
        driver_reply(d, actor, &(message){MSG_RECALL, .recall = job->lease});
}

static void carry_out(ledger_driver *d, const ledger_action *action, const ledger_event *event,
                      const event_bytes *bytes) {
    const ledger_job_row *job = &action->job;
    const peer *actor;
    switch (action->kind) {
    case LEDGER_GRANT:
        if (ARRAY_RESERVE(d->grants, d->grant_capacity, d->grant_count))
            d->grants[d->grant_count++] =
                (struct unsent_grant){job->actor, job->lease, action->batch.min_version, false};
        else
            d->next.out_of_memory = true;
        return;
    case LEDGER_REVOKE:
        if ((actor = find_actor(d, job->actor)))
            driver_reply(d, actor, &(message){MSG_REVOKE, .revoke = job->lease});
        return;
    case LEDGER_RECALL:
        recall(d, job);
        return;
    case LEDGER_SUSPEND:
        if ((actor = find_actor(d, job->actor)))
            faults_on_suspension(&d->faults, actor, action->cause);
        return;
    case LEDGER_FINISHED: /* The trainer counts outcomes itself. */
        return;
    default:
        transaction_write(&d->next, action);
    }
    if (action->kind == LEDGER_ADD_JOB && bytes->jobs)
        transaction_put(&d->next, job, JOB_PAYLOAD,
                        bytes->jobs[job->index - event->first_index].payload);
    if (action->kind == LEDGER_SAVE_JOB && job->state == LEDGER_JOB_DONE)
        transaction_put(&d->next, job, JOB_RESULT, bytes->result);
    if (action->kind == LEDGER_SAVE_JOB && ledger_is_placeholder(job)) {
        transaction_put(&d->next, job, JOB_PAYLOAD, (slice){0});
        transaction_put(&d->next, job, JOB_RESULT, (slice){0});
    } else if (action->kind == LEDGER_SAVE_JOB && job_is_finished(job)) {
        driver_queue_outcome(d, (job_key){job->batch, job->index});
    }
}

spw_status driver_step_with(ledger_driver *d, ledger_event event, event_bytes bytes,
                            ledger_verdict *verdict, spw_error *err) {
    assert(loop_is_held(d->loop));
    ledger_outcome outcome;
    const spw_status status = ledger_step(d->ledger, &event, ledger_time(d), &outcome, err);
    if (status == SPW_NO_MEMORY)
        loop_fail(d->loop, &(spw_error){SPW_NO_MEMORY, "out of memory"});
    for (size_t i = 0; i < outcome.count; i++)
        carry_out(d, &outcome.actions[i], &event, &bytes);
    if (verdict)
        *verdict = outcome.verdict;
    return status;
}

void driver_step(ledger_driver *d, ledger_event event) {
    driver_step_with(d, event, (event_bytes){0}, NULL, NULL);
}

/* ---- Commits --------------------------------------------------------------------------------- */

/* A grant that has not left the hub needs no answer from its actor. */
static void hand_back_unsent(ledger_driver *d) {
    if (!d->has_recalled_grants)
        return;
    d->has_recalled_grants = false;
    for (size_t i = 0; i < d->grant_count; i++) {
        const struct unsent_grant unsent = d->grants[i];
        if (unsent.recalled)
            driver_step(d, (ledger_event){.kind = LEDGER_HAND_BACK,
                                          .actor = unsent.actor,
                                          .lease = unsent.lease});
    }
}

static void add_grants(ledger_driver *d) {
    if (d->grant_count == 0)
        return;
    uint32_t added_bytes[MAX_PEERS] = {0};
    const peer *actor = NULL;
    size_t kept = 0;
    for (size_t i = 0; i < d->grant_count; i++) {
        const struct unsent_grant unsent = d->grants[i];
        if (!actor || actor->hello.client != unsent.actor)
            actor = find_actor(d, unsent.actor);
        ledger_job_row job;
        if (!actor || !ledger_find_lease(d->ledger, unsent.actor, unsent.lease, &job))
            continue;
        if (min_u64(conn_backlog(actor->control), GRANT_BACKLOG) + added_bytes[actor->slot] >=
            GRANT_BACKLOG) {
            d->grants[kept++] = unsent;
            continue;
        }
        added_bytes[actor->slot] += job.size;
        const msg_grant grant = {job.lease, job.batch, job.index, unsent.min_version,
                                 .in_flight = ledger_run(d->ledger)->options.in_flight};
        transaction_reply(&d->next, actor, &(message){MSG_GRANT, .grant = grant}, JOB_PAYLOAD);
    }
    d->grant_count = kept;
}

static void add_outcome(ledger_driver *d, const peer *trainer, job_key key) {
    ledger_job_row job;
    if (!ledger_find_job(d->ledger, key.batch, key.index, &job) || !job_is_finished(&job))
        return;
    message m = {MSG_OUTCOME,
                 .outcome = {key.batch, key.index, .dropped = job.state == LEDGER_JOB_DROPPED,
                             .lease = job.lease}};
    if (m.outcome.dropped)
        snprintf(m.outcome.text, sizeof m.outcome.text,
                 "given up after %u attempt%s, the last of which ended as \"%s\"", job.attempts,
                 job.attempts == 1 ? "" : "s", ledger_cause_name(job.cause));
    const job_field reason = job.cause == LEDGER_CAUSE_FAILED || job.cause == LEDGER_CAUSE_REFUSED
                                 ? JOB_FAILURE_TEXT
                                 : JOB_NO_FIELD;
    transaction_reply(&d->next, trainer, &m, m.outcome.dropped ? reason : JOB_RESULT);
}

static void add_outcomes(ledger_driver *d, const peer *trainer) {
    conn_set_turn_bytes(trainer->control, TRAINER_TURN_BYTES);
    d->result_bytes =
        TRAINER_TURN_BYTES - min_u64(conn_backlog(trainer->control), TRAINER_TURN_BYTES);
    const size_t count = d->result_bytes ? min_u64(d->outcome_count, OUTCOMES_PER_COMMIT) : 0;
    for (size_t i = 0; i < count; i++)
        add_outcome(d, trainer, d->outcomes[i]);
    d->outcome_count -= count;
    if (count)
        memmove(d->outcomes, d->outcomes + count, d->outcome_count * sizeof *d->outcomes);
}

static void commit(task *t) {
    ledger_driver *d = CONTAINER_OF(t, ledger_driver, task);
    transaction_commit(&d->current, d->db, d->result_bytes, &d->failure);
}

static void on_committed(task *t);

static void start_commit(ledger_driver *d) {
    if (transaction_is_empty(&d->next))
        return;
    d->stored_bytes = driver_stored_bytes(d);
    d->current = d->next;
    d->next = (transaction){0};
    d->committing = true;
    d->committing_since = d->loop->now;
    d->task = (task){.run = commit, .done = on_committed};
    loop_submit(d->loop, WORKER_LEDGER, &d->task);
}

static void on_committed(task *t) {
    ledger_driver *d = CONTAINER_OF(t, ledger_driver, task);
    d->committing = false;
    d->stored_bytes = ledger_db_stored_bytes(d->db);
    if (d->failure.status != SPW_OK) {
        error_prefix(&d->failure, "cannot keep the ledger");
        loop_fail(d->loop, &d->failure);
    }
    for (size_t i = 0; i < d->current.reply_count && d->failure.status == SPW_OK; i++) {
        reply *r = &d->current.replies[i];
        const peer *to = d->roster->in_slot[r->slot];
        if (!to || to->number != r->connection)
            continue;
        if (r->postponed)
            driver_queue_outcome(
                d, (job_key){r->message.outcome.batch, (uint32_t)r->message.outcome.index});
        else
            reply_send(r, to);
    }
    transaction_free(&d->current);
    /* A stopping loop has no more turns, so commit what is left now. */
    if (d->loop->stopping && d->loop->failure.status == SPW_OK)
        start_commit(d);
}

void driver_tick(ledger_driver *d) {
    if (ledger_time(d) >= ledger_deadline(d->ledger))
        driver_step(d, (ledger_event){.kind = LEDGER_TICK});
    hand_back_unsent(d);
    if (d->committing || d->loop->failure.status != SPW_OK)
        return;
    /* Grants and outcomes are added last, so that they read the rows as the ledger now has them. */
    add_grants(d);
    if (d->roster->publisher)
        add_outcomes(d, d->roster->publisher);
    start_commit(d);
}
