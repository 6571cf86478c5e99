/* The public calls with which an actor runs jobs. */
#include "client/follower.h"

static bool has_room_for_a_job(const spw_follower *f) {
    const size_t running = leases_running(&f->leases);
    /* An idle engine starts no job during a preview, since the job would delay the update. */
    return !follower_is_activating(f) && (running || !f->previewing) &&
           running < f->client.options.capacity;
}

static spw_status take_job(spw_follower *f, int64_t deadline, const spw_job **job, spw_error *err) {
    client *c = &f->client;
    if (!c->options.capacity)
        return FAIL(err, SPW_INVALID, "a follower takes jobs only if it is opened with a capacity");
    do {
        if (leases_running(&f->leases) == 0 && follower_has_update(f))
            return FAIL(err, SPW_TIMEOUT, "an update is ready, and comes before the next job");
        const spw_job *started =
            has_room_for_a_job(f) ? leases_start(&f->leases, &f->active) : NULL;
        if (started) {
            *job = started;
            return SPW_OK;
        }
    } while (client_wait(c, deadline));
    return client_timed_out(c, "a job", err);
}

spw_status spw_follower_take_job(spw_follower *f, uint32_t timeout_ms, const spw_job **job,
                                 spw_error *err) {
    client_lock(&f->client);
    return client_unlock(&f->client, take_job(f, clock_ms() + timeout_ms, job, err));
}

spw_status spw_follower_progress(spw_follower *f, const spw_job *job, uint64_t tokens,
                                 spw_error *err) {
    client_lock(&f->client);
    const bool held = leases_progress(job, tokens);
    return client_unlock(&f->client,
                         held ? SPW_OK : FAIL(err, SPW_REFUSED, "the job's lease is gone"));
}

spw_status spw_follower_finish_job(spw_follower *f, const spw_job *job, spw_bytes result,
                                   uint64_t tokens, spw_error *err) {
    client_lock(&f->client);
    leases_progress(job, tokens);
    return client_unlock(&f->client,
                         leases_finish(&f->leases, job, result, follower_is_activating(f), err));
}

void spw_follower_fail_job(spw_follower *f, const spw_job *job, const char *why) {
    client_lock(&f->client);
    leases_fail(&f->leases, job, why);
    client_unlock(&f->client, SPW_OK);
}

void spw_follower_drain(spw_follower *f) {
    client_lock(&f->client);
    leases_drain(&f->leases);
    client_unlock(&f->client, SPW_OK);
}

/* Running jobs can be handed back only over a connection. */
static bool can_leave(const lease_list *list) {
    return !leases_await_verdicts(list) && (list->joined || list->left || !leases_running(list));
}

spw_status spw_follower_leave(spw_follower *f, uint32_t timeout_ms, spw_error *err) {
    client *c = &f->client;
    lease_list *list = &f->leases;
    const int64_t deadline = clock_ms() + timeout_ms;
    spw_status status = SPW_OK;
    client_lock(c);
    leases_drain(list);
    loop_wake(&c->loop);
    while (!can_leave(list) && client_wait(c, deadline)) {
    }
    if (leases_await_verdicts(list))
        status = client_timed_out(c, "the hub to take the last results", err);
    leases_leave(list, c->link.up);
    /* The process may end as soon as this returns. */
    loop_wake(&c->loop);
    while (list->leave_unconfirmed && client_wait(c, deadline)) {
    }
    return client_unlock(c, status);
}
