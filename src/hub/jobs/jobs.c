#include "hub/jobs/jobs.h"

#include "hub/jobs/actors.h"
#include "hub/jobs/stored_result.h"
#include "hub/jobs/trainer.h"

_Static_assert(MAX_OPEN_BATCHES == LEDGER_MAX_BATCHES && MAX_OPEN_JOBS == LEDGER_MAX_JOBS &&
                   MAX_OPEN_JOB_BYTES == LEDGER_MAX_PAYLOAD_BYTES,
               "a trainer that keeps to the protocol's limits is never refused");
_Static_assert(MAX_NAME == STORED_ACTOR_NAME && MAX_RESULT_VERSIONS == STORED_VERSIONS,
               "every result can be stored, and sent on");
_Static_assert(MAX_NAME == LEDGER_MAX_TASK, "the ledger holds every task's name");

static void tell_versions(job_service *j) {
    const catalog *c = j->catalog;
    for (size_t i = catalog_first_entry(c, j->told_version + 1); i < c->count; i++) {
        const spw_version *v = &c->entries[i].version;
        j->told_version = v->number;
        driver_step(&j->driver, (ledger_event){.kind = LEDGER_VERSION,
                                               .weights = {(uint64_t)v->number, v->digest},
                                               .bytes = v->delta_bytes});
    }
}

spw_status jobs_open(job_service *j, const serving *s, const logger *log, const char *folder,
                     uint64_t max_stored_bytes, spw_error *err) {
    const catalog *c = &s->storage->catalog;
    char path[PATH_MAX];
    *j = (job_service){.serving = s, .catalog = c, .max_stored_bytes = max_stored_bytes};
    j->told_version = SPW_NO_VERSION;
    TRY(path_join(path, folder, LEDGER_FILE, err));
    TRY(driver_open(&j->driver, s->loop, s->roster, path, err));
    faults_open(&j->driver.faults, s->roster, log);
    tell_versions(j);
    return SPW_OK;
}

void jobs_close(job_service *j) {
    driver_close(&j->driver);
}

spw_status jobs_forget_all(job_service *j, spw_error *err) {
    TRY(driver_forget_all(&j->driver, err));
    j->told_version = SPW_NO_VERSION;
    tell_versions(j);
    return SPW_OK;
}

/* Releases a replaced trainer's batches at once, since the new trainer may never submit one. */
static void discard_if_replaced(job_service *j) {
    const roster *r = j->driver.roster;
    const ledger_run_row *run = ledger_run(jobs_ledger(j));
    /* With no publisher on record, the ledger's trainer may be the first to return. */
    if (!r->session || roster_rank(r, run->trainer) >= 0)
        return;
    trainer_keep(&j->driver, &(msg_keep){0});
    /* An epoch with no trainer has no task, so the old one keeps no actor from the new trainer. */
    if (run->options.task[0])
        driver_step(&j->driver, (ledger_event){.kind = LEDGER_OPEN});
}

static actor_link link_to(job_service *j, const peer *p) {
    return (actor_link){&j->driver, p, serve_client(j->serving, p), j->max_stored_bytes};
}

static void keep_curve(reported_curve *kept, const msg_curve *sent) {
    kept->latest = sent->latest;
    for (kept->count = 0; kept->count < sent->count; kept->count++)
        kept->points[kept->count] = sent->points[kept->count];
}

spw_status jobs_on_message(job_service *j, const peer *p, const message *m, spw_error *err) {
    if (!peer_publishes(p)) {
        const actor_link actor = link_to(j, p);
        return actor_on_message(&actor, m, err);
    }
    if (m->type == MSG_SUBMIT)
        return trainer_submit(&j->driver, p, &m->submit, err);
    if (m->type == MSG_KEEP)
        trainer_keep(&j->driver, &m->keep);
    else if (m->type == MSG_REFUSE)
        trainer_refuse(&j->driver, &m->refuse);
    else if (m->type == MSG_FORGET)
        trainer_forget(&j->driver, &m->forget);
    else if (m->type == MSG_SCORING)
        j->scoring = m->scoring;
    else if (m->type == MSG_CURVE)
        keep_curve(&j->curves[m->curve.kind], &m->curve);
    else
        j->awaited = m->await + 1;
    return SPW_OK;
}

void jobs_on_leave(job_service *j, const peer *p) {
    if (!peer_publishes(p)) {
        const actor_link actor = link_to(j, p);
        actor_on_leave(&actor);
    } else if (p->hello.part == 0) { /* Only part 0 handles jobs. */
        driver_forget_outcomes(&j->driver);
        j->awaited = 0;
        j->scoring = false;
    }
}

static void note_transfers(job_service *j) {
    const roster *r = j->driver.roster;
    if (j->driver.loop->now - j->transfers_noted_at < RENEW_EVERY_MS)
        return;
    j->transfers_noted_at = j->driver.loop->now;
    for (size_t i = 0; i < r->count; i++) {
        const actor_link actor = link_to(j, r->peers[i]);
        actor_note_transfers(&actor);
    }
}

void jobs_tick(job_service *j) {
    const peer *trainer = j->driver.roster->publisher;
    /* A takeover completes just before the tick, so no old result is accepted after it. */
    discard_if_replaced(j);
    tell_versions(j);
    note_transfers(j);
    faults_review_tasks(&j->driver.faults, jobs_ledger(j));
    const size_t able = trainer ? ledger_describe(jobs_ledger(j)).able_actors : 0;
    if (trainer && (able != j->told_actors || trainer->number != j->told_connection)) {
        driver_reply(&j->driver, trainer, &(message){MSG_FLEET, .fleet = able});
        j->told_actors = able;
        j->told_connection = trainer->number;
    }
    driver_tick(&j->driver);
}

ledger_actor_view jobs_actor(const job_service *j, const peer *p) {
    ledger_actor_view view = {0};
    ledger_find_actor(jobs_ledger(j), p->hello.client, &view);
    return view;
}

bool jobs_awaited_batch(const job_service *j, ledger_batch_view *out) {
    return j->awaited && ledger_find_batch(jobs_ledger(j), j->awaited - 1, out) &&
           out->in_state[LEDGER_JOB_WAITING] + out->in_state[LEDGER_JOB_LEASED] > 0;
}
