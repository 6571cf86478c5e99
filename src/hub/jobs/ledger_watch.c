#include "hub/jobs/ledger_watch.h"

#define CHECK_EVERY_MS 2000
#define LONGEST_LEASE_SKIP ((uint64_t)1 << 40)
#define LEAST_LEASE_SKIP ((uint64_t)1 << 32)
/* A disk that damages each new ledger at once would have the same jobs run for ever. */
#define MOST_LOSSES_IN_A_ROW 20
#define LOSSES_ARE_IN_A_ROW_MS 60000

/* Actors may hold leases that the file does not know: it may be new, or from a backup, or SQLite
 * may have dropped a damaged end of its log. If such an id were granted again, one job's result
 * could pass for another's. So ids go on from a random distance ahead. */
static spw_status skip_lease_ids(ledger *l, uint64_t known_ceiling, spw_error *err) {
    uint64_t skip;
    TRY(random_fill(&skip, sizeof skip, err));
    ledger_run_row run = *ledger_run(l);
    run.lease_ceiling = known_ceiling + LEAST_LEASE_SKIP + skip % LONGEST_LEASE_SKIP;
    return ledger_restore_run(l, &run, err);
}

static void report(const ledger_watch *w, const spw_error *damage) {
    damage_found(w->damage, DAMAGE_LEDGER, "%s", damage->message);
    damage_mended(w->damage, DAMAGE_LEDGER,
                  "began a new ledger, to which the trainer submits its open batches again. The "
                  "old one is " LEDGER_FILE SET_ASIDE_ENDING ", which you can delete");
}

spw_status ledger_watch_open(ledger_watch *w, job_service *jobs, access_control *access,
                             damage_log *damage, spw_error *err) {
    const ledger_driver *d = &jobs->driver;
    *w = (ledger_watch){jobs, access, damage, .check_at = d->loop->now + CHECK_EVERY_MS};
    spw_error found;
    if (ledger_db_take_damage(d->db, &found))
        report(w, &found);
    return skip_lease_ids(d->ledger, ledger_run(d->ledger)->lease_ceiling, err);
}

/* On reconnecting, the trainer submits its batches and each actor says what it holds. */
static void disconnect_job_clients(const ledger_watch *w) {
    const roster *r = &w->access->roster;
    for (size_t i = r->count; i-- > 0;) {
        peer *p = r->peers[i];
        if (p == r->publisher || w->jobs->driver.is_actor[p->slot])
            access_disconnect(w->access, p, "its ledger was damaged, and it has begun a new one");
    }
}

static spw_status start_again(ledger_watch *w, const spw_error *damage, spw_error *err) {
    const ledger_driver *d = &w->jobs->driver;
    const int64_t now = d->loop->now;
    w->losses_in_a_row =
        now - w->last_loss_at < LOSSES_ARE_IN_A_ROW_MS ? w->losses_in_a_row + 1 : 1;
    w->last_loss_at = now;
    if (w->losses_in_a_row > MOST_LOSSES_IN_A_ROW)
        return FAIL(err, SPW_IO, "%s. It keeps happening: move the run's folder to another disk",
                    damage->message);
    report(w, damage);
    disconnect_job_clients(w);
    const uint64_t ceiling = ledger_run(d->ledger)->lease_ceiling;
    TRY(jobs_forget_all(w->jobs, err));
    return skip_lease_ids(d->ledger, ceiling, err);
}

void ledger_watch_tick(ledger_watch *w) {
    ledger_driver *d = &w->jobs->driver;
    spw_error damage, err;
    if (!d->committing && ledger_db_take_damage(d->db, &damage) &&
        start_again(w, &damage, &err) != SPW_OK)
        loop_fail(d->loop, &err);
    if (d->loop->now >= w->check_at) {
        w->check_at = d->loop->now + CHECK_EVERY_MS;
        transaction_check_file(&d->next);
    }
}
